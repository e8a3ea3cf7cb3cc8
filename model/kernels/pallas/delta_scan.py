"""The Pallas version of DeltaNet's prefill: `deltanet.delta_chunk` on the tensor cores, a block at a time.

A warpgroup takes 64 of a head's value rows through all blocks in order, since one may start from a state that an
earlier one leaves. Each float32 operand is the sum of two bfloat16 ones, which keeps 16 bits of it in a product.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...cache import NO_SLOT, Batch, Blocks, RecurrentState, read, write
from ...config import DeltaNetConfig
from ..xla.deltanet import Inputs, split_heads
from . import Card, mosaic
from .mosaic import PER_COLUMN, PER_ROW, SWIZZLED, TILE, WGMMA, load

Halves = tuple[Any, Any]  # a matrix and the rest of it, as tiles or in shared memory


def prefill(
    pool: RecurrentState,
    batch: Batch,
    blocks: Blocks,
    inputs: Inputs,
    config: DeltaNetConfig,
    block_size: int,
    card: Card,
) -> tuple[RecurrentState, jax.Array]:
    """The prompts' half of `deltanet.mix`. Returns the pool and [rows, heads, value]."""
    owners = batch.slots[blocks.starts]
    group = config.value_heads // config.key_heads
    window, convolved = convolve(pool.window, inputs.qkv, inputs.taps, blocks, owners)
    q, k, v = split_heads(convolved, config)
    vectors = q[:, ::group], k[:, ::group], v, inputs.log_decay, inputs.beta
    state, out = delta_scan(pool.state, blocks, owners, *vectors, card=card)
    return RecurrentState(state, window), out


