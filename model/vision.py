"""The one encoder of images, which turns patches into rows of the language model's width.

It is three pure functions, so that an engine can run a few layers at a time between its other steps.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from .backend import Backend
from .config.vision import VisionConfig
from .kernels.xla.rope import rotate
from .kernels.xla.tower import layer_norm
from .weights.tower import Merger, Stem, Tower, TowerLayer


class Patches(struct.PyTreeNode):
    """Where one image's patches lie, or one tile's. Those that merge into a token are together, and padding is last."""

    places: jax.Array  # int32 [rows, 2]: a patch's row and column
    in_table: jax.Array  # float32 [rows, 2]: where it reads the table of positions, which may be between entries
    count: jax.Array  # int32 []


def encode(tower: Tower, pixels: jax.Array, patches: Patches, config: VisionConfig, backend: Backend) -> jax.Array:
    x = embed_patches(tower.stem, pixels, patches, backend)
    for weights in tower.layers:
        x = tower_layer(weights, x, patches, config, backend)
    return merge_patches(tower.merger, x, patches, config, backend)


@jax.named_scope("patches")
def embed_patches(p: Stem, pixels: jax.Array, patches: Patches, backend: Backend) -> jax.Array:
    """pixels: float32 [rows, patch size]. Returns the residual stream, float32 [rows, width]."""
    low = jnp.floor(patches.in_table).astype(jnp.int32)
    high = jnp.minimum(low + 1, len(p.positions) - 1)
    down, right = (patches.in_table - low).T[:, :, None]

    def along(row: jax.Array) -> jax.Array:
        return p.positions[row, low[:, 1]] * (1 - right) + p.positions[row, high[:, 1]] * right

    positions = along(low[:, 0]) * (1 - down) + along(high[:, 0]) * down
    return backend.affine(pixels, p.projection, patches.count, onto=positions)


@jax.named_scope("tower_layer")
def tower_layer(p: TowerLayer, x: jax.Array, patches: Patches, config: VisionConfig, backend: Backend) -> jax.Array:
    live = patches.count
    qkv = backend.affine(x, p.qkv, live, norm=p.attention_norm).reshape(len(x), 3, config.heads, config.head_dim)
    if config.rope_theta:
        qkv = _rotated(qkv, patches.places, config.rope_theta)
    x = backend.affine(backend.full_attention(qkv, live), p.out, live, onto=x)
    hidden = backend.affine(x, p.up, live, norm=p.mlp_norm, activation="gelu")
    return backend.affine(hidden, p.down, live, onto=x)


def _rotated(qkv: jax.Array, places: jax.Array, theta: float) -> jax.Array:
    pairs = qkv.shape[-1] // 4  # for each of the two axes
    frequencies = (theta ** -(np.arange(pairs) / pairs)).astype(np.float32)
    angles = (places[:, :, None] * frequencies).reshape(len(qkv), 1, 1, 2 * pairs)
    turned = rotate(qkv[:, :2], jnp.cos(angles), jnp.sin(angles)).astype(qkv.dtype)
    return jnp.concatenate([turned, qkv[:, 2:]], axis=1)


@jax.named_scope("merger")
def merge_patches(p: Merger, x: jax.Array, patches: Patches, config: VisionConfig, backend: Backend) -> jax.Array:
    """Returns float32 [rows / merge^2, the language model's width]."""
    live = patches.count // config.merge**2
    x = layer_norm(x, p.norm).reshape(-1, config.merged_width)
    if p.hidden:
        x = jax.nn.gelu(backend.affine(x, p.hidden, live).astype(jnp.float32), approximate=False)
    return backend.affine(x, p.out, live).astype(jnp.float32)
