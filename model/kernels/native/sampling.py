"""Chooses tokens: the best of each row, or a draw with top-k, top-p and min-p.

Threads share a row in pieces of the vocabulary. A score's *gap* is that score less the row's best, and so at most 0.
"""

import math
from collections.abc import Callable, Iterator

import jax

from ...backend import Drawing
from . import ffi, maths, noise
from .buffers import Buffer, Lanes
from .code import Kernel
from .ffi import Cpu
from .values import F32, FLOATS, INTS, LANES, Index, Value, Variable, ceil_div, maximum, minimum, where

_PIECE = 4096  # ids
_INFINITY = 0x7F800000


def best(scores: jax.Array, allowed: jax.Array | None, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    """`Backend.greedy`."""
    rows, size = scores.shape
    outputs = (
        ffi.ints(rows),
        jax.ShapeDtypeStruct((rows,), bool),
        *_winners(rows, size),
        ffi.floats(rows, _pieces(size)),
    )
    tokens, finite, *_ = ffi.call(greedy, cpu, [scores, allowed], outputs, size=size)
    return tokens, finite


def drawn(scores: jax.Array, best: jax.Array, drawing: Drawing, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    """`Backend.draw`."""
    rows, size = scores.shape
    lists = ffi.floats(rows, 2, ceil_div(size, LANES), LANES)
    outputs = ffi.ints(rows), ffi.floats(rows), *_winners(rows, size), lists
    tokens, floors, *_ = ffi.call(draw, cpu, [scores, best, *drawing], outputs, size=size)
    return tokens, floors


def _pieces(size: int) -> int:
    return ceil_div(size, _PIECE)


def _winners(rows: int, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Room for the value and the id of each piece's best."""
    return ffi.floats(rows, _pieces(size)), ffi.ints(rows, _pieces(size))


def _vectors_of(k: Kernel, piece: Value, size: int) -> Iterator[Lanes]:
    whole = size - size % LANES
    for start in k.range(piece * _PIECE, minimum((piece + 1) * _PIECE, whole), LANES):
        yield Lanes(start)
    if whole < size:
        with k.when(piece.equals(whole // _PIECE)):
            yield Lanes(whole, size - whole)


def _overall_winner(k: Kernel, values: Buffer, ids: Buffer) -> Value:
    """Of equals, the first."""
    piece = k.variable(0)
    for other in k.range(1, values.shape[0]):
        piece.set(where(values[other] > values[piece], other, piece.get()))
    return ids[piece]


def greedy(
    k: Kernel,
    scores: Buffer,
    allowed: Buffer | None,
    tokens: Buffer,
    finite: Buffer,
    values: Buffer,
    ids: Buffer,
    zeros: Buffer,
    *,
    size: int,
) -> None:
    """A token is an index into its row, even if that holds only NaN."""
    pieces = _pieces(size)
    for turn in k.parallel(scores.shape[0] * pieces, grain=4):
        row = turn // pieces
        piece = turn % pieces
        peak = k.variable(k.zeros() - math.inf)
        start = k.variable((piece * _PIECE).broadcast())  # of the vector in which each lane has found its peak
        zero = k.variable(k.zeros())  # zero times a score is NaN unless that is finite
        for lanes in _vectors_of(k, piece, size):
            x = scores[row, lanes]
            zero.set(zero + x * 0)
            x = maths.masked(k, x, lanes, -math.inf) if allowed is None else where(allowed[lanes] > 0, x, -math.inf)
            start.set(where(x > peak, k.value(lanes.start).broadcast(), start.get()))
            peak.set(where(x > peak, x, peak.get()))
        highest = maths.fold(peak.get(), maximum)
        values[row, piece] = highest.lane(0)
        ids[row, piece] = maths.fold(where(highest.equals(peak), start + k.iota(), size), minimum).lane(0)
        zeros[row, piece] = maths.lane_sum(zero.get())

    for row in k.parallel(scores.shape[0], grain=64):
        tokens[row] = _overall_winner(k, values.at(row), ids.at(row))
        total = k.variable(0.0)
        for piece in k.range(pieces):
            total.set(total + zeros[row, piece])
        finite[row] = where(total.equals(0), k.value(1), 0)


def draw(
    k: Kernel,
    scores: Buffer,
    best: Buffer,
    # As in `Drawing`.
    temperature: Buffer,
    top_k: Buffer,
    top_p: Buffer,
    min_p: Buffer,
    keys: Buffer,
    positions: Buffer,
    tokens: Buffer,
    floors: Buffer,
    values: Buffer,
    ids: Buffer,
    lists: Buffer,
    *,
    size: int,
) -> None:
    pieces = _pieces(size)
    rows = scores.shape[0]

    def gaps_of(row: Value) -> Callable[[Lanes], Value]:
        peak = scores[row, best[row]]
        return lambda lanes: maths.masked(k, scores[row, lanes] - peak, lanes, -math.inf)

    for row in k.parallel(rows):
        floors[row] = -math.inf
        with k.when(temperature[row] > 0):
            cut = _Cut(k, gaps_of(row), size, temperature[row], lists.at(row).view(2, ceil_div(size, LANES), LANES))
            with k.when(min_p[row] > 0):
                cut.floor.set(k.call("logf", F32, min_p[row]) * temperature[row])
            with k.when(top_k[row] > 0):
                cut.keep_best(top_k[row])
            with k.when(top_p[row] < 1):
                cut.keep_nucleus(top_p[row])
            floors[row] = cut.floor

    for turn in k.parallel(rows * pieces):
        row = turn // pieces
        piece = turn % pieces
        gaps = gaps_of(row)
        leader = k.variable(best[row])
        lead = k.variable(0.0)
        with k.when(temperature[row] > 0):
            key = noise.threefry(k, (keys[row, 0].broadcast(), keys[row, 1].broadcast()), positions[row].broadcast())
            lead.set(noise.gumbel(k, noise.uniform(k, key, leader.get().broadcast()).lane(0)))
            for lanes in _vectors_of(k, piece, size):
                scaled = where(gaps(lanes) >= floors[row], gaps(lanes) / temperature[row], -math.inf)
                _challenge(k, scaled, k.value(lanes.start), key, leader, lead)
        values[row, piece] = lead
        ids[row, piece] = leader

    for row in k.parallel(rows, grain=64):
        tokens[row] = _overall_winner(k, values.at(row), ids.at(row))


def _challenge(k: Kernel, scaled: Value, start: Value, key: noise.Key, leader: Variable, lead: Variable) -> None:
    """Lets 16 ids take the lead, with their noise. That is only worked out as far as it could matter."""
    with k.when(maths.any_lane(k, scaled + noise.MOST >= lead)):
        uniform = noise.uniform(k, key, k.iota() + start)
        with k.when(maths.any_lane(k, scaled + noise.bound(uniform) >= lead)):
            held = k.scratch(2, LANES)
            held[0, Lanes(0)] = scaled
            held[1, Lanes(0)] = uniform
            for lane in k.range(LANES):
                noisy = held[0, lane] + noise.gumbel(k, held[1, lane])
                with k.when(noisy > lead):
                    lead.set(noisy)
                    leader.set(start + lane)


class _Cut:
    """Raises one row's `floor`: the lowest gap that is kept.

    Each rule first finds a floor that is surely not too high, and lists the vectors that reach it. Then it bisects.
    """

    def __init__(self, k: Kernel, gaps: Callable[[Lanes], Value], size: int, temperature: Value, lists: Buffer) -> None:
        self.k = k
        self.floor = k.variable(-math.inf)
        self._gaps = gaps
        self._size = size
        self._temperature = temperature
        self._listed = lists.at(0)  # [vectors, LANES] of gaps
        self._masses = lists.at(1)  # of those

    def keep_best(self, count: Value) -> None:
        k = self.k
        # If so many of the maxima of some groups reach a floor, then so many gaps do.
        groups = k.variable(0)
        for strip in k.strips(self._size, 8):
            peak = self._gaps(strip[0])
            for lanes in strip[1:]:
                peak = maximum(peak, self._gaps(lanes))
            self._listed[groups, Lanes(0)] = peak
            groups.set(groups + 1)
        target = count.to_float()
        self._raise_to(self._bisect(groups, lambda _: k.zeros() + 1, target))
        self._raise_to(self._bisect(self._list(), lambda _: k.zeros() + 1, target))

    def keep_nucleus(self, share: Value) -> None:
        k = self.k
        # The ids that are each below this floor have half of the mass that is to be left out, at most.
        negligible = k.call("logf", F32, (1 - share) / (2.0 * self._size)) * self._temperature
        total = k.variable(k.zeros())
        for lanes in k.vectors(self._size):
            with k.when(maths.any_lane(k, self._gaps(lanes) >= self.floor)):
                total.set(total + self._mass(self._gaps(lanes)))
        self._raise_to(negligible)
        count = self._list()
        for index in k.range(count):
            self._masses[index, Lanes(0)] = self._mass(self._listed[index, Lanes(0)])
        target = share * maths.lane_sum(total.get())
        self._raise_to(self._bisect(count, lambda index: self._masses[index, Lanes(0)], target))

    def _mass(self, gaps: Value) -> Value:
        return where(gaps >= self.floor, maths.exp(self.k, gaps / self._temperature), 0.0)

    def _raise_to(self, floor: Value) -> None:
        self.floor.set(maximum(self.floor.get(), floor))

    def _list(self) -> Value:
        """Returns how many vectors reach the floor."""
        k = self.k
        count = k.variable(0)
        for lanes in k.vectors(self._size):
            self._listed[count, Lanes(0)] = self._gaps(lanes)
            count.set(count + where(maths.any_lane(k, self._gaps(lanes) >= self.floor), k.value(1), 0))
        return count.get()

    def _bisect(self, count: Value, weights: Callable[[Index], Value], target: Value) -> Value:
        """The highest floor at which the weights of the listed gaps that reach it sum to `target`."""
        k = self.k
        depth = k.variable(k.zeros(INTS))  # below 0. Depths are ordered as their bits are
        for bit in k.range(31):
            trial = depth | (k.value(1 << 30) >> bit)
            above = k.variable(k.zeros())
            for index in k.range(count):
                depths = self._listed[index, Lanes(0)].view(INTS) & 0x7FFFFFFF
                above.set(above + where(depths < trial, weights(index), 0.0))
            depth.set(where(maths.lane_sum(above.get()) < target, trial, depth.get()))
        return -minimum(depth.get(), _INFINITY).view(FLOATS).lane(0)
