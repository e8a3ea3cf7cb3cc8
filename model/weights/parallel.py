"""Tensor parallelism: which part of the model each of n devices holds.

A device's part is an ordinary smaller model, with fewer heads, a narrower MLP and a share of the vocabulary. So the
kernels and the int4 layout know nothing of it, and the decoder only sums the devices' results twice a layer.
"""

import dataclasses

import numpy as np

from ..config import ModelConfig
from .params import Spec

AXIS = "model"

_BY_INPUT = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
_BY_OUTPUT = (
    *("q_proj", "gate_proj", "up_proj", "in_proj_z", "in_proj_a", "in_proj_b"),
    *("A_log", "dt_bias", "embed_tokens", "lm_head"),
)


def divides(config: ModelConfig, n: int) -> bool:
    """With fewer KV heads than devices, each is repeated on the devices that have its queries."""
    a, d = config.attention, config.deltanet
    sizes = a.heads, config.mlp_width, config.vocab_size, d.key_heads if d else 0
    return not any(size % n for size in sizes) and max(a.kv_heads, n) % min(a.kv_heads, n) == 0


def part_of(config: ModelConfig, n: int) -> ModelConfig:
    a, d = config.attention, config.deltanet
    return dataclasses.replace(
        config,
        vocab_size=config.vocab_size // n,
        mlp_width=config.mlp_width // n,
        attention=dataclasses.replace(a, heads=a.heads // n, kv_heads=max(a.kv_heads // n, 1)),
        deltanet=d and dataclasses.replace(d, key_heads=d.key_heads // n, value_heads=d.value_heads // n),
    )


def split_by_input(spec: Spec) -> bool:
    return spec.name.endswith(_BY_INPUT)


def rows_of(spec: Spec, config: ModelConfig, n: int, index: int) -> np.ndarray:
    """The rows of a spec's array that a device holds."""
    a, d, start, rows = config.attention, config.deltanet, 0, []
    for name, (size, *_) in spec.parts:
        module, runs, ways = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2], [size], 1
        if module in _BY_OUTPUT:
            ways = n
        elif module in ("k_proj", "v_proj"):
            ways = min(n, a.kv_heads)
        elif d and module in ("in_proj_qkv", "conv1d"):
            runs, ways = [d.key_heads * d.key_dim] * 2 + [d.value_width], n
        for run in runs:
            rows.append(np.arange(start, start + run).reshape(ways, -1)[index * ways // n])
            start += run
    return np.concatenate(rows)
