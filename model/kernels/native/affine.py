"""A vision tower's product, with the norm before it and the bias, activation and addition after it."""

import jax
import jax.numpy as jnp

from ...config import Activation
from ...weights.tower import LayerNorm
from . import ffi, maths
from .arithmetic import Arithmetic
from .buffers import Buffer
from .code import Kernel
from .ffi import Cpu
from .panels import PANEL, Format, Panels
from .products import MOST_ROWS, equal_height, panel_results, prepare_row, room_to_prepare
from .values import ceil_div, minimum


def apply(
    x: jax.Array,
    weight: Panels,
    bias: jax.Array | None,
    live: jax.Array,
    norm: LayerNorm | None,
    activation: Activation | None,
    onto: jax.Array | None,
    arithmetic: type[Arithmetic],
    cpu: Cpu,
) -> jax.Array:
    outputs, inputs = weight.shape
    more = len(weight.data) * PANEL - outputs
    bias = None if bias is None else jnp.pad(bias, (0, more))
    onto = None if onto is None else jnp.pad(onto, ((0, 0), (0, more)))
    operands = x, norm and norm.weight, norm and norm.bias, weight.data, bias, onto, live
    results = ffi.floats(len(x), outputs + more), room_to_prepare(len(x), weight, arithmetic)
    constants = {"layout": weight.format, "arithmetic": arithmetic, "activation": activation}
    out, _ = ffi.call(affine, cpu, operands, results, (), size=inputs, eps=norm.eps if norm else 0.0, **constants)
    return out[:, :outputs]


def affine(
    k: Kernel,
    x: Buffer,
    norm_weight: Buffer | None,
    norm_bias: Buffer | None,
    weights: Buffer,
    bias: Buffer | None,
    onto: Buffer | None,
    live_rows: Buffer,
    out: Buffer,
    prepared: Buffer,
    *,
    size: int,
    eps: float,
    layout: Format,
    arithmetic: type[Arithmetic],
    activation: Activation | None,
) -> None:
    way = arithmetic(layout)
    rows = x.shape[0]
    panels = weights.shape[0]
    groups = ceil_div(size, layout.group)
    spare = groups * layout.group - size
    live = minimum(live_rows[()], rows)
    prepared = prepared.view(groups, prepared.shape[1], way.row_size)

    for row in k.parallel(rows, grain=8):
        with k.when(row < live):
            padded = k.scratch(groups * layout.group)
            maths.fill(k, padded.at(size).view(spare), spare, 0)
            if norm_weight is None or norm_bias is None:
                maths.copy(k, x.at(row), padded, size)
            else:
                _layer_norm(k, x.at(row), norm_weight, norm_bias, padded, size, eps)
            prepare_row(k, way, padded.view(groups, layout.group), None, 1, prepared, row)
        with k.when(row >= live):
            for panel in k.range(panels):
                maths.fill(k, out.at(row, panel * PANEL).view(PANEL), PANEL, 0)

    for turn in k.parallel(ceil_div(live, MOST_ROWS) * panels):
        panel = turn % panels
        height = equal_height(live)
        first = turn // panels * height
        count = minimum(live - first, height)
        for row, lanes, result in panel_results(k, way, prepared, first, count, weights, panel, None, panels):
            columns = lanes + panel * PANEL
            if bias is not None:
                result += bias[columns]
            if activation:
                result = maths.activate(k, result, activation)
            if onto is not None:
                result += onto[row, columns]
            out[row, columns] = result


def _layer_norm(k: Kernel, x: Buffer, weight: Buffer, bias: Buffer, out: Buffer, size: int, eps: float) -> None:
    total = k.variable(k.zeros())
    for lanes in k.vectors(size):
        total.set(total + x[lanes])
    mean = maths.lane_sum(total) / size
    for lanes in k.vectors(size):
        out[lanes] = x[lanes] - mean
    scale = maths.inverse_root(k, maths.sum_of_squares(k, out, size) / size + eps)
    for lanes in k.vectors(size):
        out[lanes] = k.fma(out[lanes] * scale, weight[lanes], bias[lanes])
