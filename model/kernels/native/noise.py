"""The Gumbel noise of `kernels/xla/sampling.py`: JAX's own for a key, a position and an id."""

import math

from .code import Code
from .values import F32, FLOATS, INTS, LANES, Value, maximum

MOST = 16.0  # no noise is above 23 ln 2, as a uniform number has 23 bits

Key = tuple[Value, Value]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_TINY = 2.0**-126


def threefry(k: Code, key: Key, counter: Value) -> Key:
    """Threefry-2x32 with 20 rounds, of the block (0, counter) in each lane."""
    keys = *key, key[0] ^ key[1] ^ _PARITY
    first = keys[0]
    second = counter + keys[1]
    for step in range(1, 6):
        for distance in _ROTATIONS[(step - 1) % 2]:
            first += second
            second = k.call(f"llvm.fshl.v{LANES}i32", INTS, second, second, INTS(distance)) ^ first
        first += keys[step % 3]
        second += keys[(step + 1) % 3] + step
    return first, second


def uniform(k: Code, key: Key, ids: Value) -> Value:
    first, second = threefry(k, key, ids)
    one_to_two = ((first ^ second) >> 9 & 0x7FFFFF | 0x3F800000).view(FLOATS)
    return maximum(one_to_two - 1, _TINY)


def gumbel(k: Code, uniform: Value) -> Value:
    """Of a scalar."""
    return -k.call("logf", F32, -k.call("logf", F32, uniform))


def bound(uniform: Value) -> Value:
    """A little more than each lane's noise, with no logarithm: -ln u is at least 1 - u, whose exponent is at hand."""
    exponent = ((1 - uniform).view(INTS) >> 23) - 127
    return exponent.to_float() * -math.log(2) + 0.01
