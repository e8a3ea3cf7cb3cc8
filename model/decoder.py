"""The one decoder that runs every family, as pure functions of parameters, cache and batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from . import parallel, rope
from .cache import NO_SLOT, Batch, Cache, RecurrentState, write
from .config import ModelConfig
from .kernels import XLA, Kernels, attention, deltanet
from .kernels.linear import matmul
from .params import Attention, DeltaNet, Layer, Linear, Params

Pool = jax.Array | RecurrentState | None  # None when the rows are one whole sequence, and nothing is cached


class Probe(struct.PyTreeNode):
    """What a step does to the residual stream after each layer: it steers some slots' rows, then records all rows."""

    data: Any
    steered: jax.Array  # bool [slots]
    function: Callable[[jax.Array, int, Any], jax.Array] | None = struct.field(pytree_node=False)
    layers: tuple[int, ...] = struct.field(pytree_node=False)  # those to record, in order


class Context(struct.PyTreeNode):
    """What the layers of a step share."""

    batch: Batch | None
    table: jax.Array | None
    rotation: tuple[jax.Array, jax.Array]
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)

    @staticmethod
    def of_sequence(config: ModelConfig, length: int, kernels: Kernels, block_size: int) -> "Context":
        return Context(None, None, rope.rotation(config.attention, jnp.arange(length)), config, kernels, block_size)


