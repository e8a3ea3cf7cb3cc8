"""The kernels for `linear.matmul` with int4 weights: they unpack and multiply in one pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..int4 import QUARTER, TILE_IN, TILE_OUT, Int4Weight
from .mosaic import MULTIPROCESSORS, SWIZZLED, WGMMA, across_columns, launch, mma, mma_layouts


class Tiling(NamedTuple):
    rows: int  # of x, in a block: a multiple of 8
    splits: int  # blocks that share an output tile, each summing a run of the inputs
    stages: int  # input tiles in flight to a block


def choose_tiling(rows: int, weight: Int4Weight, hopper: bool) -> Tiling:
    """With few rows the kernel waits on memory latency, so the inputs are split until the card is full of blocks."""
    tile_rows = min(128 if hopper else 64, pl.cdiv(rows, 8) * 8)
    blocks = len(weight.packed) // TILE_OUT * pl.cdiv(rows, tile_rows)
    tiles = weight.packed.shape[1] // QUARTER
    wanted = MULTIPROCESSORS * (4 if tile_rows <= 32 else 1)
    choices = [n for n in range(1, max(tiles // 2, 1) + 1) if tiles % n == 0]
    splits = next((n for n in choices if blocks * n >= wanted), choices[-1])
    return Tiling(tile_rows, splits, stages=4 if tile_rows <= 32 else 2)


def int4_matmul(x: jax.Array, weight: Int4Weight, *, hopper: bool, interpret: bool) -> jax.Array:
    """x: bfloat16 [rows, in]. Returns float32 [rows, out].

    One warpgroup streams tiles into shared memory, unpacks them in registers and multiplies. The weights are the left
    operand, whose height is fixed at 64, so that a small batch wastes none of it.
    """
    (rows, inputs), (outputs, words) = x.shape, weight.packed.shape
    tiling = choose_tiling(rows, weight, hopper)
    steps = words // QUARTER // tiling.splits
    tiling = tiling._replace(stages=min(tiling.stages, steps))
    x = jnp.pad(x, ((0, -rows % tiling.rows), (0, 4 * words - inputs)))
    groups = TILE_IN // weight.group_size
    kernel, scratch = _with_wgmma(tiling, steps, groups) if hopper else _with_mma(tiling, steps, groups, interpret)
    partial_sums = launch(
        kernel,
        name="int4_matmul",
        grid={"tokens": len(x) // tiling.rows, "features": outputs // TILE_OUT, "split": tiling.splits},
        out=jax.ShapeDtypeStruct((tiling.splits, outputs, len(x)), jnp.float32),
        scratch=scratch,
        interpret=interpret,
    )(x, weight.packed, weight.scales, weight.zeros)
    return partial_sums.sum(0).T[:rows, : weight.shape[0]]


def _quarters(w_smem: Any, scales: Any, zeros: Any, layout: Any) -> Iterator[tuple[Any, jax.Array]]:
    """Unpacks a tile. Yields each run of its inputs, with their weights: bfloat16 [TILE_OUT, QUARTER]."""
    packed, group = plgpu.load(w_smem, layout=layout), TILE_IN // scales.shape[0]

    def spread(values: Any, quarter: int) -> jax.Array:
        def of_group(index: int) -> jax.Array:
            vector = plgpu.load(values.at[index], layout=layout.reduce(1), optimized=layout is WGMMA)
            return plgpu.layout_cast(across_columns(vector, QUARTER), layout)

        first = quarter * QUARTER // group
        if group >= QUARTER:
            return of_group(first)
        column = plgpu.broadcasted_iota(jnp.int32, (TILE_OUT, QUARTER), 1, layout=layout)
        return jnp.where(column < group, of_group(first), of_group(first + 1))

    for j in range(4):
        # 0x4300 is 128.0 in bfloat16, where the mantissa counts whole numbers: this gives 128 + q.
        bits = (packed >> jnp.uint16(4 * j)) & jnp.uint16(15) | jnp.uint16(0x4300)
        w = lax.bitcast_convert_type(bits, jnp.bfloat16) - (spread(zeros, j) + 128)
        yield pl.ds(j * QUARTER, QUARTER), w * spread(scales, j)


def _with_wgmma(tiling: Tiling, steps: int, groups: int) -> tuple[Any, list[Any]]:
    """For Hopper."""
    rows, _, stages = tiling

    def kernel(x_gmem: Any, w_gmem: Any, scales_gmem: Any, zeros_gmem: Any, out_gmem: Any, *scratch: Any) -> None:
        x_smem, w_smem, scales_smem, zeros_smem, ready = scratch
        features = pl.ds(lax.axis_index("features") * TILE_OUT, TILE_OUT)
        tokens, split = pl.ds(lax.axis_index("tokens") * rows, rows), lax.axis_index("split")

        def fetch(step: jax.Array | int, stage: jax.Array | int) -> None:
            tile = split * steps + step
            for source, target in (
                (w_gmem.at[features, pl.ds(tile * QUARTER, QUARTER)], w_smem),
                (scales_gmem.at[pl.ds(tile * groups, groups), features], scales_smem),
                (zeros_gmem.at[pl.ds(tile * groups, groups), features], zeros_smem),
                (x_gmem.at[tokens, pl.ds(tile * TILE_IN, TILE_IN)], x_smem),
            ):
                plgpu.copy_gmem_to_smem(source, target.at[stage], ready.at[stage])

        def accumulate(acc: Any) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(ready.at[stage])
                for inputs, w in _quarters(w_smem.at[stage], scales_smem.at[stage], zeros_smem.at[stage], WGMMA):
                    plgpu.wgmma(acc, w, x_smem.at[stage, :, inputs].T)
                plgpu.wgmma_wait(0)
                plgpu.commit_smem()  # orders the loads above before the copies that refill their stage
                pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))

            return acc[...]

        for stage in range(stages):
            fetch(stage, stage)
        out_gmem[split, features, tokens] = pl.run_scoped(accumulate, plgpu.ACC((TILE_OUT, rows), jnp.float32))

    return kernel, [
        plgpu.SMEM((stages, rows, TILE_IN), jnp.bfloat16, transforms=SWIZZLED),
        plgpu.SMEM((stages, TILE_OUT, QUARTER), jnp.uint16, transforms=SWIZZLED),
        *[plgpu.SMEM((stages, groups, TILE_OUT), jnp.bfloat16)] * 2,
        plgpu.Barrier(num_arrivals=4, num_barriers=stages),
    ]


def _with_mma(tiling: Tiling, steps: int, groups: int, interpret: bool) -> tuple[Any, list[Any]]:
    """For Ampere and Ada, whose copies need whole swizzled tiles. Scales are smaller, so they are read directly."""
    rows, (left, right, sums) = tiling.rows, mma_layouts()

    def kernel(x_gmem: Any, w_gmem: Any, scales_gmem: Any, zeros_gmem: Any, out_gmem: Any) -> None:
        tokens, features, split = map(lax.axis_index, ("tokens", "features", "split"))
        outputs = pl.ds(features * TILE_OUT, TILE_OUT)

        def step(indices: tuple[jax.Array], x_smem: Any, w_smem: Any, acc: jax.Array) -> jax.Array:
            own = pl.ds((split * steps + indices[0]) * groups, groups), outputs
            for inputs, w in _quarters(w_smem, scales_gmem.at[own], zeros_gmem.at[own], left):
                acc = mma(acc, w, plgpu.load(x_smem.at[:, inputs].T, layout=right), interpret)
            if interpret:  # it copies as Hopper does, which needs a fence. On Ampere the pipeline's barrier is enough
                plgpu.commit_smem()
            return acc

        out_gmem[split, outputs, pl.ds(tokens * rows, rows)] = plgpu.emit_pipeline(
            step,
            grid=(steps,),
            in_specs=[
                plgpu.BlockSpec((rows, TILE_IN), lambda i: (tokens, split * steps + i), transforms=SWIZZLED),
                plgpu.BlockSpec((TILE_OUT, QUARTER), lambda i: (features, split * steps + i), transforms=SWIZZLED),
            ],
            max_concurrent_steps=tiling.stages,
            init_carry=plgpu.layout_cast(jnp.zeros((TILE_OUT, rows), jnp.float32), sums),
        )(x_gmem, w_gmem)

    return kernel, []
