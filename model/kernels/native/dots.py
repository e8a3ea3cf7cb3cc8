"""Sums of products of bytes, in each instruction set's own way. They are whole numbers, so all ways agree exactly."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from llvmlite import ir

from .buffers import Buffer, Lanes
from .code import Code
from .isa import InstructionSet
from .values import I8, I16, INTS, LANES, Index, Value, where

BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)

Eights = Iterable[tuple[Value, Value]]  # for each vector of outputs, the weights of four inputs and of the next four


class Dots(ABC):
    """A tile of int32 sums: `height` rows of int8 activations by `width` vectors of outputs, over at most 32 inputs.

    A lane of weights has four inputs, as unsigned bytes of `bits` bits. Each counts for `excess` less than it says.
    """

    def __init__(self, k: Code, height: int, width: int, bits: int) -> None:
        self.k = k
        self.bits = bits
        self.sums = k.sums(height, width, INTS)

    def steps(self, first: Value, count: int) -> Iterable[Value]:
        """The loop over so many calls of `add`."""
        return self.k.range(first, first + count)

    @abstractmethod
    def add(self, x: Buffer, at: Index, weights: Eights) -> None:
        """Adds eight inputs. x: int32 [height, fours], of which they are the one at `at` and the next."""

    def totals(self) -> list[list[Value]]:
        return [[each.get() for each in row] for row in self.sums]


def dots(k: Code, height: int, width: int, bits: int) -> Dots:
    if _has_vnni(k.isa):
        return _Vnni(k, height, width, bits)
    if k.isa.has("i8mm") and height % 2 == 0:
        return _Smmla(k, height, width, bits)
    if k.isa.has("dotprod"):
        return _Sdot(k, height, width, bits)
    return _SignedTwos(k, height, width, bits) if bits == 8 else _Twos(k, height, width, bits)


def excess(isa: InstructionSet, bits: int) -> int:
    """Only VNNI multiplies bytes from 128 up as they are."""
    return 128 if bits == 8 and not _has_vnni(isa) else 0


def _has_vnni(isa: InstructionSet) -> bool:
    return isa.has("avx512vnni") or isa.has("avxvnni")


class _ByFours(Dots):
    """x86 broadcasts activations from memory for free, so each four meets all outputs before the next is loaded."""

    def add(self, x: Buffer, at: Index, weights: Eights) -> None:
        for offset, four in enumerate(zip(*weights, strict=True)):
            self._add_four((x[row, at + offset] for row in range(len(self.sums))), four)

    @abstractmethod
    def _add_four(self, fours: Iterable[Value], weights: Sequence[Value]) -> None: ...


class _Vnni(_ByFours):
    """x86's `vpdpbusd` adds to each lane the four products of its bytes."""

    def _add_four(self, fours: Iterable[Value], weights: Sequence[Value]) -> None:
        size = 512 if self.k.isa.has("avx512vnni") else 256
        for row, four in zip(self.sums, fours, strict=True):
            for total, weight in zip(row, weights, strict=True):
                operands = total.get(), weight, four.broadcast()
                total.set(by_registers(self.k, f"llvm.x86.avx512.vpdpbusd.{size}", size, INTS, *operands))


class _Sdot(Dots):
    """Arm's `sdot` does the same with signed bytes. A vector takes four registers, so one is unpacked at a time."""

    def add(self, x: Buffer, at: Index, weights: Eights) -> None:
        eights = [x[row, Lanes(at, 2)] for row in range(len(self.sums))]
        for column, pair in enumerate(weights):
            for offset, weight in enumerate(pair):
                for row, eight in zip(self.sums, eights, strict=True):
                    operands = (
                        row[column].get(),
                        _signed(weight, self.bits),
                        eight.shuffle([offset] * LANES).view(BYTES),
                    )
                    row[column].set(by_registers(self.k, "llvm.aarch64.neon.sdot.v4i32.v16i8", 128, INTS, *operands))


class _Smmla(Dots):
    """Arm's `smmla` multiplies eight inputs of two rows by those of two outputs, and gives the four sums by row.

    So of each register's four outputs, `sums[row]` has the first two for both rows, and `sums[row + 1]` the others.
    """

    def add(self, x: Buffer, at: Index, weights: Eights) -> None:
        rows = range(0, len(self.sums), 2)
        both = [x[row, Lanes(at, 2)].shuffle([0, 1, 16, 17] * 4, x[row + 1, Lanes(at, 2)]) for row in rows]
        for column, (first, second) in enumerate(weights):
            for half, lane in enumerate((0, 2)):
                weight = first.shuffle(_in_each_register([lane, 16 + lane, lane + 1, 17 + lane]), second)
                for row, eights in zip(rows, both, strict=True):
                    total = self.sums[row + half][column]
                    operands = total.get(), eights.view(BYTES), _signed(weight, self.bits)
                    total.set(by_registers(self.k, "llvm.aarch64.neon.smmla.v4i32.v16i8", 128, INTS, *operands))

    def totals(self) -> list[list[Value]]:
        rows = []
        for first, second in zip(self.sums[::2], self.sums[1::2], strict=True):
            for lane in (0, 2):
                order = _in_each_register([lane, lane + 1, 16 + lane, 17 + lane])
                rows.append([a.shuffle(order, b) for a, b in zip(first, second, strict=True)])
        return rows


