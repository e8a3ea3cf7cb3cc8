"""The attention token mixer: causal and grouped, with RoPE, and maybe with a window, norms by head and a gate."""

import jax
import jax.numpy as jnp

from ..backend import Context
from ..weights.params import Attention
from .linear import project


@jax.named_scope("attention")
def attention(
    p: Attention, pool: jax.Array | None, x: jax.Array, context: Context
) -> tuple[jax.Array | None, jax.Array]:
    """x: the normed residual stream. Returns the pool, and the partials to add to the stream."""
    qkv = project(x, p.qkv, context)
    if context.attention.k_as_v:
        qkv = jnp.concatenate([qkv, qkv[..., context.attention.query_width :]], axis=-1)
    pool, mixed = context.backend.attention(p, pool, qkv, x, context)
    return pool, project(mixed, p.out, context, merge=True)
