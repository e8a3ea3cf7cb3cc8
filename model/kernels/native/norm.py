"""Adds a projection's output to the residual stream, and norms the sum."""

from typing import Any

import jax

from ...config import ModelConfig
from . import ffi, maths
from .buffers import Buffer
from .code import Kernel
from .ffi import Cpu


def add_norm(
    x: jax.Array, partials: jax.Array | None, weight: jax.Array, config: ModelConfig, cpu: Cpu
) -> tuple[jax.Array, jax.Array]:
    constants: dict[str, Any] = {"size": x.shape[1], "eps": config.norm_eps, "offset": config.norm_offset}
    total, normed = ffi.call(residual, cpu, [x, partials, weight], [x, x], **constants)
    return total, normed


def residual(
    k: Kernel,
    x: Buffer,
    partials: Buffer | None,
    weight: Buffer,
    total: Buffer,
    normed: Buffer,
    *,
    size: int,
    eps: float,
    offset: float,
) -> None:
    for row in k.parallel(x.shape[0], grain=2):
        maths.copy(k, x.at(row), total.at(row), size)
        if partials is not None:
            for i in k.range(partials.shape[0]):
                for lanes in k.vectors(size):
                    total[row, lanes] += partials[i, row, lanes]
        maths.rms_norm(k, total.at(row), weight, normed.at(row), size, eps, offset)
