"""Attention over paged keys and values.

The loops run as far as the live rows and their contexts reach, a fixed bite at a time, so that neither time nor
scratch memory follows the size of the pool or the context limit.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ...backend import Context, total
from ...cache import NO_SLOT, Batch, live_rows, read, write
from ...config import AttentionConfig
from ...weights.params import Attention
from . import rope
from .linear import contract
from .norm import rms_norm, unit_rms

_MASKED = -1e30  # finite, so that a row with nothing to see gives no NaN
_QUERIES = 128  # of a whole sequence, that have their scores in memory at once


def bite(gpu: bool) -> tuple[int, int, int]:
    """The decoding rows or prompt blocks, and the tokens of context, that one turn of a loop takes."""
    return (64, 16, 512) if gpu else (4, 4, 128)


def mix(
    p: Attention,
    pool: jax.Array | None,
    partials: jax.Array,
    x: jax.Array,
    context: Context,
    paged: Callable[..., jax.Array] | None = None,
) -> tuple[jax.Array | None, jax.Array]:
    """`Backend.attention`. `paged` is a kernel to use in place of `attend`."""
    batch = context.batch
    rows = context.rows
    paged = paged or functools.partial(attend, gpu=context.backend.gpu)
    a = context.attention
    q, kv = jnp.split(total(partials, rows), [a.query_width], axis=-1)
    q, gate = jnp.split(q.reshape(rows, a.heads, -1), [a.head_dim], axis=-1)
    q = _rotated(q, p.q_norm, context).astype(x.dtype)
    if a.kv_layer is None:
        k, v = kv.reshape(rows, 2, a.kv_heads, -1).swapaxes(0, 1)
        v = unit_rms(v, context.config.norm_eps) if a.v_norm else v
        kv = jnp.stack([_rotated(k, p.k_norm, context), v], axis=1).astype(x.dtype)
        pool = kv if batch is None else _store(pool, kv, batch)
    assert pool is not None
    out = _attend_sequence(q, pool, a) if batch is None else paged(q, pool, context.table, batch, a)
    return pool, (out * jax.nn.sigmoid(gate) if a.gated else out).reshape(rows, -1)


def _rotated(heads: jax.Array, norm: jax.Array | None, context: Context) -> jax.Array:
    return rope.rotate(heads if norm is None else rms_norm(heads, norm, context.config), *context.rotation)


def _store(pool: jax.Array | None, kv: jax.Array, batch: Batch) -> jax.Array:
    assert pool is not None
    pages = jnp.where(batch.slots == NO_SLOT, -1, batch.pages)
    return write(pool, (pages, batch.positions % pool.shape[1]), kv)


def attend(q: jax.Array, pool: jax.Array, table: jax.Array, batch: Batch, a: AttentionConfig, gpu: bool) -> jax.Array:
    """q: [rows, heads, dim]. The pool already holds the batch's own tokens. Returns q's shape, with 0 for padding."""
    rows_at_once, blocks_at_once, span = bite(gpu)
    block_size = pool.shape[1]
    pages_at_once = max(span // block_size, 1)

    def run(out: jax.Array, count: jax.Array, starts: jax.Array, lengths: jax.Array, width: int, n: int) -> jax.Array:
        """Fills in `count` tiles, n at a time. A tile is up to `width` consecutive rows of one sequence."""
        n = min(n, len(starts))

        def group(i: jax.Array | int, out: jax.Array) -> jax.Array:
            tiles = i * n + jnp.arange(n)
            first = read(starts, tiles, jnp.int32)
            slots = batch.slots[first]
            rows = first[:, None] + jnp.arange(width)
            length = jnp.where((tiles < count) & (slots != NO_SLOT), read(lengths, tiles, jnp.int32), 0)
            live = jnp.arange(width) < length[:, None]
            positions = jnp.where(live, read(batch.positions, rows, jnp.int32), -1)
            result = _attend_tiles(read(q, rows, q.dtype), positions, slots, pool, table, pages_at_once, a)
            return write(out, jnp.where(live, rows, -1), result)

        return group(0, out) if n == len(starts) else lax.fori_loop(0, -(-count // n), group, out)

    runs = batch.decoding(len(table))
    count = live_rows(runs.slots)
    out = run(jnp.zeros(q.shape, jnp.float32), count, runs.starts, runs.lengths, runs.width, rows_at_once)
    if (blocks := batch.blocks) is not None:
        out = run(out, blocks.count, blocks.starts, blocks.lengths, block_size, min(blocks_at_once, len(q) // 16 or 1))
    return out


def _attend_tiles(
    q: jax.Array,
    positions: jax.Array,
    slots: jax.Array,
    pool: jax.Array,
    table: jax.Array,
    pages_at_once: int,
    a: AttentionConfig,
) -> jax.Array:
    """q: [tiles, width, heads, dim]. positions: [tiles, width], -1 for padding. slots: [tiles]."""
    tiles, width, heads, dim = q.shape
    _, block_size, _, kv_heads, _ = pool.shape
    span = pages_at_once * block_size
    last = positions.max(axis=1)
    first = jnp.maximum(positions[:, 0] - a.window + 1, 0) if a.window else jnp.zeros_like(last)  # that a tile sees
    first_page = first // block_size
    grouped = q.reshape(tiles, width, kv_heads, heads // kv_heads, dim).swapaxes(1, 2)

    def step(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, mass, weighted = carry
        blocks = first_page[:, None] + i * pages_at_once + jnp.arange(pages_at_once)
        pages = table.at[slots[:, None], blocks].get(mode="clip")
        kv = read(pool, pages, q.dtype).reshape(tiles, span, 2, kv_heads, dim)
        seen = blocks[:, :1] * block_size + jnp.arange(span)
        # Outside a tile's context lies what others left there, and a weight of zero would not silence a NaN.
        inside = (seen >= first[:, None]) & (seen <= last[:, None])
        k = kv[:, :, 0]
        v = jnp.where(inside[:, :, None, None], kv[:, :, 1], 0)
        scores = contract("thwgd,thsd->thwgs", grouped, k.swapaxes(1, 2)) * a.score_scale
        visible = _visible(positions[:, :, None], seen[:, None], a)
        scores = jnp.where(visible[:, None, :, None], scores, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        shrink = jnp.exp(peak - new_peak)
        weighted = weighted * shrink + contract("thwgs,thsd->thwgd", weights.astype(v.dtype), v.swapaxes(1, 2))
        return new_peak, mass * shrink + weights.sum(-1, keepdims=True), weighted

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = (zeros + _MASKED, zeros, jnp.zeros(grouped.shape, jnp.float32))
    _, mass, weighted = lax.fori_loop(0, (last - first_page * block_size).max() // span + 1, step, start)
    return (weighted / jnp.maximum(mass, 1)).swapaxes(1, 2).reshape(q.shape)


def _visible(queries: jax.Array, keys: jax.Array, a: AttentionConfig) -> jax.Array:
    """By their positions."""
    return (keys <= queries) & (keys > queries - a.window) if a.window else keys <= queries


def _attend_sequence(q: jax.Array, kv: jax.Array, a: AttentionConfig) -> jax.Array:
    """`attend` for the rows of one whole sequence, with no pool and with a gradient. kv: [rows, 2, KV heads, dim]."""
    rows, heads, dim = q.shape
    k, v = kv.transpose(1, 2, 0, 3)

    def attend_run(queries: jax.Array, start: jax.Array | int) -> jax.Array:
        grouped = queries.reshape(len(queries), a.kv_heads, -1, dim).swapaxes(0, 1)
        scores = contract("hwgd,hsd->hwgs", grouped, k) * a.score_scale
        visible = _visible(start + jnp.arange(len(queries))[:, None], jnp.arange(rows), a)
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, _MASKED))
        return contract("hwgs,hsd->hwgd", weights.astype(v.dtype), v).swapaxes(0, 1).reshape(queries.shape)

    if rows <= _QUERIES:
        return attend_run(q, 0)
    runs = jnp.pad(q, ((0, -rows % _QUERIES), (0, 0), (0, 0))).reshape(-1, _QUERIES, heads, dim)
    out = lax.map(lambda run: jax.checkpoint(attend_run)(*run), (runs, jnp.arange(0, rows, _QUERIES)))
    return out.reshape(-1, heads, dim)[:rows]
