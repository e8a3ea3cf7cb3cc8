"""What the Pallas kernels share: all that depends on the version of Mosaic GPU, or on the generation of the card."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from ...cache import GPU_BLOCK_SIZE
from . import Card

THREADS = 128  # of a warpgroup
TILE = GPU_BLOCK_SIZE  # the rows of a warpgroup's tile, which the tensor cores fix at 64
WGMMA = plgpu.Layout.WGMMA  # a [64, n] tile, spread over a warpgroup's registers as the tensor cores want it
PER_ROW, PER_COLUMN = WGMMA.reduce(1), WGMMA.reduce(0)  # vectors that broadcast over such a tile with no shuffle
# How 16-bit operands lie in shared memory.
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


def launch(
    body: Callable[..., None],
    card: Card,
    *,
    name: str,
    grid: dict[str, int],
    out: Any,
    scratch: Any = (),
    warpgroups: int = 1,
    cluster: int = 1,
) -> Callable[..., Any]:
    """`body(*inputs, *outputs, *scratch)` as a function of the inputs.

    Each point of the grid is a block of `warpgroups`, or a `cluster` of blocks, along the axes of those names.
    Mosaic's sums across warps all use one scratch buffer, so a block of several warpgroups must have none.
    """
    if (size := _shared_bytes(scratch)) > card.shared_memory:
        raise ValueError(f"{name} needs {size:,} bytes of shared memory, and this card has {card.shared_memory:,}")
    axes: dict[str, Any] = {}
    if warpgroups > 1:
        axes |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    if cluster > 1:
        axes |= {"cluster": (cluster,), "cluster_names": ("cluster",)}
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if card.interpret else None,
        **axes,
    )


def _shared_bytes(scratch: Any) -> int:
    buffers = [entry for entry in jax.tree.leaves(scratch) if hasattr(entry, "dtype")]  # barriers take next to none
    return sum(math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize for buffer in buffers)


def with_spare_rows(rows: int, width: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((pl.cdiv(rows, 8) * 8, width), dtype)


def flat_layout(size: int, widest: int = 1) -> Any:
    """For a vector whose size is a multiple of 64. A thread's loads take up to `widest` neighbours."""
    return PER_ROW if size % THREADS else plgpu.Layout.WG_STRIDED((size,), math.gcd(size // THREADS, widest))


def load(ref: Any, layout: Any) -> jax.Array:
    """As float32, from memory of any arrangement."""
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def store(ref: Any, values: jax.Array) -> None:
    """As the memory's dtype, whatever its arrangement."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values.astype(ref.dtype), optimized=False)
    else:  # JAX 0.11, where this takes any arrangement
        ref[...] = values.astype(ref.dtype)


def load_total(partials_gmem: Any, row: jax.Array, columns: Any, layout: Any) -> jax.Array:
    """A piece of one row of a projection's output."""
    partials = (load(partials_gmem.at[i, row, columns], layout) for i in range(partials_gmem.shape[0]))
    return functools.reduce(operator.add, partials)


def load_transposed(ref: Any) -> jax.Array:
    """From [n, 64] to a float32 tile."""
    return plgpu.layout_cast(load(ref.T, plgpu.Layout.WGMMA_TRANSPOSED), WGMMA)


def load_top(ref: Any) -> jax.Array:
    """[a multiple of 8, 64] of a 16-bit operand in shared memory, with 16 columns to each warp."""
    tiling = plgpu.Tiling(((8, 64), (16,), (8,), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-5, -2), vector_dim=-1)
    return plgpu.load(ref, layout=layout, optimized=False)


def store_transposed(ref: Any, tile: jax.Array) -> None:
    store(ref.T, plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED))


def zeros(shape: Any, layout: Any = WGMMA) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def across_columns(vector: jax.Array, width: int) -> jax.Array:
    """From one value for each of a tile's rows to [rows, width]."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, (len(vector), width), [0]), WGMMA)


def across_rows(vector: jax.Array, height: int = TILE) -> jax.Array:
    """From one value for each of a tile's columns to [height, columns]."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, (height, len(vector)), [1]), WGMMA)


def iota(axis: int) -> jax.Array:
    """Each element's row or column in a square tile."""
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=WGMMA)


def inverse_rms(vector: jax.Array, eps: float) -> jax.Array:
    return jax.lax.rsqrt((vector * vector).sum() * (1 / len(vector)) + eps)


class Transposed(NamedTuple):
    """A right operand that is stored as [n, 64]."""

    smem: Any


def add_products(acc: jax.Array, pairs: Iterable[tuple[Any, Any]], card: Card) -> jax.Array:
    """acc + the sum of left @ right, on the tensor cores. acc is a float32 tile [64, n].

    A left is bfloat16 [64, 64], as a tile or in shared memory. A right is [64, n], in shared memory.
    """
    if not card.wgmma:
        for left, right in pairs:
            acc = _add_with_mma(acc, left, right, card.interpret)
        return acc

    def add(ref: Any) -> None:
        for left, right in pairs:
            plgpu.wgmma(ref, left, right.smem.T if isinstance(right, Transposed) else right)
        plgpu.wgmma_wait(0)

    return pl.run_state(add)(plgpu.ACC.init(acc))


