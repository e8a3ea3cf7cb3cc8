"""A vision tower's norm, and its attention, in which every patch sees every other."""

import jax
import jax.numpy as jnp

from ...weights.tower import LayerNorm
from .linear import contract

_MOST_SCORES = 1 << 22  # of one head, at once


def layer_norm(x: jax.Array, p: LayerNorm) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + p.eps) * p.weight + p.bias


def queries_at_once(rows: int, gpu: bool) -> int:
    return min(max(_MOST_SCORES // rows, 64), rows // 2) if gpu else min(64, rows // 2)


def full_attention(qkv: jax.Array, live: jax.Array, gpu: bool) -> jax.Array:
    rows, _, heads, dim = qkv.shape
    seen = jnp.arange(rows) < live
    keys = qkv[:, 1]
    values = jnp.where(seen[:, None, None], qkv[:, 2], 0)

    def attend(queries: jax.Array) -> jax.Array:
        scores = jnp.where(seen, contract("qhd,khd->hqk", queries, keys) * dim**-0.5, -jnp.inf)
        return contract("hqk,khd->qhd", jax.nn.softmax(scores).astype(qkv.dtype), values).astype(qkv.dtype)

    size = queries_at_once(rows, gpu)
    queries = jnp.pad(qkv[:, 0], ((0, -rows % size), (0, 0), (0, 0)))
    return jax.lax.map(attend, queries.reshape(-1, size, heads, dim)).reshape(-1, heads * dim)[:rows]
