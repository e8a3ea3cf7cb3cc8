"""The ways in which a product multiplies one group of dense, int8 or int4 weights by a tile of rows."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from . import maths
from .buffers import Buffer, Lanes
from .code import Code
from .dots import BYTES, dots, excess
from .panels import PANEL, Format
from .values import FLOATS, INTS, LANES, Index, Value, maximum, where

Tile = list[list[Any]]  # [rows][vectors of outputs]


@dataclass(frozen=True)
class Strip:
    """Some of a panel's outputs, in one record. Each method gives a vector for each 16 of them."""

    k: Code
    layout: Format
    record: Buffer
    lanes: list[Lanes]
    prefetch: Callable[[Index, Lanes], None] = lambda line, lanes: None  # is called for each vector of words

    def words(self, line: Index) -> list[Value]:
        for lanes in self.lanes:
            self.prefetch(line, lanes)
        return [self._lines[line, lanes] for lanes in self.lanes]

    def word(self, line: Index, column: int) -> Value:
        self.prefetch(line, self.lanes[column])
        return self._lines[line, self.lanes[column]]

    @property
    def _lines(self) -> Buffer:
        return self.record.view(self.layout.lines, PANEL, dtype=np.int32)

    def field(self, name: str, index: Index = 0) -> list[Value]:
        """Scales, zero points or the like, as floats. None are an empty list."""
        assert self.layout.record.fields is not None
        if name not in self.layout.record.fields:
            return []
        kind, offset, *_ = self.layout.record.fields[name]
        if kind.base == np.float16:
            bits = self.record.at(offset).view(*kind.shape, dtype=np.int16)
            return [maths.from_float16(self.k, bits[index, lanes]) for lanes in self.lanes]
        values = self.record.at(offset).view(*kind.shape, dtype=kind.base)
        loaded = [values[index, lanes] for lanes in self.lanes]
        return [each if each.is_float else each.to_float() for each in loaded]


class Arithmetic(ABC):
    dtype: DTypeLike = np.float32  # of the prepared activations

    def __init__(self, layout: Format) -> None:
        self.layout = layout
        self.row_size = layout.group  # of a prepared group, in elements of `dtype`

    def accumulators(self, k: Code) -> int:
        return k.isa.accumulators

    def widest(self, k: Code) -> int:
        """The most vectors of outputs in a tile."""
        return PANEL // LANES

    def prepare(self, k: Code, x: Buffer, prepared: Buffer) -> None:
        """Stores one row's group of activations in the form that `multiply` wants."""
        maths.copy(k, x, prepared, self.layout.group)

    @abstractmethod
    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        """The float32 sums of `height` prepared rows and a strip's outputs, before any scale of the whole group."""


