"""Attention between the projections: the norms, RoPE and the cache's update, then the softmax, and then the gate."""

import jax

from ...backend import Context
from ...config import AttentionConfig
from ...weights.params import Attention
from . import ffi, maths, rope
from .buffers import Buffer
from .code import Kernel
from .ffi import Cpu
from .pages import TILE, Pages
from .runs import Run, runs_of
from .softmax import Softmax
from .values import Value


def mix(p: Attention, pool: jax.Array, projected: jax.Array, context: Context, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    """projected: float32 [rows, the width of q, k and v]."""
    config = context.config
    a = context.attention
    batch = context.batch
    assert batch is not None and context.block_size % TILE == 0
    inputs = projected, *context.rotation, p.q_norm, p.k_norm, context.table, batch.positions, *runs_of(batch)
    outputs = [ffi.floats(context.rows, a.heads * a.head_dim)] * 3  # the result, and two of scratch
    constants = {"a": a, "block_size": context.block_size, "eps": config.norm_eps, "norm_offset": config.norm_offset}
    pool, out, _, _ = ffi.call(attention, cpu, inputs, outputs, [pool], **constants)
    return pool, out


def attention(
    k: Kernel,
    pool: Buffer,
    projected: Buffer,
    cos: Buffer,
    sin: Buffer,
    q_norm: Buffer | None,
    k_norm: Buffer | None,
    table: Buffer,
    positions: Buffer,
    runs: Buffer,
    counts: Buffer,
    out: Buffer,
    queries: Buffer,
    weighted: Buffer,
    *,
    a: AttentionConfig,
    block_size: int,
    eps: float,
    norm_offset: float,
) -> None:
    dim = a.head_dim
    group = a.heads // a.kv_heads
    rows = out.shape[0]
    run_count = counts[1]
    pool = pool.view(None, a.kv_heads, 2, TILE * dim)
    queries = queries.view(a.kv_heads, rows, group, dim)
    weighted = weighted.view(a.kv_heads, rows, group, dim)

    def share_of(turn: Value) -> tuple[Value, Run, Pages]:
        """A turn is one run in one KV head."""
        kv_head = turn // run_count
        run = Run.read(runs, turn % run_count)
        return kv_head, run, Pages(pool, table.at(run.slot), kv_head, dim, block_size)

    def query_and_gate(row: Value, head: Value) -> Buffer:
        return projected.at(row).view(a.heads, 2 if a.gated else 1, dim).at(head)

    def rotated(row: Value, source: Buffer, norm: Buffer | None) -> Buffer:
        head = k.scratch(dim)
        if norm is None:
            maths.copy(k, source, head, dim)
        else:
            maths.rms_norm(k, source, norm, head, dim, eps, norm_offset)
        rope.rotate(k, head, cos.at(row, 0), sin.at(row, 0), len(a.frequencies))
        return head

    def store_key_and_value(row: Value, kv_head: Value, pages: Pages) -> None:
        key_and_value = projected.at(row, a.query_width).view(2, a.kv_heads, dim)
        key = rotated(row, key_and_value.at(0, kv_head), k_norm)
        position = positions[row]
        keys = pages.keys(position).view(dim * TILE)
        for lanes in k.vectors(dim):
            keys[lanes.strided(TILE, position % TILE)] = key[lanes]
        value = pages.values(position).at(position % TILE)
        if a.v_norm:
            maths.rms_norm(k, key_and_value.at(1, kv_head), None, value, dim, eps, 0)
        else:
            maths.copy(k, key_and_value.at(1, kv_head), value, dim)

    for row in k.parallel(rows, grain=32):  # padding belongs to no run
        maths.fill(k, out.at(row), a.heads * dim, 0)

    # All keys and values are stored before any is read, since a run may see those of another.
    for turn in k.parallel(a.kv_heads * run_count, grain=4):
        kv_head, run, pages = share_of(turn)
        for row in k.range(run.start, run.start + run.length):
            for member in k.range(group):
                query = rotated(row, query_and_gate(row, kv_head * group + member).at(0), q_norm)
                for lanes in k.vectors(dim):
                    queries[kv_head, row, member, lanes] = query[lanes] * a.score_scale
            if a.kv_layer is None:
                store_key_and_value(row, kv_head, pages)

    for turn in k.parallel(a.kv_heads * run_count):
        kv_head, run, pages = share_of(turn)
        with k.when(run.length > 0):
            sums = weighted.at(kv_head, run.start).view(None, dim)
            softmax = Softmax(k, pages, positions[run.start], run.length, group, sums, a.window)
            softmax.attend(queries.at(kv_head, run.start).view(None, dim))
            for index in k.range(softmax.count):
                row = run.start + index // group
                head = kv_head * group + index % group
                inverse = 1 / softmax.mass(index)
                for lanes in k.vectors(dim):
                    result = sums[index, lanes] * inverse
                    if a.gated:
                        result *= maths.sigmoid(k, query_and_gate(row, head)[1, lanes])
                    out[row, lanes + head * dim] = result
