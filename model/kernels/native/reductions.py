"""The sampler's reductions over each row of the head's scores. XLA would choose a sum's order by the number of rows."""

import math
from collections.abc import Callable

import jax
from jax.typing import DTypeLike

from . import ffi, maths
from .buffers import Buffer
from .code import Kernel
from .ffi import Cpu
from .values import F32, Value, maximum, where

_WIDTH = 4  # vectors in flight, which hides the latency of each step


def by_row(kernel: Callable[..., None], x: jax.Array, dtype: DTypeLike, cpu: Cpu) -> jax.Array:
    """x: float32 [rows, n]. Returns [rows]."""
    return ffi.call(kernel, cpu, [x], [jax.ShapeDtypeStruct((len(x),), dtype)], size=x.shape[1])[0]


def _reduce(
    k: Kernel,
    x: Buffer,
    size: int,
    neutral: float,
    combine: Callable[[Value, Value], Value],
    term: Callable[[Value], Value] = lambda vector: vector,
) -> Value:
    """Every lane of the result has all terms of x: [size] combined."""
    partial = [k.variable(k.zeros() + neutral) for _ in range(_WIDTH)]
    for strip in k.strips(size, _WIDTH):
        for each, lanes in zip(partial, strip, strict=False):
            each.set(combine(each, maths.masked(k, term(x[lanes]), lanes, neutral)))
    return maths.fold(combine(combine(partial[0], partial[1]), combine(partial[2], partial[3])), combine)


def _add(a: Value, b: Value) -> Value:
    return a + b


def all_finite(k: Kernel, x: Buffer, out: Buffer, *, size: int) -> None:
    """Zero times a value is NaN unless that is finite."""
    for row in k.parallel(x.shape[0]):
        total = _reduce(k, x.at(row), size, 0.0, _add, lambda vector: vector * 0).lane(0)
        out[row] = where(total.equals(0), k.value(1), 0)


def logsumexp(k: Kernel, x: Buffer, out: Buffer, *, size: int) -> None:
    for row in k.parallel(x.shape[0]):
        peak = _reduce(k, x.at(row), size, -math.inf, maximum)
        mass = _reduce(k, x.at(row), size, 0.0, _add, lambda vector: maths.exp(k, vector - peak))  # noqa: B023
        out[row] = k.call("logf", F32, mass.lane(0)) + peak.lane(0)
