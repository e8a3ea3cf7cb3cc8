"""Products with a matrix in panels, with SwiGLU fused in, and the lookup of an embedding in the same layout."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...config import Activation
from . import codes, ffi, maths
from .arithmetic import Arithmetic, Strip
from .buffers import CACHE_LINE, Buffer, Lanes
from .code import Kernel
from .ffi import Cpu
from .panels import PANEL, Format, Panels
from .values import LANES, Index, Value, ceil_div, maximum, minimum

MOST_ROWS = 96  # that go through a panel together. Their activations stay in the second-level cache
_AHEAD = 4096  # the least number of bytes by which prefetching leads


class Outputs(NamedTuple):
    """Some of a panel's."""

    start: Index
    size: int


_WHOLE_PANEL = Outputs(0, PANEL)


def multiply(
    x: jax.Array,
    weight: Panels,
    live: jax.Array | None,
    arithmetic: type[Arithmetic],
    cpu: Cpu,
    gate: Activation | None = None,
) -> jax.Array:
    """x: float32 [rows, in]. Returns float32 [rows, out], with zeros from row `live` on.

    With `gate`, the matrix is whole panels of a gate above those of an up projection, and the result is their SwiGLU.
    """
    rows = len(x)
    halves = 2 if gate else 1
    inputs = in_groups(x, weight), turn_scales(weight), weight.data, jnp.int32(rows) if live is None else live
    outputs = ffi.floats(rows, len(weight.data) // halves * PANEL), room_to_prepare(rows, weight, arithmetic)
    shares = _shares(len(weight.data) // halves, cpu.threads)
    out, _ = ffi.call(product, cpu, inputs, outputs, **constants_of(weight, arithmetic), gate=gate, shares=shares)
    return out[:, : weight.shape[0] // halves]


def _shares(panels: int, threads: int) -> int:
    """The turns into which a panel's outputs are cut, so that a small matrix has work for every thread."""
    if panels >= threads:
        return 1
    return 2 if 2 * panels >= threads else PANEL // LANES


def in_groups(x: jax.Array, weight: Panels) -> jax.Array:
    """x in the order of the weight's columns, and padded to its whole groups."""
    if weight.order is not None:
        x = x[:, weight.order]
    return jnp.pad(x, ((0, 0), (0, weight.data.shape[1] * weight.format.group - x.shape[1])))


def turn_scales(weight: Panels) -> jax.Array | None:
    return weight.turn.scales if weight.turn else None


def constants_of(weight: Panels, arithmetic: type[Arithmetic]) -> dict[str, Any]:
    """What the code of any product depends on."""
    return {"layout": weight.format, "arithmetic": arithmetic, "rotation": weight.turn.rotation if weight.turn else 1}


def prepare_row(
    k: Kernel, way: Arithmetic, x: Buffer, scales: Buffer | None, rotation: int, prepared: Buffer, row: Value
) -> None:
    """x: [groups, group]. Applies any turn, and stores the result as row `row` of `prepared`."""
    size = way.layout.group
    for group in k.range(prepared.shape[0]):
        inputs = x.at(group)
        if scales is not None:
            own = scales.view(None, size).at(group)
            turned = k.scratch(size)
            for run in k.strips(size, max(rotation // LANES, 1)):
                vectors = [inputs[lanes] * own[lanes] for lanes in run]
                for lanes, vector in zip(run, maths.hadamard(k, vectors) if rotation > 1 else vectors, strict=True):
                    turned[lanes] = vector
            inputs = turned
        way.prepare(k, inputs, prepared.at(group, row))


def room_to_prepare(rows: int, weight: Panels, arithmetic: type[Arithmetic]) -> jax.ShapeDtypeStruct:
    """An odd number of rows keeps the groups of one row from falling into the same sets of the cache."""
    shape = weight.data.shape[1], rows | 1, arithmetic(weight.format).row_size
    return jax.ShapeDtypeStruct(shape, arithmetic.dtype)


def product(
    k: Kernel,
    x: Buffer,
    scales: Buffer | None,
    weights: Buffer,
    live_rows: Buffer,
    out: Buffer,
    prepared: Buffer,
    *,
    layout: Format,
    arithmetic: type[Arithmetic],
    rotation: int,
    gate: Activation | None,
    shares: int,
) -> None:
    way = arithmetic(layout)
    rows = x.shape[0]
    panels = weights.shape[0] // (2 if gate else 1)
    groups = weights.shape[1]
    live = minimum(live_rows[()], rows)
    x = x.view(rows, groups, layout.group)
    prepared = prepared.view(groups, prepared.shape[1], way.row_size)
    out = out.view(rows, panels, PANEL)

    for row in k.parallel(rows):
        with k.when(row < live):
            prepare_row(k, way, x.at(row), scales, rotation, prepared, row)
        with k.when(row >= live):
            for panel in k.range(panels):
                maths.fill(k, out.at(row, panel), PANEL, 0)

    blocks = ceil_div(live, MOST_ROWS)
    for turn in k.parallel(blocks * panels * shares):
        panel = turn // shares % panels
        outputs = Outputs(turn % shares * (PANEL // shares), PANEL // shares)
        height = equal_height(live)
        first = turn // (panels * shares) * height
        count = minimum(live - first, height)
        for row, lanes, result in panel_results(k, way, prepared, first, count, weights, panel, gate, panels, outputs):
            out[row, panel, lanes] = result


def equal_height(rows: Value) -> Value:
    """Of the fewest blocks that hold so many rows, in whole tiles."""
    return ceil_div(ceil_div(rows, ceil_div(rows, MOST_ROWS)), 6) * 6


def panel_results(
    k: Kernel,
    way: Arithmetic,
    prepared: Buffer,
    first: Value,
    count: Value,
    weights: Buffer,
    panel: Value,
    gate: Activation | None,
    apart: Index,
    outputs: Outputs = _WHOLE_PANEL,
) -> Iterator[tuple[Value, Lanes, Value]]:
    """Multiplies `count` prepared rows by one panel, and loops over the results by row and lanes.

    With `gate`, the panel gates the one that is `apart` panels after it.
    """
    groups = weights.shape[1]
    weights = weights.view(None, groups, way.layout.record.itemsize)
    halves = 2 if gate else 1
    totals = k.scratch(halves, MOST_ROWS, outputs.size)
    k.moves(groups * (halves * way.layout.record.itemsize * outputs.size // PANEL))
    for half in k.range(halves):
        for row in k.range(count):
            maths.fill(k, totals.at(half, row), outputs.size, 0)
        for group in k.range(groups):
            record = weights.at(panel + half * apart, group)
            _add_group(k, way, prepared.at(group), first, count, record, outputs, totals.at(half))
    for row in k.range(count):
        for lanes in k.vectors(outputs.size):
            result = totals[0, row, lanes]
            if gate:
                result = maths.activate(k, result, gate) * totals[1, row, lanes]
            yield first + row, lanes + outputs.start, result


def _add_group(
    k: Kernel, way: Arithmetic, x: Buffer, first: Value, count: Value, record: Buffer, outputs: Outputs, totals: Buffer
) -> None:
    """Adds one group's terms to totals: [count, outputs]. The group comes from memory once, and then from the cache."""
    layout = way.layout
    size = layout.record.itemsize
    # Each load also asks for weights further on. These requests are spread over all tiles, so memory never rests.
    loads = layout.lines * PANEL // LANES
    lead = ceil_div(_AHEAD * PANEL // outputs.size, size) * size
    ahead = k.variable(max(size, _AHEAD) if outputs.size == PANEL else lead + loads * CACHE_LINE)
    pace = minimum(ceil_div(size, loads * _passes(k, way, count)), CACHE_LINE)

    def prefetch(line: Index, lanes: Lanes) -> None:
        if outputs.size == PANEL:
            record.prefetch(ahead)
            ahead.set(ahead + pace)
        else:  # the same words of a later group, as the others are for other threads
            record.prefetch(lead + 4 * (line * PANEL + lanes.start))

    for row, height, width in k.tiles(count, way.accumulators(k), min(way.widest(k), outputs.size // LANES)):
        for vectors in k.strips(outputs.size, width):
            strip = Strip(k, layout, record, [lanes + outputs.start for lanes in vectors], prefetch)
            sums = way.multiply(k, x.at(first + row).view(height, way.row_size), height, strip)
            scales = strip.field("scales") if layout.scale_dtype else []
            for column, lanes in enumerate(vectors):
                for i in range(height):
                    before = totals[row + i, lanes]
                    more = sums[i][column]
                    totals[row + i, lanes] = k.fma(more, scales[column], before) if scales else before + more

    for _ in range(ceil_div(size - loads * CACHE_LINE, CACHE_LINE)):  # as many lines as the scales and zeros take
        record.prefetch(ahead)
        ahead.set(ahead + CACHE_LINE)


def _passes(k: Kernel, way: Arithmetic, rows: Value) -> Value:
    """How many tiles cover so many rows."""
    passes = k.variable(0)
    for _ in k.tiles(rows, way.accumulators(k), 1):
        passes.set(passes + 1)
    return maximum(passes, 1)


def gated(both: jax.Array, activation: Activation, cpu: Cpu) -> jax.Array:
    """SwiGLU on its own, for a projection that can't have it fused in."""
    width = both.shape[1] // 2
    return ffi.call(swiglu, cpu, [both], [ffi.floats(len(both), width)], width=width, activation=activation)[0]


def swiglu(k: Kernel, both: Buffer, out: Buffer, *, width: int, activation: Activation) -> None:
    for row in k.parallel(both.shape[0], grain=2):
        for lanes in k.vectors(width):
            out[row, lanes] = maths.activate(k, both[row, lanes], activation) * both[row, lanes + width]


def embed(table: Panels, tokens: jax.Array, cpu: Cpu) -> jax.Array:
    """Rows of a dense or coded matrix. An id outside it gives zeros."""
    width = table.data.shape[1] * table.format.group
    kernel = codes.lookup_coded if table.format.coding else lookup
    (out,) = ffi.call(kernel, cpu, [table.data, tokens], [ffi.floats(len(tokens), width)], layout=table.format)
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
