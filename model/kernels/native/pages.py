"""The order in which native kernels keep keys and values.

The pool has the shape that `cache.py` gives it, but is a list of tiles of 16 tokens, each [KV heads, 2, 16 * dim].
A tile's keys are [dim, 16], so that a vector is one dimension of 16 tokens. Its values are [16, dim].
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from .buffers import Buffer
from .values import LANES, Value

TILE = LANES  # tokens


@dataclass(frozen=True)
class Pages:
    """One sequence's keys and values in one KV head."""

    pool: Buffer  # [tiles, KV heads, 2, TILE * dim]
    table: Buffer  # the sequence's row of the page table
    kv_head: Value
    dim: int
    block_size: int

    def keys(self, position: Value) -> Buffer:
        """[dim, TILE]: those of the tile that holds this position. Its values follow them."""
        return self._tile(position).view(self.dim, TILE)

    def values(self, position: Value) -> Buffer:
        return self._tile(position).at(1).view(TILE, self.dim)

    def _tile(self, position: Value) -> Buffer:
        page = self.table[position // self.block_size]
        return self.pool.at(page * (self.block_size // TILE) + position % self.block_size // TILE, self.kv_head)


def to_tiles(pool: jax.Array) -> jax.Array:
    """From the order of `cache.py`."""
    *_, kv_heads, dim = pool.shape
    keys, values = pool.reshape(-1, TILE, 2, kv_heads, dim).transpose(2, 0, 3, 1, 4)
    halves = [each.reshape(-1, kv_heads, TILE * dim) for each in (keys.swapaxes(2, 3), values)]
    return jnp.stack(halves, axis=2).reshape(pool.shape)


def from_tiles(pool: jax.Array) -> jax.Array:
    *_, kv_heads, dim = pool.shape
    keys, values = pool.reshape(-1, kv_heads, 2, TILE * dim).transpose(2, 0, 1, 3)
    halves = [keys.reshape(-1, kv_heads, dim, TILE).swapaxes(2, 3), values.reshape(-1, kv_heads, TILE, dim)]
    return jnp.stack(halves).transpose(1, 3, 0, 2, 4).reshape(pool.shape)
