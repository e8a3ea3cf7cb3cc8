"""The one decoder that runs every family, as pure functions of parameters, cache and batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from .cache import Batch, Cache, RecurrentState, write
from .context import Context
from .kernels import XLA, Kernels
from .kernels.xla import attention, deltanet, linear
from .kernels.xla.norm import add_norm, rms_norm
from .weights import parallel
from .weights.params import Attention, Layer, Linear, Params

Pool = jax.Array | RecurrentState | None  # None when the rows are one whole sequence, and nothing is cached
_MIXERS: dict[str, Any] = {"attention": attention.mix, "deltanet": deltanet.mix}


class Probe(struct.PyTreeNode):
    """What a step does to the residual stream after each layer: it steers some slots' rows, then records all rows."""

    data: Any
    steered: jax.Array  # bool [slots]
    function: Callable[[jax.Array, int, Any], jax.Array] | None = struct.field(pytree_node=False)
    layers: tuple[int, ...] = struct.field(pytree_node=False)  # those to record, in order


def step(
    params: Params, cache: Cache, batch: Batch, kernels: Kernels = XLA, probe: Probe | None = None
) -> tuple[Cache, jax.Array, list[jax.Array]]:
    """Runs decoding rows, and the prompt tokens of `batch.blocks` beside them.

    Returns the cache, the final states [rows, hidden], and the residual stream [rows, hidden] of each probed layer.
    """
    config = params.config
    table = write(cache.page_table, (batch.slots, batch.positions // cache.block_size), batch.pages)
    context = Context.of_batch(config, batch, table, kernels, cache.block_size)
    norms = [*(weights.mixer_norm for weights in params.layers), params.norm]
    x, normed = add_norm(_embed(params, batch.tokens, kernels), None, norms[0], params.dtype, config, kernels)
    pools, recorded = [], []
    for index, (weights, pool, norm) in enumerate(zip(params.layers, cache.layers, norms[1:], strict=True)):
        pool, x, normed = _jitted_layer(weights, pool, x, normed, norm, context)
        pools.append(pool)
        if probe and probe.function:
            changed = jax.vmap(lambda row: probe.function(row, index, probe.data))(x)  # type: ignore[misc]  # noqa: B023
            x = jnp.where(probe.steered[batch.slots, None], changed.astype(x.dtype), x)
            x, normed = add_norm(x, None, norm, params.dtype, config, kernels)
        if probe and index in probe.layers:
            recorded.append(x)
    return cache.replace(layers=tuple(pools), page_table=table), normed[: len(x)], recorded


def forward(params: Params, tokens: jax.Array, kernels: Kernels, block_size: int, remat: bool) -> jax.Array:
    """tokens: [rows], one whole sequence. Returns the final states [rows, hidden]."""
    context = Context.of_sequence(params.config, len(tokens), kernels, block_size)
    x = _embed(params, tokens, kernels)
    for weights in params.layers:
        x = (jax.checkpoint(layer) if remat else layer)(weights, x, context)
    return rms_norm(x, params.norm, params.config).astype(params.dtype)


def logits(params: Params, hidden: jax.Array, kernels: Kernels = XLA) -> jax.Array:
    """hidden: [rows, hidden]. Returns float32 [rows, vocab]."""
    with jax.named_scope("head"):
        scores = linear.matmul(hidden, params.embedding if params.head is None else params.head, kernels)
        return jax.lax.all_gather(scores, parallel.AXIS, axis=1, tiled=True) if kernels.split else scores


def _embed(params: Params, tokens: jax.Array, kernels: Kernels) -> jax.Array:
    """The residual stream starts, and stays, in float32."""
    if not kernels.split:
        return params.embedding[tokens].astype(jnp.float32)
    own = tokens - jax.lax.axis_index(parallel.AXIS) * len(params.embedding)
    rows = params.embedding.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jax.lax.psum(rows.astype(jnp.float32), parallel.AXIS)


@jax.jit
def layer(weights: Layer, x: jax.Array, context: Context) -> jax.Array:
    """One layer over a whole sequence. x: float32 [rows, hidden], the residual stream."""
    normed = rms_norm(x, weights.mixer_norm, context.config).astype(weights.down.weight.dtype)
    return _layer(weights, None, x, normed, weights.mixer_norm, context)[1]


def _layer(
    weights: Layer, pool: Pool, x: jax.Array, normed: jax.Array, next_norm: jax.Array, context: Context
) -> tuple[Any, jax.Array, jax.Array]:
    """Takes the residual stream with its norm, and returns it with the norm that the next layer begins with."""
    config, kernels, mixer, dtype = context.config, context.kernels, weights.mixer, normed.dtype
    if isinstance(mixer, Attention):
        name, first = "attention", mixer.qkv
    else:
        name, first = "deltanet", mixer.qkvz
    with jax.named_scope(name):
        pool, mixed = _MIXERS[name](mixer, pool, _project(normed, first, kernels), normed, context)
        parts = _project(mixed, mixer.out, kernels, merge=True)
        x, normed = add_norm(x, parts, weights.mlp_norm, dtype, config, kernels)
    with jax.named_scope("mlp"):
        if weights.gate_up.bias is None:
            gated = linear.swiglu(_input_of(weights.gate_up, normed), weights.gate_up.weight, kernels)
        else:
            gated = linear.gate(linear.total(_project(normed, weights.gate_up, kernels), len(x)))
        parts = _project(gated, weights.down, kernels, merge=True)
        return pool, *add_norm(x, parts, next_norm, dtype, config, kernels)


_jitted_layer = jax.jit(_layer)  # so that each kind of layer is traced and lowered once. XLA then inlines the calls


def _project(x: jax.Array, layer: Linear, kernels: Kernels, *, merge: bool = False) -> jax.Array:
    """Returns parts. `merge` marks a projection whose inputs are split among devices."""
    x, merge = _input_of(layer, x), merge and kernels.split
    if layer.bias is None and not merge:
        return linear.partial_sums(x, layer.weight, kernels)
    y = linear.matmul(x, layer.weight, kernels)
    y = jax.lax.psum(y, parallel.AXIS) if merge else y
    return (y if layer.bias is None else y + layer.bias).astype(x.dtype)[None]


def _input_of(layer: Linear, x: jax.Array) -> jax.Array:
    if layer.tap:
        layer.tap(x)
    return x.astype(layer.weight.dtype)
