"""Puts a checkpoint's weights, or random ones, on the default device."""

import functools
import math
import os
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from ..model.config import ModelConfig
from ..model.errors import OptionError, brief
from ..model.weights.formats import Fetch, WeightFormat, build_params
from ..model.weights.params import Params, Spec
from .checkpoint import open_checkpoint
from .tensors import Tensors


def load_params(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    quantization: str | None = None,
    revision: str | None = None,
) -> Params:
    """The weights of a Hub name or a folder, for the functions of `headrace.model`. The options are `LLM`'s."""
    chosen = next((each for each in (jnp.float32, jnp.bfloat16) if dtype in (each, each.dtype.name)), None)
    if chosen is None or quantization not in (None, "int4"):
        raise OptionError(
            f"dtype is float32 or bfloat16, and quantization None or 'int4'; got {brief((dtype, quantization))}"
        )
    tensors = Tensors(open_checkpoint(model if isinstance(model, str) else os.path.abspath(model), revision))
    form = WeightFormat(chosen, quantization == "int4", stored=tensors.packings)
    return build_params(tensors.config, form, tensors.fetcher(form))


def random_fetcher(config: ModelConfig, form: WeightFormat) -> Fetch:
    """Weights of the right shape and a sane size, the same every time, made on the device."""

    def fetch(spec: Spec) -> jax.Array:
        name = spec.name
        plain_norm = name.endswith("linear_attn.norm.weight") or (
            name.endswith("norm.weight") and not config.norm_offset
        )
        spread = 0.3 if spec.kind == "vector" else math.sqrt(3 / spec.shape[1])
        return _uniform(zlib.crc32(name.encode()) >> 1, float(plain_norm), spread, spec.shape, form.dtype_of(spec))

    return fetch


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _uniform(seed: int, centre: float, spread: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    def row(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, shape[1:], jnp.float32, centre - spread, centre + spread).astype(dtype)

    # In slices, because the random bits of a whole embedding table take several times its size.
    return jax.lax.map(row, jax.random.split(jax.random.key(seed), shape[0]), batch_size=1024)
