"""Tensor parallelism: which part of the model each of n devices holds.

A device's part is an ordinary smaller model, with fewer heads, narrower MLPs and experts, and a share of the
vocabulary. So the kernels and the int4 layout know nothing of it, and the decoder only sums the devices' results.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np

from ..config import AttentionConfig, LayerConfig, ModelConfig
from .specs import Spec

AXIS = "model"

Vector = TypeVar("Vector", np.ndarray, jax.Array)

_BY_INPUT = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
_BY_OUTPUT = (
    *("q_proj", "gate_proj", "up_proj", "in_proj_z", "in_proj_a", "in_proj_b"),
    *("A_log", "dt_bias", "embed_tokens", "embed_tokens_per_layer", "lm_head"),
)


def divides(config: ModelConfig, n: int) -> bool:
    """With fewer KV heads than devices, each is repeated on the devices that have its queries."""
    d = config.deltanet
    sizes = [config.vocab_size, d.key_heads if d else 0, *(a.heads for a in config.attentions)]
    for layer in config.kinds_of_layer:
        sizes += [layer.mlp_width, layer.experts.width if layer.experts else 0]
    uneven = (max(a.kv_heads, n) % min(a.kv_heads, n) for a in config.attentions)
    return not any(size % n for size in sizes) and not any(uneven)


def config_on_each(config: ModelConfig, n: int) -> ModelConfig:
    layers = tuple(_layer_on_each(layer, n) for layer in config.layers)
    return replace(config, vocab_size=config.vocab_size // n, layers=layers)


def _layer_on_each(layer: LayerConfig, n: int) -> LayerConfig:
    mixer = layer.mixer
    if isinstance(mixer, AttentionConfig):
        mixer = replace(mixer, heads=mixer.heads // n, kv_heads=max(mixer.kv_heads // n, 1))
    else:
        mixer = replace(mixer, key_heads=mixer.key_heads // n, value_heads=mixer.value_heads // n)
    experts = layer.experts and replace(layer.experts, width=layer.experts.width // n)
    return replace(layer, mixer=mixer, mlp_width=layer.mlp_width // n, experts=experts)


def split_by_input(spec: Spec) -> bool:
    return spec.name.endswith(_BY_INPUT)


def inputs_of(vector: Vector, spec: Spec, n: int, index: int) -> Vector:
    """A device's part of a value for each of a matrix's inputs."""
    return vector.reshape(n, -1)[index] if split_by_input(spec) else vector


def rows_of(spec: Spec, config: ModelConfig, n: int, index: int) -> np.ndarray:
    """The rows of a spec's array that a device holds."""
    d = config.deltanet
    start = 0
    rows = []
    for name, (size, *_) in spec.tensors:
        module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        runs = [size]
        ways = 1
        if module in _BY_OUTPUT:
            ways = n
        elif module in ("k_proj", "v_proj"):
            ways = min(n, spec.kv_heads)
        elif d and module in ("in_proj_qkv", "conv1d"):
            runs = [d.key_heads * d.key_dim] * 2 + [d.value_width]
            ways = n
        for run in runs:
            rows.append(np.arange(start, start + run).reshape(ways, -1)[index * ways // n])
            start += run
    return np.concatenate(rows)


def joined(parts: Sequence[np.ndarray], spec: Spec, config: ModelConfig) -> np.ndarray:
    """A spec's whole array, from each device's part."""
    if len(parts) == 1:
        return parts[0]
    if split_by_input(spec):
        return np.concatenate(parts, axis=1)
    whole = np.empty((spec.shape[0], *parts[0].shape[1:]), parts[0].dtype)
    for index, part in enumerate(parts):
        whole[rows_of(spec, config, len(parts), index)] = part
    return whole
