"""Puts a checkpoint's weights, or random ones, on the default device, and saves such a tree."""

import dataclasses
import functools
import itertools
import math
import os
import re
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..model.base.errors import CheckpointError, OptionError, brief
from ..model.config import ModelConfig
from ..model.weights.building import Fetch, build_params
from ..model.weights.folding import folded
from ..model.weights.formats import WeightFormat
from ..model.weights.params import Params
from ..model.weights.specs import Spec
from . import saving
from .checkpoint import open_checkpoint
from .tensors import Tensors
from .trees import WeightTree


def load_params(
    model: str | os.PathLike[str],
    *,
    dtype: DTypeLike = "float32",
    quantization: str | None = None,
    revision: str | None = None,
) -> Params:
    """The weights of a Hub name or a folder, for the functions of `headrace.model`. The options are `LLM`'s.

    It has no tokenizer to calibrate with, so it rounds to nearest.
    """
    chosen = next((each for each in (jnp.float32, jnp.bfloat16) if dtype in (each, each.dtype.name)), None)
    if chosen is None or quantization not in (None, "int4", "int8"):
        raise OptionError(
            f"dtype is float32 or bfloat16, and quantization None, 'int4' or 'int8'; got {brief((dtype, quantization))}"
        )
    tensors = Tensors(open_checkpoint(model if isinstance(model, str) else os.path.abspath(model), revision))
    form = WeightFormat(chosen, quantization == "int4", stored=tensors.packings, int8=quantization == "int8")
    tensors.check_rounding(form)
    return build_params(tensors.config, form, tensors.fetcher(form))


def save_params(
    params: Params,
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str],
    *,
    format: saving.Format = "safetensors",
    overwrite: bool = False,
    revision: str | None = None,
    hf_overrides: dict[str, Any] | None = None,
) -> None:
    """Writes a folder that transformers, vLLM and headrace open.

    `model` is the Hub name or folder that the weights began as. It gives the config, the tokenizer, and any vision
    tower or draft head.
    """
    if not isinstance(params, Params):
        raise CheckpointError(f"save_params takes a Params first, not {brief(params)}")
    saving.check_target(folder, overwrite)
    origin = open_checkpoint(model if isinstance(model, str) else os.path.abspath(model), revision, None, hf_overrides)
    head = {"tied_head": params.config.tied_head, "headless": params.config.headless}  # the tensors decide those
    if dataclasses.replace(origin.config, **head) != params.config:  # type: ignore[arg-type]
        raise CheckpointError(
            f"these parameters are another model's: their config differs from that of {model}; "
            "if the engine had hf_overrides, pass them too"
        )
    WeightTree(params, params.config)  # it checks every shape
    has_more = "text_config" in origin.settings or origin.settings.get("mtp_num_hidden_layers")
    tensors = itertools.chain(
        saving.tensors_of(folded(params) if format == "safetensors" else params),
        Tensors(origin).spare() if has_more else (),
    )
    saving.save(tensors, params.config, origin, origin.source, folder, overwrite, format)


def random_fetcher(config: ModelConfig, form: WeightFormat) -> Fetch:
    """Weights of the right shape and a sane size, the same every time, made on the device."""

    def fetch(spec: Spec) -> jax.Array:
        name = spec.name
        norm = re.search(r"norm(_\d)?\.weight$", name) and not config.norm_offset
        near_one = norm or name.endswith(("linear_attn.norm.weight", "layer_scalar", "scale"))
        spread = 0.3 if spec.kind == "vector" else math.sqrt(3 / spec.shape[1])
        return _uniform(zlib.crc32(name.encode()) >> 1, float(near_one), spread, spec.shape, form.dtype_of(spec))

    return fetch


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _uniform(seed: int, centre: float, spread: float, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    def row(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, shape[1:], jnp.float32, centre - spread, centre + spread).astype(dtype)

    # In slices, because the random bits of a whole embedding table take several times its size.
    return jax.lax.map(row, jax.random.split(jax.random.key(seed), shape[0]), batch_size=1024)
