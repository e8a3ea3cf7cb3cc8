"""The residual stream, which is float32, and its RMS norms."""

from typing import Any

import jax

from ..context import Context


def add_norm(
    x: jax.Array, parts: jax.Array | None, weight: jax.Array, dtype: Any, context: Context
) -> tuple[jax.Array, jax.Array]:
    """Returns the stream x plus any parts, and its norm for matrices of `dtype`, maybe with spare rows."""
    backend = context.backend
    return backend.add_norm(x, parts, weight, backend.activation_dtype(dtype), context.config)