def step(
    params: Params, cache: Cache, batch: Batch, kernels: Kernels = XLA, probe: Probe | None = None
) -> tuple[Cache, jax.Array, list[jax.Array]]:
    """Runs decoding rows, and the prompt tokens of `batch.blocks` beside them.

    Returns the cache, the final states [rows, hidden], and the residual stream [rows, hidden] of each probed layer.
    """
    config = params.config
    table = write(cache.page_table, (batch.slots, batch.positions // cache.block_size), batch.pages)
    context = Context(batch, table, rope.rotation(config.attention, batch.positions), config, kernels, cache.block_size)
    x = _embed(params, batch.tokens, kernels)
    pools, recorded = [], []
    for index, (weights, pool) in enumerate(zip(params.layers, cache.layers, strict=True)):
        pool, x = layer(weights, pool, x, context)
        pools.append(pool)
        if probe and probe.function:
            changed = jax.vmap(lambda row: probe.function(row, index, probe.data))(x)  # type: ignore[misc]  # noqa: B023
            x = jnp.where(probe.steered[batch.slots, None], changed.astype(x.dtype), x)
        if probe and index in probe.layers:
            recorded.append(x)
    hidden = rms_norm(x, params.norm, config).astype(params.dtype)
    return cache.replace(layers=tuple(pools), page_table=table), hidden, recorded


def forward(params: Params, tokens: jax.Array, kernels: Kernels, block_size: int, remat: bool) -> jax.Array:
    """tokens: [rows], one whole sequence. Returns the final states [rows, hidden]."""
    context = Context.of_sequence(params.config, len(tokens), kernels, block_size)
    x = _embed(params, tokens, kernels)
    for weights in params.layers:
        _, x = (jax.checkpoint(layer) if remat else layer)(weights, None, x, context)
    return rms_norm(x, params.norm, params.config).astype(params.dtype)


def logits(params: Params, hidden: jax.Array, kernels: Kernels = XLA) -> jax.Array:
    """hidden: [rows, hidden]. Returns float32 [rows, vocab]."""
    with jax.named_scope("head"):
        scores = matmul(hidden, params.embedding if params.head is None else params.head, kernels)
        return jax.lax.all_gather(scores, parallel.AXIS, axis=1, tiled=True) if kernels.split else scores


def _embed(params: Params, tokens: jax.Array, kernels: Kernels) -> jax.Array:
    """The residual stream starts, and stays, in float32."""
    if not kernels.split:
        return params.embedding[tokens].astype(jnp.float32)
    own = tokens - jax.lax.axis_index(parallel.AXIS) * len(params.embedding)
    rows = params.embedding.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jax.lax.psum(rows.astype(jnp.float32), parallel.AXIS)


def rms_norm(x: jax.Array, weight: jax.Array, config: ModelConfig) -> jax.Array:
    return _unit_rms(x, config.norm_eps) * (weight + config.norm_offset)


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def linear(x: jax.Array, layer: Linear, kernels: Kernels, *, merge: bool = False) -> jax.Array:
    """x: [rows, in], rounded here to the weights' dtype. Returns [rows, out] in that dtype.

    `merge` marks a projection whose inputs are split among devices.
    """
    if layer.tap:
        layer.tap(x)
    y = matmul(x.astype(layer.weight.dtype), layer.weight, kernels)
    y = jax.lax.psum(y, parallel.AXIS) if merge and kernels.split else y
    return (y if layer.bias is None else y + layer.bias).astype(layer.weight.dtype)


@jax.jit  # so that each kind of layer is traced and lowered once. XLA then inlines the calls
def layer(weights: Layer, pool: Pool, x: jax.Array, context: Context) -> tuple[Any, jax.Array]:
    """x: float32 [rows, hidden], the residual stream."""
    config, kernels = context.config, context.kernels
    mixer: Any = _attention if isinstance(weights.mixer, Attention) else _deltanet
    pool, mixed = mixer(weights.mixer, pool, rms_norm(x, weights.mixer_norm, config), context)
    x += mixed
    with jax.named_scope("mlp"):
        gate_up = linear(rms_norm(x, weights.mlp_norm, config), weights.gate_up, kernels)
        gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
        return pool, x + linear(jax.nn.silu(gate) * up, weights.down, kernels, merge=True)


@jax.named_scope("attention")
def _attention(p: Attention, pool: jax.Array | None, x: jax.Array, context: Context) -> tuple[Pool, jax.Array]:
    config, kernels, batch = context.config, context.kernels, context.batch
    a, rows = config.attention, len(x)
    q, k, v = jnp.split(linear(x, p.qkv, kernels), [a.query_width, a.query_width + a.kv_width], axis=-1)
    q, gate = jnp.split(q.reshape(rows, a.heads, -1), [a.head_dim], axis=-1)
    k, v = k.reshape(rows, a.kv_heads, -1), v.reshape(rows, a.kv_heads, -1)
    if p.q_norm is not None and p.k_norm is not None:
        q, k = rms_norm(q, p.q_norm, config), rms_norm(k, p.k_norm, config)
    q, k = (rope.rotate(heads, *context.rotation).astype(v.dtype) for heads in (q, k))

    if pool is None or batch is None or context.table is None:
        out = attention.attend_sequence(q, k, v)
    else:
        pages = jnp.where(batch.slots == NO_SLOT, -1, batch.pages)
        pool = write(pool, (pages, batch.positions % pool.shape[1]), jnp.stack([k, v], axis=1))
        out = attention.attend(q, pool, context.table, batch, kernels)
    if a.gated:
        out *= jax.nn.sigmoid(gate.astype(jnp.float32))
    return pool, linear(out.reshape(rows, -1), p.out, kernels, merge=True)


@jax.named_scope("deltanet")
def _deltanet(p: DeltaNet, pool: RecurrentState | None, x: jax.Array, context: Context) -> tuple[Pool, jax.Array]:
    d, kernels = context.config.deltanet, context.kernels
    assert d is not None
    qkv, z = jnp.split(linear(x, p.qkvz, kernels), [d.conv_width], axis=-1)
    b, a = jnp.split(matmul(x.astype(qkv.dtype), p.gates.weight, kernels), 2, axis=-1)
    inputs = qkv, -jnp.exp(p.a_log) * jax.nn.softplus(a + p.dt_bias), jax.nn.sigmoid(b), p.conv[:, 0].T
    if pool is None or context.batch is None:
        out = deltanet.mix_sequence(*inputs, d, context.block_size)
    else:
        pool, out = deltanet.mix(pool, *inputs, context.batch, d, kernels, context.block_size)
    out = _unit_rms(out, context.config.norm_eps) * p.norm * jax.nn.silu(z.astype(jnp.float32)).reshape(out.shape)
    return pool, linear(out.reshape(len(x), -1), p.out, kernels, merge=True)
