"""How a product's warpgroups stream an int4 matrix through the tensor cores, and add up their sums.

Each warpgroup streams its own run of tiles into shared memory, unpacks them in registers and multiplies. The weights
are the left operand, whose height is fixed at 64, so that a small batch wastes none of it. Where a block has several
warpgroups, the first adds up their sums.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...weights.int4 import QUARTER, TILE_IN, TILE_OUT, Int4Weight
from . import Card, mosaic
from .mosaic import PER_ROW, SWIZZLED, WGMMA, Copies
from .tuning import Tiling

HALF = TILE_OUT // 2


class Stream(NamedTuple):
    """The shared memory that tiles arrive in. Each field leads with [warpgroups * stages]."""

    x: Any
    words: Any
    groups: Any  # scales and zeros
    barriers: Any


class Exchange(NamedTuple):
    """The shared memory in which a block's warpgroups leave their sums."""

    sums: Any  # float32 [warpgroups, rows, TILE_OUT]
    ready: Any  # a barrier


def _copies_a_stage(runs: int, card: Card) -> int:
    """Ampere's copies need larger tiles than scales and zeros make, so it reads those where they are."""
    return 1 + runs * (3 if card.tma else 1)


def int4_stream(weight: Int4Weight, runs: int, tiling: Tiling, card: Card) -> Stream:
    stages = tiling.warpgroups * tiling.stages
    groups = plgpu.SMEM((stages, 2, runs, TILE_IN // weight.group_size, TILE_OUT), jnp.bfloat16)
    return Stream(
        x=plgpu.SMEM((stages, tiling.rows, TILE_IN), jnp.bfloat16, transforms=SWIZZLED),
        words=plgpu.SMEM((stages, TILE_OUT, QUARTER), jnp.uint16, transforms=SWIZZLED),
        groups=groups if card.tma else None,
        barriers=Copies.barriers(stages, _copies_a_stage(runs, card), card),
    )


def exchange_for(tiling: Tiling) -> Exchange:
    return Exchange(
        sums=plgpu.SMEM((tiling.warpgroups, tiling.rows, TILE_OUT), jnp.float32),
        ready=plgpu.Barrier(num_arrivals=tiling.warpgroups) if tiling.warpgroups > 1 else None,
    )


def _warpgroup(count: int) -> Any:
    return lax.axis_index("warpgroup") if count > 1 else 0


def finish(sums: jax.Array, exchange: Exchange, use: Callable[[Any], None]) -> None:
    """Calls `use(total)` once in the block. `total(first, n)` is n features of all warpgroups' sums: [rows, n]."""
    warpgroups, rows = exchange.sums.shape[:2]
    mosaic.store_transposed(exchange.sums.at[_warpgroup(warpgroups)], sums)

    def total(first: int, n: int) -> jax.Array:
        layout = plgpu.Layout.WG_STRIDED((rows, n), 2)
        terms = (mosaic.load(exchange.sums.at[i, :, pl.ds(first, n)], layout) for i in range(warpgroups))
        return functools.reduce(operator.add, terms)

    if warpgroups == 1:
        use(total)
        return
    plgpu.barrier_arrive(exchange.ready)

    @pl.when(_warpgroup(warpgroups) == 0)
    def _() -> None:
        plgpu.barrier_wait(exchange.ready)
        use(total)


def multiply(
    x_gmem: Any,
    weight_gmem: Int4Weight,
    stream: Stream,
    rows: Any,
    runs: list[jax.Array],
    split: Any,
    tiling: Tiling,
    card: Card,
) -> jax.Array:
    """Returns this warpgroup's sums [TILE_OUT, rows]. Their features are one or two equal runs, beginning at `runs`."""
    x_smem, w_smem, groups_smem, barriers = stream
    copies = Copies(barriers, _copies_a_stage(len(runs), card))
    height = TILE_OUT // len(runs)
    groups = TILE_IN // weight_gmem.group_size
    stages = tiling.stages
    steps = x_gmem.shape[1] // TILE_IN // (tiling.splits * tiling.warpgroups)
    first_tile = (split * tiling.warpgroups + _warpgroup(tiling.warpgroups)) * steps
    first_stage = _warpgroup(tiling.warpgroups) * stages

    def groups_gmem(step: Any, kind: int, run: int) -> Any:
        """Scales or zeros for a whole tile, of which those in the run's own rows count."""
        index = pl.ds((first_tile + step) * groups, groups), pl.ds(runs[run] - run * height, TILE_OUT)
        return (weight_gmem.scales, weight_gmem.zeros)[kind].at[index]

    def fetch(step: Any, stage: Any) -> None:
        tile = first_tile + step
        for run, first in enumerate(runs):
            words = weight_gmem.packed.at[pl.ds(first, height), pl.ds(tile * QUARTER, QUARTER)]
            copies.start(stage, words, w_smem.at[stage, pl.ds(run * height, height)])
            for kind in range(2 * card.tma):
                copies.start(stage, groups_gmem(step, kind, run), groups_smem.at[stage, kind, run])
        copies.start(stage, x_gmem.at[rows, pl.ds(tile * TILE_IN, TILE_IN)], x_smem.at[stage])

    def advance(step: jax.Array, sums: jax.Array) -> jax.Array:
        stage = first_stage + lax.rem(step, stages)
        copies.wait(stage, stages - 1, step + stages <= steps)
        scales, zeros = (
            [groups_smem.at[stage, k, run] if card.tma else groups_gmem(step, k, run) for run in range(len(runs))]
            for k in range(2)
        )
        pairs = (
            (w, mosaic.Transposed(x_smem.at[stage, :, inputs]))
            for inputs, w in _quarters(w_smem.at[stage], scales, zeros, card)
        )
        if tiling.warpgroups == 1:
            sums = mosaic.add_products(sums, pairs, card)
        else:  # a quarter holds its registers until its product ends, and wide blocks need them to fit side by side
            for pair in pairs:
                sums = mosaic.add_products(sums, [pair], card)
        mosaic.commit(card)
        pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
        return sums

    for step in range(stages):
        fetch(step, first_stage + step)
    return lax.fori_loop(0, steps, advance, mosaic.zeros((TILE_OUT, tiling.rows)))


def _quarters(w_smem: Any, scales: list[Any], zeros: list[Any], card: Card) -> Iterator[tuple[Any, jax.Array]]:
    """Unpacks a tile. Yields each quarter of its inputs, with their weights: bfloat16 [TILE_OUT, QUARTER]."""
    packed = plgpu.load(w_smem, layout=WGMMA)
    group = TILE_IN // scales[0].shape[0]

    def spread(runs: list[Any], quarter: int) -> jax.Array:
        def of_group(index: int) -> jax.Array:
            vector, *lower = (plgpu.load(run.at[index], layout=PER_ROW, optimized=False) for run in runs)
            if lower:
                row = plgpu.broadcasted_iota(jnp.int32, (TILE_OUT,), 0, layout=PER_ROW)
                vector = jnp.where(row < HALF, vector, lower[0])
            return mosaic.across_columns(vector, QUARTER)

        first = quarter * QUARTER // group
        if group >= QUARTER:
            return of_group(first)
        return jnp.where(mosaic.iota(1) < group, of_group(first), of_group(first + 1))

    for j in range(4):
        nibbles = mosaic.nibbles_plus_128(packed, 4 * j, card) - 128  # bfloat16 would round a zero point + 128
        w = nibbles - spread(zeros, j)
        yield pl.ds(j * QUARTER, QUARTER), w * spread(scales, j)
