"""What the Pallas kernels share. Mosaic GPU's API moves between JAX releases, so launching goes through here."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

MULTIPROCESSORS = 132  # of an H100
TILE = 64  # the rows of a warpgroup's tile, and the block size on a GPU
WGMMA = plgpu.Layout.WGMMA  # a [64, n] tile, spread over a warpgroup's registers as the tensor cores want it
PER_ROW, PER_COLUMN = WGMMA.reduce(1), WGMMA.reduce(0)  # vectors that broadcast over such a tile with no shuffle
# How 16-bit operands lie in shared memory.
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


def across_columns(vector: jax.Array, width: int) -> jax.Array:
    """From one value for each of a tile's rows to [TILE, width]."""
    return jax.lax.broadcast_in_dim(vector, (TILE, width), [0])


def iota(axis: int) -> jax.Array:
    """Each element's row or column in a square tile."""
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=WGMMA)


def mma_layouts() -> tuple[Any, Any, Any]:
    """Of the left and right operands of `mma`, and of its sums."""
    return plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16), plgpu.Layout.MMA_ACC(jnp.bfloat16)


def mma(acc: jax.Array, a: jax.Array, b: jax.Array, interpret: bool) -> jax.Array:
    """acc + a @ b on the tensor cores of Ampere and later. The interpreter lacks the instruction."""
    return acc + jnp.dot(a, b, preferred_element_type=jnp.float32) if interpret else plgpu.mma(acc, a, b)


def launch(
    body: Callable[..., None], *, name: str, grid: dict[str, int], out: Any, scratch: Any = (), interpret: bool
) -> Callable[..., Any]:
    """`body(*inputs, *outputs, *scratch)` as a function of the inputs. Each point of the grid is one warpgroup."""
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )
