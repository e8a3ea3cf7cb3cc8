"""Rotary position embeddings. XLA's own cosines and sines could differ in their last bit from bucket to bucket."""

import jax
import numpy as np

from ...config import AttentionConfig
from . import ffi
from .buffers import Buffer
from .code import Kernel
from .ffi import Cpu
from .values import F32


def rotation(config: AttentionConfig, positions: jax.Array, cpu: Cpu) -> tuple[jax.Array, jax.Array]:
    frequencies = np.asarray(config.frequencies, np.float32)
    shape = ffi.floats(len(positions), 1, len(frequencies))
    cos, sin = ffi.call(rope, cpu, [positions, frequencies], [shape, shape], scale=config.rope_scale)
    return cos, sin


def rope(k: Kernel, positions: Buffer, frequencies: Buffer, cos: Buffer, sin: Buffer, *, scale: float) -> None:
    for row in k.parallel(positions.shape[0], grain=8):
        for pair in k.range(frequencies.shape[0]):
            angle = positions[row].to_float() * frequencies[pair]
            cos[row, 0, pair] = k.call("cosf", F32, angle) * scale
            sin[row, 0, pair] = k.call("sinf", F32, angle) * scale


def rotate(k: Kernel, head: Buffer, cos: Buffer, sin: Buffer, pairs: int) -> None:
    """In place. Dimension i pairs with i + pairs, and those past 2 * pairs stay as they are."""
    for lanes in k.vectors(pairs):
        a = head[lanes]
        b = head[lanes + pairs]
        head[lanes] = a * cos[lanes] - b * sin[lanes]
        head[lanes + pairs] = b * cos[lanes] + a * sin[lanes]
