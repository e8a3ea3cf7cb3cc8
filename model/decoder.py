"""The one decoder that runs every family, as pure functions of parameters, cache and batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from .backend import Backend
from .cache import Batch, Cache, RecurrentState, write
from .context import Context
from .layers.attention import attention
from .layers.deltanet import deltanet
from .layers.linear import matmul
from .layers.mlp import mlp
from .layers.norm import add_norm
from .weights import parallel
from .weights.params import Attention, DeltaNet, Layer, Params

Pool = jax.Array | RecurrentState | None  # None when the rows are one whole sequence, and nothing is cached
_MIXERS: dict[type, Any] = {Attention: attention, DeltaNet: deltanet}


class Probe(struct.PyTreeNode):
    """What a step does to the residual stream after each layer: it steers some slots' rows, then records all rows."""

    data: Any
    steered: jax.Array  # bool [slots]
    function: Callable[[jax.Array, int, Any], jax.Array] | None = struct.field(pytree_node=False)
    layers: tuple[int, ...] = struct.field(pytree_node=False)  # those to record, in order


def step(
    params: Params, cache: Cache, batch: Batch, backend: Backend, probe: Probe | None = None
) -> tuple[Cache, jax.Array, list[jax.Array]]:
    """Runs decoding rows, and the prompt tokens of `batch.blocks` beside them.

    Returns the cache, the final states [rows, hidden], and the residual stream [rows, hidden] of each probed layer.
    """
    table = write(cache.page_table, (batch.slots, batch.positions // cache.block_size), batch.pages)
    context = Context.of_batch(params.config, batch, table, backend, cache.block_size)
    norms = [*(weights.mixer_norm for weights in params.layers), params.norm]
    x, normed = add_norm(_embed(params, batch.tokens, backend), None, norms[0], params.dtype, context)
    pools, recorded = [], []
    for index, (weights, pool, norm) in enumerate(zip(params.layers, cache.layers, norms[1:], strict=True)):
        pool, x, normed = _jitted_layer(weights, pool, x, normed, norm, context)
        pools.append(pool)
        if probe and probe.function:
            changed = jax.vmap(lambda row: probe.function(row, index, probe.data))(x)  # type: ignore[misc]  # noqa: B023
            x = jnp.where(probe.steered[batch.slots, None], changed.astype(x.dtype), x)
            x, normed = add_norm(x, None, norm, params.dtype, context)
        if probe and index in probe.layers:
            recorded.append(x)
    return cache.replace(layers=tuple(pools), page_table=table), normed[: len(x)], recorded


def forward(params: Params, tokens: jax.Array, backend: Backend, block_size: int, remat: bool) -> jax.Array:
    """tokens: [rows], one whole sequence. Returns the final states [rows, hidden]."""
    context = Context.of_sequence(params.config, len(tokens), backend, block_size)
    x = _embed(params, tokens, backend)
    for weights in params.layers:
        x = (jax.checkpoint(layer) if remat else layer)(weights, x, context)
    return add_norm(x, None, params.norm, params.dtype, context)[1]


@jax.named_scope("head")
def logits(params: Params, hidden: jax.Array, backend: Backend, live: jax.Array | None = None) -> jax.Array:
    """hidden: [rows, hidden]. Returns float32 [rows, vocab]."""
    scores = matmul(hidden, params.embedding if params.head is None else params.head, backend, live)
    return jax.lax.all_gather(scores, parallel.AXIS, axis=1, tiled=True) if backend.split else scores


def _embed(params: Params, tokens: jax.Array, backend: Backend) -> jax.Array:
    if not backend.split:
        return backend.embed(params.embedding, tokens)
    own = tokens - jax.lax.axis_index(parallel.AXIS) * params.embedding.shape[0]
    return jax.lax.psum(backend.embed(params.embedding, own), parallel.AXIS)


@jax.jit
def layer(weights: Layer, x: jax.Array, context: Context) -> jax.Array:
    """One layer over a whole sequence. x: float32 [rows, hidden], the residual stream."""
    _, normed = add_norm(x, None, weights.mixer_norm, weights.down.weight.dtype, context)
    return _layer(weights, None, x, normed, weights.mixer_norm, context)[1]


def _layer(
    weights: Layer, pool: Pool, x: jax.Array, normed: jax.Array, next_norm: jax.Array, context: Context
) -> tuple[Any, jax.Array, jax.Array]:
    """Takes the residual stream with its norm, and returns it with the norm that the next layer begins with."""
    dtype = normed.dtype
    pool, parts = _MIXERS[type(weights.mixer)](weights.mixer, pool, normed, context)
    x, normed = add_norm(x, parts, weights.mlp_norm, dtype, context)
    parts = mlp(weights.gate_up, weights.down, normed, context)
    x, normed = add_norm(x, parts, next_norm, dtype, context)
    return pool, x, normed


_jitted_layer = jax.jit(_layer)  # so that each kind of layer is traced and lowered once. XLA then inlines the calls
