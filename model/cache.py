"""The preallocated cache, and the batch that tells a step where its tokens belong in it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from .config import AttentionConfig, LayerConfig, ModelConfig

NO_SLOT = -1
FOLD = -1  # see `Replay.first`
# A block's tokens are one KV page, one DeltaNet chunk and one attention tile.
GPU_BLOCK_SIZE = 64
CPU_BLOCK_SIZE = 16


class Records(struct.PyTreeNode):
    """The updates of a slot's latest tokens, which its state doesn't hold yet: S = decay S + update key^T, in order.

    A record is a hundredth of the state's size. So records let a step take tokens back, and spare it writing the state.
    """

    keys: jax.Array  # float32 [slots, records, value heads, key dim]
    updates: jax.Array  # float32 [slots, records, value heads, value dim]
    decays: jax.Array  # float32 [slots, records, value heads]


class RecurrentState(struct.PyTreeNode):
    state: jax.Array  # float32 [slots, value heads, value dim, key dim]
    # [slots, taps - 1 + records, channels]: the convolution's inputs before the first record, and then each record's.
    conv_state: jax.Array
    records: Records | None = None


Pool = jax.Array | RecurrentState | None  # a layer's
Index = ArrayLike | tuple[ArrayLike | slice, ...]


class PagedCache(struct.PyTreeNode):
    """Keys, values and recurrent state."""

    # An attention layer has KV pages: [pages, block, 2, KV heads, head dim], keys before values. One that reads
    # another's has None.
    layers: tuple[Pool, ...]
    # int32 [slots, pages of the longest context]. Each step notes here where it put its own tokens, so the host
    # never sends a table whose size follows the context limit.
    page_table: jax.Array
    block_size: int = struct.field(pytree_node=False)
    pending: jax.Array | None = None  # int32 [slots]: the records that count, if the layers have any
    # Like `page_table`, for sliding layers whose pages are freed behind the window. With None they use that table too.
    window_table: jax.Array | None = None
    max_len: int = struct.field(pytree_node=False, default=0)

    @property
    def most_records(self) -> int:
        """That a slot has room for."""
        held = (pool.records for pool in self.layers if isinstance(pool, RecurrentState))
        return next((records.decays.shape[1] for records in held if records), 0)

    def without_last(self, slots: jax.Array, counts: jax.Array) -> "PagedCache":
        """Takes back so many of each slot's latest tokens. Their keys and values will simply be overwritten."""
        if self.pending is None:
            return self
        return self.replace(pending=write(self.pending, slots, self.pending[slots] - counts))

    def with_pages(
        self, slots: jax.Array, positions: jax.Array, pages: jax.Array, window_pages: jax.Array | None = None
    ) -> "PagedCache":
        entries = slots, positions // self.block_size
        cache = self.replace(page_table=write(self.page_table, entries, pages))
        if self.window_table is None or window_pages is None:
            return cache
        return cache.replace(window_table=write(self.window_table, entries, window_pages))

    def seen_by(self, layer: LayerConfig, batch: "Batch") -> tuple["Batch", jax.Array]:
        """The batch with that layer's own pages, and their table."""
        if self.window_table is None or not layer.window:
            return batch, self.page_table
        pages = read(self.window_table, (batch.slots, batch.positions // self.block_size), jnp.int32)
        return batch.replace(pages=pages), self.window_table

    def pages_of(self, slots: jax.Array, positions: jax.Array) -> jax.Array:
        return read(self.page_table, (slots, positions // self.block_size), jnp.int32)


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


class Runs(struct.PyTreeNode):
    """The decoding sequences of a batch. When drafts are checked, each has a run of several rows."""

    slots: jax.Array  # int32 [runs]; NO_SLOT for a run of no rows
    starts: jax.Array  # int32 [runs]: its first row in the batch
    lengths: jax.Array  # int32 [runs]
    width: int = struct.field(pytree_node=False)  # the longest that a run may be
    # bool [runs]: its first token is surely kept, and the state is to be written after it. Unset: all first tokens
    # are sure, and the back end decides.
    folds: jax.Array | None = None


class Replay(struct.PyTreeNode):
    """What a step does with the records of each run's slot."""

    pending: jax.Array  # int32 [runs]: those to apply to the state as it is read
    # int32 [runs]: the record that the run's first token gets, with the others' after it. At FOLD it gets none: the
    # state is written after that token, and the records begin anew.
    first: jax.Array


class Rotary(struct.PyTreeNode):
    """The positions by which RoPE turns each row, where images make them differ from the rows' places in the cache."""

    positions: tuple[jax.Array, ...]  # int32 [rows], for each axis
    axes: tuple[int, ...] = struct.field(pytree_node=False, default=())  # each rotary pair's, if there are several


class Batch(struct.PyTreeNode):
    """The rows of one step, packed densely: decoding rows, then prompt tokens, then padding."""

    tokens: jax.Array  # int32 [rows]
    positions: jax.Array  # int32 [rows]
    slots: jax.Array  # int32 [rows]: the sequence's slot. A row with NO_SLOT reads and writes nothing
    pages: jax.Array  # int32 [rows]: the page that holds this position
    decodes: jax.Array  # int32 []: how many rows are decoding
    blocks: Blocks | None = None  # None in a decode step
    runs: Runs | None = None  # None if each decoding row is a sequence of its own. A batch with runs has no blocks
    rotary: Rotary | None = None  # None: RoPE turns by `positions`

    def decoding(self, most: int) -> Runs:
        """`most` is the number of slots."""
        if self.runs is not None:
            return self.runs
        rows = jnp.arange(min(len(self.slots), most), dtype=jnp.int32)
        slots = jnp.where(rows < self.decodes, self.slots[: len(rows)], NO_SLOT)
        return Runs(slots, rows, (slots != NO_SLOT).astype(jnp.int32), width=1)


def make_cache(
    config: ModelConfig,
    dtype: DTypeLike,
    records: int = 0,
    window_pages: int | None = None,
    *,
    pages: int,
    slots: int,
    block_size: int,
    max_len: int,
    on_cpu: bool,
    allocate: Callable[[tuple[int, ...], DTypeLike], jax.Array] = jnp.zeros,
) -> PagedCache:
    """With `window_pages`, sliding layers have so many pages, and a table of their own.

    `allocate` makes the pools. They may hold anything, as no step uses a value that none has written.
    """
    # XLA's CPU backend widens a bfloat16 array to update it, which copies the whole pool. It leaves integers alone.
    stored = jnp.uint16 if on_cpu and dtype == jnp.bfloat16 else dtype

    def pool(layer: LayerConfig) -> Pool:
        if isinstance(a := layer.mixer, AttentionConfig):
            count = window_pages if a.window and window_pages is not None else pages
            return allocate((count, block_size, 2, a.kv_heads, a.head_dim), stored) if a.kv_layer is None else None
        d = a
        shapes = [(slots, records, d.value_heads, *last) for last in ((d.key_dim,), (d.value_dim,), ())]
        return RecurrentState(
            state=allocate((slots, d.value_heads, d.value_dim, d.key_dim), jnp.float32),
            conv_state=allocate((slots, d.conv_taps - 1 + records, d.conv_width), stored),
            records=Records(*(allocate(shape, jnp.float32) for shape in shapes)) if records else None,
        )

    table = jnp.zeros((slots, -(-max_len // block_size)), jnp.int32)
    pending = jnp.zeros(slots, jnp.int32) if records and "deltanet" in config.mixers else None
    window_table = None if window_pages is None else jnp.zeros_like(table)
    pools = tuple(map(pool, config.layers))
    return PagedCache(pools, table, block_size, pending, window_table=window_table, max_len=max_len)


def read(pool: jax.Array, index: Index, dtype: DTypeLike) -> jax.Array:
    """`pool[index]` as `dtype`, which the pool may hold as raw bits. An index out of range reads another entry."""
    return lax.bitcast_convert_type(pool.at[index].get(mode="clip", wrap_negative_indices=False), dtype)


def write(pool: jax.Array, index: Index, values: jax.Array) -> jax.Array:
    """Sets `pool[index]`, skipping negative indices."""
    return pool.at[index].set(lax.bitcast_convert_type(values, pool.dtype), mode="drop", wrap_negative_indices=False)


def live_rows(slots: jax.Array) -> jax.Array:
    """The number of rows up to the last that has a slot."""
    ends = jnp.arange(1, len(slots) + 1, dtype=jnp.int32)
    return jnp.where(slots == NO_SLOT, 0, ends).max()
