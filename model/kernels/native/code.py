"""A function under construction: its loops, branches, variables and scratch memory.

A Python loop over `range` unrolls. The body of a loop over `k.range` runs once in Python, and becomes a real loop:

    total = k.variable(k.zeros())
    for lanes in k.vectors(size):
        total.set(total + x[row, lanes])
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from .buffers import Buffer, Lanes
from .isa import InstructionSet
from .values import (
    F32,
    FLOATS,
    I8,
    I64,
    INTS,
    LANES,
    POINTER,
    Index,
    Number,
    Value,
    Variable,
    call,
    ceil_div,
    minimum,
    where,
)


class Code:
    def __init__(
        self,
        module: ir.Module,
        name: str,
        result: Any,
        arguments: list[Any],
        isa: InstructionSet,
        checked: bool = False,
    ) -> None:
        self.isa = isa
        self.checked = checked
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self._allocations = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._allocations.position_before(self._allocations.branch(self.builder.block))
        self.arguments = [Value(self.builder, raw) for raw in self.function.args]

    def value(self, number: Number) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self.builder, F32(number) if isinstance(number, float) else I64(number))

    def zeros(self, kind: Any = FLOATS) -> Value:
        return Value(self.builder, kind(None))

    def iota(self) -> Value:
        return Value(self.builder, INTS(list(range(LANES))))

    def variable(self, initial: Number) -> Variable:
        initial = self.value(initial)
        variable = Variable(self.builder, self._allocations.alloca(initial.type))
        variable.set(initial)
        return variable

    def scratch(self, *shape: int, dtype: DTypeLike = np.float32) -> Buffer:
        """Memory on this thread's stack, which holds anything at first."""
        pointer = self._allocations.alloca(ir.ArrayType(I8, math.prod(shape) * np.dtype(dtype).itemsize))
        pointer.align = 64
        pointer.type = POINTER
        return self.buffer(Value(self.builder, pointer), dtype, *shape)

    def buffer(self, pointer: Value, dtype: DTypeLike, *shape: Any) -> Buffer:
        buffer = Buffer(pointer, np.dtype(dtype), shape)
        return buffer.checked() if self.checked else buffer

    def call(self, name: str, result: Any, *arguments: Any) -> Value:
        return call(self.builder, name, result, *arguments)

    def fma(self, a: Value, b: Number, c: Number) -> Value:
        """a * b + c, as a vector. It is rounded once if the instruction set can do that."""
        a = a.broadcast()
        if not self.isa.fused:
            return a * b + c
        return self.call(f"llvm.fma.v{LANES}f32", FLOATS, a, a.beside(b)[1], a.beside(c)[1])

    def leave(self, result: Value | int | None = None) -> None:
        """Returns from the function."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.value(result).raw)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Any]:
        """Loops until the function that it gives is called with a condition that is false."""
        builder = self.builder
        head = builder.append_basic_block()
        after = builder.append_basic_block()

        def go_on_if(condition: Value) -> None:
            following = builder.append_basic_block()
            builder.cbranch(condition.raw, following, after)
            builder.position_at_end(following)

        builder.branch(head)
        builder.position_at_end(head)
        yield go_on_if
        builder.branch(head)
        builder.position_at_end(after)

    def range(self, *limits: Index) -> Iterator[Value]:
        """Like Python's, with a step above 0."""
        start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
        counter = self.variable(start)
        with self.repeat() as go_on_if:
            index = counter.get()
            go_on_if(index < stop)
            yield index
            counter.set(index + step)

    def strips(self, size: int, width: int) -> Iterator[list[Lanes]]:
        """Covers `size` elements, `width` vectors at a time. The last strip may be narrower, and end in few lanes."""
        whole = size - size % (width * LANES)
        for start in self.range(0, whole, width * LANES) if whole else ():
            yield [Lanes(start + i * LANES) for i in range(width)]
        if whole < size:
            yield [Lanes(start, min(LANES, size - start)) for start in range(whole, size, LANES)]

    def vectors(self, size: int) -> Iterator[Lanes]:
        for (lanes,) in self.strips(size, 1):
            yield lanes

    def tiles(self, rows: Value, accumulators: int, widest: int) -> Iterator[tuple[Value, int, int]]:
        """Covers some rows with tiles of sums that fit in registers: the first row, a height and a width in vectors."""
        done = self.variable(0)
        for height in (6, 4, 2, 1):
            if height <= accumulators:
                width = min(widest, 1 << (accumulators // height).bit_length() - 1)
                for first in self.range(done, rows - (height - 1), height):
                    yield first, height, width
                    done.set(first + height)

    def sums(self, height: int, width: int, kind: Any = FLOATS) -> list[list[Variable]]:
        return [[self.variable(self.zeros(kind)) for _ in range(width)] for _ in range(height)]

    def add_outer(self, sums: list[list[Variable]], scalars: Iterable[Value], vectors: list[Value]) -> None:
        """Adds scalars[i] * vectors[j] to sums[i][j]: the step of every matrix product."""
        for row, scalar in zip(sums, scalars, strict=True):
            factor = scalar.broadcast()
            for total, vector in zip(row, vectors, strict=True):
                total.set(self.fma(factor, vector, total))


class Kernel(Code):
    """The body of a kernel: one `parallel` loop or several, which run one after another.

    It is called as `body(frame, phase, first, last)`, and runs those turns of one loop. It returns the bytes that they
    moved or, for no turns, how many the loop has. So what stands outside the loops runs many times and on any thread,
    and must write nothing.
    """

    def __init__(self, module: ir.Module, isa: InstructionSet, checked: bool) -> None:
        super().__init__(module, "body", I64, [POINTER, I64, I64, I64], isa, checked)
        self._phases = 0
        self._moved = self.variable(0)

    def moves(self, size: Index) -> None:
        """Counts bytes of weights or of the cache that this turn reads or writes, for `headrace bench scaling`."""
        self._moved.set(self._moved + size)

    def parallel(self, count: Index, grain: int = 1) -> Iterator[Value]:
        """A loop that the threads share. A turn is `grain` indices: handing one over costs about a microsecond."""
        _, phase, first, last = self.arguments
        with self.when(phase.equals(self._phases)):
            yield from self.range(first * grain, minimum(last * grain, count))
            self.leave(where(first < last, self._moved, ceil_div(count, grain)))
        self._phases += 1
