"""Puts a checkpoint's weights, or random ones, on the device."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..model.config import ModelConfig
from ..model.params import Params, Spec, WeightFormat, build_params
from .tensors import TensorFiles

Progress = Callable[[int], object]  # is told each array's number of parameters


def load_params(files: TensorFiles, form: WeightFormat, progress: Progress) -> Params:
    def fetch(spec: Spec) -> jax.Array:
        array = jax.device_put(files.read(spec, form.dtype_of(spec)))
        progress(array.size)
        return array

    return build_params(files.config, form, fetch)


def random_params(config: ModelConfig, form: WeightFormat, progress: Progress) -> Params:
    """Weights of the right shape and a sane size, the same every time, made on the device."""

    def fetch(spec: Spec) -> jax.Array:
        name = spec.parts[0][0]
        plain_norm = name.endswith("linear_attn.norm.weight") or (
            name.endswith("norm.weight") and not config.norm_offset
        )
        spread = 0.3 if spec.kind == "vector" else math.sqrt(3 / spec.shape[1])
        array = _uniform(zlib.crc32(name.encode()) >> 1, float(plain_norm), spread, spec.shape, form.dtype_of(spec))
        progress(array.size)
        return array

    return build_params(config, form, fetch)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _uniform(seed: int, centre: float, spread: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    def row(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, shape[1:], jnp.float32, centre - spread, centre + spread).astype(dtype)

    # In slices, because the random bits of a whole embedding table take several times its size.
    return jax.lax.map(row, jax.random.split(jax.random.key(seed), shape[0]), batch_size=1024)
