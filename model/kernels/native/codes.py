"""The two ways in which a product multiplies coded weights, and the lookup of an embedding in them."""

import functools
from collections.abc import Iterator

import numpy as np

from ...weights import coded
from ...weights.coded import FOURS, RUN, Coding
from . import maths
from .arithmetic import Arithmetic, Strip, Tile, round_block
from .buffers import Buffer, Lanes
from .code import Code, Kernel
from .dots import BYTES, by_registers, dots, excess
from .panels import PANEL, Format
from .values import INTS, LANES, Index, Value, where


class _Run:
    """The weights of 32 inputs, for a strip. A *part* of it is all that share a scale: one half, or the whole."""

    def __init__(self, strip: Strip, index: Value) -> None:
        assert strip.layout.coding is not None
        self._coding = coding = strip.layout.coding
        self._strip = strip
        self._index = index
        self._line = functools.cache(lambda word, column: strip.word(index * coding.bits + word, column))

    def fours(self, part: int) -> range:
        count = FOURS // _parts(self._coding)
        return range(part * count, (part + 1) * count)

    def bytes(self, four: int, column: int) -> Value:
        """The levels plus `_bias`, unsigned."""
        codes = coded.four(lambda word: self._line(word, column), four, self._coding.bits)
        return _looked_up(self._strip.k, codes, self._coding.table) if self._coding.table else codes

    def by_group(self, name: str, part: int) -> list[Value]:
        """As `coded.by_group`. A coding with no offsets gives an empty list."""
        group = (self._index * RUN + part * LANES) // self._coding.group
        values = self._strip.field(name, group)
        if units := self._strip.field("units" if name == "scales" else "offset_units"):
            return [value * unit for value, unit in zip(values, units, strict=True)]
        return values

    def weights(self) -> Iterator[tuple[Value, list[Value]]]:
        """Loops over the inputs, by their numbers in the record, with their float32 weights."""
        k = self._strip.k
        for part in range(_parts(self._coding)):
            scales = self.by_group("scales", part)
            offsets = self.by_group("offsets", part)
            for four in self.fours(part):
                words = [self.bytes(four, column) for column in range(len(self._strip.lanes))]
                for byte in k.range(4):
                    levels = [((word >> 8 * byte & 255) - _bias(self._coding)).to_float() for word in words]
                    weights = [level * scale for level, scale in zip(levels, scales, strict=True)]
                    if offsets:
                        weights = [weight + offset for weight, offset in zip(weights, offsets, strict=True)]
                    yield self._index * RUN + 4 * four + byte, weights


