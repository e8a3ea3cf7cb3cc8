"""Each operation on fixed inputs, with a model's own head sizes, for the check before a kernel's first use."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backend import Backend
from ..cache import NO_SLOT, Batch, Blocks, RecurrentState
from ..config import ModelConfig
from ..context import Context
from ..layers.linear import matmul
from ..weights import int4
from ..weights.params import describe

_ACTIVATIONS = jnp.bfloat16


def example_batch(prompts: bool = True) -> tuple[Batch, np.ndarray]:
    """A step with blocks of 64, and its table of 5 slots into 12 pages.

    Slots 3 and 1 decode beside one that has stopped. With `prompts`, slot 0 begins a prompt and leaves a snapshot in
    slot 4, from which slot 2 goes on, and the last rows are padding.
    """
    table = np.array([[7, 2, 0, 0, 0], [1, 0, 0, 0, 0], [7, 9, 0, 0, 0], [3, 11, 4, 10, 6], [0] * 5], np.int32)
    slots = np.array([3, NO_SLOT, 1] + [0] * 69 + [2] * 2 + [NO_SLOT] * 6, np.int32)
    positions = np.array([260, 0, 63, *range(69), 64, 65] + [0] * 6, np.int32)
    fields: Any = np.array([[3, 67, 72, 0], [64, 5, 2, 0], [NO_SLOT, 0, 4, 0], [4, NO_SLOT, NO_SLOT, 0]], np.int32)
    rows: Any = np.array([slots * 0, positions, slots, table[slots, positions // 64]])[:, : None if prompts else 3]
    three: Any = np.int32(3)
    return Batch(rows[0], rows[1], rows[2], rows[3], three, Blocks(three, *fields) if prompts else None), table


def normal(*shape: int, dtype: Any = np.float32) -> Any:
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def products(config: ModelConfig, backend: Backend) -> list[jax.Array]:
    @jax.jit
    def run(weight: jax.Array, few: jax.Array, some: jax.Array, many: jax.Array) -> list[jax.Array]:
        coarse, fine = int4.quantize(weight[:128], 128), int4.quantize(weight[:64], 32)
        gated = backend.swiglu(few, int4.quantize(weight, 64))[: len(few)]
        return [matmul(some, coarse, backend), matmul(many, fine, backend), gated]

    return run(*(normal(rows, 2560, dtype=_ACTIVATIONS) for rows in (192, 3, 16, 136)))


def add_norm(config: ModelConfig, backend: Backend) -> list[jax.Array]:
    inputs = (normal(*shape, config.hidden_size) for shape in ((3,), (2, 8), ()))
    x, normed = jax.jit(backend.add_norm, static_argnums=(3, 4))(*inputs, _ACTIVATIONS, config)
    return [x, normed[:3]]


def attention_steps(config: ModelConfig, backend: Backend) -> list[jax.Array]:
    a = config.attention
    a = dataclasses.replace(a, heads=2 * a.heads // a.kv_heads, kv_heads=2)
    config = dataclasses.replace(config, mixers=("attention",), attention=a)
    pool, results = normal(12, 64, 2, 2, a.head_dim, dtype=_ACTIVATIONS), []
    for prompts in (False, True):
        after, out = _mix(backend.attention, config, pool, a.query_width + 2 * a.kv_width, prompts, backend)
        results += [after[6, 4], after[1, 63], out[:3], *[out[3:]] * prompts]
    return results


def deltanet_step(config: ModelConfig, backend: Backend, prompts: bool) -> list[jax.Array]:
    assert config.deltanet is not None
    d = config.deltanet
    d = dataclasses.replace(d, key_heads=2, value_heads=2 * d.value_heads // d.key_heads)
    config = dataclasses.replace(config, mixers=("deltanet",), deltanet=d)
    window = normal(5, d.conv_taps - 1, d.conv_width, dtype=_ACTIVATIONS)
    pool = RecurrentState(normal(5, d.value_heads, d.value_dim, d.key_dim), window)
    return jax.tree.leaves(_mix(backend.deltanet, config, pool, d.conv_width + d.value_width, prompts, backend))


def _mix(
    mix: Any, config: ModelConfig, pool: Any, width: int, prompts: bool, backend: Backend
) -> tuple[Any, jax.Array]:
    def weights(spec: Any) -> Any:
        if spec.kind == "projection":
            return None
        return normal(*spec.shape) / 2 if spec.kind == "vector" else (normal(*spec.shape) / 64).astype(_ACTIVATIONS)

    @jax.jit
    def run(batch: Batch, table: jax.Array, *inputs: Any) -> tuple[Any, jax.Array]:
        after, out = mix(*inputs, Context.of_batch(config, batch, table, backend, 64))
        return after, out[: len(batch.slots)]

    batch, table = example_batch(prompts)
    rows, p = len(batch.slots), jax.tree.map(weights, describe(config).layers[0].mixer)
    return run(batch, table, p, pool, normal(2, rows, width), normal(rows, config.hidden_size, dtype=_ACTIVATIONS))
