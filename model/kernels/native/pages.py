"""The order in which native kernels keep keys and values.

The pool has the shape that `cache.py` gives it, but is a list of tiles of 16 tokens, each [KV heads, 2, 16 * dim].
A tile's keys are [dim, 16], so that a vector is one dimension of 16 tokens. Its values are [16, dim].
"""

from dataclasses import dataclass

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
