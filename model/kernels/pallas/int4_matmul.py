"""The Pallas version of `linear`'s products with int4 weights, which unpacks and multiplies in one pass.

One warpgroup streams tiles into shared memory, unpacks them in registers and multiplies. The weights are the left
operand, whose height is fixed at 64, so that a small batch wastes none of it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...weights.int4 import QUARTER, TILE_IN, TILE_OUT, Int4Weight
from . import Card, mosaic
from .mosaic import MULTIPROCESSORS, PER_ROW, SWIZZLED, WGMMA, Copies

_HALF = TILE_OUT // 2


class Tiling(NamedTuple):
    rows: int  # of x, in a block: a multiple of 8
    splits: int  # blocks that share an output tile, each summing a run of the inputs
    steps: int  # input tiles in that run
    stages: int  # input tiles in flight to a block


def choose_tiling(rows: int, weight: Int4Weight, hopper: bool, may_split: bool) -> Tiling:
    """With few rows the kernel waits on memory latency, so the inputs are split until the card is full of blocks."""
    tile_rows = min(128 if hopper else 64, pl.cdiv(rows, 8) * 8)
    blocks = len(weight.packed) // TILE_OUT * pl.cdiv(rows, tile_rows)
    tiles = weight.packed.shape[1] // QUARTER
    wanted = MULTIPROCESSORS * (4 if tile_rows <= 32 else 1) * may_split
    choices = [n for n in range(1, max(tiles // 2, 1) + 1) if tiles % n == 0]
    splits = next((n for n in choices if blocks * n >= wanted), choices[-1])
    return Tiling(tile_rows, splits, tiles // splits, min(4 if tile_rows <= 16 else 2, tiles // splits))


def partial_sums(x: jax.Array, weight: Int4Weight, card: Card) -> jax.Array:
    """x: bfloat16 [rows, in]. Returns float32 parts."""
    tiling = choose_tiling(len(x), weight, card.hopper, may_split=True)
    x, outputs = _padded(x, weight, tiling), len(weight.packed)
    grid = {"tokens": len(x) // tiling.rows, "features": outputs // TILE_OUT, "split": tiling.splits}

    def kernel(x_gmem: Any, weight_gmem: Int4Weight, out_gmem: Any, scratch: Any) -> None:
        tokens, features, split = map(lax.axis_index, grid)
        rows, first = pl.ds(tokens * tiling.rows, tiling.rows), features * TILE_OUT
        sums = _multiply(x_gmem, weight_gmem, scratch, rows, [first], split * tiling.steps, tiling, card)
        mosaic.store_transposed(out_gmem.at[split, rows, pl.ds(first, TILE_OUT)], sums)

    out = jax.ShapeDtypeStruct((tiling.splits, len(x), outputs), jnp.float32)
    scratch = [_scratch(weight, 1, tiling, card)]
    parts = mosaic.launch(kernel, card, name="int4_matmul", grid=grid, out=out, scratch=scratch)(x, weight)
    return parts[..., : weight.shape[0]]


def swiglu(x: jax.Array, weight: Int4Weight, card: Card) -> jax.Array:
    """A tile is 32 rows of the gate projection above the same rows of the up projection. Returns bfloat16."""
    tiling = choose_tiling(len(x), weight, card.hopper, may_split=False)
    x, width = _padded(x, weight, tiling), weight.shape[0] // 2
    grid = {"tokens": len(x) // tiling.rows, "features": width // _HALF}

    def kernel(x_gmem: Any, weight_gmem: Int4Weight, out_gmem: Any, scratch: Any, sums_smem: Any) -> None:
        tokens, features = map(lax.axis_index, grid)
        rows, first = pl.ds(tokens * tiling.rows, tiling.rows), features * _HALF
        sums = _multiply(x_gmem, weight_gmem, scratch, rows, [first, width + first], 0, tiling, card)
        mosaic.store_transposed(sums_smem, sums)
        layout = plgpu.Layout.WG_STRIDED((tiling.rows, _HALF), 2)
        gate, up = (mosaic.load(sums_smem.at[:, pl.ds(at, _HALF)], layout) for at in (0, _HALF))
        mosaic.store(out_gmem.at[rows, pl.ds(first, _HALF)], jax.nn.silu(gate) * up)

    out = jax.ShapeDtypeStruct((len(x), width), x.dtype)
    scratch = [_scratch(weight, 2, tiling, card), plgpu.SMEM((tiling.rows, TILE_OUT), jnp.float32)]
    return mosaic.launch(kernel, card, name="int4_swiglu", grid=grid, out=out, scratch=scratch)(x, weight)


def _padded(x: jax.Array, weight: Int4Weight, tiling: Tiling) -> jax.Array:
    return jnp.pad(x, ((0, -len(x) % tiling.rows), (0, 4 * weight.packed.shape[1] - x.shape[1])))


def _copies_a_stage(runs: int, card: Card) -> int:
    """Ampere's copies need larger tiles than scales and zeros make, so it reads those where they are."""
    return 1 + runs * (3 if card.hopper else 1)


