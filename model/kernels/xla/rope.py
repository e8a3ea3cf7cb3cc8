"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np

from ...config import AttentionConfig


def rotation(config: AttentionConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """positions: [tokens]. Returns the cosines and sines, each [tokens, 1, pairs]."""
    angles = positions[:, None, None].astype(jnp.float32) * np.asarray(config.frequencies, np.float32)
    return jnp.cos(angles) * config.rope_scale, jnp.sin(angles) * config.rope_scale


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """x: [tokens, heads, dim]. Dimension i pairs with i + pairs, and those past 2 * pairs stay as they are."""
    pairs = cos.shape[-1]
    a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