def dots(left_smem: Any, right_smem: Any, card: Card) -> jax.Array:
    """Of each row of one [64, n] with each row of another."""

    def pair(rows: Any, piece: Any) -> tuple[Any, Any]:
        columns = pl.ds(piece * TILE, TILE)
        return left_smem.at[:, columns], Transposed(right_smem.at[rows, columns])

    pieces = left_smem.shape[1] // TILE
    half = TILE // 2
    if card.wgmma:
        return add_products(zeros((TILE, TILE)), [pair(slice(None), piece) for piece in range(pieces)], card)

    # The compiler loads all operands between two branches ahead of time. With more there, registers would spill.
    def with_rows(rows: Any) -> jax.Array:
        start = zeros((TILE, half))
        return jax.lax.fori_loop(0, pieces, lambda piece, acc: add_products(acc, [pair(rows, piece)], card), start)

    return jnp.concatenate([with_rows(pl.ds(at, half)) for at in (0, half)], axis=1)


def _add_with_mma(acc: jax.Array, left: Any, right: Any, interpret: bool) -> jax.Array:
    """`mma` takes both operands in registers, so the right one is loaded 16 stored rows by 64 columns at a time."""
    lefts = plgpu.Layout.MMA_LHS(jnp.bfloat16)
    rights = plgpu.Layout.MMA_RHS(jnp.bfloat16)
    if not isinstance(left, jax.Array):
        left = plgpu.load(afresh(left), layout=lefts)
    elif not interpret:
        left = _relabel(left, lefts)
    if interpret:  # it lacks the instruction
        mma: Any = lambda acc, a, b: acc + jnp.dot(a, b, preferred_element_type=jnp.float32)  # noqa: E731
    else:
        mma = plgpu.mma

    columns = []
    width = acc.shape[1]
    if isinstance(right, Transposed):
        smem = afresh(right.smem)
        step = math.gcd(width, 16)
        for at in range(0, width, step):
            columns.append(mma(acc[:, at : at + step], left, plgpu.load(smem.at[pl.ds(at, step)].T, layout=rights)))
    else:
        smem = afresh(right)
        for at in range(0, width, TILE):
            sums = acc[:, at : at + TILE]
            for k in range(0, TILE, 16):
                sums = mma(sums, left[:, k : k + 16], plgpu.load(smem.at[pl.ds(k, 16), pl.ds(at, TILE)], layout=rights))
            columns.append(sums)
    return jnp.concatenate(columns, axis=1)


def _relabel(tile: jax.Array, layout: Any) -> jax.Array:
    """`mma`'s left operand has each value in the same thread and register as WGMMA, but Mosaic has no cast for it."""

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout))
    def relabel(_: Any, array: Any) -> Any:
        target = layout.to_mgpu()
        registers = array.registers.reshape(target.registers_shape(tile.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    return relabel(tile)


def nibbles_plus_128(words: jax.Array, shift: int, card: Card) -> jax.Array:
    """Four bits of each value of a uint16 tile, as bfloat16. 0x4300 is 128.0, where the mantissa counts whole numbers.

    A register holds two values. Mosaic would shift them apart, so on a card this works on whole registers.
    """
    if card.interpret:
        return jax.lax.bitcast_convert_type(words >> shift & 15 | 0x4300, jnp.bfloat16)

    result = plgpu.ShapeDtypeStruct(words.shape, jnp.dtype(jnp.bfloat16), layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def unpack(_: Any, array: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        pair = ir.VectorType.get((2,), ir.BF16Type.get())
        code = f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 $0, t, 0x000F000F, 0x43004300, 0xEA; }}"  # t & a | b

        def both(register: Any) -> Any:
            return llvm.bitcast(pair, llvm.inline_asm(word, [llvm.bitcast(word, register)], code, "=r,r"))

        registers = np.vectorize(both, otypes=[object])(array.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=None)

    return unpack(words)


def afresh(smem: Any) -> Any:
    """The same memory, at an offset that the compiler can't see is 0.

    Otherwise it keeps what it has loaded from there, or works out every address before a loop, and registers spill.
    """
    return smem.at[pl.ds(pl.multiple_of(jax.lax.optimization_barrier(jnp.int32(0)), TILE), smem.shape[0])]


def commit(card: Card) -> None:
    """Orders ordinary uses of shared memory before the copies and products that follow. Ampere needs no fence."""
    if Copies.signal(card):
        plgpu.commit_smem()


class Copies:
    """Copies to shared memory in the background. Each stage takes `each` of them, and stages are awaited in order."""

    def __init__(self, barriers: Any, each: int) -> None:
        self._barriers = barriers
        self._each = each

    @staticmethod
    def signal(card: Card) -> bool:
        """TMA's copies signal a barrier, and Ampere's are counted. The interpreter has only TMA."""
        return card.tma or card.interpret

    @staticmethod
    def barriers(stages: int, each: int, card: Card) -> Any:
        """An entry of a kernel's scratch."""
        return plgpu.Barrier(num_arrivals=each, num_barriers=stages) if Copies.signal(card) else None

    def start(self, stage: Any, source: Any, target: Any) -> None:
        if self._barriers is None:
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.copy_gmem_to_smem(source, target, self._barriers.at[stage])

    def wait(self, stage: Any, later: int, started: jax.Array | None = None) -> None:
        """So many `later` stages have been started since this one. If that depends on data, `started` says whether."""
        if self._barriers is not None:
            plgpu.barrier_wait(self._barriers.at[stage])
            return
        plgpu.wait_gmem_to_smem(later * self._each)
        if started is not None:
            pl.when(~started)(lambda: plgpu.wait_gmem_to_smem(0))