def convolve(
    windows: jax.Array, qkv: jax.Array, taps: jax.Array, blocks: Blocks, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """All blocks at once. slots: [blocks]. Returns the pool of windows, and float32 [rows, channels]."""
    past, order, used = len(taps) - 1, jnp.arange(len(slots)), blocks.lengths > 0
    targets = jnp.where(used, jnp.stack([slots, blocks.copies]), NO_SLOT)

    def last_writer(wanted: jax.Array, before: jax.Array | int) -> jax.Array:
        writes = (targets[:, None] == wanted[:, None]).any(0) & (order < before)
        return jnp.where(writes, order, -1).max(1)

    # A block that another goes on from is whole, so its window is its own last rows.
    writer = last_writer(blocks.sources, order[:, None])
    tail = read(qkv, blocks.starts[writer, None] + jnp.arange(TILE - past, TILE), qkv.dtype)
    before = jnp.where(writer[:, None, None] < 0, read(windows, blocks.sources, qkv.dtype), tail)
    before = jnp.where(blocks.sources[:, None, None] == NO_SLOT, 0, before)

    def inputs(block: jax.Array, offset: jax.Array) -> jax.Array:
        own = read(qkv, blocks.starts[block] + offset, qkv.dtype)
        return jnp.where(offset[..., None] < 0, before[block, (past + offset).clip(0, past - 1)], own)

    after = inputs(order[:, None], blocks.lengths[:, None] + jnp.arange(-past, 0))
    for target in targets:
        windows = write(windows, jnp.where(last_writer(target, len(slots)) == order, target, NO_SLOT), after)
    block, offset, _ = blocks.places(len(qkv))
    return windows, sum((inputs(block, offset - past + j) * taps[j] for j in range(past)), qkv * taps[past])


def delta_scan(
    pool: jax.Array, blocks: Blocks, slots: jax.Array, *inputs: jax.Array, card: Card
) -> tuple[jax.Array, jax.Array]:
    """`inputs` are q and k for each key head, then v, log_decay and beta, for all rows of the batch.

    Returns the pool and [rows, heads, value]. Rows outside the blocks hold anything.
    """
    (_, heads, value_dim, key_dim), (rows, key_heads, _) = pool.shape, inputs[0].shape
    q, k, v = (jnp.pad(a.reshape(rows, -1), ((0, TILE), (0, 0))) for a in inputs[:3])
    # With g and beta at 0, the rows past a block's end leave the state alone.
    live, index = jnp.arange(TILE) < blocks.lengths[:, None], blocks.starts[:, None] + jnp.arange(TILE)
    log_decay, beta = (jnp.where(live[..., None], read(a, index, a.dtype), 0).mT for a in inputs[3:])
    # Tokens' numbers are loaded too. Masks made from an iota would be held in registers all through the loop.
    numbers = jnp.broadcast_to(jnp.arange(TILE, dtype=jnp.float32), beta.shape)
    by_token = jnp.stack([numbers, jnp.cumsum(log_decay, axis=-1), beta], axis=2)
    fields = jnp.stack([blocks.starts, blocks.lengths, blocks.sources, slots, blocks.copies])
    pieces = range(key_dim // TILE)

    def kernel(pool_gmem: Any, count_gmem: Any, fields_gmem: Any, by_token_gmem: Any, *refs: Any) -> None:
        q_gmem, k_gmem, v_gmem, out_gmem, q_smem, k_smem, square_smem, other_smem = refs
        head, tile = lax.axis_index("head"), lax.axis_index("tile")
        first_key = lax.div(head, heads // key_heads) * key_dim
        values = pl.ds(head * value_dim + tile * TILE, TILE)

        def state_of(slot: jax.Array, piece: int) -> Any:
            return pool_gmem.at[slot, head, pl.ds(tile * TILE, TILE), pl.ds(piece * TILE, TILE)]

        @pl.loop(0, count_gmem[0])
        def _(block: jax.Array) -> None:
            """Tokens are the columns here. The state is loaded piece by piece for each use, to spare registers."""
            start, length, source, slot, copy = (fields_gmem[i, block] for i in range(5))
            tokens, end = pl.ds(start, TILE), length.astype(jnp.float32)
            numbers, totals, beta = (by_token_gmem.at[block, head, i] for i in range(3))

            def before(piece: int) -> jax.Array:
                return jnp.where(source == NO_SLOT, 0, load(state_of(jnp.maximum(source, 0), piece), WGMMA))

            def decayed(scores: jax.Array, distance: int) -> jax.Array:
                """From the row's token to the column's, or 0 unless that is at least so far on."""
                decay = jnp.exp(jnp.minimum(_by_column(totals) - _by_row(totals), 0))
                return jnp.where(_by_column(numbers) >= _by_row(numbers) + distance, scores * decay, 0)

            def dots(rows_of: Callable[[int], Halves], vectors: list[Halves]) -> jax.Array:
                sums = mosaic.zeros((TILE, TILE))
                for piece in pieces:
                    sums = _product(rows_of(piece), _transposed(vectors[piece]), card, sums)
                return sums

            def recalled(vectors: list[Halves]) -> jax.Array:
                return dots(lambda piece: _split(before(piece)), vectors) * jnp.exp(_by_column(totals))

            def fetch(gmem: Any, smem: Any, piece: int) -> Halves:
                """All shared operands are square, so that one set of addresses serves them all."""
                vectors = load(gmem.at[tokens, pl.ds(first_key + piece * TILE, TILE)], WGMMA)
                return _share(smem.at[piece], jnp.where(_by_row(numbers) < end, vectors, 0), card)

            q = [fetch(q_gmem, q_smem, piece) for piece in pieces]
            k = [fetch(k_gmem, k_smem, piece) for piece in pieces]
            coupling = _share(other_smem, decayed(dots(k.__getitem__, k), 1) * _by_column(beta), card)
            inverse = _share(square_smem, _invert_unit_upper(coupling, numbers, square_smem, card), card)
            weights = _share(other_smem, decayed(dots(k.__getitem__, q), 0), card)
            surprise = -recalled(k) + mosaic.load_transposed(v_gmem.at[tokens, values])
            surprise = jnp.where(_by_column(numbers) < end, surprise * _by_column(beta), 0)
            corrections = _product(_split(surprise), inverse, card)
            out = _product(_split(corrections), weights, card, recalled(q))
            # This runs on into the next block's rows, which that then writes.
            mosaic.store_transposed(out_gmem.at[tokens, values], out)
            corrections *= jnp.exp(totals[TILE - 1] - _by_column(totals))
            for piece in pieces:
                state = before(piece) * jnp.exp(totals[TILE - 1])
                state = _product(_split(corrections), k[piece], card, state)
                mosaic.store(state_of(slot, piece), state)
                pl.when(copy != NO_SLOT)(functools.partial(mosaic.store, state_of(copy, piece), state))

    pool_ref = jax.new_ref(pool)
    out = mosaic.launch(
        kernel,
        card,
        name="delta_scan",
        grid={"head": heads, "tile": value_dim // TILE},
        out=jax.ShapeDtypeStruct(v.shape, jnp.float32),
        scratch=[
            *[plgpu.SMEM((len(pieces), 2, TILE, TILE), jnp.bfloat16, transforms=SWIZZLED)] * 2,
            *[plgpu.SMEM((2, TILE, TILE), jnp.bfloat16, transforms=SWIZZLED)] * 2,
        ],
    )(pool_ref, blocks.count[None], fields, by_token, q, k, v)
    return jax.freeze(pool_ref), out[:rows].reshape(rows, heads, value_dim)


def _invert_unit_upper(matrix: Halves, numbers: Any, square_smem: Any, card: Card) -> jax.Array:
    """As `deltanet._invert_unit_lower`, for a strictly upper matrix."""

    def differing_bits() -> jax.Array:
        rows, columns = (load(numbers, layout).astype(jnp.int32) for layout in (PER_ROW, PER_COLUMN))
        return mosaic.across_columns(rows, TILE) ^ mosaic.across_rows(columns)

    def negated() -> jax.Array:
        leading, rest = (plgpu.load(mosaic.afresh(half), layout=WGMMA).astype(jnp.float32) for half in matrix)
        return -leading - rest

    def merge(level: jax.Array, inverse: jax.Array) -> jax.Array:
        corner = _share(square_smem, jnp.where(differing_bits() >> level == 1, negated(), 0), card)
        left = _split(_product(_split(inverse), corner, card))
        return _product(left, _share(square_smem, inverse, card), card, inverse)

    bits = differing_bits()
    return lax.fori_loop(1, TILE.bit_length() - 1, merge, jnp.where(bits == 0, 1, jnp.where(bits == 1, negated(), 0)))


def _by_row(vector: Any) -> jax.Array:
    return mosaic.across_columns(load(vector, PER_ROW), TILE)


def _by_column(vector: Any) -> jax.Array:
    return mosaic.across_rows(load(vector, PER_COLUMN))


def _product(left: Halves, right: Halves, card: Card, acc: jax.Array | None = None) -> jax.Array:
    (a, a_rest), (b, b_rest) = left, right
    acc = mosaic.zeros((TILE, TILE)) if acc is None else acc
    return mosaic.add_products(acc, [(a_rest, b), (a, b_rest), (a, b)], card)


def _transposed(halves: Halves) -> Halves:
    return mosaic.Transposed(halves[0]), mosaic.Transposed(halves[1])


def _split(tile: jax.Array) -> Halves:
    """The leading half is cut off, not rounded: a compiler may drop a cast to bfloat16 and back."""
    leading = lax.bitcast_convert_type(lax.bitcast_convert_type(tile, jnp.int32) & -(1 << 16), jnp.float32)
    return leading.astype(jnp.bfloat16), (tile - leading).astype(jnp.bfloat16)


def _share(smem: Any, tile: jax.Array, card: Card) -> Halves:
    """Puts a tile's two halves in shared memory."""
    for i, half in enumerate(_split(tile)):
        mosaic.afresh(smem.at[i])[...] = half
    mosaic.commit(card)
    return mosaic.afresh(smem.at[0]), mosaic.afresh(smem.at[1])
