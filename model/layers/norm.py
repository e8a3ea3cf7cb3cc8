"""The residual stream, which is float32, and its RMS norms."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..backend import Context


def add_norm(
    x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, context: Context
) -> tuple[jax.Array, jax.Array]:
    """Returns the stream x plus any partials, and its norm for matrices of `dtype`, maybe with spare rows."""
    backend = context.backend
    return backend.add_norm(x, partials, weight, backend.activation_dtype(dtype), context.config)


def norm(x: jax.Array, weight: jax.Array, context: Context, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """x: float32 [rows, size]."""
    return add_norm(x, None, weight, dtype, context)[1][: len(x)]
