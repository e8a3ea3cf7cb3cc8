"""The attention token mixer: causal and grouped, with RoPE, and maybe with norms on q and k and a gate."""

import jax

from ..context import Context
from ..weights.params import Attention
from .linear import project


@jax.named_scope("attention")
def attention(
    p: Attention, pool: jax.Array | None, x: jax.Array, context: Context
) -> tuple[jax.Array | None, jax.Array]:
    """x: the normed residual stream. Returns the pool, and the parts to add to the stream."""
    qkv = project(x, p.qkv, context)
    pool, mixed = context.backend.attention(p, pool, qkv, x, context)
    return pool, project(mixed, p.out, context, merge=True)
