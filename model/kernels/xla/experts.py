"""A mixture's routing, and its grouped products.

A *pair* is a row and an expert that it chose. A step sorts the pairs by expert into *tiles* of a fixed height, each of
one expert, and multiplies only the tiles that are in use. `lax.ragged_dot` would read every expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...backend import Context
from ...cache import NO_SLOT, write
from ...config import ExpertsConfig
from ...weights import matrices
from ...weights.params import Experts
from . import linear

_MOST_ROWS = 64  # of a tile


class Tiles(NamedTuple):
    experts: jax.Array  # int32 [most tiles]. Those not in use come last, and have the number of experts
    rows: jax.Array  # int32 [most tiles, height]: the row of the batch at each place
    places: jax.Array  # int32 [rows, chosen]: where each pair is, counted over all tiles


# Takes the experts, their inputs [most tiles, height, hidden] and `Tiles.experts`. Returns results of that shape.
Grouped = Callable[[Experts, jax.Array, jax.Array, Context], jax.Array]


def mixture(
    p: Experts, scores: jax.Array, x: jax.Array, context: Context, grouped: Grouped | None = None, fewest_rows: int = 1
) -> jax.Array:
    """`Backend.experts`. `grouped` is a kernel to use in place of the loop, for tiles of at least `fewest_rows`."""
    config = context.layer.experts
    assert config is not None
    x = x[: context.rows]
    chosen, shares = _route(scores, p.scales, config)
    if context.batch is None:
        return _of_sequence(p, x, chosen, shares, context)
    live = context.batch.slots != NO_SLOT
    tiles = _sort(chosen, live, config, tile_height(len(x), config, fewest_rows))
    results = (grouped or _in_a_loop)(p, x[tiles.rows], tiles.experts, context).reshape(-1, x.shape[1])
    weighted = results.at[tiles.places].get(mode="clip").astype(jnp.float32) * shares[..., None]
    return jnp.where(live[:, None], weighted.sum(1), 0)


def tile_height(rows: int, config: ExpertsConfig, fewest_rows: int) -> int:
    """A power of two with room for four times an expert's even share, so that most experts have one tile."""
    wanted = min(rows, max(4 * rows * config.chosen // config.count, 8))
    return min(1 << (max(wanted, fewest_rows) - 1).bit_length(), _MOST_ROWS)


def most_tiles(rows: int, config: ExpertsConfig, height: int) -> int:
    pairs = rows * config.chosen
    groups = min(config.count, pairs)
    return min(groups + (pairs - groups) // height, groups * -(-rows // height))


def _route(scores: jax.Array, scales: jax.Array | None, config: ExpertsConfig) -> tuple[jax.Array, jax.Array]:
    """Each row's experts and their shares, both [rows, chosen]. A score that isn't finite spoils all of its row's."""
    best, chosen = lax.top_k(scores, config.chosen)
    shares = jnp.exp(best - jax.nn.logsumexp(best if config.normalised else scores, axis=1, keepdims=True))
    if scales is not None:
        shares *= scales[chosen]
    return chosen, jnp.where(jnp.isfinite(scores).all(1, keepdims=True), shares, jnp.nan)


def _sort(chosen: jax.Array, live: jax.Array, config: ExpertsConfig, height: int) -> Tiles:
    rows = len(chosen)
    most = most_tiles(rows, config, height)
    member = (chosen[..., None] == jnp.arange(config.count)).any(1) & live[:, None]
    ranks = jnp.cumsum(member, axis=0, dtype=jnp.int32)  # from 1, among an expert's rows
    counts = -(-ranks[-1] // height)
    ends = jnp.cumsum(counts)
    places = jnp.take_along_axis((ends - counts) * height + ranks - 1, chosen, axis=1, mode="clip")
    places = jnp.where(live[:, None], places, -1)
    own_rows = jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32)[:, None], places.shape)
    sources = write(jnp.zeros(most * height, jnp.int32), places, own_rows)
    experts = (jnp.arange(most)[:, None] >= ends).sum(1, dtype=jnp.int32)
    return Tiles(experts, sources.reshape(most, height), places)


def _expert(gate_up: Any, down: Any, x: jax.Array, context: Context) -> jax.Array:
    """Returns float32."""
    gpu = context.backend.gpu
    gated = linear.gate(linear.partial_sums(x, gate_up, jnp.float32, gpu)[0], context.layer.activation)
    return linear.partial_sums(gated.astype(x.dtype), down, jnp.float32, gpu)[0]


def _in_a_loop(p: Experts, x: jax.Array, experts: jax.Array, context: Context) -> jax.Array:
    config = context.layer.experts
    assert config is not None

    def own(weight: Any, expert: jax.Array) -> Any:
        outputs = weight.shape[0] // config.count
        return matrices.rows_of(weight, expert * outputs, outputs)

    def tile(i: jax.Array, results: jax.Array) -> jax.Array:
        result = _expert(own(p.gate_up.weight, experts[i]), own(p.down.weight, experts[i]), x[i], context)
        return results.at[i].set(result)

    return lax.fori_loop(0, (experts < config.count).sum(), tile, jnp.zeros(x.shape, jnp.float32))


def _of_sequence(p: Experts, x: jax.Array, chosen: jax.Array, shares: jax.Array, context: Context) -> jax.Array:
    """With a gradient. Every expert takes every row, as the number of turns must be known."""
    config = context.layer.experts
    assert config is not None

    def by_expert(weight: Any) -> jax.Array:
        dense = matrices.dequantize(weight)
        return dense.reshape(config.count, -1, dense.shape[1])

    @jax.checkpoint
    def weighted(expert: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
        own = chosen == expert
        share = jnp.where(own, shares, 0).sum(1, keepdims=True)
        return jnp.where(own.any(1, keepdims=True), _expert(gate_up, down, x, context), 0) * share

    each = jnp.arange(config.count), by_expert(p.gate_up.weight), by_expert(p.down.weight)
    return lax.scan(lambda total, one: (total + weighted(*one), None), jnp.zeros(x.shape, jnp.float32), each)[0]