class Floats(Arithmetic):
    """Weights are widened in registers, and meet float32 activations. It is exact for every encoding."""

    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        zeros = strip.field("zeros")
        sums = k.sums(height, len(strip.lanes))
        for line in k.range(self.layout.lines):
            loaded = strip.words(line)
            for i in range(self.layout.inputs_a_word):
                weights = [self._widen(word, i) for word in loaded]
                if zeros:
                    weights = [weight - zero for weight, zero in zip(weights, zeros, strict=True)]
                column = line * self.layout.inputs_a_word + i
                k.add_outer(sums, (x[row, column] for row in range(height)), weights)
        return sums

    def _widen(self, word: Value, i: int) -> Value:
        """Input i of each word."""
        match self.layout.encoding:
            case "float32":
                return word.view(FLOATS)
            case "bfloat16":
                return (word & -0x10000 if i else word << 16).view(FLOATS)
            case "int16":
                return (word << 16 - 16 * i >> 16).to_float()
            case "int8":
                return (word << 24 - 8 * i >> 24).to_float()
            case _:
                return (word >> 8 * (i % 4) + 4 * (i // 4) & 15).to_float()


class Pairs(Arithmetic):
    """Activations are rounded to bfloat16, and one instruction multiplies two of them by two bfloat16 weights."""

    dtype = jnp.bfloat16

    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        pairs = x.view(height, self.layout.lines, dtype=np.int32)
        halves = ir.VectorType(_BFloat(), 2 * LANES)
        sums = k.sums(height, len(strip.lanes))
        for line in k.range(self.layout.lines):
            weights = [word.view(halves) for word in strip.words(line)]
            for row in range(height):
                pair = pairs[row, line].broadcast().view(halves)
                for total, weight in zip(sums[row], weights, strict=True):
                    total.set(k.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, weight, pair))
        return sums


class Bytes(Arithmetic):
    """Activations are rounded to int8, a block at a time, and multiplied by the weights as whole numbers.

    A prepared group is its bytes, and then floats: each block's scale, and the sum of the rounded activations.
    """

    dtype = np.int8
    BLOCK = 32  # inputs that share a scale. One large activation costs the others of its block their precision

    def __init__(self, layout: Format) -> None:
        super().__init__(layout)
        self.blocks = layout.group // self.BLOCK
        self.row_size = layout.group + 4 * (self.blocks + 1)

    def accumulators(self, k: Code) -> int:
        return k.isa.accumulators if k.isa.has("avx512vnni") else min(k.isa.accumulators, 4)

    def widest(self, k: Code) -> int:
        return PANEL // LANES if k.isa.has("avx512vnni") else 2

    def _floats(self, prepared: Buffer) -> Buffer:
        return prepared.at(self.layout.group).view(self.blocks + 1, dtype=np.float32)

    def prepare(self, k: Code, x: Buffer, prepared: Buffer) -> None:
        total = k.variable(k.zeros())
        for block in k.range(self.blocks):
            scale, rounded = round_block(k, x, prepared, block * self.BLOCK)
            for steps in rounded:
                total.set(k.fma(steps, scale, total))
            self._floats(prepared)[block] = scale.lane(0)
        self._floats(prepared)[self.blocks] = maths.lane_sum(total)

    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        width = len(strip.lanes)
        bits = 32 // self.layout.inputs_a_word
        fours = x.view(height, self.row_size // 4, dtype=np.int32)
        eights = self.BLOCK // 8
        zeros = strip.field("zeros") or [k.zeros() + (128 - excess(k.isa, bits))] * width
        sums = k.scratch(height, width, LANES)  # the registers are for the dots
        for row, column in np.ndindex(height, width):
            sums[row, column, Lanes(0)] = -zeros[column] * self._floats(x.at(row))[self.blocks]
        for block in k.range(self.blocks):
            tile = dots(k, height, width, bits)
            for eight in tile.steps(block * eights, eights):
                tile.add(fours, 2 * eight, (self._unsigned(strip, eight, column) for column in range(width)))
            wholes = tile.totals()
            for row, column in np.ndindex(height, width):
                scale = self._floats(x.at(row))[block]
                sums[row, column, Lanes(0)] = k.fma(wholes[row][column].to_float(), scale, sums[row, column, Lanes(0)])
        return [[sums[row, column, Lanes(0)] for column in range(width)] for row in range(height)]

    def _unsigned(self, strip: Strip, eight: Value, column: int) -> tuple[Value, Value]:
        if self.layout.encoding == "int8":
            first, second = (strip.word(2 * eight + line, column).view(BYTES) + -128 for line in range(2))
        else:
            both = strip.word(eight, column).view(BYTES)
            first = both & 15
            second = both >> 4 & 15
        return first.view(INTS), second.view(INTS)


def round_block(k: Code, x: Buffer, prepared: Buffer, start: Value) -> tuple[Value, list[Value]]:
    """Stores a block of activations as int8. Returns its scale in every lane, and the whole numbers as floats."""
    inputs = [Lanes(start + at) for at in range(0, Bytes.BLOCK, LANES)]
    # As integers, the magnitudes' bits put NaN above everything. So it reaches the scale, and the result.
    magnitudes = [x[lanes].view(INTS) & 0x7FFFFFFF for lanes in inputs]
    scale = maths.fold(functools.reduce(maximum, magnitudes), maximum).view(FLOATS) / 127
    inverse = where(scale > 0, 1 / scale, 0)
    rounded = []
    for lanes in inputs:
        shifted = k.fma(x[lanes], inverse, maths.ROUNDER)
        prepared[lanes] = shifted.view(INTS)
        rounded.append(shifted - maths.ROUNDER)
    return scale, rounded


class _BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    __hash__ = ir.Type.__hash__
