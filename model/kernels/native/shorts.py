"""Products of 13-bit whole numbers, held in 16 bits. x86 multiplies twice as many of them at once as of floats.

A run of up to 128 values shares a scale, and its largest becomes 4095. So its sum of products just fits 32 bits.
"""

import numpy as np

from . import maths
from .arithmetic import Arithmetic, Strip, Tile
from .buffers import Buffer
from .code import Code
from .dots import add_pairs
from .isa import InstructionSet
from .panels import SHORT_PEAK, Format
from .values import FLOATS, INTS, Value, Variable, maximum, where


def multiplies_shorts(isa: InstructionSet) -> bool:
    return isa.has("avx2")


def magnitude(x: Value) -> Value:
    """As whole numbers, the magnitudes' bits put NaN above everything. So it reaches the scale, and the result."""
    return x.view(INTS) & 0x7FFFFFFF


def scale_for(peak: Value) -> tuple[Value, Value]:
    """From a `magnitude`. Returns its inverse too."""
    scale = peak.view(FLOATS) / SHORT_PEAK
    return scale, where(scale > 1e-37, 1 / scale, 0)


def rounded(k: Code, x: Value, inverse: Value | float) -> Value:
    """The whole number is in each lane's low half."""
    return k.fma(x, inverse, maths.ROUNDER).view(INTS)


def round_run(k: Code, x: Buffer, size: int, out: Buffer) -> Value:
    """out: int16 [size]. Returns the scale."""
    peak = k.variable(k.zeros(INTS))
    for lanes in k.vectors(size):
        peak.set(maximum(peak, magnitude(x[lanes])))
    scale, inverse = scale_for(maths.fold(peak.get(), maximum))
    for lanes in k.vectors(size):
        out[lanes] = rounded(k, x[lanes], inverse)
    return scale.lane(0)


def add_outer(k: Code, sums: list[list[Variable]], pairs: Buffer, line: Value, words: list[Value]) -> None:
    """pairs: int32 [rows, lines]. Each word holds two numbers, and so adds two products."""
    for row, totals in enumerate(sums):
        pair = pairs[row, line].broadcast()
        for total, word in zip(totals, words, strict=True):
            total.set(add_pairs(k, total.get(), word, pair))


class Shorts(Arithmetic):
    """A prepared group is its whole numbers, and then their scale."""

    dtype = np.int16

    def __init__(self, layout: Format) -> None:
        super().__init__(layout)
        self.row_size = layout.group + 2

    def _scale(self, prepared: Buffer) -> Buffer:
        return prepared.at(self.layout.group).view(1, dtype=np.float32)

    def prepare(self, k: Code, x: Buffer, prepared: Buffer) -> None:
        self._scale(prepared)[0] = round_run(k, x, self.layout.group, prepared)

    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        pairs = x.view(height, self.row_size // 2, dtype=np.int32)
        sums = k.sums(height, len(strip.lanes), INTS)
        for line in k.range(self.layout.lines):
            add_outer(k, sums, pairs, line, strip.words(line))
        return [[total.to_float() * self._scale(x.at(row))[0] for total in sums[row]] for row in range(height)]
