"""A vision tower's attention, in which every patch sees every other. It holds one span of scores at a time.

Both of its products read 32-bit words, which are one float or two of `shorts.py`'s whole numbers. Keys and values are
first packed by head and span, as [vectors of 16 outputs, lines, 16]. A key is an output of the first product, and a
dimension of the values is one of the second.
"""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from . import ffi, maths, shorts
from .buffers import Buffer, Lanes
from .code import Kernel
from .ffi import Cpu
from .panels import SHORT_PEAK, SHORT_RUN
from .softmax import LOWEST
from .values import FLOATS, INTS, LANES, Value, ceil_div, maximum, minimum

_SPAN = SHORT_RUN  # keys
_QUERIES = 96  # that a turn takes through all keys
_POWER_OF_TWO = (1.0, 0.6932829, 0.2422106, 0.0550087)  # 2^x from -0.5 to 0.5, within 1.1e-4


def attend(qkv: jax.Array, live: jax.Array, rounds: bool, cpu: Cpu) -> jax.Array:
    rows, _, heads, dim = qkv.shape
    rounds = rounds and dim <= SHORT_RUN
    each = 2 if rounds else 1
    spans = ceil_div(rows, _SPAN)
    vectors = ceil_div(dim, LANES)
    scratch = (
        ffi.ints(heads, spans, _SPAN // LANES * dim // each * LANES),
        ffi.ints(heads, spans, vectors * _SPAN // each * LANES),
        ffi.floats(heads, spans, _SPAN + vectors * LANES),
    )
    results = ffi.floats(rows, heads, dim), *scratch
    out, *_ = ffi.call(full_attention, cpu, [qkv, live], results, dim=dim, rounds=rounds)
    return out.reshape(rows, heads * dim)


class _Head:
    """The packed keys and values of one span of one head."""

    def __init__(self, keys: Buffer, values: Buffer, scales: Buffer, dim: int, rounds: bool) -> None:
        each = 2 if rounds else 1
        vectors = ceil_div(dim, LANES)
        words = np.int32 if rounds else np.float32
        self.keys = keys.view(_SPAN // LANES, dim // each, LANES, dtype=words)
        self.values = values.view(vectors, _SPAN // each, LANES, dtype=words)
        self.key_scales = scales
        self.value_scales = scales.at(_SPAN).view(vectors * LANES)


def full_attention(
    k: Kernel,
    qkv: Buffer,
    live_rows: Buffer,
    out: Buffer,
    keys: Buffer,
    values: Buffer,
    scales: Buffer,
    *,
    dim: int,
    rounds: bool,
) -> None:
    rows, _, heads, _ = qkv.shape
    qkv = qkv.view(rows, 3, heads, dim)
    live = minimum(live_rows[()], rows)
    spans = ceil_div(live, _SPAN)

    def packed(head: Value, span: Value) -> _Head:
        return _Head(keys.at(head, span), values.at(head, span), scales.at(head, span), dim, rounds)

    for turn in k.parallel(heads * spans):
        head = turn // spans
        span = turn % spans

        def row_of(part: int, key: Value, head: Value = head, span: Value = span) -> Buffer:
            """Past the last patch it gives that one again, whose score is then masked."""
            return qkv.at(minimum(span * _SPAN + key, live - 1), part, head)

        _pack_keys(k, functools.partial(row_of, 1), packed(head, span), dim, rounds)
        _pack_values(k, functools.partial(row_of, 2), packed(head, span), dim, rounds)

    blocks = ceil_div(rows, _QUERIES)
    for turn in k.parallel(heads * blocks):
        head = turn // blocks
        first = turn % blocks * _QUERIES
        count = maximum(minimum(live - first, _QUERIES), 0)
        block = _Queries(k, count, dim, rounds)
        for query in k.range(count):
            block.start(query, qkv.at(first + query, 0, head))
        for span in k.range(spans):
            block.add_span(packed(head, span), live - span * _SPAN)
        for query in k.range(count):
            block.finish(query, out.at(first + query, head))
        for row in k.range(first + count, minimum(rows, first + _QUERIES)):
            maths.fill(k, out.at(row, head), dim, 0)


def _pack_keys(k: Kernel, row_of: Callable[[Value], Buffer], head: _Head, dim: int, rounds: bool) -> None:
    lines = head.keys.shape[1]
    for key in k.range(_SPAN):
        words = row_of(key)
        if rounds:
            words = k.scratch(lines, dtype=np.int32)
            head.key_scales[key] = shorts.round_run(k, row_of(key), dim, words.view(dim, dtype=np.int16))
        for line in k.range(lines):
            head.keys[key // LANES, line, key % LANES] = words[line]


def _pack_values(k: Kernel, row_of: Callable[[Value], Buffer], head: _Head, dim: int, rounds: bool) -> None:
    for lanes in k.vectors(dim):
        vector = lanes.start // LANES
        if not rounds:
            for key in k.range(_SPAN):
                head.values[vector, key, Lanes(0)] = row_of(key)[lanes]
            continue
        peak = k.variable(k.zeros(INTS))
        for key in k.range(_SPAN):
            peak.set(maximum(peak, shorts.magnitude(row_of(key)[lanes])))
        scale, inverse = shorts.scale_for(peak.get())
        head.value_scales[Lanes(lanes.start)] = scale
        for line in k.range(_SPAN // 2):
            low, high = (shorts.rounded(k, row_of(2 * line + i)[lanes], inverse) for i in range(2))
            head.values[vector, line, Lanes(0)] = low & 0xFFFF | high << 16


class _Queries:
    """Some queries of one head, with a running softmax. A span's weights are relative to its own best score."""

    def __init__(self, k: Kernel, count: Value, dim: int, rounds: bool) -> None:
        self.k = k
        self.count = count
        self.dim = dim
        self.rounds = rounds
        self.width = ceil_div(dim, LANES) * LANES
        self.queries = k.scratch(_QUERIES, dim, dtype=np.int16 if rounds else np.float32)
        self.query_scales = k.scratch(_QUERIES)
        self.scores = k.scratch(_QUERIES, _SPAN)
        self.weights = k.scratch(_QUERIES, _SPAN, dtype=np.int16) if rounds else self.scores
        self.sums = k.scratch(_QUERIES, self.width)
        self.masses = k.scratch(_QUERIES, LANES)
        self.peaks = k.scratch(_QUERIES)
        self.span_peaks = k.scratch(_QUERIES)
        self.span_masses = k.scratch(_QUERIES, LANES)
        self.old_shares = k.scratch(_QUERIES)  # what the new peak makes of the sums so far
        self.new_shares = k.scratch(_QUERIES)  # and of the span's

    def start(self, query: Value, values: Buffer) -> None:
        k = self.k
        scale = k.value(self.dim**-0.5)
        if self.rounds:
            scale *= shorts.round_run(k, values, self.dim, self.queries.at(query))
        else:
            maths.copy(k, values, self.queries.at(query), self.dim)
        self.query_scales[query] = maximum(scale, 1e-30)  # so that a masked score stays -inf
        self.peaks[query] = LOWEST
        self.masses[query, Lanes(0)] = 0
        maths.fill(k, self.sums.at(query), self.width, 0)

    def add_span(self, head: _Head, live: Value) -> None:
        k = self.k
        for query, lanes, score in self._products(self.queries, head.keys):
            self.scores[query, lanes] = score * head.key_scales[lanes] if self.rounds else score
        with k.when(live < _SPAN):
            for query in k.range(self.count):
                for key in k.range(live, _SPAN):
                    self.scores[query, key] = -math.inf
        self._exponentiate()
        for query, lanes, total in self._products(self.weights, head.values):
            if self.rounds:
                total *= head.value_scales[lanes]
            self.sums[query, lanes] = k.fma(
                total, self.new_shares[query], self.sums[query, lanes] * self.old_shares[query]
            )

    def _exponentiate(self) -> None:
        k = self.k
        span = [Lanes(start) for start in range(0, _SPAN, LANES)]
        for query in k.range(self.count):
            best = maths.fold(functools.reduce(maximum, (self.scores[query, lanes] for lanes in span)), maximum)
            scale = self.query_scales[query]
            weigh = self._whole_weights if self.rounds else self._float_weights
            self.span_masses[query, Lanes(0)] = weigh(query, best, scale)
            self.span_peaks[query] = best.lane(0) * scale
        for start in k.range(0, self.count, LANES):  # 16 queries at once
            lanes = Lanes(start)
            peak = maximum(self.peaks[lanes], self.span_peaks[lanes])
            self.old_shares[lanes] = maths.exp(k, self.peaks[lanes] - peak)
            self.new_shares[lanes] = maths.exp(k, self.span_peaks[lanes] - peak)
            self.peaks[lanes] = peak
        for query in k.range(self.count):
            kept = self.masses[query, Lanes(0)] * self.old_shares[query]
            self.masses[query, Lanes(0)] = k.fma(self.span_masses[query, Lanes(0)], self.new_shares[query], kept)

    def _float_weights(self, query: Value, best: Value, scale: Value) -> Value:
        """Stores a query's weights for the span, and returns their sums by lane."""
        k = self.k
        mass = k.variable(k.zeros())
        for lanes in k.vectors(_SPAN):
            weight = maths.exp(k, (self.scores[query, lanes] - best) * scale)
            self.weights[query, lanes] = weight
            mass.set(mass + weight)
        return mass.get()

    def _whole_weights(self, query: Value, best: Value, scale: Value) -> Value:
        """The same as whole numbers, which a shorter series serves."""
        k = self.k
        mass = k.variable(k.zeros(INTS))
        factor = scale * math.log2(math.e)
        for lanes in k.vectors(_SPAN):
            power = maximum((self.scores[query, lanes] - best) * factor, -20.0)
            shifted = power + maths.ROUNDER
            fraction = power - (shifted - maths.ROUNDER)
            series = k.value(_POWER_OF_TWO[-1] * SHORT_PEAK)
            for term in reversed(_POWER_OF_TWO[:-1]):
                series = k.fma(series, fraction, term * SHORT_PEAK)
            weight = (series.view(INTS) + (shifted.view(INTS) << 23)).view(FLOATS)
            whole = (weight + maths.ROUNDER).view(INTS) & 0xFFFF
            self.weights[query, lanes] = whole
            mass.set(mass + whole)
        return mass.to_float()

    def _products(self, rows: Buffer, packed: Buffer) -> Iterator[tuple[Value, Lanes, Value]]:
        """Loops over each query's float32 sums, by vectors."""
        k = self.k
        vectors, lines, _ = packed.shape
        words = rows.view(_QUERIES, lines, dtype=packed.dtype)
        for query, height, width in k.tiles(self.count, k.isa.accumulators, 4):
            for strip in k.strips(vectors * LANES, width):
                sums = k.sums(height, len(strip), INTS if self.rounds else FLOATS)
                own = words.at(query).view(height, lines)
                for line in k.range(lines):
                    loaded = [packed[lanes.start // LANES, line, Lanes(0)] for lanes in strip]
                    if self.rounds:
                        shorts.add_outer(k, sums, own, line, loaded)
                    else:
                        k.add_outer(sums, (own[row, line] for row in range(height)), loaded)
                for row, column in np.ndindex(height, len(strip)):
                    total = sums[row][column].get()
                    yield query + row, strip[column], total.to_float() if self.rounds else total

    def finish(self, query: Value, out: Buffer) -> None:
        mass = maths.lane_sum(self.masses[query, Lanes(0)])
        for lanes in self.k.vectors(self.dim):
            out[lanes] = self.sums[query, lanes] / mass
