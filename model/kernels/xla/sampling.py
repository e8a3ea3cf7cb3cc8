"""Draws tokens, with top-k, top-p and min-p applied exactly and without sorting the vocabulary.

A score's *gap* is that score less its row's best. Each rule keeps the gaps from some floor up. That floor is nearly
always among the few best. For a row where it is not, bisection over the whole vocabulary finds it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

from ...backend import Drawing

CANDIDATES = 64
_RUN = 64


class _Cut(NamedTuple):
    """Where each row is truncated."""

    floor: jax.Array  # [rows]: the lowest gap that is kept
    best: jax.Array  # [rows, CANDIDATES] of gaps, best first
    ids: jax.Array  # of those

    @staticmethod
    def nowhere(rows: int) -> "_Cut":
        shape = rows, CANDIDATES
        return _Cut(jnp.full(rows, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    def keeps_only_candidates(self) -> jax.Array:
        return self.best[:, -1] < self.floor

    def apply(self, gaps: jax.Array) -> jax.Array:
        return jnp.where(gaps >= self.floor[:, None], gaps, -jnp.inf)


def draw(scores: jax.Array, best: jax.Array, drawing: Drawing, unroll: bool) -> tuple[jax.Array, jax.Array]:
    """`Backend.draw`. Without `unroll` it has a loop, which keeps the conditionals round it out of a CUDA graph."""
    rows, vocab = scores.shape
    random = drawing.temperature > 0
    temperature = jnp.where(random, drawing.temperature, 1)[:, None]
    peak = jnp.take_along_axis(scores, best[:, None], axis=-1)
    truncated = random & ((drawing.top_k > 0) | (drawing.top_p < 1) | (drawing.min_p > 0))
    cut = lax.cond(
        truncated.any(), lambda: _find_cut(scores, peak, temperature, drawing, unroll), lambda: _Cut.nowhere(rows)
    )

    # A token's noise depends on its id, so both ways draw the same token.
    def among_candidates() -> jax.Array:
        noisy = cut.apply(cut.best) / temperature + gumbel(drawing.key, drawing.position, cut.ids)
        return jnp.where(noisy == noisy.max(-1, keepdims=True), cut.ids, vocab - 1).min(-1)

    def among_all() -> jax.Array:
        ids = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        noisy = cut.apply(scores - peak) / temperature + gumbel(drawing.key, drawing.position, ids)
        return noisy.argmax(-1).astype(jnp.int32)

    drawn = lax.cond((random & ~cut.keeps_only_candidates()).any(), among_all, among_candidates)
    return jnp.where(random, drawn, best), cut.floor


def gumbel(keys: jax.Array, positions: jax.Array, ids: jax.Array) -> jax.Array:
    """ids: [rows, n]. Each row's noise at those ids, without that of the others."""

    def hashed(key: Sequence[jax.Array], counter: jax.Array) -> Sequence[jax.Array]:
        counter = counter.astype(jnp.uint32)
        return threefry2x32_p.bind(*jnp.broadcast_arrays(*key, jnp.uint32(0), counter))

    key = hashed((keys[:, :1], keys[:, 1:]), positions[:, None])
    first, second = hashed(key, ids)
    one_to_two = lax.bitcast_convert_type((first ^ second) >> 9 | 0x3F800000, jnp.float32)  # a random mantissa
    uniform = jnp.maximum(one_to_two - 1, jnp.finfo(jnp.float32).tiny)
    return -jnp.log(-jnp.log(uniform))


def top_tokens(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """scores: [rows, vocab]. The k best of each row, best first, and their ids. Past the vocabulary they are -inf."""
    rows, vocab = scores.shape
    if k > CANDIDATES and k * _RUN >= vocab:  # every run would be among them
        return lax.top_k(scores, k)
    runs = max(-(-vocab // _RUN), k)
    by_run = jnp.pad(scores, ((0, 0), (0, runs * _RUN - vocab)), constant_values=-jnp.inf).reshape(rows, runs, _RUN)
    # The k best scores lie in the k runs with the best maxima.
    best_runs = jnp.sort(lax.top_k(by_run.max(-1), k)[1])
    values, places = lax.top_k(jnp.take_along_axis(by_run, best_runs[..., None], axis=1).reshape(rows, -1), k)
    return values, jnp.take_along_axis(best_runs, places // _RUN, axis=1) * _RUN + places % _RUN


def _find_cut(scores: jax.Array, peak: jax.Array, temperature: jax.Array, drawing: Drawing, unroll: bool) -> _Cut:
    """peak, temperature: [rows, 1]. The whole vocabulary's gaps are worked out only where they are needed."""
    top_k = drawing.top_k
    best, ids = top_tokens(scores, CANDIDATES)
    best -= peak

    def widen(rows: jax.Array, found: jax.Array, search: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Replaces `found` in the rows for which the candidates are not enough."""
        needed = (rows & (drawing.temperature > 0)).any()
        return lax.cond(needed, lambda: jnp.where(rows, search(scores - peak), found), lambda: found)

    kth = jnp.take_along_axis(best, jnp.clip(top_k, 1, CANDIDATES)[:, None] - 1, axis=1)[:, 0]
    kth = jnp.where(top_k > 0, kth, -jnp.inf)
    kth = widen(top_k > CANDIDATES, kth, lambda gaps: _bisect(gaps, jnp.float32(1), top_k, unroll))
    cut = _Cut(jnp.maximum(kth, jnp.log(drawing.min_p) * temperature[:, 0]), best, ids)

    def mass(gaps: jax.Array) -> jax.Array:
        return jnp.exp(cut.apply(gaps) / temperature)

    nucleus = drawing.top_p < 1
    running = jnp.cumsum(mass(best), axis=-1)
    total = widen(nucleus & ~cut.keeps_only_candidates(), running[:, -1], lambda gaps: mass(gaps).sum(-1))
    target = drawing.top_p * total
    reached = running >= target[:, None]
    edge = jnp.where(reached & nucleus[:, None], best, -jnp.inf).max(-1)
    edge = widen(nucleus & ~reached.any(-1), edge, lambda gaps: _bisect(gaps, mass(gaps), target, unroll))
    return _Cut(jnp.maximum(cut.floor, edge), best, ids)


def _bisect(gaps: jax.Array, weights: jax.Array, target: jax.Array, unroll: bool) -> jax.Array:
    """The highest floor at which the weights of the gaps that reach it sum to `target`."""
    # Gaps are at most 0, so their depths below 0 are ordered as the depths' bit patterns are.
    depths = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def settle_bit(i: jax.Array, depth: jax.Array) -> jax.Array:
        trial = depth | jnp.int32(1) << jnp.int32(30 - i)
        above = jnp.where(depths < trial[:, None], weights, 0).sum(-1)
        return jnp.where(above < target, trial, depth)

    depth = lax.fori_loop(0, 31, settle_bit, jnp.zeros(len(gaps), jnp.int32), unroll=unroll)
    infinity = 0x7F800000
    return -lax.bitcast_convert_type(jnp.minimum(depth, infinity), jnp.float32)
