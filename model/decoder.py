"""The one decoder that runs every family, as pure functions of parameters, cache and batch."""

import functools

import jax
import jax.numpy as jnp

from . import rope
from .cache import NO_SLOT, Batch, Cache, RecurrentState, write
from .config import ModelConfig
from .kernels import XLA, Kernels, attention, deltanet
from .kernels.linear import matmul
from .params import Attention, DeltaNet, Layer, Linear, Params


def prefill(params: Params, cache: Cache, batch: Batch, kernels: Kernels = XLA) -> tuple[Cache, jax.Array]:
    """Runs prompt tokens, and any decoding rows beside them. Returns the cache and the final states [rows, hidden]."""
    config = params.config
    table = write(cache.page_table, (batch.slots, batch.positions // cache.block_size), batch.pages)
    rotation = rope.rotation(config.attention, batch.positions)
    x = params.embedding[batch.tokens].astype(jnp.float32)  # the residual stream stays in float32
    pools = []
    for layer, pool in zip(params.layers, cache.layers, strict=True):
        pool, x = _layer(layer, pool, x, batch, table, rotation, config, kernels, cache.block_size)
        pools.append(pool)
    hidden = rms_norm(x, params.norm, config).astype(params.embedding.dtype)
    return cache.replace(layers=tuple(pools), page_table=table), hidden


def decode(params: Params, cache: Cache, batch: Batch, kernels: Kernels = XLA) -> tuple[Cache, jax.Array]:
    """Runs one token for each row: the same pass as `prefill`, compiled without the code for prompts."""
    return prefill(params, cache, batch.replace(blocks=None), kernels)


def logits(params: Params, hidden: jax.Array, kernels: Kernels = XLA) -> jax.Array:
    """hidden: [rows, hidden]. Returns float32 [rows, vocab]."""
    with jax.named_scope("head"):
        return matmul(hidden, params.embedding if params.head is None else params.head, kernels)


def rms_norm(x: jax.Array, weight: jax.Array, config: ModelConfig) -> jax.Array:
    return _unit_rms(x, config.norm_eps) * (weight + config.norm_offset)


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def linear(x: jax.Array, layer: Linear, kernels: Kernels) -> jax.Array:
    """x: [rows, in], rounded here to the weights' dtype. Returns [rows, out] in that dtype."""
    y = matmul(x.astype(layer.weight.dtype), layer.weight, kernels)
    return (y if layer.bias is None else y + layer.bias).astype(layer.weight.dtype)


# Under its own jit, each kind of layer is traced and lowered once. XLA then inlines the calls.
@functools.partial(jax.jit, static_argnames=("config", "kernels", "block_size"))
def _layer(
    layer: Layer,
    pool: jax.Array | RecurrentState,
    x: jax.Array,
    batch: Batch,
    table: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    config: ModelConfig,
    kernels: Kernels,
    block_size: int,
) -> tuple[jax.Array | RecurrentState, jax.Array]:
    normed = rms_norm(x, layer.mixer_norm, config)
    if isinstance(layer.mixer, Attention):
        assert not isinstance(pool, RecurrentState)
        pool, mixed = _attention(layer.mixer, pool, normed, batch, table, rotation, config, kernels)
    else:
        assert isinstance(pool, RecurrentState)
        pool, mixed = _deltanet(layer.mixer, pool, normed, batch, config, kernels, block_size)
    x += mixed
    with jax.named_scope("mlp"):
        gate_up = linear(rms_norm(x, layer.mlp_norm, config), layer.gate_up, kernels)
        gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
        return pool, x + linear(jax.nn.silu(gate) * up, layer.down, kernels)


@jax.named_scope("attention")
def _attention(
    p: Attention,
    pool: jax.Array,
    x: jax.Array,
    batch: Batch,
    table: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    config: ModelConfig,
    kernels: Kernels,
) -> tuple[jax.Array, jax.Array]:
    a, rows = config.attention, len(x)
    q, k, v = jnp.split(linear(x, p.qkv, kernels), [a.query_width, a.query_width + a.kv_width], axis=-1)
    q, gate = jnp.split(q.reshape(rows, a.heads, -1), [a.head_dim], axis=-1)
    k, v = k.reshape(rows, a.kv_heads, -1), v.reshape(rows, a.kv_heads, -1)
    if p.q_norm is not None and p.k_norm is not None:
        q, k = rms_norm(q, p.q_norm, config), rms_norm(k, p.k_norm, config)
    q, k = rope.rotate(q, *rotation).astype(v.dtype), rope.rotate(k, *rotation).astype(v.dtype)

    pages = jnp.where(batch.slots == NO_SLOT, -1, batch.pages)
    pool = write(pool, (pages, batch.positions % pool.shape[1]), jnp.stack([k, v], axis=1))
    out = attention.attend(q, pool, table, batch, kernels)
    if a.gated:
        out *= jax.nn.sigmoid(gate.astype(jnp.float32))
    return pool, linear(out.reshape(rows, -1), p.out, kernels)


@jax.named_scope("deltanet")
def _deltanet(
    p: DeltaNet,
    pool: RecurrentState,
    x: jax.Array,
    batch: Batch,
    config: ModelConfig,
    kernels: Kernels,
    block_size: int,
) -> tuple[RecurrentState, jax.Array]:
    d = config.deltanet
    assert d is not None
    qkv, z = jnp.split(linear(x, p.qkvz, kernels), [d.conv_width], axis=-1)
    b, a = jnp.split(matmul(x.astype(qkv.dtype), p.gates.weight, kernels), 2, axis=-1)
    log_decay = -jnp.exp(p.a_log) * jax.nn.softplus(a + p.dt_bias)
    pool, out = deltanet.mix(pool, qkv, log_decay, jax.nn.sigmoid(b), p.conv[:, 0].T, batch, d, kernels, block_size)
    out = _unit_rms(out, config.norm_eps) * p.norm * jax.nn.silu(z.astype(jnp.float32)).reshape(out.shape)
    return pool, linear(out.reshape(len(x), -1), p.out, kernels)
