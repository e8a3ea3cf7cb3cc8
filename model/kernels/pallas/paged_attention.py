"""The Pallas version of `attention.attend`: one warpgroup takes 64 queries through a run of one KV head's pages.

For a prompt, the queries are a block's tokens in one head. For a decoding row they are the heads that share a KV head,
and the context is split among warpgroups until the card is full.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ...cache import NO_SLOT, Batch
from ...config import AttentionConfig
from . import Card, mosaic
from .mosaic import PER_ROW, SWIZZLED, TILE, WGMMA, Copies, across_columns, iota

_MASKED = -1e30
_FEWEST_PAGES = 4  # that a split takes of the longest context


def attend(q: jax.Array, pool: jax.Array, table: jax.Array, batch: Batch, a: AttentionConfig, card: Card) -> jax.Array:
    rows, heads, dim = q.shape
    most = min(len(q), len(table))
    queries = jnp.pad(q[:most].reshape(-1, dim), ((0, TILE), (0, 0)))
    out = decode(queries, pool, table, batch, a, None, jnp.float32, card)
    out = jnp.pad(out[:most].reshape(most, heads, dim), ((0, rows - most), (0, 0), (0, 0)))
    if (blocks := batch.blocks) is None:
        return out
    blocks = blocks.at_most(rows // TILE + len(table))
    tiles = jnp.stack([blocks.starts, batch.slots[blocks.starts], batch.positions[blocks.starts], blocks.lengths])
    queries = jnp.pad(q.reshape(rows, -1), ((0, TILE), (0, 0)))
    results, _ = _attend_tiles(queries, tiles, pool, table, a, None, card)
    block, offset, inside = blocks.places(rows)
    return jnp.where(inside[:, None, None], results[block, :, 0, offset], out)


def decode(
    q: jax.Array,
    pool: jax.Array,
    table: jax.Array,
    batch: Batch,
    a: AttentionConfig,
    gates: jax.Array | None,
    dtype: DTypeLike,
    card: Card,
) -> jax.Array:
    """q: [rows * heads + TILE, dim], for the rows that may be decoding. Returns [those and spare rows, heads * dim].

    `gates` are the partials of a projection in which each head's gate follows its query.
    """
    *_, kv_heads, dim = pool.shape
    heads = a.heads
    rows = (len(q) - TILE) // heads
    live = (jnp.arange(rows) < batch.decodes) & (batch.slots[:rows] != NO_SLOT)
    tiles = jnp.stack([jnp.arange(rows) * heads, batch.slots[:rows], batch.positions[:rows], live])
    filling = pl.cdiv(card.tuning.attention_blocks * card.multiprocessors, rows * kv_heads)
    most_pages = min(table.shape[1], a.window // TILE + 2) if a.window else table.shape[1]
    splits = min(filling, card.tuning.most_attention_splits, pl.cdiv(most_pages, _FEWEST_PAGES))
    layout = mosaic.flat_layout(dim, widest=2)
    group = heads // kv_heads

    def merge(results_gmem: Any, totals_gmem: Any, gates_gmem: Any, out_gmem: Any) -> None:
        """A split with no pages wrote only its total, which gives it no weight."""
        row, kv_head, query = map(lax.axis_index, grid)
        totals = [totals_gmem[row, kv_head, split, query] for split in range(splits)]
        peak = functools.reduce(jnp.maximum, totals)
        head = kv_head * group + query
        out = mosaic.zeros(dim, layout)
        weights = jnp.float32(0)
        for split, total in enumerate(totals):
            result = mosaic.load(results_gmem.at[row, kv_head, split, query], layout)
            weight = jnp.exp(total - peak)
            out = out + jnp.where(total == _MASKED, 0, result * weight)
            weights = weights + weight
        out *= 1 / weights
        if gates_gmem is not None:
            out *= jax.nn.sigmoid(mosaic.load_total(gates_gmem, row, pl.ds((2 * head + 1) * dim, dim), layout))
        mosaic.store(out_gmem.at[row, pl.ds(head * dim, dim)], out)

    grid = {"row": rows, "kv_head": kv_heads, "query": group}
    out = mosaic.with_spare_rows(rows, heads * dim, dtype)
    results, totals = _attend_tiles(q, tiles, pool, table, a, splits, card)
    return mosaic.launch(merge, card, name="attention_merge", grid=grid, out=out)(results, totals, gates)


def _attend_tiles(
    q: jax.Array,
    tiles: jax.Array,
    pool: jax.Array,
    table: jax.Array,
    a: AttentionConfig,
    splits: int | None,
    card: Card,
) -> tuple[jax.Array, jax.Array]:
    """tiles: [4, tiles], each one's first row of q, slot, first position and tokens. Prompts have no `splits`.

    q ends in TILE spare rows. Returns the results [tiles, heads or KV heads, splits, queries, dim], and the log of each
    query's total weight.
    """
    *_, kv_heads, dim = pool.shape
    decoding = splits is not None
    heads = a.heads
    group = heads // kv_heads
    pieces = [pl.ds(at, TILE) for at in range(0, dim, TILE)]
    kept = pl.cdiv(group, 8) * 8 if decoding else TILE
    grid = {"tile": tiles.shape[1], "head": kv_heads if decoding else heads, "split": splits or 1}

    def afresh_in_a_window(smem: jax.Ref) -> jax.Ref:
        """There several steps are masked, and the addresses that they share would spill."""
        return mosaic.afresh(smem) if a.window else smem

    def kernel(q_gmem: Any, tiles_gmem: Any, pool_gmem: Any, table_gmem: Any, *refs: Any) -> None:
        out_gmem, totals_gmem, q_smem, k_smem, v_smem, barriers = refs
        tile, head, split = map(lax.axis_index, grid)
        copies = Copies(barriers, 1)
        row, slot, position, length = (tiles_gmem[i, tile] for i in range(4))
        end = position + length
        kv_head = head if decoding else lax.div(head, group)
        pages = jnp.where(length > 0, lax.div(end + TILE - 1, TILE), 0)
        oldest = jnp.maximum(position - a.window + 1, 0) if a.window else jnp.int32(0)  # that any query sees
        expired = lax.div(oldest, TILE)
        share = lax.div(jnp.maximum(pages - expired, 0) + grid["split"] - 1, grid["split"])
        first = expired + split * share
        last = jnp.minimum(first + share, pages)

        def fetch(page: jax.Array, which: int) -> None:
            """Keys and values have a buffer each, which is refilled while the other is in use."""
            where = pl.ds(table_gmem[slot, page] * TILE, TILE), pl.ds((which * kv_heads + kv_head) * dim, dim)
            copies.start(which, pool_gmem.at[where], (k_smem, v_smem)[which])

        def visible(page: jax.Array) -> jax.Array:
            ahead = page * TILE - position + iota(1) - (0 if decoding else iota(0))  # a key, of its query
            return (ahead <= 0) & (ahead > -a.window) if a.window else ahead <= 0

        def clear_values(page: jax.Array) -> None:
            """Outside the context lies what others left there, and a weight of zero would not silence a NaN."""
            seen = page * TILE + iota(0)
            inside = (seen < end) & (seen >= oldest) if a.window else seen < end
            values = afresh_in_a_window(v_smem)
            for piece in pieces:
                values[:, piece] = jnp.where(inside, plgpu.load(values.at[:, piece], layout=WGMMA), 0)
            mosaic.commit(card)

        def step(page: jax.Array, carry: Any, masked: bool = False, final: bool = False) -> tuple[jax.Array, ...]:
            """Only the final page, and those in which a window begins, can hold a token that a query may not see."""
            peak, total, weighted = carry
            copies.wait(0, later=1)
            queries, keys = map(afresh_in_a_window, (q_smem, k_smem)) if masked else (q_smem, k_smem)
            scores = mosaic.dots(queries, keys, card) * a.score_scale
            if masked:
                scores = jnp.where(visible(page), scores, _MASKED)
            if not final:
                mosaic.commit(card)
                fetch(page + 1, 0)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights = jnp.exp(scores - across_columns(new_peak, TILE))
            shrink = jnp.exp(peak - new_peak)
            total = total * shrink + weights.sum(1)
            weights = weights.astype(q.dtype)
            copies.wait(1, later=0 if final else 1)
            if masked:
                clear_values(page)
            weighted = mosaic.add_products(weighted * across_columns(shrink, dim), [(weights, v_smem)], card)
            if not final:
                mosaic.commit(card)
                fetch(page + 1, 1)
            return new_peak, total, weighted

        zeros = mosaic.zeros(TILE, PER_ROW)

        @pl.when(first >= last)
        def _() -> None:
            mosaic.store(totals_gmem.at[tile, head, split], zeros + _MASKED)

        @pl.when(first < last)
        def _() -> None:
            fetch(first, 0)
            fetch(first, 1)
            # Through registers, as a tile's first row can be any. Rows past its own give results that are ignored.
            top, left = (row + head * group, 0) if decoding else (row, head * dim)
            for piece in pieces:
                source = q_gmem.at[pl.ds(top, TILE), pl.ds(left + piece.start, TILE)]
                q_smem[:, piece] = plgpu.load(source, layout=WGMMA, optimized=False)
            mosaic.commit(card)
            carry = zeros + _MASKED, zeros, mosaic.zeros((TILE, dim))
            # In the loop, masks would spill registers. The windows of a prompt's tile begin in up to two pages.
            edges = 0 if not a.window else 1 if decoding else 2
            for edge in range(edges):
                masked_step = functools.partial(step, first + edge, masked=True)
                carry = lax.cond(first + edge < last - 1, masked_step, lambda carry: carry, carry)
            carry = lax.fori_loop(first + edges, last - 1, step, carry)
            peak, total, weighted = step(last - 1, carry, masked=True, final=True)
            mosaic.store(totals_gmem.at[tile, head, split], peak + jnp.log(total))
            results = (weighted * across_columns(1 / total, dim)).astype(q.dtype)
            if kept == TILE:
                mosaic.store(out_gmem.at[tile, head, split], results)
            else:
                q_smem[...] = results
                for piece in pieces:
                    wanted = mosaic.load_top(q_smem.at[pl.ds(0, kept), piece])
                    mosaic.store(out_gmem.at[tile, head, split, :, piece], wanted)

    shape = tuple(grid.values())
    return mosaic.launch(
        kernel,
        card,
        name="decode_attention" if decoding else "prefill_attention",
        grid=grid,
        out=(jax.ShapeDtypeStruct((*shape, kept, dim), q.dtype), jax.ShapeDtypeStruct((*shape, TILE), jnp.float32)),
        scratch=[*[plgpu.SMEM((TILE, dim), q.dtype, transforms=SWIZZLED)] * 3, Copies.barriers(2, 1, card)],
    )(q, tiles, pool.reshape(-1, 2 * kv_heads * dim), table)