def _in_each_register(lanes: Iterable[int]) -> list[int]:
    return [start + lane for start in range(0, LANES, 4) for lane in lanes]


class _Twos(_ByFours):
    """With no dot product, pairs of products are added in 16 bits for as long as those can't overflow."""

    def __init__(self, k: Code, height: int, width: int, bits: int) -> None:
        super().__init__(k, height, width, bits)
        self._shorts = k.sums(height, width, SHORTS)
        self._room = 2**15 // (2 * 127 << bits)
        self._added = 0  # it counts code, so only 4 bits, which have room for all 32 inputs, may be added in a loop

    def steps(self, first: Value, count: int) -> Iterable[Value]:
        """Unrolled, which is a tenth faster on AVX2."""
        return (first + step for step in range(count)) if self.k.isa.has("avx2") else super().steps(first, count)

    def _add_four(self, fours: Iterable[Value], weights: Sequence[Value]) -> None:
        if self._added == self._room:
            self._widen()
        self._added += 1
        for row, four in zip(self._shorts, fours, strict=True):
            for total, weight in zip(row, weights, strict=True):
                total.set(_in_order(self.k, total + _twos(self.k, weight.view(BYTES), four.broadcast().view(BYTES))))

    def _widen(self) -> None:
        for sums, shorts in zip(self.sums, self._shorts, strict=True):
            for total, short in zip(sums, shorts, strict=True):
                total.set(total + _sum_neighbours(self.k, short.get()))
                short.set(self.k.zeros(SHORTS))
        self._added = 0

    def totals(self) -> list[list[Value]]:
        self._widen()
        return super().totals()


class _SignedTwos(_ByFours):
    """One pair of 8-bit products fills 16 bits. It takes one side unsigned, so the weights' signs move to the other."""

    def _add_four(self, fours: Iterable[Value], weights: Sequence[Value]) -> None:
        levels = [_signed(weight, self.bits) for weight in weights]
        for row, four in zip(self.sums, fours, strict=True):
            for total, level in zip(row, levels, strict=True):
                moved = _with_signs(self.k, four.broadcast().view(BYTES), level)
                twos = _twos(self.k, where(level < 0, 0 - level, level), moved)
                total.set(_in_order(self.k, total + _sum_neighbours(self.k, twos)))


def add_pairs(k: Code, total: Value, a: Value, b: Value) -> Value:
    """On x86: adds to each lane the two products of its signed 16-bit halves."""
    if _has_vnni(k.isa):
        size = 512 if k.isa.has("avx512vnni") else 256
        return by_registers(k, f"llvm.x86.avx512.vpdpwssd.{size}", size, INTS, total, a, b)
    products = by_registers(k, "llvm.x86.avx2.pmadd.wd", 256, INTS, a.view(SHORTS), b.view(SHORTS))
    return _in_order(k, total + products)


def _in_order(k: Code, total: Value) -> Value:
    """Hides a sum behind empty assembly. Else LLVM puts off the additions, and keeps their terms on the stack."""
    if not k.isa.has("avx2"):
        return total
    halves = _parts(total, 2)
    same = ir.FunctionType(halves[0].type, [halves[0].type])
    return _joined([half.new(k.builder.asm(same, "", "=x,0", [half.raw], side_effect=True)) for half in halves])


def _signed(weight: Value, bits: int) -> Value:
    return weight.view(BYTES) + -128 if bits == 8 else weight.view(BYTES)


def _with_signs(k: Code, x: Value, signs: Value) -> Value:
    if k.isa.has("avx2"):
        return by_registers(k, "llvm.x86.avx2.psign.b", 256, BYTES, x, signs)
    return where(signs < 0, 0 - x, x)


def _twos(k: Code, unsigned: Value, signed: Value) -> Value:
    """In each 16-bit lane, the sum of the two products of its bytes."""
    if k.isa.has("avx2"):
        return by_registers(k, "llvm.x86.avx2.pmadd.ub.sw", 256, SHORTS, unsigned, signed)
    a = unsigned.view(SHORTS)
    b = signed.view(SHORTS)
    return (a & 0xFF) * (b << 8 >> 8) + (a >> 8 & 0xFF) * (b >> 8)


def _sum_neighbours(k: Code, shorts: Value) -> Value:
    """Each 32-bit lane becomes the sum of its two signed halves."""
    if k.isa.has("avx2"):
        return by_registers(k, "llvm.x86.avx2.pmadd.wd", 256, INTS, shorts, k.zeros(SHORTS) + 1)
    words = shorts.view(INTS)
    return (words << 16 >> 16) + (words >> 16)


def by_registers(k: Code, name: str, size: int, result: ir.VectorType, *operands: Value) -> Value:
    """Calls an instruction of `size` bits on each such part of 512-bit operands, and joins the results."""
    count = 512 // size
    kind = ir.VectorType(result.element, result.count // count)
    registers = zip(*(_parts(operand, count) for operand in operands), strict=True)
    return _joined([k.call(name, kind, *each) for each in registers])


def _parts(vector: Value, count: int) -> list[Value]:
    lanes = vector.type.count // count
    return [vector.shuffle(range(index * lanes, (index + 1) * lanes)) for index in range(count)]


def _joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
