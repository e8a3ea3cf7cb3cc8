"""Attention between the projections: the norms, RoPE and the cache's update, and then the paged attention itself.

The pool has the shape that `cache.py` gives it, but its own order: tiles of 16 tokens, each [KV heads, 2, 16 * dim].
A tile's keys are [dim, 16], so that a vector is one dimension of 16 tokens. Its values are [16, dim].

Each query takes the context a span at a time, from position 0, with a running softmax. A key that it may not see adds
exactly nothing, so its result doesn't depend on the queries that are computed beside it.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from ...config import AttentionConfig
from ...context import Context
from ...weights.params import Attention
from . import ffi, maths
from .buffers import Buffer, Lanes
from .code import Kernel
from .ffi import Cpu
from .runs import Run, runs_of
from .values import F32, LANES, Value, maximum, minimum, where

TILE = LANES  # tokens
_SPAN_TILES = 4
_SPAN = _SPAN_TILES * TILE


class Sizes(NamedTuple):
    kv_heads: int
    group: int  # query heads that share a KV head
    dim: int
    pairs: int  # that RoPE rotates
    gated: bool
    block_size: int
    eps: float
    norm_offset: float

    @property
    def query_stride(self) -> int:
        return self.dim * (2 if self.gated else 1)


def mix(p: Attention, pool: jax.Array, projected: jax.Array, context: Context, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    """projected: float32 [rows, the width of q, k and v]."""
    config, batch, rows = context.config, context.batch, context.rows
    assert batch is not None and context.block_size % TILE == 0
    a = config.attention
    group = a.heads // a.kv_heads
    pairs = len(a.frequencies)
    sizes = Sizes(
        a.kv_heads, group, a.head_dim, pairs, a.gated, context.block_size, config.norm_eps, config.norm_offset
    )
    inputs = projected, *context.rotation, p.q_norm, p.k_norm, context.table, batch.positions, *runs_of(batch)
    by_kv_head = ffi.floats(a.kv_heads, rows * group, a.head_dim)
    outputs = ffi.floats(rows, a.heads * a.head_dim), by_kv_head, by_kv_head
    pool, out, _, _ = ffi.call(attention, cpu, inputs, outputs, [pool], s=sizes)
    return pool, out


def attention(
    k: Kernel,
    pool: Buffer,
    projected: Buffer,
    cos: Buffer,
    sin: Buffer,
    q_norm: Buffer | None,
    k_norm: Buffer | None,
    table: Buffer,
    positions: Buffer,
    runs: Buffer,
    counts: Buffer,
    out: Buffer,
    queries: Buffer,
    weighted: Buffer,
    *,
    s: Sizes,
) -> None:
    rows, run_count = out.shape[0], counts[1]
    pool = pool.view(0, s.kv_heads, 2, TILE * s.dim)
    queries, weighted = (each.view(s.kv_heads, rows * s.group, s.dim) for each in (queries, weighted))
    out = out.view(rows, s.kv_heads, s.group, s.dim)

    def tile_of(slot: Value, position: Value) -> Value:
        page = table[slot, position // s.block_size]
        return page * (s.block_size // TILE) + position % s.block_size // TILE

    def head_at(row: Value, offset: Any) -> Buffer:
        return projected.at(row, offset).view(s.dim)

    def rotated(row: Value, offset: Any, norm: Buffer | None) -> Buffer:
        head = k.scratch(s.dim)
        if norm is None:
            maths.copy(k, head_at(row, offset), head, s.dim)
        else:
            maths.rms_norm(k, head_at(row, offset), norm, head, s.dim, s.eps, s.norm_offset)
        for lanes in k.vectors(s.pairs):
            a, b = head[lanes], head[lanes + s.pairs]
            cosine, sine = cos[row, 0, lanes], sin[row, 0, lanes]
            head[lanes] = a * cosine - b * sine
            head[lanes + s.pairs] = b * cosine + a * sine
        return head

    # Padding belongs to no run, so everything is cleared first.
    for row in k.parallel(rows, grain=32):
        maths.fill(k, out.at(row).view(0), s.kv_heads * s.group * s.dim, 0)

    for turn in k.parallel(s.kv_heads * run_count, grain=4):
        kv_head, run = turn // run_count, Run.read(runs, turn % run_count)
        for row in k.range(run.start, run.start + run.length):
            for member in k.range(s.group):
                query = rotated(row, (kv_head * s.group + member) * s.query_stride, q_norm)
                for lanes in k.vectors(s.dim):
                    queries[kv_head, row * s.group + member, lanes] = query[lanes] * s.dim**-0.5
            offset = s.kv_heads * s.group * s.query_stride + kv_head * s.dim
            key, value = rotated(row, offset, k_norm), head_at(row, offset + s.kv_heads * s.dim)
            tile, place = pool.at(tile_of(run.slot, positions[row]), kv_head), positions[row] % TILE
            for lanes in k.vectors(s.dim):
                tile[0, lanes.strided(TILE, place)] = key[lanes]
                tile[1, lanes + place * s.dim] = value[lanes]

    for turn in k.parallel(s.kv_heads * run_count):
        kv_head, run = turn // run_count, Run.read(runs, turn % run_count)
        with k.when(run.length > 0):
            own_queries, sums = (each.at(kv_head, run.start * s.group).view(0, s.dim) for each in (queries, weighted))
            softmax = _Softmax(k, s, run.length * s.group, positions[run.start], sums)
            end = positions[run.start] + run.length

            def tile_at(position: Value) -> Buffer:
                """Past the end it gives the last tile, whose scores are then masked."""
                return pool.at(tile_of(run.slot, minimum(position, end - 1)), kv_head)  # noqa: B023

            for position in k.range(0, minimum(end, _SPAN), TILE):
                _prefetch_keys(k, tile_at(position), s)
            for start in k.range(0, end, _SPAN):
                softmax.score(own_queries, start, tile_at)
                softmax.exponentiate(start)
                softmax.add_values(start, minimum(start + _SPAN, end), tile_at)

            for query in k.range(softmax.count):
                row, member = run.start + query // s.group, query % s.group
                inverse = 1 / maths.lane_sum(softmax.masses[query, Lanes(0)])
                for lanes in k.vectors(s.dim):
                    result = sums[query, lanes] * inverse
                    if s.gated:
                        gate = head_at(row, (kv_head * s.group + member) * s.query_stride + s.dim)
                        result *= maths.sigmoid(k, gate[lanes])
                    out[row, kv_head, member, lanes] = result


class _Softmax:
    """The running softmax of one run's queries for one KV head. Query i is at position `first + i // group`."""

    def __init__(self, k: Kernel, s: Sizes, count: Value, first: Value, sums: Buffer) -> None:
        self.k, self.s, self.count, self.first = k, s, count, first
        most = s.block_size * s.group
        self.sums = sums  # [queries, dim]: the values so far, by their weights
        self.weights = k.scratch(most, _SPAN)  # of the span in hand. They begin as its scores
        self.peaks = k.scratch(most)  # the largest score so far
        self.masses = k.scratch(most, LANES)  # the weights so far, not yet summed across lanes
        self.shrink = k.scratch(most)  # what the span's new peak makes of the earlier weights
        for query in k.range(count):
            self.peaks[query] = -math.inf
            self.masses[query, Lanes(0)] = 0
            maths.fill(k, sums.at(query), s.dim, 0)

    def score(self, queries: Buffer, start: Value, tile_at: Any) -> None:
        k = self.k
        for query, height, width in k.tiles(self.count, k.isa.accumulators, _SPAN_TILES):
            for strip in k.strips(_SPAN, width):
                keys = [tile_at(start + lanes.start).view(self.s.dim, TILE) for lanes in strip]
                sums = k.sums(height, width)
                for d in k.range(self.s.dim):
                    for tile in keys:
                        tile.prefetch(self.s.dim + d)  # its values
                    vectors = [tile[d, Lanes(0)] for tile in keys]
                    k.add_outer(sums, (queries[query + i, d] for i in range(height)), vectors)
                for i, j in np.ndindex(height, width):
                    self.weights[query + i, strip[j]] = sums[i][j]

    def exponentiate(self, start: Value) -> None:
        k = self.k
        for query in k.range(self.count):
            last = self.first + query // self.s.group - start  # the last key of the span that it may see
            scores = [
                where(k.iota() + at <= last, self.weights[query, Lanes(at)], -math.inf) for at in range(0, _SPAN, LANES)
            ]
            before = self.peaks[query].broadcast()
            peak = before
            for vector in scores:
                peak = maximum(peak, vector)
            peak = maths.fold(peak, maximum)
            shrink = maths.exp(k, before - peak)
            mass = self.masses[query, Lanes(0)] * shrink
            for i, vector in enumerate(scores):
                weights = maths.exp(k, vector - peak)
                self.weights[query, Lanes(i * LANES)] = weights
                mass += weights
            self.masses[query, Lanes(0)] = mass
            self.peaks[query] = peak.lane(0)
            self.shrink[query] = shrink.lane(0)

    def add_values(self, start: Value, end: Value, tile_at: Any) -> None:
        """It reads no value past `end`, where the cache may hold NaN."""
        k, dim = self.k, self.s.dim
        for query, height, width in k.tiles(self.count, k.isa.accumulators, 4):
            for strip in k.strips(dim, width):
                sums = [
                    [k.variable(self.sums[query + i, lanes] * self.shrink[query + i]) for lanes in strip]
                    for i in range(height)
                ]
                for position in k.range(start, end, TILE):
                    values = tile_at(position).at(1).view(TILE, dim)
                    next_keys = tile_at(position + _SPAN).view(TILE, dim)
                    for token in k.range(minimum(end - position, TILE)):
                        for lanes in strip:
                            next_keys.prefetch(token, lanes.start)
                        weights = (self.weights[query + i, position - start + token] for i in range(height))
                        k.add_outer(sums, weights, [values[token, lanes] for lanes in strip])
                for i, j in np.ndindex(height, len(strip)):
                    self.sums[query + i, strip[j]] = sums[i][j]


