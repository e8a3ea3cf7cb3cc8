"""Causal attention of one run's queries in one KV head, with a running softmax.

Each query takes a segment of the context a span at a time, and spans are counted from position 0. A key that it may
not see adds exactly nothing, so its result doesn't depend on the queries that are computed beside it.
"""

import functools
import math

import numpy as np

from . import maths
from .buffers import CACHE_LINE, Buffer, Lanes
from .code import Kernel
from .pages import TILE, Pages
from .values import LANES, Value, maximum, minimum, where

_SPAN_TILES = 4
_SPAN = _SPAN_TILES * TILE
LOWEST = -1e38  # finite, so that a span with nothing to see gives no NaN


def oldest_seen(k: Kernel, position: Value, window: int | None) -> Value:
    return maximum(position - (window - 1), 0) if window else k.value(0)


class Softmax:
    """The run has `length` tokens from position `first`, and `group` consecutive queries for each."""

    def __init__(
        self, k: Kernel, pages: Pages, first: Value, length: Value, group: int, sums: Buffer, window: int | None
    ) -> None:
        self.k = k
        self.pages = pages
        self.first = first
        self.end = first + length
        self.window = window
        self.oldest = oldest_seen(k, first, window)
        self.group = group
        self.count = length * group
        most = pages.block_size * group
        self.sums = sums  # [queries, dim]: the values so far, by their weights
        self.weights = k.scratch(most, _SPAN)  # of the span in hand. They begin as its scores
        self.peaks = k.scratch(most)  # the largest score so far
        self.masses = k.scratch(most, LANES)  # the weights so far, not yet summed across lanes
        self.shrink = k.scratch(most)  # what the span's new peak makes of the earlier weights

    def prefetch(self, start: Value) -> None:
        """Each step of `attend` prefetches what the next one reads, and this starts them off."""
        k = self.k
        first_span = maximum(self.oldest // _SPAN * _SPAN, start)
        for position in k.range(first_span, minimum(self.end, first_span + _SPAN), TILE):
            keys = self._keys(position)
            for at in k.range(0, keys.size, CACHE_LINE // keys.dtype.itemsize):
                keys.prefetch(0, at)

    def attend(self, queries: Buffer, begin: Value, end: Value) -> None:
        """Over the keys between two positions. queries: [count, dim], already scaled.

        Afterwards a query has its `sums` and its `mass`, both relative to its peak.
        """
        k = self.k
        for query in k.range(self.count):
            self.peaks[query] = LOWEST
            self.masses[query, Lanes(0)] = 0
            maths.fill(k, self.sums.at(query), self.pages.dim, 0)
        for start in k.range(maximum(self.oldest // _SPAN * _SPAN, begin), minimum(self.end, end), _SPAN):
            k.moves(minimum(self.end - start, _SPAN) * (2 * self.pages.dim * self.pages.pool.dtype.itemsize))
            self._score(queries, start)
            self._exponentiate(start)
            self._add_values(start)

    def mass(self, query: Value) -> Value:
        return maths.lane_sum(self.masses[query, Lanes(0)])

    def _keys(self, position: Value) -> Buffer:
        """Outside the run's context it gives the nearest tile again, whose scores are then masked."""
        if self.window:
            position = maximum(position, self.oldest)
        return self.pages.keys(minimum(position, self.end - 1))

    def _score(self, queries: Buffer, start: Value) -> None:
        k = self.k
        dim = self.pages.dim
        for query, height, width in k.tiles(self.count, k.isa.accumulators, _SPAN_TILES):
            for strip in k.strips(_SPAN, width):
                tiles = [self._keys(start + lanes.start) for lanes in strip]
                sums = k.sums(height, width)
                for d in k.range(dim):
                    for keys in tiles:
                        keys.prefetch(dim + d)  # the tile's values
                    vectors = [keys[d, Lanes(0)] for keys in tiles]
                    k.add_outer(sums, (queries[query + i, d] for i in range(height)), vectors)
                for i, j in np.ndindex(height, width):
                    self.weights[query + i, strip[j]] = sums[i][j]

    def _exponentiate(self, start: Value) -> None:
        k = self.k
        span = [Lanes(at) for at in range(0, _SPAN, LANES)]
        for query in k.range(self.count):
            last = self.first + query // self.group - start  # the last key of the span that it may see
            scores = [where(k.iota() + lanes.start <= last, self.weights[query, lanes], -math.inf) for lanes in span]
            if self.window:
                expired = last - self.window
                scores = [
                    where(k.iota() + at.start > expired, x, -math.inf) for at, x in zip(span, scores, strict=True)
                ]
            before = self.peaks[query].broadcast()
            peak = maths.fold(functools.reduce(maximum, scores, before), maximum)
            shrink = maths.exp(k, before - peak)
            mass = self.masses[query, Lanes(0)] * shrink
            for lanes, vector in zip(span, scores, strict=True):
                weights = maths.exp(k, vector - peak)
                self.weights[query, lanes] = weights
                mass += weights
            self.masses[query, Lanes(0)] = mass
            self.peaks[query] = peak.lane(0)
            self.shrink[query] = shrink.lane(0)

    def _add_values(self, start: Value) -> None:
        """It reads no value outside the run's context, where the cache may hold NaN."""
        k = self.k
        dim = self.pages.dim
        end = minimum(start + _SPAN, self.end)
        for query, height, width in k.tiles(self.count, k.isa.accumulators, 4):
            for strip in k.strips(dim, width):
                sums = k.sums(height, len(strip))
                for i, j in np.ndindex(height, len(strip)):
                    sums[i][j].set(self.sums[query + i, strip[j]] * self.shrink[query + i])
                for position in k.range(maximum(start, self.oldest // TILE * TILE), end, TILE):
                    values = self.pages.values(position)
                    next_keys = self._keys(position + _SPAN).view(TILE, dim)
                    skipped = maximum(self.oldest - position, 0) if self.window else 0
                    for token in k.range(skipped, minimum(end - position, TILE)):
                        for lanes in strip:
                            next_keys.prefetch(token, lanes.start)
                        weights = (self.weights[query + i, position - start + token] for i in range(height))
                        k.add_outer(sums, weights, [values[token, lanes] for lanes in strip])
                for i, j in np.ndindex(height, len(strip)):
                    self.sums[query + i, strip[j]] = sums[i][j]
