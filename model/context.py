"""What the layers of one step share."""

import jax
import jax.numpy as jnp
from flax import struct

from .cache import Batch
from .config import ModelConfig, rope
from .kernels import Kernels


class Context(struct.PyTreeNode):
    batch: Batch | None  # None when the rows are one whole sequence, and nothing is cached
    table: jax.Array | None
    rotation: tuple[jax.Array, jax.Array]
    config: ModelConfig = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)

    @staticmethod
    def of_batch(config: ModelConfig, batch: Batch, table: jax.Array, kernels: Kernels, block_size: int) -> "Context":
        return Context(batch, table, rope.rotation(config.attention, batch.positions), config, kernels, block_size)

    @staticmethod
    def of_sequence(config: ModelConfig, length: int, kernels: Kernels, block_size: int) -> "Context":
        return Context(None, None, rope.rotation(config.attention, jnp.arange(length)), config, kernels, block_size)

    @property
    def rows(self) -> int:
        return len(self.rotation[0])