def _prefetch_keys(k: Kernel, tile: Buffer, s: Sizes) -> None:
    for at in k.range(0, TILE * s.dim, 64 // tile.dtype.itemsize):
        tile.prefetch(0, at)


def rotation(config: AttentionConfig, positions: jax.Array, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    frequencies = np.asarray(config.frequencies, np.float32)
    shape = ffi.floats(len(positions), 1, len(frequencies))
    cos, sin = ffi.call(rope, cpu, [positions, frequencies], [shape, shape], scale=config.rope_scale)
    return cos, sin


def rope(k: Kernel, positions: Buffer, frequencies: Buffer, cos: Buffer, sin: Buffer, *, scale: float) -> None:
    for row in k.parallel(positions.shape[0], grain=8):
        for pair in k.range(frequencies.shape[0]):
            angle = positions[row].to_float() * frequencies[pair]
            cos[row, 0, pair] = k.call("cosf", F32, angle) * scale
            sin[row, 0, pair] = k.call("sinf", F32, angle) * scale


def to_tiles(pool: Any) -> Any:
    """A pool in the order of `cache.py` as one in this module's order, with the same shape."""
    *_, kv_heads, dim = pool.shape
    keys, values = pool.reshape(-1, TILE, 2, kv_heads, dim).transpose(2, 0, 3, 1, 4)
    halves = [each.reshape(-1, kv_heads, 1, TILE * dim) for each in (keys.swapaxes(2, 3), values)]
    return pool.__array_namespace__().concat(halves, axis=2).reshape(pool.shape)


def from_tiles(pool: Any) -> Any:
    *_, kv_heads, dim = pool.shape
    keys, values = pool.reshape(-1, kv_heads, 2, TILE * dim).transpose(2, 0, 1, 3)
    halves = [keys.reshape(-1, kv_heads, dim, TILE).swapaxes(2, 3), values.reshape(-1, kv_heads, TILE, dim)]
    return pool.__array_namespace__().stack(halves).transpose(1, 3, 0, 2, 4).reshape(pool.shape)
