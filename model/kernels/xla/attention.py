"""Attention over paged keys and values.

The loops run as far as the live rows and their contexts reach, a fixed bite at a time, so that neither time nor
scratch memory follows the size of the pool or the context limit.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ...backend import total
from ...cache import NO_SLOT, Batch, read, write
from ...context import Context
from ...weights.params import Attention
from . import rope
from .linear import contract
from .norm import rms_norm

_MASKED = -1e30  # finite, so that a row with nothing to see gives no NaN


def bite(gpu: bool) -> tuple[int, int, int]:
    """The decoding rows or prompt blocks, and the tokens of context, that one turn of a loop takes."""
    return (64, 16, 512) if gpu else (4, 4, 128)


def mix(
    p: Attention,
    pool: jax.Array | None,
    parts: jax.Array,
    x: jax.Array,
    context: Context,
    paged: Callable[..., jax.Array] | None = None,
) -> tuple[jax.Array | None, jax.Array]:
    """`Backend.attention`. `paged` is a kernel to use in place of `attend`."""
    config, batch, rows = context.config, context.batch, context.rows
    paged = paged or functools.partial(attend, gpu=context.backend.gpu)
    a = config.attention
    q, k, v = jnp.split(total(parts, rows), [a.query_width, a.query_width + a.kv_width], axis=-1)
    q, gate = jnp.split(q.reshape(rows, a.heads, -1), [a.head_dim], axis=-1)
    k, v = k.reshape(rows, a.kv_heads, -1), v.reshape(rows, a.kv_heads, -1).astype(x.dtype)
    if p.q_norm is not None and p.k_norm is not None:
        q, k = rms_norm(q, p.q_norm, config), rms_norm(k, p.k_norm, config)
    q, k = (rope.rotate(heads, *context.rotation).astype(x.dtype) for heads in (q, k))

    if pool is None or batch is None or context.table is None:
        out = _attend_sequence(q, k, v)
    else:
        pages = jnp.where(batch.slots == NO_SLOT, -1, batch.pages)
        pool = write(pool, (pages, batch.positions % pool.shape[1]), jnp.stack([k, v], axis=1))
        out = paged(q, pool, context.table, batch)
    return pool, (out * jax.nn.sigmoid(gate) if a.gated else out).reshape(rows, -1)


def attend(q: jax.Array, pool: jax.Array, table: jax.Array, batch: Batch, gpu: bool) -> jax.Array:
    """q: [rows, heads, dim]. The pool already holds the batch's own tokens. Returns q's shape, with 0 for padding."""
    rows_at_once, blocks_at_once, span = bite(gpu)
    block_size = pool.shape[1]

    def run(out: jax.Array, count: jax.Array, starts: jax.Array, lengths: jax.Array, width: int, n: int) -> jax.Array:
        """Fills in `count` tiles, n at a time. A tile is up to `width` consecutive rows of one sequence."""
        n = min(n, len(starts))

        def group(i: jax.Array | int, out: jax.Array) -> jax.Array:
            tiles = i * n + jnp.arange(n)
            first = read(starts, tiles, jnp.int32)
            slots, rows = batch.slots[first], first[:, None] + jnp.arange(width)
            length = jnp.where((tiles < count) & (slots != NO_SLOT), read(lengths, tiles, jnp.int32), 0)
            live = jnp.arange(width) < length[:, None]
            positions = jnp.where(live, read(batch.positions, rows, jnp.int32), -1)
            result = _attend_tiles(read(q, rows, q.dtype), positions, slots, pool, table, max(span // block_size, 1))
            return write(out, jnp.where(live, rows, -1), result)

        return group(0, out) if n == len(starts) else lax.fori_loop(0, -(-count // n), group, out)

    decoding = jnp.arange(min(len(q), len(table)))
    out = run(jnp.zeros(q.shape, jnp.float32), batch.decodes, decoding, jnp.ones_like(decoding), 1, rows_at_once)
    if (blocks := batch.blocks) is not None:
        out = run(out, blocks.count, blocks.starts, blocks.lengths, block_size, min(blocks_at_once, len(q) // 16 or 1))
    return out


def _attend_tiles(
    q: jax.Array, positions: jax.Array, slots: jax.Array, pool: jax.Array, table: jax.Array, pages_at_once: int
) -> jax.Array:
    """q: [tiles, width, heads, dim]. positions: [tiles, width], -1 for padding. slots: [tiles]."""
    tiles, width, heads, dim = q.shape
    _, block_size, _, kv_heads, _ = pool.shape
    span, last = pages_at_once * block_size, positions.max(axis=1)
    grouped = q.reshape(tiles, width, kv_heads, heads // kv_heads, dim).swapaxes(1, 2)

    def step(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, mass, weighted = carry
        pages = table.at[slots[:, None], i * pages_at_once + jnp.arange(pages_at_once)].get(mode="clip")
        kv = read(pool, pages, q.dtype).reshape(tiles, span, 2, kv_heads, dim)
        seen = i * span + jnp.arange(span)
        # Past a sequence's end lies what others left there, and a weight of zero would not silence a NaN.
        k, v = kv[:, :, 0], jnp.where((seen <= last[:, None])[:, :, None, None], kv[:, :, 1], 0)
        scores = contract("thwgd,thsd->thwgs", grouped, k.swapaxes(1, 2)) * dim**-0.5
        scores = jnp.where(seen <= positions[:, None, :, None, None], scores, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = weighted * shrink + contract("thwgs,thsd->thwgd", weights.astype(v.dtype), v.swapaxes(1, 2))
        return new_peak, mass * shrink + weights.sum(-1, keepdims=True), weighted

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = (zeros + _MASKED, zeros, jnp.zeros(grouped.shape, jnp.float32))
    _, mass, weighted = lax.fori_loop(0, last.max() // span + 1, step, start)
    return (weighted / jnp.maximum(mass, 1)).swapaxes(1, 2).reshape(q.shape)


def _attend_sequence(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """`attend` for the rows of one whole sequence, with no pool and with a gradient. k, v: [rows, KV heads, dim]."""
    rows, _, dim = q.shape
    grouped, k, v = q.reshape(rows, k.shape[1], -1, dim).swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1)
    scores = contract("hwgd,hsd->hwgs", grouped, k) * dim**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(rows, dtype=bool)[:, None], scores, _MASKED))
    return contract("hwgs,hsd->hwgd", weights.astype(v.dtype), v).swapaxes(0, 1).reshape(q.shape)
