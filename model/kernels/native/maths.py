"""Functions of vectors that several kernels need."""

import math
from collections.abc import Callable

from llvmlite import ir

from ...config import Activation
from .buffers import Buffer, Lanes
from .code import Code
from .values import F32, FLOATS, I16, INTS, LANES, Value, maximum, minimum, where

# Adding this to a small float rounds it to a whole number, which then stands in the low bits. A NaN stays a NaN.
ROUNDER = 1.5 * 2**23
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines a vector's lanes, as a tree. Every lane gets the result."""
    for distance in (8, 4, 2, 1):
        x = combine(x, x.shuffle(i ^ distance for i in range(LANES)))
    return x


def lane_sum(x: Value) -> Value:
    return fold(x, lambda a, b: a + b).lane(0)


def any_lane(k: Code, condition: Value) -> Value:
    return k.call(f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), condition)


def masked(k: Code, x: Value, lanes: Lanes, fill: float) -> Value:
    """x, with `fill` in the lanes that are not in use."""
    return x if lanes.count == LANES else where(k.iota() < lanes.count, x, fill)


def from_float16(k: Code, bits: Value) -> Value:
    """The bits are in each lane's low half, with the sign extended. Infinity may become NaN."""
    if k.isa.has("f16c") or k.isa.has("neon"):
        halves = k.builder.trunc(bits.raw, ir.VectorType(I16, LANES))
        return bits.new(k.builder.fpext(k.builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS))
    size = bits & 0x7FFF
    normal = where(size < 0x7C00, ((size << 13) + (112 << 23)).view(FLOATS), math.nan)
    subnormal = size.to_float() * 2.0**-24  # by shifting alone it would be a subnormal float32, which XLA flushes to 0
    return (where(size < 0x400, subnormal, normal).view(INTS) | bits & -(2**31)).view(FLOATS)


def hadamard(k: Code, vectors: list[Value]) -> list[Value]:
    """`Turn`'s rotation of one run."""
    for distance in (1, 2, 4, 8):
        signs = k.value(0).new(FLOATS([-1.0 if i & distance else 1.0 for i in range(LANES)]))
        vectors = [k.fma(x, signs, x.shuffle(i ^ distance for i in range(LANES))) for x in vectors]
    for level in range(len(vectors).bit_length() - 1):
        bit = 1 << level
        vectors = [vectors[i ^ bit] - x if i & bit else vectors[i ^ bit] + x for i, x in enumerate(vectors)]
    return [x * (len(vectors) * LANES) ** -0.5 for x in vectors]


def exp(k: Code, x: Value) -> Value:
    """2^n exp(r) with |r| <= ln(2) / 2, by Taylor's series. It is exactly 1 at 0, and 0 below -87."""
    clamped = minimum(maximum(x, -87.0), 88.0)
    shifted = k.fma(clamped, 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    r = k.fma(n, _LN2_HIGH - math.log(2), k.fma(n, -_LN2_HIGH, clamped))
    series = k.value(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = k.fma(series, r, 1 / math.factorial(power))
    power_of_two = ((shifted.view(INTS) + 127) << 23).view(FLOATS)
    return where(x < -87.0, 0.0, series * power_of_two)


def sigmoid(k: Code, x: Value) -> Value:
    return 1 / (1 + exp(k, -x))


def silu(k: Code, x: Value) -> Value:
    return x / (1 + exp(k, -x))


def activate(k: Code, x: Value, activation: Activation) -> Value:
    if activation == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        return x * sigmoid(k, (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return silu(k, x) if activation == "silu" else sigmoid(k, x)


def inverse_root(k: Code, x: Value) -> Value:
    """Of a scalar."""
    return 1 / k.call("llvm.sqrt.f32", F32, x)


def sum_of_squares(k: Code, x: Buffer, size: int) -> Value:
    total = k.variable(k.zeros())
    for lanes in k.vectors(size):
        values = x[lanes]
        total.set(k.fma(values, values, total))
    return lane_sum(total)


def rms_norm(k: Code, x: Buffer, weight: Buffer | None, out: Buffer, size: int, eps: float, offset: float) -> None:
    """x, weight, out: [size]. `out` may be x."""
    scale = inverse_root(k, sum_of_squares(k, x, size) / size + eps)
    for lanes in k.vectors(size):
        scaled = x[lanes] * scale
        out[lanes] = scaled if weight is None else scaled * (weight[lanes] + offset)


def fill(k: Code, x: Buffer, size: int, value: float) -> None:
    for lanes in k.vectors(size):
        x[lanes] = value


def copy(k: Code, source: Buffer, target: Buffer, size: int) -> None:
    for lanes in k.vectors(size):
        target[lanes] = source[lanes]
