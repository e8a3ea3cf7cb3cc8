"""RMS norms, and the step that adds a projection's output to the residual stream and norms the sum."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...backend import total
from ...config import ModelConfig


def rms_norm(x: jax.Array, weight: jax.Array, config: ModelConfig) -> jax.Array:
    return unit_rms(x, config.norm_eps) * (weight + config.norm_offset)


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def add_norm(
    x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, config: ModelConfig
) -> tuple[jax.Array, jax.Array]:
    x = x if partials is None else x + total(partials, len(x))
    return x, rms_norm(x, weight, config).astype(dtype)