def _scratch(weight: Int4Weight, runs: int, tiling: Tiling, card: Card) -> tuple[Any, ...]:
    groups = plgpu.SMEM((tiling.stages, 2, runs, TILE_IN // weight.group_size, TILE_OUT), jnp.bfloat16)
    return (
        plgpu.SMEM((tiling.stages, tiling.rows, TILE_IN), jnp.bfloat16, transforms=SWIZZLED),
        plgpu.SMEM((tiling.stages, TILE_OUT, QUARTER), jnp.uint16, transforms=SWIZZLED),
        groups if card.hopper else None,
        Copies.barriers(tiling.stages, _copies_a_stage(runs, card), card),
    )


def _multiply(
    x_gmem: Any,
    weight_gmem: Int4Weight,
    scratch: Any,
    rows: Any,
    runs: list[jax.Array],
    first_tile: Any,
    tiling: Tiling,
    card: Card,
) -> jax.Array:
    """Returns the sums [TILE_OUT, rows]. Their features are one or two equal runs, which begin at `runs`."""
    x_smem, w_smem, groups_smem, barriers = scratch
    copies, stages = Copies(barriers, _copies_a_stage(len(runs), card)), tiling.stages
    height, groups = TILE_OUT // len(runs), TILE_IN // weight_gmem.group_size

    def groups_gmem(step: Any, kind: int, run: int) -> Any:
        """Scales or zeros for a whole tile, of which those in the run's own rows count."""
        index = pl.ds((first_tile + step) * groups, groups), pl.ds(runs[run] - run * height, TILE_OUT)
        return (weight_gmem.scales, weight_gmem.zeros)[kind].at[index]

    def fetch(step: Any, stage: Any) -> None:
        tile = first_tile + step
        for run, first in enumerate(runs):
            words = weight_gmem.packed.at[pl.ds(first, height), pl.ds(tile * QUARTER, QUARTER)]
            copies.start(stage, words, w_smem.at[stage, pl.ds(run * height, height)])
            for kind in range(2 * card.hopper):
                copies.start(stage, groups_gmem(step, kind, run), groups_smem.at[stage, kind, run])
        copies.start(stage, x_gmem.at[rows, pl.ds(tile * TILE_IN, TILE_IN)], x_smem.at[stage])

    def advance(step: jax.Array, sums: jax.Array) -> jax.Array:
        stage = lax.rem(step, stages)
        copies.wait(stage, stages - 1, step + stages <= tiling.steps)
        scales, zeros = (
            [groups_smem.at[stage, k, run] if card.hopper else groups_gmem(step, k, run) for run in range(len(runs))]
            for k in range(2)
        )
        pairs = (
            (w, mosaic.Transposed(x_smem.at[stage, :, inputs]))
            for inputs, w in _quarters(w_smem.at[stage], scales, zeros, card)
        )
        sums = mosaic.add_products(sums, pairs, card)
        mosaic.commit(card)
        pl.when(step + stages < tiling.steps)(lambda: fetch(step + stages, stage))
        return sums

    for stage in range(stages):
        fetch(stage, stage)
    return lax.fori_loop(0, tiling.steps, advance, mosaic.zeros((TILE_OUT, tiling.rows)))


def _quarters(w_smem: Any, scales: list[Any], zeros: list[Any], card: Card) -> Iterator[tuple[Any, jax.Array]]:
    """Unpacks a tile. Yields each quarter of its inputs, with their weights: bfloat16 [TILE_OUT, QUARTER]."""
    packed, group = plgpu.load(w_smem, layout=WGMMA), TILE_IN // scales[0].shape[0]

    def spread(runs: list[Any], quarter: int) -> jax.Array:
        def of_group(index: int) -> jax.Array:
            vector, *lower = (plgpu.load(run.at[index], layout=PER_ROW, optimized=False) for run in runs)
            if lower:
                row = plgpu.broadcasted_iota(jnp.int32, (TILE_OUT,), 0, layout=PER_ROW)
                vector = jnp.where(row < _HALF, vector, lower[0])
            return mosaic.across_columns(vector, QUARTER)

        first = quarter * QUARTER // group
        if group >= QUARTER:
            return of_group(first)
        return jnp.where(mosaic.iota(1) < group, of_group(first), of_group(first + 1))

    for j in range(4):
        w = mosaic.nibbles_plus_128(packed, 4 * j, card) - (spread(zeros, j) + 128)
        yield pl.ds(j * QUARTER, QUARTER), w * spread(scales, j)
