"""Arrays in a kernel: its operands, its results and its scratch memory. They are dense and row-major.

`x[row, column]` is a scalar, and `x[row, lanes]` a vector. Loading widens to the types of `values.py`, and storing
narrows from them. uint16 means the bits of a bfloat16, as in the cache.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from .values import F32, FLOATS, I8, I16, I32, I64, INTS, LANES, POINTER, VOID, Index, Number, Value, call, where

_BFLOAT16 = (np.dtype(jnp.bfloat16), np.dtype(np.uint16))
STRAY = "headrace_stray"  # where a checked kernel sends an access that is out of bounds; see `Buffer._address`
STRAY_BYTES = 4096
CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Lanes:
    """An index along the last axis that takes `count` elements. The other lanes load as 0, and are not stored."""

    start: Index
    count: int = LANES
    stride: int = 1

    def __add__(self, offset: Index) -> "Lanes":
        return Lanes(self.start + offset, self.count, self.stride)

    def strided(self, stride: int, offset: Index) -> "Lanes":
        """The same lanes of one column, in a flat array with rows of `stride`."""
        return Lanes(self.start * stride + offset, self.count, stride)


@dataclass(frozen=True)
class Buffer:
    pointer: Value
    dtype: np.dtype
    shape: tuple[Any, ...]  # ints, or values that are known when the kernel runs
    bounds: tuple[Value, Value] | None = None  # in a checked kernel: where the whole allocation starts and ends

    def checked(self) -> "Buffer":
        start = self.pointer.new(self.pointer.builder.ptrtoint(self.pointer.raw, I64))
        return Buffer(self.pointer, self.dtype, self.shape, (start, start + self.size * self.dtype.itemsize))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def at(self, *index: Index) -> "Buffer":
        """The part at some leading indices."""
        return Buffer(self._pointer_to(index), self.dtype, self.shape[len(index) :], self.bounds)

    def view(self, *shape: Any, dtype: DTypeLike | None = None) -> "Buffer":
        """The same memory. Sizes that are ints give faster code, and the first may be None."""
        return Buffer(self.pointer, self.dtype if dtype is None else np.dtype(dtype), shape, self.bounds)

    def prefetch(self, *index: Index) -> None:
        """Asks for a cache line. It is a hint that reads nothing, so the index may be out of bounds."""
        read = I32(0)
        keep = I32(3)
        data = I32(1)
        call(self.pointer.builder, "llvm.prefetch.p0", VOID, self._pointer_to(index), read, keep, data)

    def __getitem__(self, index: Any) -> Value:
        index, lanes = _split(index)
        builder = self.pointer.builder
        if lanes is None:
            raw = builder.load(self._address(index, 1), typ=self._element, align=1)
            return self._widened(self.pointer.new(raw))
        span = (lanes.count - 1) * lanes.stride + 1
        raw = builder.load(self._address(index, span), typ=ir.VectorType(self._element, span), align=1)
        picked = [i * lanes.stride if i < lanes.count else span for i in range(LANES)]
        return self._widened(self.pointer.new(raw).shuffle(picked))

    def __setitem__(self, index: Any, value: Number) -> None:
        index, lanes = _split(index)
        builder = self.pointer.builder
        if not isinstance(value, Value):
            is_float = self.dtype in (np.float32, *_BFLOAT16)
            value = self.pointer.new(F32(float(value)) if is_float else I64(value))
        if lanes is None:
            builder.store(self._narrowed(value).raw, self._address(index, 1), align=1)
            return
        stored = self._narrowed(value.broadcast())
        if lanes.stride == 1:
            builder.store(stored.shuffle(range(lanes.count)).raw, self._address(index, lanes.count), align=1)
            return
        for i in range(lanes.count):
            place = (*index[:-1], index[-1] + i * lanes.stride)
            builder.store(builder.extract_element(stored.raw, I32(i)), self._address(place, 1), align=1)

    @property
    def _element(self) -> Any:
        assert self.dtype in (np.float32, *_BFLOAT16) or self.dtype.kind in "iub", f"kernels have no {self.dtype}"
        return F32 if self.dtype == np.float32 else ir.IntType(8 * self.dtype.itemsize)

    def _widened(self, value: Value) -> Value:
        builder = value.builder
        if self.dtype == np.float32:
            return value
        if self.dtype in _BFLOAT16:
            words = value.new(builder.zext(value.raw, INTS if value.is_vector else I32))
            return (words << 16).view(FLOATS if value.is_vector else F32)
        extend = builder.sext if self.dtype.kind == "i" else builder.zext
        return value.new(extend(value.raw, INTS if value.is_vector else I64))

    def _narrowed(self, value: Value) -> Value:
        if self.dtype == np.float32:
            return value
        kind = self._element
        if self.dtype in _BFLOAT16:
            value = bfloat16_bits(value)
            kind = I16
        return value.new(value.builder.trunc(value.raw, ir.VectorType(kind, LANES) if value.is_vector else kind))

    def _pointer_to(self, index: tuple[Index, ...]) -> Value:
        offset: Any = sum(at * math.prod(self.shape[axis + 1 :]) for axis, at in enumerate(index))
        offset *= self.dtype.itemsize
        raw = offset.raw if isinstance(offset, Value) else I64(offset)
        return self.pointer.new(self.pointer.builder.gep(self.pointer.raw, [raw], source_etype=I8))

    def _address(self, index: tuple[Index, ...], count: int) -> Any:
        """A checked kernel turns an access out of bounds to `STRAY`, and sets the first byte there."""
        assert len(index) == len(self.shape), "give an index for each axis"
        pointer = self._pointer_to(index)
        if self.bounds is None:
            return pointer.raw
        builder = pointer.builder
        start = pointer.new(builder.ptrtoint(pointer.raw, I64))
        outside = (start < self.bounds[0]) | (start + count * self.dtype.itemsize > self.bounds[1])
        stray = builder.module.globals.get(STRAY) or ir.GlobalVariable(builder.module, I8, STRAY)
        stray.type = POINTER
        with builder.if_then(outside.raw, likely=False):
            builder.store(I8(1), stray)
        return builder.select(outside.raw, builder.gep(stray, [I64(64)], source_etype=I8), pointer.raw)


def either(condition: Value, first: Buffer, second: Buffer) -> Buffer:
    """Of two buffers of one shape and type."""

    def chosen(a: Value, b: Value) -> Value:
        return a.new(a.builder.select(condition.raw, a.raw, b.raw))

    bounds = None
    if first.bounds and second.bounds:
        bounds = chosen(first.bounds[0], second.bounds[0]), chosen(first.bounds[1], second.bounds[1])
    return Buffer(chosen(first.pointer, second.pointer), first.dtype, first.shape, bounds)


def bfloat16_bits(x: Value) -> Value:
    """Rounds a vector to the nearest bfloat16, with ties to even. The bits are in each lane's low half."""
    bits = x.view(INTS)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(x.equals(x), rounded, 0x7FC0)


def _split(index: Any) -> tuple[tuple[Index, ...], Lanes | None]:
    """The index of the first element, and the lanes if it is a vector's."""
    index = index if isinstance(index, tuple) else (index,)
    if index and isinstance(index[-1], Lanes):
        return (*index[:-1], index[-1].start), index[-1]
    return index, None
