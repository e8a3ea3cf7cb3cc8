"""Numbers and vectors in a kernel. Python's operators on them emit instructions.

Scalars are int64 or float32, and vectors have `LANES` int32 or float32. A scalar or a Python number beside a vector
is broadcast. Every float operation is IEEE's, in the order written: LLVM may not reorder or fuse any.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir

LANES = 16  # whatever the processor's registers hold: LLVM splits a vector over several

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
INTS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(F32, LANES)

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def _operator(on_ints: str, on_floats: str | None = None, swap: bool = False) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        a, b = self.beside(other)
        if swap:
            a, b = b, a
        return self.new(getattr(self.builder, on_floats if on_floats and self.is_float else on_ints)(a, b))

    return apply


def _comparison(sign: str) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare(sign, *self.beside(other)))

    return apply


class Value:
    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder = builder
        self._raw = raw

    @property
    def raw(self) -> Any:
        """llvmlite's value."""
        return self._raw

    @property
    def type(self) -> Any:
        return self._raw.type

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    @property
    def is_float(self) -> bool:
        return self.type in (F32, FLOATS)

    def new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def beside(self, other: Number) -> tuple[Any, Any]:
        """Both as llvmlite's values of one type."""
        if not isinstance(other, Value):
            return self.raw, self.type(float(other) if self.is_float else other)
        if self.is_vector == other.is_vector:
            return self.raw, other.raw
        return self.broadcast().raw, other.broadcast().raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swap=True)
    __truediv__ = _operator("fdiv")
    __rtruediv__ = _operator("fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swap=True)  # of numbers that aren't negative
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return self.new(self.builder.fneg(self.raw))

    def __invert__(self) -> "Value":
        return self.new(self.builder.not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs; use `when` or `where`")

    def broadcast(self) -> "Value":
        if self.is_vector:
            return self
        scalar = self.builder.trunc(self.raw, I32) if self.type == I64 else self.raw
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.new(first).shuffle([0] * LANES)

    def shuffle(self, lanes: Iterable[int], following: "Value | None" = None) -> "Value":
        """Picks lanes by number. The numbers past this vector's own are those of `following`, or are zeros."""
        order = list(lanes)
        rest = self.type(None) if following is None else following.raw
        return self.new(self.builder.shuffle_vector(self.raw, rest, ir.VectorType(I32, len(order))(order)))

    def lane(self, index: int) -> "Value":
        scalar = self.builder.extract_element(self.raw, I32(index))
        return self.new(scalar if self.is_float else self.builder.sext(scalar, I64))

    def view(self, kind: Any) -> "Value":
        """The same bits as another type."""
        return self.new(self.builder.bitcast(self.raw, kind))

    def to_float(self) -> "Value":
        return self.new(self.builder.sitofp(self.raw, FLOATS if self.is_vector else F32))


class Variable(Value):
    """A value that can change, in a loop or a branch. Each use reads it anew."""

    @property
    def raw(self) -> Any:
        return self.builder.load(self._raw)

    @property
    def type(self) -> Any:
        return self._raw.allocated_type

    def set(self, value: Number) -> None:
        self.builder.store(value.raw if isinstance(value, Value) else self.type(value), self._raw)

    def get(self) -> Value:
        """What it holds now, which a later `set` leaves alone."""
        return self.new(self.raw)


def call(builder: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Value:
    """Calls an intrinsic of LLVM, or a function of the C library."""
    raws = [each.raw if isinstance(each, Value) else each for each in arguments]
    known = builder.module.globals.get(name)
    function = known or ir.Function(builder.module, ir.FunctionType(result, [raw.type for raw in raws]), name)
    return Value(builder, builder.call(function, raws))


def where(condition: Value, a: Number, b: Number) -> Value:
    """At least one of a and b is a `Value`."""
    if isinstance(a, Value):
        first, second = a.beside(b)
    else:
        assert isinstance(b, Value)
        second, first = b.beside(a)
    return condition.new(condition.builder.select(condition.raw, first, second))


def minimum(a: Value, b: Number) -> Value:
    """A NaN in `a` is kept."""
    return where(a > b, b, a)


def maximum(a: Value, b: Number) -> Value:
    """A NaN in `a` is kept."""
    return where(a < b, b, a)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b
