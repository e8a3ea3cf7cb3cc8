"""The Pallas version of DeltaNet's prefill: a state stays in registers while a block's tokens pass through it.

It applies the rule token by token in float32. The chunked form would need the tensor cores, which round the state.
Blocks run in order inside one launch, since one may start from a state that an earlier one leaves.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import NO_SLOT, Blocks, read, write
from .mosaic import PER_COLUMN, PER_ROW, TILE, WGMMA, across_columns, launch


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
    pool: jax.Array, blocks: Blocks, slots: jax.Array, *inputs: jax.Array, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """`inputs` are q, k, v, decay and beta as `delta_step` takes them. Rows outside the blocks are left unwritten."""
    _, heads, value_dim, key_dim = pool.shape
    q, k, v, decay, beta = (jnp.pad(a.reshape(len(a), -1), ((0, TILE), (0, 0))) for a in inputs)
    fields = jnp.stack([blocks.starts, blocks.lengths, blocks.sources, slots, blocks.copies])

    def kernel(pool_gmem: Any, count_gmem: Any, fields_gmem: Any, q_gmem: Any, k_gmem: Any, *refs: Any) -> None:
        v_gmem, decay_gmem, beta_gmem, out_gmem, q_smem, k_smem, v_smem = refs
        head, tile = lax.axis_index("head"), lax.axis_index("tile")
        keys, values = pl.ds(head * key_dim, key_dim), pl.ds(head * value_dim + tile * TILE, TILE)

        def state_of(slot: jax.Array) -> Any:
            return pool_gmem.at[slot, head, pl.ds(tile * TILE, TILE)]

        def across_values(vectors_smem: Any, token: jax.Array) -> jax.Array:
            vector = plgpu.load(vectors_smem.at[token], layout=PER_COLUMN, optimized=False)
            return lax.broadcast_in_dim(vector, (TILE, key_dim), [1])

        @pl.loop(0, count_gmem[0])
        def _(block: jax.Array) -> None:
            start, length, source, slot, copy = (fields_gmem[i, block] for i in range(5))
            for gmem, columns, smem in ((q_gmem, keys, q_smem), (k_gmem, keys, k_smem), (v_gmem, values, v_smem)):
                tokens = plgpu.load(gmem.at[pl.ds(start, TILE), columns], layout=WGMMA, optimized=False)
                plgpu.store(smem, tokens, optimized=False)

            def advance(token: jax.Array, state: jax.Array) -> jax.Array:
                row, key = start + token, across_values(k_smem, token)
                value = plgpu.load(v_smem.at[token], layout=PER_ROW, optimized=False)
                state *= decay_gmem[row, head]
                state += across_columns((value - (state * key).sum(1)) * beta_gmem[row, head], key_dim) * key
                out_gmem[row, values] = (state * across_values(q_smem, token)).sum(1)
                return state

            state = plgpu.load(state_of(jnp.maximum(source, 0)), layout=WGMMA, optimized=False)
            state = lax.fori_loop(0, length, advance, jnp.where(source == NO_SLOT, 0, state))
            state_of(slot)[...] = state

            @pl.when(copy != NO_SLOT)
            def _() -> None:
                state_of(copy)[...] = state

    pool_ref = jax.new_ref(pool)
    out = launch(
        kernel,
        name="delta_scan",
        grid={"head": heads, "tile": value_dim // TILE},
        out=jax.ShapeDtypeStruct((len(inputs[0]), heads * value_dim), jnp.float32),
        scratch=[plgpu.SMEM((TILE, width), jnp.float32) for width in (key_dim, key_dim, TILE)],
        interpret=interpret,
    )(pool_ref, blocks.count[None], fields, q, k, v, decay, beta)
    return jax.freeze(pool_ref), out.reshape(-1, heads, value_dim)
