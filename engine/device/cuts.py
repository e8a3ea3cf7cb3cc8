"""Top-k, top-p and min-p, exactly and without sorting the vocabulary.

Each keeps the scores from some threshold up, and so keeps ties together. The threshold is nearly always among the
few best scores. For a row where it is not, bisection over the whole vocabulary finds it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...model.backend import Backend

CANDIDATES = 64
_RUN = 64


class Cut(NamedTuple):
    """Where each row is truncated. Scores are after the temperature, with a maximum of 0."""

    threshold: jax.Array  # [rows]: the lowest score that is kept
    best: jax.Array  # [rows, CANDIDATES], best first
    ids: jax.Array  # of those

    @staticmethod
    def nowhere(rows: int) -> "Cut":
        shape = rows, CANDIDATES
        return Cut(jnp.full(rows, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    def keeps_only_candidates(self) -> jax.Array:
        return self.best[:, -1] < self.threshold

    def apply(self, scores: jax.Array) -> jax.Array:
        return jnp.where(scores >= self.threshold[:, None], scores, -jnp.inf)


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


def find_cut(
    scores: jax.Array,
    scale: Callable[[jax.Array], jax.Array],
    live: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    min_p: jax.Array,
    backend: Backend,
) -> Cut:
    """scores: [rows, vocab]. The other arrays: [rows].

    `scale` keeps the order of a row's scores, and makes its maximum 0. It meets the whole vocabulary only where needed.
    """
    best, ids = top_tokens(scores, CANDIDATES)
    best = scale(best)

    def widen(rows: jax.Array, found: jax.Array, search: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Replaces `found` in the rows for which the candidates are not enough."""
        return lax.cond((rows & live).any(), lambda: jnp.where(rows, search(scale(scores)), found), lambda: found)

    kth = jnp.take_along_axis(best, jnp.clip(top_k, 1, CANDIDATES)[:, None] - 1, axis=1)[:, 0]
    kth = jnp.where(top_k > 0, kth, -jnp.inf)
    kth = widen(top_k > CANDIDATES, kth, lambda scaled: _bisect(scaled, jnp.float32(1), top_k, backend))
    floor = Cut(jnp.maximum(kth, jnp.log(min_p)), best, ids)

    def mass(scaled: jax.Array) -> jax.Array:
        return jnp.exp(floor.apply(scaled))

    nucleus = top_p < 1
    running = backend.cumsum(mass(best))
    total = widen(nucleus & ~floor.keeps_only_candidates(), running[:, -1], lambda scaled: backend.sum(mass(scaled)))
    target = top_p * total
    reached = running >= target[:, None]
    edge = jnp.where(reached & nucleus[:, None], best, -jnp.inf).max(-1)
    edge = widen(nucleus & ~reached.any(-1), edge, lambda scaled: _bisect(scaled, mass(scaled), target, backend))
    return Cut(jnp.maximum(floor.threshold, edge), best, ids)


def _bisect(scores: jax.Array, weights: jax.Array, target: jax.Array, backend: Backend) -> jax.Array:
    """The highest threshold at which the weights of the scores that reach it sum to `target`."""
    # Scores are at most 0, so their depths below 0 are ordered as the depths' bit patterns are.
    depths = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def settle_bit(i: jax.Array, depth: jax.Array) -> jax.Array:
        trial = depth | jnp.int32(1) << jnp.int32(30 - i)
        above = backend.sum(jnp.where(depths < trial[:, None], weights, 0))
        return jnp.where(above < target, trial, depth)

    # A loop would keep the conditionals round it out of a CUDA graph.
    depth = lax.fori_loop(0, 31, settle_bit, jnp.zeros(len(scores), jnp.int32), unroll=backend.loops == "fixed")
    infinity = 0x7F800000
    return -lax.bitcast_convert_type(jnp.minimum(depth, infinity), jnp.float32)
