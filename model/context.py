"""What the layers of one step share."""

import jax
import jax.numpy as jnp
from flax import struct

from .backend import Backend
from .cache import NO_SLOT, Batch
from .config import ModelConfig


class Context(struct.PyTreeNode):
    batch: Batch | None  # None when the rows are one whole sequence, and nothing is cached
    table: jax.Array | None
    rotation: tuple[jax.Array, jax.Array]
    live: jax.Array | None  # int32 []: the rows from here on are padding
    config: ModelConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)

    @staticmethod
    def of_batch(config: ModelConfig, batch: Batch, table: jax.Array, backend: Backend, block_size: int) -> "Context":
        rotation = backend.rotation(config.attention, batch.positions)
        return Context(batch, table, rotation, live_rows(batch.slots), config, backend, block_size)

    @staticmethod
    def of_sequence(config: ModelConfig, length: int, backend: Backend, block_size: int) -> "Context":
        rotation = backend.rotation(config.attention, jnp.arange(length))
        return Context(None, None, rotation, None, config, backend, block_size)

    @property
    def rows(self) -> int:
        return len(self.rotation[0])


def live_rows(slots: jax.Array) -> jax.Array:
    """The number of rows up to the last that has a slot."""
    ends = jnp.arange(1, len(slots) + 1, dtype=jnp.int32)
    return jnp.where(slots == NO_SLOT, 0, ends).max()