def _parts(coding: Coding) -> int:
    return max(RUN // coding.group, 1)


def _bias(coding: Coding) -> int:
    return 128 if coding.table else coding.zero


def _looked_up(k: Code, codes: Value, table: tuple[int, ...]) -> Value:
    """Each byte's level, plus 128."""
    biased = [level - 128 if level >= 0 else level + 128 for level in table]  # the same bits, as signed bytes
    indices = codes.view(BYTES)
    entries = codes.new(BYTES(biased * 4))
    if k.isa.has("avx512bw"):
        return by_registers(k, "llvm.x86.avx512.pshuf.b.512", 512, BYTES, entries, indices).view(INTS)
    if k.isa.has("avx2"):
        return by_registers(k, "llvm.x86.avx2.pshuf.b", 256, BYTES, entries, indices).view(INTS)
    if k.isa.has("neon"):
        return by_registers(k, "llvm.aarch64.neon.tbl1.v16i8", 128, BYTES, entries, indices).view(INTS)
    found = k.zeros(BYTES)
    for code, entry in enumerate(biased):
        found = where(indices.equals(code), entry, found)
    return found.view(INTS)


class CodedFloats(Arithmetic):
    """Weights are widened in registers, and meet float32 activations."""

    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        sums = k.sums(height, len(strip.lanes))
        for run in k.range(self.layout.group // RUN):
            for column, weights in _Run(strip, run).weights():
                k.add_outer(sums, (x[row, column] for row in range(height)), weights)
        return sums


class CodedBytes(Arithmetic):
    """Activations are rounded to int8, a run at a time, and multiplied by the levels as whole numbers.

    A prepared group is its bytes, and then three numbers for each part of each run: the scale, the sum of the rounded
    activations, and the whole number that makes up for the weights' bias.
    """

    dtype = np.int8
    _SCALE, _SUM, _START = range(3)

    def __init__(self, layout: Format) -> None:
        super().__init__(layout)
        assert layout.coding is not None
        self._coding = layout.coding
        self._runs = layout.group // RUN
        self._parts = _parts(layout.coding)
        self._bits = 8 if layout.coding.table else layout.coding.bits  # that its bytes use
        self.row_size = layout.group + 12 * self._runs * self._parts

    def accumulators(self, k: Code) -> int:
        return k.isa.accumulators if k.isa.has("avx512vnni") else min(k.isa.accumulators, 4)

    def widest(self, k: Code) -> int:
        """Only AVX-512 has the registers to unpack a wide tile. On AVX2, one row reads a narrow one 20% faster."""
        return super().widest(k) if k.isa.has("avx512vnni") else 1

    def _numbers(self, prepared: Buffer, run: Index, part: int, dtype: type = np.float32) -> Buffer:
        return prepared.at(self.layout.group).view(self._runs, self._parts, 3, dtype=dtype).at(run, part)

    def prepare(self, k: Code, x: Buffer, prepared: Buffer) -> None:
        bias = _bias(self._coding) - excess(k.isa, self._bits)
        for run in k.range(self._runs):
            scale, (first, second) = round_block(k, x, prepared, run * RUN)
            for part, steps in enumerate([first + second] if self._parts == 1 else [first, second]):
                total = maths.fold(steps, lambda a, b: a + b)
                start = (total * -bias + maths.ROUNDER).view(INTS) - (k.zeros() + maths.ROUNDER).view(INTS)
                self._numbers(prepared, run, part)[self._SCALE] = scale.lane(0)
                self._numbers(prepared, run, part)[self._SUM] = (total * scale).lane(0)
                self._numbers(prepared, run, part, np.int32)[self._START] = start.lane(0)

    def multiply(self, k: Code, x: Buffer, height: int, strip: Strip) -> Tile:
        width = len(strip.lanes)
        sums = k.scratch(height, width, LANES)  # the registers are for the dots
        for row, column in np.ndindex(height, width):
            sums[row, column, Lanes(0)] = 0
        for index in k.range(self._runs):
            run = _Run(strip, index)
            for part in range(self._parts):
                wholes = self._dots(k, x, height, width, run, index, part)
                scales = run.by_group("scales", part)
                offsets = run.by_group("offsets", part)
                for row, column in np.ndindex(height, width):
                    numbers = self._numbers(x.at(row), index, part)
                    scaled = wholes[row][column].to_float() * numbers[self._SCALE]
                    total = k.fma(scaled, scales[column], sums[row, column, Lanes(0)])
                    if offsets:
                        total = k.fma(offsets[column], numbers[self._SUM], total)
                    sums[row, column, Lanes(0)] = total
        return [[sums[row, column, Lanes(0)] for column in range(width)] for row in range(height)]

    def _dots(self, k: Code, x: Buffer, height: int, width: int, run: _Run, index: Value, part: int) -> Tile:
        """The int32 sums of level times rounded activation, over one part."""
        activations = x.view(height, self.row_size // 4, dtype=np.int32)
        tile = dots(k, height, width, self._bits)
        for four in run.fours(part)[::2]:
            weights = ((run.bytes(four, column), run.bytes(four + 1, column)) for column in range(width))
            tile.add(activations, index * FOURS + four, weights)
        starts = [self._numbers(x.at(row), index, part, np.int32)[self._START] for row in range(height)]
        return [[total + start for total in totals] for totals, start in zip(tile.totals(), starts, strict=True)]


def lookup_coded(k: Kernel, table: Buffer, tokens: Buffer, out: Buffer, *, layout: Format) -> None:
    """Widens the 16 outputs that a token is among, and keeps its own."""
    panels, groups, _ = table.shape
    table = table.view(panels, groups, layout.record.itemsize)
    out = out.view(out.shape[0], groups, layout.group)
    for row in k.parallel(tokens.shape[0]):
        token = tokens[row]
        vector = k.scratch(LANES)
        for group in k.range(groups):
            maths.fill(k, out.at(row, group), layout.group, 0)
            with k.when((token >= 0) & (token < panels * PANEL)):
                strip = Strip(k, layout, table.at(token // PANEL, group), [Lanes(token % PANEL // LANES * LANES)])
                for run in k.range(layout.group // RUN):
                    for column, (weights,) in _Run(strip, run).weights():
                        vector[Lanes(0)] = weights
                        out[row, group, column] = vector[token % LANES]
