"""A mixture's routing, and its grouped products.

A *pair* is a row and an expert that it chose. A step sorts the pairs by expert into *tiles* of a fixed height, each of
one expert, and multiplies only the tiles that are in use. `lax.ragged_dot` would read every expert.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from ...backend import Context
from ...cache import NO_SLOT, write
from ...config import ExpertsConfig
from ...weights import matrices
from ...weights.matrices import Packed, Plain, Weight
from ...weights.params import Experts, Linear
from . import linear

_MOST_ROWS = 64  # of a tile


class Tiles(NamedTuple):
    experts: jax.Array  # int32 [most tiles]. Those not in use come last, and have the number of experts
    rows: jax.Array  # int32 [most tiles, height]: the row of the batch at each place
    places: jax.Array  # int32 [rows, chosen]: where each pair is, counted over all tiles


# Takes the experts, their inputs [most tiles, height, hidden] and `Tiles.experts`. Returns results of that shape.
# The context's `adapter_places` are [most tiles, height].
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
    if context.adapter_places is not None:
        context = context.replace(adapter_places=context.adapter_places[tiles.rows])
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


def add_low_rank(
    y: jax.Array, x: jax.Array, layer: Linear, expert: jax.Array, places: jax.Array | None, count: int
) -> jax.Array:
    """y: float32 [rows, out], the product of x with one expert's matrix. Adds that of each row's adapter."""
    if layer.low_rank is None or places is None:
        return y
    own = jax.tree.map(lambda array: array.reshape(-1, count, *array.shape[1:])[:, expert], layer.low_rank)
    return linear.add_low_rank(y, x, own, places)


def _expert(
    p: Experts, expert: jax.Array, weights: Sequence[Plain], x: jax.Array, places: jax.Array | None, context: Context
) -> jax.Array:
    """`weights` are its own two matrices. Returns float32."""
    config = context.layer.experts
    assert config is not None

    def project(x: jax.Array, layer: Linear, weight: Plain) -> jax.Array:
        y = linear.partial_sums(x, weight, jnp.float32, context.backend.gpu)[0]
        return add_low_rank(y, x, layer, expert, places, config.count)

    gated = linear.gate(project(x, p.gate_up, weights[0]), context.layer.activation)
    return project(gated.astype(x.dtype), p.down, weights[1])


def _rows_of(layer: Linear, expert: jax.Array, count: int) -> Plain:
    outputs = layer.weight.shape[0] // count
    return matrices.rows_of(cast(Plain, layer.weight), expert * outputs, outputs)


def _in_a_loop(p: Experts, x: jax.Array, experts: jax.Array, context: Context) -> jax.Array:
    config = context.layer.experts
    assert config is not None

    def tile(i: jax.Array, results: jax.Array) -> jax.Array:
        weights = [_rows_of(layer, experts[i], config.count) for layer in (p.gate_up, p.down)]
        places = None if context.adapter_places is None else context.adapter_places[i]
        return results.at[i].set(_expert(p, experts[i], weights, x[i], places, context))

    return lax.fori_loop(0, (experts < config.count).sum(), tile, jnp.zeros(x.shape, jnp.float32))


def _of_sequence(p: Experts, x: jax.Array, chosen: jax.Array, shares: jax.Array, context: Context) -> jax.Array:
    """With a gradient. Every expert takes every row, as the number of turns must be known."""
    config = context.layer.experts
    assert config is not None
    layers = p.gate_up, p.down

    def by_expert(weight: Weight) -> jax.Array | None:
        """The scan cuts up a dense matrix, so that each turn has only its own part of the gradient."""
        return (
            None if isinstance(weight, Packed) else cast(jax.Array, weight).reshape(config.count, -1, weight.shape[1])
        )

    @jax.checkpoint
    def weighted(expert: jax.Array, dense: list[jax.Array | None]) -> jax.Array:
        own = chosen == expert
        share = jnp.where(own, shares, 0).sum(1, keepdims=True)
        weights = [
            _rows_of(layer, expert, config.count) if cut is None else cut
            for layer, cut in zip(layers, dense, strict=True)
        ]
        result = _expert(p, expert, weights, x, context.adapter_places, context)
        return jnp.where(own.any(1, keepdims=True), result, 0) * share

    each = jnp.arange(config.count), [by_expert(layer.weight) for layer in layers]
    return lax.scan(lambda total, one: (total + weighted(*one), None), jnp.zeros(x.shape, jnp.float32), each)[0]
