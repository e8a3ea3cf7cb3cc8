"""The Hopper kernel for `attention.attend`: one warpgroup takes 64 queries through a run of one KV head's pages.

For a prompt, the queries are a block's tokens in one head. For a decoding row they are the heads that share a KV head,
and the context is split among warpgroups until the card is full.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import NO_SLOT, Batch
from .mosaic import MULTIPROCESSORS, PER_ROW, SWIZZLED, TILE, WGMMA, across_columns, iota, launch

_MASKED = -1e30
_MOST_SPLITS = 64


def attend(q: jax.Array, pool: jax.Array, table: jax.Array, batch: Batch, *, interpret: bool) -> jax.Array:
    (rows, heads, dim), kv_heads = q.shape, pool.shape[3]
    most, group = min(rows, len(table)), heads // kv_heads
    live = (jnp.arange(most) < batch.decodes) & (batch.slots[:most] != NO_SLOT)
    tiles = jnp.stack([jnp.arange(most) * heads, batch.slots[:most], batch.positions[:most], live])
    splits = min(pl.cdiv(2 * MULTIPROCESSORS, most * kv_heads), _MOST_SPLITS, table.shape[1])
    parts, totals = _attend_tiles(q[:most].reshape(-1, dim), tiles, pool, table, heads, splits, interpret)
    # A split with no pages writes only its total, which gives it no weight.
    totals = totals[..., :group, None]
    weights = jnp.exp(totals - totals.max(2, keepdims=True)) * (totals > _MASKED)
    out = jnp.where(weights > 0, parts[..., :group, :] * weights, 0).sum(2) / jnp.maximum(weights.sum(2), 1)
    out = jnp.pad(out.reshape(most, heads, dim), ((0, rows - most), (0, 0), (0, 0)))
    if (blocks := batch.blocks) is None:
        return out
    blocks = blocks.at_most(rows // TILE + len(table))
    tiles = jnp.stack([blocks.starts, batch.slots[blocks.starts], batch.positions[blocks.starts], blocks.lengths])
    parts, _ = _attend_tiles(q.reshape(rows, -1), tiles, pool, table, heads, None, interpret)
    block, offset, inside = blocks.places(rows)
    return jnp.where(inside[:, None, None], parts[block, :, 0, offset], out)


def _attend_tiles(
    q: jax.Array, tiles: jax.Array, pool: jax.Array, table: jax.Array, heads: int, splits: int | None, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """tiles: [4, tiles], each one's first row of q, slot, first position and tokens. Prompts have no `splits`.

    Returns the outputs [tiles, heads or KV heads, splits, queries, dim], and the log of each query's total weight.
    """
    *_, kv_heads, dim = pool.shape
    decoding, group, pieces = splits is not None, heads // kv_heads, [pl.ds(at, TILE) for at in range(0, dim, TILE)]
    kept = pl.cdiv(group, 8) * 8 if decoding else TILE
    grid = {"tile": tiles.shape[1], "head": kv_heads if decoding else heads, "split": splits or 1}

    def kernel(q_gmem: Any, tiles_gmem: Any, pool_gmem: Any, table_gmem: Any, *refs: Any) -> None:
        out_gmem, totals_gmem, q_smem, k_smem, v_smem, ready = refs
        tile, head, split = map(lax.axis_index, grid)
        row, slot, position, length = (tiles_gmem[i, tile] for i in range(4))
        end, kv_head = position + length, head if decoding else lax.div(head, group)
        pages = jnp.where(length > 0, lax.div(end + TILE - 1, TILE), 0)
        share = lax.div(pages + grid["split"] - 1, grid["split"])
        first, last = split * share, jnp.minimum((split + 1) * share, pages)

        def fetch(page: jax.Array, which: int) -> None:
            """Keys and values have a buffer each, which is refilled while the other is in use."""
            where = pl.ds(table_gmem[slot, page] * TILE, TILE), pl.ds((which * kv_heads + kv_head) * dim, dim)
            plgpu.copy_gmem_to_smem(pool_gmem.at[where], (k_smem, v_smem)[which], ready.at[which])

        def score(acc: Any) -> jax.Array:
            plgpu.wgmma(acc, q_smem, k_smem.T)
            return acc[...]

        def step(page: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            plgpu.barrier_wait(ready.at[0])
            scores = pl.run_scoped(score, plgpu.ACC((TILE, TILE), jnp.float32)) * dim**-0.5
            plgpu.commit_smem()
            pl.when(page + 1 < last)(lambda: fetch(page + 1, 0))
            scores = jnp.where(page * TILE + iota(1) <= position + (0 if decoding else iota(0)), scores, _MASKED)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights, shrink = jnp.exp(scores - across_columns(new_peak, TILE)), jnp.exp(peak - new_peak)
            total = total * shrink + weights.sum(1)
            plgpu.barrier_wait(ready.at[1])

            @pl.when((page + 1) * TILE > end)
            def _() -> None:  # past the end lies what others left there, and a weight of zero would not silence a NaN
                for piece in pieces:
                    values = plgpu.load(v_smem.at[:, piece], layout=WGMMA)
                    v_smem[:, piece] = jnp.where(page * TILE + iota(0) < end, values, 0)
                plgpu.commit_smem()

            def add(acc: Any) -> None:
                plgpu.wgmma(acc, weights.astype(q.dtype), v_smem)
                plgpu.wgmma_wait(0)

            weighted = pl.run_state(add)(plgpu.ACC.init(weighted * across_columns(shrink, dim)))
            plgpu.commit_smem()
            pl.when(page + 1 < last)(lambda: fetch(page + 1, 1))
            return new_peak, total, weighted

        zeros = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), PER_ROW)

        @pl.when(first >= last)
        def _() -> None:
            totals_gmem[tile, head, split] = zeros + _MASKED

        @pl.when(first < last)
        def _() -> None:
            fetch(first, 0)
            fetch(first, 1)
            # Through registers, as a tile's first row can be any. Rows past its own give results that are ignored.
            top, left = (row + head * group, 0) if decoding else (row, head * dim)
            for piece in pieces:
                source = q_gmem.at[pl.ds(top, TILE), pl.ds(left + piece.start, TILE)]
                q_smem[:, piece] = plgpu.load(source, layout=WGMMA, optimized=False)
            plgpu.commit_smem()
            start = zeros + _MASKED, zeros, plgpu.layout_cast(jnp.zeros((TILE, dim), jnp.float32), WGMMA)
            peak, total, weighted = lax.fori_loop(first, last, step, start)
            totals_gmem[tile, head, split] = peak + jnp.log(total)
            q_smem[...] = (weighted * across_columns(1 / total, dim)).astype(q.dtype)
            plgpu.commit_smem()
            index = (tile * grid["head"] + head) * grid["split"] + split
            plgpu.copy_smem_to_gmem(q_smem.at[pl.ds(0, kept)], out_gmem.at[index])
            plgpu.wait_smem_to_gmem(0)

    shape = tuple(grid.values())
    out, totals = launch(
        kernel,
        name="decode_attention" if decoding else "prefill_attention",
        grid=grid,
        out=(
            jax.ShapeDtypeStruct((shape[0] * shape[1] * shape[2], kept, dim), q.dtype),
            jax.ShapeDtypeStruct((*shape, TILE), jnp.float32),
        ),
        scratch=[*[plgpu.SMEM((TILE, dim), q.dtype, transforms=SWIZZLED)] * 3, plgpu.Barrier(num_barriers=2)],
        interpret=interpret,
    )(jnp.pad(q, ((0, TILE), (0, 0))), tiles, pool.reshape(-1, 2 * kv_heads * dim), table)
    return out.reshape(*shape, kept, dim), totals
