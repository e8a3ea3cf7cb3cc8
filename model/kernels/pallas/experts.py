"""The Pallas version of a mixture's grouped products, with dense or int4 weights.

The grid has a block for each tile of pairs and each 64 rows of an expert's matrix. A block looks up its tile's expert,
and ends at once if the tile is not in use.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...backend import Context
from ...config import Activation
from ...weights.int4 import TILE_IN, TILE_OUT, Int4Weight
from ...weights.matrices import as_stored_takes
from ...weights.params import Experts, Linear
from ..xla import linear
from ..xla.experts import add_low_rank
from . import Card, mosaic, streams
from .mosaic import SWIZZLED, TILE, Copies
from .streams import HALF, Exchange, Stream
from .tuning import Tiling


def fewest_rows(p: Experts, card: Card) -> int:
    """Of a tile. Ampere copies pieces of 8 by 64 four at a time, and a dense stage may be only 64 inputs wide."""
    packed = all(isinstance(each.weight, Int4Weight) for each in (p.gate_up, p.down))
    return 8 if card.tma or packed else 32


def grouped(p: Experts, x: jax.Array, experts: jax.Array, context: Context, card: Card) -> jax.Array:
    """See `xla.experts.Grouped`. The results of tiles that are not in use hold anything."""
    config = context.layer.experts
    assert config is not None
    if p.gate_up.low_rank is not None:
        both = _adapted(x, p.gate_up, experts, config.count, context.adapter_places, card)
        gated = linear.gate(both, context.layer.activation).astype(x.dtype)
        return _adapted(gated, p.down, experts, config.count, context.adapter_places, card)
    gated = _product(x.reshape(-1, x.shape[2]), p.gate_up.weight, experts, config.count, context.layer.activation, card)
    return _product(gated, p.down.weight, experts, config.count, None, card).reshape(x.shape)


def _adapted(
    x: jax.Array, layer: Linear, experts: jax.Array, count: int, places: jax.Array | None, card: Card
) -> jax.Array:
    """x: [tiles, height, in]. Returns float32 [tiles, height, out]."""

    def of_tile(y: jax.Array, x: jax.Array, expert: jax.Array, places: jax.Array | None) -> jax.Array:
        return add_low_rank(y.astype(jnp.float32), x, layer, expert, places, count)

    y = _product(x.reshape(-1, x.shape[2]), layer.weight, experts, count, None, card)
    return jax.vmap(of_tile)(y.reshape(*x.shape[:2], -1), x, experts, places)


def _product(
    x: jax.Array, weight: Any, experts: jax.Array, count: int, gate: Activation | None, card: Card
) -> jax.Array:
    """x: bfloat16 [tiles * height, in]. With `gate`, a block has 32 rows of a gate and 32 of an up projection."""
    height = len(x) // len(experts)
    halves = 2 if gate else 1
    width = weight.shape[0] // count // halves
    columns = TILE_OUT // halves  # of the result, in a block
    if packed := isinstance(weight, Int4Weight):
        x, weight = as_stored_takes(x, weight)
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % TILE_IN)))
    inputs = TILE_IN if packed else math.gcd(x.shape[1], 2 * TILE)  # in a stage
    stages = min(4 if height <= 16 else 2, x.shape[1] // inputs)
    tiling = Tiling(rows=height, splits=1, warpgroups=1, stages=stages)  # type: ignore[arg-type]
    grid = {"tile": len(experts), "features": width // columns}

    def kernel(
        x_gmem: Any, weight_gmem: Any, experts_gmem: Any, out_gmem: Any, stream: Stream, exchange: Exchange
    ) -> None:
        tile, features = map(lax.axis_index, grid)
        expert = experts_gmem[tile]
        rows = pl.ds(tile * height, height)
        target = out_gmem.at[rows, pl.ds(features * columns, columns)]

        def store(total: Callable[[int, int], jax.Array]) -> None:
            result = total(0, columns)
            mosaic.store(target, linear.activate(result, gate) * total(HALF, HALF) if gate else result)

        @pl.when(expert < count)
        def _() -> None:
            runs = [(expert * halves + half) * width + features * columns for half in range(halves)]
            if packed:
                sums = streams.multiply(x_gmem, weight_gmem, stream, rows, runs, 0, tiling, card)
            else:
                sums = _multiply_dense(x_gmem, weight_gmem, stream, rows, runs, card)
            streams.finish(sums, exchange, store)

    stream = (
        streams.int4_stream(weight, halves, tiling, card) if packed else _dense_stream(inputs, halves, tiling, card)
    )
    return mosaic.launch(
        kernel,
        card,
        name="experts_gate_up" if gate else "experts_down",
        grid=grid,
        out=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        scratch=[stream, streams.exchange_for(tiling)],
    )(x, weight, experts)


def _dense_stream(inputs: int, runs: int, tiling: Tiling, card: Card) -> Stream:
    return Stream(
        x=plgpu.SMEM((tiling.stages, tiling.rows, inputs), jnp.bfloat16, transforms=SWIZZLED),
        words=plgpu.SMEM((tiling.stages, TILE_OUT, inputs), jnp.bfloat16, transforms=SWIZZLED),
        groups=None,
        barriers=Copies.barriers(tiling.stages, 1 + runs, card),
    )


def _multiply_dense(
    x_gmem: Any, weight_gmem: Any, stream: Stream, rows: Any, runs: list[jax.Array], card: Card
) -> jax.Array:
    """Like `streams.multiply`, for one warpgroup."""
    x_smem, w_smem, _, barriers = stream
    stages, height, inputs = x_smem.shape
    copies = Copies(barriers, 1 + len(runs))
    features = TILE_OUT // len(runs)
    steps = x_gmem.shape[1] // inputs
    pieces = [pl.ds(at, TILE) for at in range(0, inputs, TILE)]

    def fetch(step: Any, stage: Any) -> None:
        columns = pl.ds(step * inputs, inputs)
        for run, first in enumerate(runs):
            target = w_smem.at[stage, pl.ds(run * features, features)]
            copies.start(stage, weight_gmem.at[pl.ds(first, features), columns], target)
        copies.start(stage, x_gmem.at[rows, columns], x_smem.at[stage])

    def advance(step: jax.Array, sums: jax.Array) -> jax.Array:
        stage = lax.rem(step, stages)
        copies.wait(stage, stages - 1, step + stages <= steps)
        pairs = [(w_smem.at[stage, :, piece], mosaic.Transposed(x_smem.at[stage, :, piece])) for piece in pieces]
        sums = mosaic.add_products(sums, pairs, card)
        mosaic.commit(card)
        pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
        return sums

    for step in range(stages):
        fetch(step, step)
    return lax.fori_loop(0, steps, advance, mosaic.zeros((TILE_OUT, height)))
