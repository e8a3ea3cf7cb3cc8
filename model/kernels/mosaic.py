"""What the Pallas kernels share. Mosaic GPU's API moves between JAX releases, so launching goes through here."""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

WGMMA = plgpu.Layout.WGMMA  # a [64, n] tile, spread over a warpgroup's registers as the tensor cores want it
PER_ROW, PER_COLUMN = WGMMA.reduce(1), WGMMA.reduce(0)  # vectors that broadcast over such a tile with no shuffle
# How 16-bit operands lie in shared memory.
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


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
