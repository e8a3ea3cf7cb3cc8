"""Attention between the projections: the norms, RoPE and the cache's update, then the softmax, and then the gate."""

import jax

from ...backend import Context
from ...config import AttentionConfig
from ...weights.params import Attention
from . import ffi, maths, rope, segments
from .buffers import Buffer
from .code import Kernel
from .ffi import Cpu
from .pages import TILE, Pages
from .runs import Run, runs_of
from .segments import SPLITS, STINTS, Stint, start_of
from .softmax import LOWEST, Softmax
from .values import Value, maximum

_PEAK, _MASS = range(2)


def mix(p: Attention, pool: jax.Array, projected: jax.Array, context: Context, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    """projected: float32 [rows, the width of q, k and v]."""
    config = context.config
    a = context.attention
    batch = context.batch
    assert batch is not None and context.block_size % TILE == 0
    runs, counts = runs_of(batch)
    inputs = projected, *context.rotation, p.q_norm, p.k_norm, context.table, batch.positions, runs, counts
    rows = context.rows
    spare = spare_rows(a, cpu)
    plans = [(len(runs) + spare, len(Stint._fields)), (len(runs), len(Stint._fields)), (2,)]
    outputs = [ffi.floats(rows, a.heads * a.head_dim)] * 2  # the result. All else is scratch
    outputs += [ffi.floats(rows + spare, a.heads * width) for width in (a.head_dim, 2)]
    outputs += [ffi.ints(*shape) for shape in plans]
    constants = {"a": a, "block_size": context.block_size, "eps": config.norm_eps, "norm_offset": config.norm_offset}
    pool, out, *_ = ffi.call(attention, cpu, inputs, outputs, [pool], **constants)
    return pool, out


def spare_rows(a: AttentionConfig, cpu: Cpu) -> int:
    """No context is split if its KV heads alone give each thread the same work."""
    return segments.SPARE_ROWS if a.kv_heads % cpu.threads else 0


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
    measures: Buffer,
    stints: Buffer,
    splits: Buffer,
    planned: Buffer,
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
    all_rows = weighted.shape[0]
    # A segment's results: each query's weighted values, and its peak and mass.
    weighted = weighted.view(a.kv_heads, all_rows, group, dim)
    measures = measures.view(a.kv_heads, all_rows, group, 2)
    merged = k.scratch(block_size * group, 2)  # the peak and mass of the segments so far. Their values are in `out`

    def pages_of(run: Run, kv_head: Value) -> Pages:
        return Pages(pool, table.at(run.slot), kv_head, dim, block_size)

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

    def result_of(run: Run, kv_head: Value, query: Value) -> Buffer:
        return out.at(run.start + query // group).view(a.kv_heads, group, dim).at(kv_head, query % group)

    def begin(run: Run) -> None:
        for query in k.range(run.length * group):
            merged[query, _PEAK] = LOWEST
            merged[query, _MASS] = 0

    def merge(run: Run, kv_head: Value, row: Value) -> None:
        """Adds the segment whose results begin at that row."""
        sums = weighted.at(kv_head, row).view(None, dim)
        own = measures.at(kv_head, row).view(None, 2)
        for query in k.range(run.length * group):
            peak = maximum(own[query, _PEAK], merged[query, _PEAK])
            earlier, later = (maths.exp(k, (each[query, _PEAK] - peak).broadcast()) for each in (merged, own))
            result = result_of(run, kv_head, query)
            for lanes in k.vectors(dim):
                result[lanes] = k.fma(sums[query, lanes], later, result[lanes] * earlier)
            merged[query, _MASS] = k.fma(own[query, _MASS], later, merged[query, _MASS] * earlier).lane(0)
            merged[query, _PEAK] = peak

    def finish(run: Run, kv_head: Value) -> None:
        for query in k.range(run.length * group):
            result = result_of(run, kv_head, query)
            gate = query_and_gate(run.start + query // group, kv_head * group + query % group).at(1)
            inverse = 1 / merged[query, _MASS]
            for lanes in k.vectors(dim):
                scaled = result[lanes] * inverse
                result[lanes] = scaled * maths.sigmoid(k, gate[lanes]) if a.gated else scaled

    for row in k.parallel(rows, grain=32):
        maths.fill(k, out.at(row), a.heads * dim, 0)

    # All keys and values are stored before any is read, since a run may see those of another.
    for turn in k.parallel(a.kv_heads * run_count, grain=max(4 // group, 1)):
        kv_head = turn // run_count
        run = Run.read(runs, turn % run_count)
        for row in k.range(run.start, run.start + run.length):
            for member in k.range(group):
                head = rotated(row, query_and_gate(row, kv_head * group + member).at(0), q_norm)
                for lanes in k.vectors(dim):
                    queries[kv_head, row, member, lanes] = head[lanes] * a.score_scale
            if a.kv_layer is None:
                store_key_and_value(row, kv_head, pages_of(run, kv_head))

    for _ in k.parallel(1):
        segments.plan(k, runs, run_count, positions, a.window, all_rows - rows, stints, splits, planned)

    for turn in k.parallel(a.kv_heads * planned[STINTS]):
        kv_head = turn // planned[STINTS]
        stint = Stint.read(stints, turn % planned[STINTS])
        run = Run.read(runs, stint.run)
        whole = stint.row < rows
        sums = weighted.at(kv_head, stint.row).view(None, dim)
        own = measures.at(kv_head, stint.row).view(None, 2)
        softmax = Softmax(k, pages_of(run, kv_head), positions[run.start], run.length, group, sums, a.window)
        softmax.prefetch(start_of(stint.first))
        begin(run)
        for segment in k.range(stint.first, stint.end):
            softmax.attend(queries.at(kv_head, run.start).view(None, dim), start_of(segment), start_of(segment + 1))
            for query in k.range(softmax.count):
                own[query, _PEAK] = softmax.peaks[query]
                own[query, _MASS] = softmax.mass(query)
            with k.when(whole):
                merge(run, kv_head, stint.row)
        with k.when(whole):
            finish(run, kv_head)

    for turn in k.parallel(a.kv_heads * planned[SPLITS]):
        kv_head = turn // planned[SPLITS]
        stint = Stint.read(splits, turn % planned[SPLITS])
        run = Run.read(runs, stint.run)
        begin(run)
        for index in k.range(stint.end - stint.first):
            merge(run, kv_head, stint.row + index * run.length)
        finish(run, kv_head)
