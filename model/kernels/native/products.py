"""Products with a matrix in panels, with SwiGLU fused in, and the lookup of an embedding in the same layout."""

import jax
import jax.numpy as jnp
import numpy as np

from . import ffi, maths
from .arithmetic import Arithmetic
from .buffers import CACHE_LINE, Buffer, Lanes
from .code import Kernel
from .ffi import Cpu
from .panels import PANEL, Format, Panels
from .values import LANES, Index, Value, ceil_div, maximum, minimum

_MOST_ROWS = 96  # that go through a panel together. Their activations stay in the second-level cache
_AHEAD = 4096  # the least number of bytes by which prefetching leads


def multiply(
    x: jax.Array, weight: Panels, live: jax.Array | None, arithmetic: type[Arithmetic], cpu: Cpu, gated: bool = False
) -> jax.Array:
    """x: float32 [rows, in]. Returns float32 [rows, out], with zeros from row `live` on.

    With `gated`, the matrix is whole panels of a gate above those of an up projection, and the result is their SwiGLU.
    """
    rows = len(x)
    panels, groups, _ = weight.data.shape
    layout = weight.format
    if weight.order is not None:
        x = x[:, weight.order]
    x = jnp.pad(x, ((0, 0), (0, groups * layout.group - x.shape[1])))
    halves = 2 if gated else 1
    # An odd number of rows keeps the groups of one row from falling into the same sets of the cache.
    prepared = jax.ShapeDtypeStruct((groups, rows | 1, arithmetic(layout).row_size), arithmetic.dtype)
    inputs = x, weight.data, jnp.int32(rows) if live is None else live
    outputs = ffi.floats(rows, panels // halves * PANEL), prepared
    out, _ = ffi.call(product, cpu, inputs, outputs, layout=layout, arithmetic=arithmetic, halves=halves)
    return out[:, : weight.shape[0] // halves]


def product(
    k: Kernel,
    x: Buffer,
    weights: Buffer,
    live_rows: Buffer,
    out: Buffer,
    prepared: Buffer,
    *,
    layout: Format,
    arithmetic: type[Arithmetic],
    halves: int,
) -> None:
    way = arithmetic(layout)
    rows = x.shape[0]
    panels = weights.shape[0] // halves
    groups = weights.shape[1]
    live = minimum(live_rows[()], rows)
    x = x.view(rows, groups, layout.group)
    prepared = prepared.view(groups, prepared.shape[1], way.row_size)
    weights = weights.view(halves, panels, groups, layout.record.itemsize)
    out = out.view(rows, panels, PANEL)

    for row in k.parallel(rows, grain=8):
        with k.when(row < live):
            for group in k.range(groups):
                way.prepare(k, x.at(row, group), prepared.at(group, row))
        with k.when(row >= live):
            for panel in k.range(panels):
                maths.fill(k, out.at(row, panel), PANEL, 0)

    blocks = ceil_div(live, _MOST_ROWS)
    for turn in k.parallel(blocks * panels):
        panel = turn % panels
        height = ceil_div(ceil_div(live, blocks), 6) * 6  # equal blocks, of whole tiles
        first = turn // panels * height
        count = minimum(live - first, height)
        totals = k.scratch(halves, _MOST_ROWS, PANEL)
        for half in k.range(halves):
            for row in k.range(count):
                maths.fill(k, totals.at(half, row), PANEL, 0)
            for group in k.range(groups):
                _add_group(k, way, prepared.at(group), first, count, weights.at(half, panel, group), totals.at(half))
        for row in k.range(count):
            for lanes in k.vectors(PANEL):
                result = totals[0, row, lanes]
                if halves == 2:
                    result = maths.silu(k, result) * totals[1, row, lanes]
                out[first + row, panel, lanes] = result


def _add_group(
    k: Kernel, way: Arithmetic, x: Buffer, first: Value, count: Value, record: Buffer, totals: Buffer
) -> None:
    """Adds one group's terms to totals: [count, PANEL]. The group comes from memory once, and then from the cache."""
    layout = way.layout
    size = layout.record.itemsize
    lines = record.view(layout.lines, PANEL, dtype=np.int32)
    # Each load also asks for weights further on. These requests are spread over all tiles, so memory never rests.
    ahead = k.variable(max(size, _AHEAD))
    loads = layout.lines * PANEL // LANES
    pace = minimum(ceil_div(size, loads * _passes(k, way, count)), CACHE_LINE)

    for row, height, width in k.tiles(count, way.accumulators(k), PANEL // LANES):
        for strip in k.strips(PANEL, width):

            def words(line: Index, strip: list[Lanes] = strip) -> list[Value]:
                for i in range(len(strip)):
                    record.prefetch(ahead + i * pace)
                ahead.set(ahead + len(strip) * pace)
                return [lines[line, lanes] for lanes in strip]

            zeros = []
            if layout.zero_dtype:
                zeros = [_field(record, layout, "zeros", lanes) for lanes in strip]
            sums = way.multiply(k, x.at(first + row).view(height, way.row_size), height, width, words, zeros)
            for column, lanes in enumerate(strip):
                scale = _field(record, layout, "scales", lanes) if layout.scale_dtype else None
                for i in range(height):
                    before = totals[row + i, lanes]
                    more = sums[i][column]
                    totals[row + i, lanes] = before + more if scale is None else k.fma(more, scale, before)

    for _ in range(ceil_div(size - loads * CACHE_LINE, CACHE_LINE)):  # as many lines as the scales and zeros take
        record.prefetch(ahead)
        ahead.set(ahead + CACHE_LINE)


def _field(record: Buffer, layout: Format, name: str, lanes: Lanes) -> Value:
    """Some outputs' scales or zero points, as floats."""
    assert layout.record.fields is not None
    kind, offset, *_ = layout.record.fields[name]
    values = record.at(offset).view(PANEL, dtype=kind.base)[lanes]
    return values if values.is_float else values.to_float()


def _passes(k: Kernel, way: Arithmetic, rows: Value) -> Value:
    """How many tiles cover so many rows."""
    passes = k.variable(0)
    for _ in k.tiles(rows, way.accumulators(k), 1):
        passes.set(passes + 1)
    return maximum(passes, 1)


def gate(both: jax.Array, cpu: Cpu) -> jax.Array:
    """SwiGLU on its own, for a projection that can't have it fused in."""
    width = both.shape[1] // 2
    return ffi.call(swiglu, cpu, [both], [ffi.floats(len(both), width)], width=width)[0]


def swiglu(k: Kernel, both: Buffer, out: Buffer, *, width: int) -> None:
    for row in k.parallel(both.shape[0], grain=2):
        for lanes in k.vectors(width):
            out[row, lanes] = maths.silu(k, both[row, lanes]) * both[row, lanes + width]


def embed(table: Panels, tokens: jax.Array, cpu: Cpu) -> jax.Array:
    """Rows of a dense matrix. An id outside it gives zeros."""
    width = table.data.shape[1] * table.format.group
    (out,) = ffi.call(lookup, cpu, [table.data, tokens], [ffi.floats(len(tokens), width)], layout=table.format)
    return out[:, : table.shape[1]]


def lookup(k: Kernel, table: Buffer, tokens: Buffer, out: Buffer, *, layout: Format) -> None:
    panels = table.shape[0]
    lines = table.shape[1] * layout.lines
    table = table.view(panels, lines, PANEL, layout.inputs_a_word, dtype=layout.encoding)
    out = out.view(out.shape[0], lines, layout.inputs_a_word)
    for row in k.parallel(tokens.shape[0]):
        token = tokens[row]
        known = (token >= 0) & (token < panels * PANEL)
        for line in k.range(lines):
            for i in range(layout.inputs_a_word):
                out[row, line, i] = 0
                with k.when(known):
                    out[row, line, i] = table[token // PANEL, line, token % PANEL, i]
