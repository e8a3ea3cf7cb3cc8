"""The preallocated cache, and the batch that tells a step where its tokens belong in it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from .config import ModelConfig

NO_SLOT = -1


class RecurrentState(struct.PyTreeNode):
    state: jax.Array  # float32 [slots, value heads, value dim, key dim]
    window: jax.Array  # [slots, taps - 1, channels]: the convolution's latest inputs, oldest first


class Cache(struct.PyTreeNode):
    # An attention layer has KV pages: [pages, block, 2, KV heads, head dim], keys before values.
    layers: tuple[jax.Array | RecurrentState, ...]
    # int32 [slots, pages of the longest context]. Each step notes here where it put its own tokens, so the host
    # never sends a table whose size follows the context limit.
    page_table: jax.Array
    block_size: int = struct.field(pytree_node=False)


class Blocks(struct.PyTreeNode):
    """The prompt tokens of a batch, in order, cut where their positions cross a multiple of the block size."""

    count: jax.Array  # int32 []: the entries that are in use
    starts: jax.Array  # int32 [most blocks]: a block's first row in the batch
    lengths: jax.Array  # int32 [most blocks]; 0 past `count`
    sources: jax.Array  # int32 [most blocks]: the slot whose recurrent state it continues, or NO_SLOT for zeros
    copies: jax.Array  # int32 [most blocks]: a slot that gets a snapshot of the state at its end, or NO_SLOT

    def at_most(self, n: int) -> "Blocks":
        return jax.tree.map(lambda field: field[:n] if field.ndim else field, self)

    def places(self, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each row of the batch: its block, its place in that, and whether it is in any."""
        offsets = jnp.arange(rows)[:, None] - self.starts
        inside = (offsets >= 0) & (offsets < self.lengths)
        return inside.argmax(1), jnp.where(inside, offsets, 0).sum(1), inside.any(1)


class Batch(struct.PyTreeNode):
    """The rows of one step, packed densely: decoding rows, then prompt tokens, then padding."""

    tokens: jax.Array  # int32 [rows]
    positions: jax.Array  # int32 [rows]
    slots: jax.Array  # int32 [rows]: the sequence's slot. A row with NO_SLOT reads and writes nothing
    pages: jax.Array  # int32 [rows]: the page that holds this position
    decodes: jax.Array  # int32 []: how many rows are decoding
    blocks: Blocks | None = None  # None in a decode step


def make_cache(
    config: ModelConfig, dtype: Any, *, pages: int, slots: int, block_size: int, max_len: int, on_cpu: bool
) -> Cache:
    # XLA's CPU backend widens a bfloat16 array to update it, which copies the whole pool. It leaves integers alone.
    stored = jnp.uint16 if on_cpu and dtype == jnp.bfloat16 else dtype
    a, d = config.attention, config.deltanet

    def layer(mixer: str) -> jax.Array | RecurrentState:
        if mixer == "attention":
            return jnp.zeros((pages, block_size, 2, a.kv_heads, a.head_dim), stored)
        assert d is not None
        return RecurrentState(
            state=jnp.zeros((slots, d.value_heads, d.value_dim, d.key_dim), jnp.float32),
            window=jnp.zeros((slots, d.conv_taps - 1, d.conv_width), stored),
        )

    table = jnp.zeros((slots, -(-max_len // block_size)), jnp.int32)
    return Cache(tuple(map(layer, config.mixers)), table, block_size)


def read(pool: jax.Array, index: jax.Array, dtype: Any) -> jax.Array:
    """`pool[index]` as `dtype`, which the pool may hold as raw bits. An index out of range reads another entry."""
    return lax.bitcast_convert_type(pool.at[index].get(mode="clip", wrap_negative_indices=False), dtype)


def write(pool: jax.Array, index: Any, values: jax.Array) -> jax.Array:
    """Sets `pool[index]`, skipping negative indices."""
    return pool.at[index].set(lax.bitcast_convert_type(values, pool.dtype), mode="drop", wrap_negative_indices=False)
