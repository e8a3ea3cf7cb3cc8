"""The Hopper kernel for `linear.matmul` with int4 weights: it unpacks and multiplies in one pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..int4 import QUARTER, TILE_IN, TILE_OUT, Int4Weight
from .mosaic import PER_ROW, SWIZZLED, WGMMA, launch

_MULTIPROCESSORS = 132  # of an H100


class Tiling(NamedTuple):
    rows: int  # of x, in a block: a multiple of 8
    splits: int  # blocks that share an output tile, each summing a run of the inputs
    stages: int  # input tiles in flight to a block


def choose_tiling(rows: int, weight: Int4Weight) -> Tiling:
    """With few rows the kernel waits on memory latency, so the inputs are split until the card is full of blocks."""
    tile_rows = min(128, pl.cdiv(rows, 8) * 8)
    blocks = len(weight.packed) // TILE_OUT * pl.cdiv(rows, tile_rows)
    tiles = weight.packed.shape[1] // QUARTER
    wanted = _MULTIPROCESSORS * (4 if tile_rows <= 32 else 1)
    choices = [n for n in range(1, max(tiles // 2, 1) + 1) if tiles % n == 0]
    splits = next((n for n in choices if blocks * n >= wanted), choices[-1])
    return Tiling(tile_rows, splits, stages=4 if tile_rows <= 32 else 2)


def int4_matmul(x: jax.Array, weight: Int4Weight, *, interpret: bool, tiling: Tiling | None = None) -> jax.Array:
    """x: bfloat16 [rows, in]. Returns float32 [rows, out].

    One warpgroup streams tiles into shared memory, unpacks them in registers and multiplies. The weights are wgmma's
    left operand, whose height is fixed at 64, so that a small batch wastes none of it.
    """
    (rows, inputs), group = x.shape, weight.group_size
    tile_rows, splits, stages = tiling or choose_tiling(rows, weight)
    outputs, words = weight.packed.shape
    steps, groups = words // QUARTER // splits, TILE_IN // group
    stages = min(stages, steps)
    x = jnp.pad(x, ((0, -rows % tile_rows), (0, 4 * words - inputs)))

    def kernel(x_gmem: Any, w_gmem: Any, scales_gmem: Any, zeros_gmem: Any, out_gmem: Any, *scratch: Any) -> None:
        x_smem, w_smem, scales_smem, zeros_smem, ready = scratch
        features = pl.ds(lax.axis_index("features") * TILE_OUT, TILE_OUT)
        tokens = pl.ds(lax.axis_index("tokens") * tile_rows, tile_rows)
        split = lax.axis_index("split")

        def fetch(step: jax.Array | int, stage: jax.Array | int) -> None:
            tile = split * steps + step
            for source, target in (
                (w_gmem.at[features, pl.ds(tile * QUARTER, QUARTER)], w_smem),
                (scales_gmem.at[pl.ds(tile * groups, groups), features], scales_smem),
                (zeros_gmem.at[pl.ds(tile * groups, groups), features], zeros_smem),
                (x_gmem.at[tokens, pl.ds(tile * TILE_IN, TILE_IN)], x_smem),
            ):
                plgpu.copy_gmem_to_smem(source, target.at[stage], ready.at[stage])

        def spread(values_smem: Any, quarter: int) -> jax.Array:
            """Each weight's scale or zero, for one quarter of a tile."""

            def of_group(index: int) -> jax.Array:
                values = plgpu.load(values_smem.at[index], layout=PER_ROW)
                return lax.broadcast_in_dim(values, (TILE_OUT, QUARTER), [0])

            first = quarter * QUARTER // group
            if group >= QUARTER:
                return of_group(first)
            column = plgpu.broadcasted_iota(jnp.int32, (TILE_OUT, QUARTER), 1, layout=WGMMA)
            return jnp.where(column < group, of_group(first), of_group(first + 1))

        def accumulate(acc: Any) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(ready.at[stage])
                packed = plgpu.load(w_smem.at[stage], layout=WGMMA)
                for j in range(4):
                    # 0x4300 is 128.0 in bfloat16, where the mantissa counts whole numbers: this gives 128 + q.
                    bits = (packed >> jnp.uint16(4 * j)) & jnp.uint16(15) | jnp.uint16(0x4300)
                    w = lax.bitcast_convert_type(bits, jnp.bfloat16) - (spread(zeros_smem.at[stage], j) + 128)
                    w *= spread(scales_smem.at[stage], j)
                    plgpu.wgmma(acc, w, x_smem.at[stage, :, pl.ds(j * QUARTER, QUARTER)].T)
                plgpu.wgmma_wait(0)
                plgpu.commit_smem()  # orders the loads above before the copies that refill their stage
                pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))

            return acc[...]

        for stage in range(stages):
            fetch(stage, stage)
        out_gmem[split, features, tokens] = pl.run_scoped(accumulate, plgpu.ACC((TILE_OUT, tile_rows), jnp.float32))

    partial_sums = launch(
        kernel,
        name="int4_matmul",
        grid={"tokens": len(x) // tile_rows, "features": outputs // TILE_OUT, "split": splits},
        out=jax.ShapeDtypeStruct((splits, outputs, len(x)), jnp.float32),
        scratch=[
            plgpu.SMEM((stages, tile_rows, TILE_IN), jnp.bfloat16, transforms=SWIZZLED),
            plgpu.SMEM((stages, TILE_OUT, QUARTER), jnp.uint16, transforms=SWIZZLED),
            plgpu.SMEM((stages, groups, TILE_OUT), jnp.bfloat16),
            plgpu.SMEM((stages, groups, TILE_OUT), jnp.bfloat16),
            plgpu.Barrier(num_arrivals=4, num_barriers=stages),
        ],
        interpret=interpret,
    )(x, weight.packed, weight.scales, weight.zeros)
    return partial_sums.sum(0).T[:rows, : weight.shape[0]]
