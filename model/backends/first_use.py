"""Checks the native kernels against XLA before their first use on a machine.

It runs in a child process, because machine code that this machine or a new JAX can't take ends its process.
"""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite
import numpy as np

from .. import decoder
from ..backend import Backend, Drawing
from ..base import child
from ..cache import GPU_BLOCK_SIZE, Batch, PagedCache, make_cache
from ..config import AttentionConfig, DeltaNetConfig, ExpertsConfig, LayerConfig, ModelConfig
from ..kernels.native import isa
from ..layers.linear import matmul
from ..weights import coded, int4
from ..weights.adapters import NO_ADAPTER, own_table
from ..weights.building import build_for_devices
from ..weights.coded import Coding
from ..weights.formats import WeightFormat
from ..weights.lora import LoraFactors
from ..weights.params import LowRank
from ..weights.specs import Spec
from ..weights.tower import Affine, LayerNorm
from ..weights.turns import Turn
from . import verdicts
from .examples import example_batch, example_runs, normal
from .native import Cpu, Native
from .xla import Xla

log = logging.getLogger("headrace")

DEADLINE = 180  # seconds

_HYBRID = ModelConfig(
    vocab_size=80,
    hidden_size=64,
    layers=(
        LayerConfig(DeltaNetConfig(key_heads=1, value_heads=2, key_dim=16, value_dim=16, conv_taps=4), mlp_width=64),
        LayerConfig(
            AttentionConfig(heads=2, kv_heads=1, head_dim=32, frequencies=(1.0, 0.1), qk_norm=True, gated=True),
            mlp_width=0,
            experts=ExpertsConfig(
                count=2, chosen=2, width=64
            ),  # all are chosen, so that no rounding changes the choice
        ),
    ),
    max_positions=512,
    norm_eps=1e-6,
)


def check_once(folder: Path) -> str | None:
    """What keeps the native kernels from running here, if anything. A failure may not last, and isn't kept."""
    path = verdicts.place("native", (llvmlite.__version__, isa.choose(), sorted(isa.host_features())), folder)
    if verdicts.recall(path):
        return None
    log.info("Checking the native kernels on this machine, which is needed only once")
    if problem := _check_in_child():
        return f"their check {problem}"
    verdicts.keep(path, verdicts.Verdict())
    return None


def _check_in_child() -> str | None:
    # The reference is compiled for this one run, so it is not worth optimising.
    settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    ending = child.run(child.Task("native", functools.partial(check, Cpu(isa.choose(), threads=2)), DEADLINE, settings))
    return ending.problem or ending.value


def check(cpu: Cpu) -> str | None:
    exact = Native(cpu=cpu)
    rounding = dataclasses.replace(exact, bfloat16=True, int8_activations=True, int8_head=True, rounds_tower=True)
    expected = jax.device_get(examples(Xla()))
    for backend, tolerance in ((exact, 1e-4), (rounding, 3e-2)):
        if problem := verdicts.compare(jax.device_get(examples(backend)), expected, tolerance).problem:
            return problem
    return None


def examples(backend: Backend) -> list[Any]:
    """Between them they call every kernel, and every kind of product."""
    return jax.tree.leaves(
        [_step(backend), _products(backend), _tower(backend), jax.jit(functools.partial(_rows, backend))(normal(3, 70))]
    )


def _rows(backend: Backend, x: jax.Array) -> list[jax.Array]:
    finite = backend.all_finite(x.at[1, 69].set(jnp.inf))
    top_k = jnp.array([0, 9, 0])
    top_p = jnp.array([0.8, 1, 1])
    min_p = jnp.array([0, 0, 0.1])
    drawing = Drawing(jnp.ones(3), top_k, top_p, min_p, jnp.ones((3, 2), jnp.uint32), jnp.arange(3))
    return [
        finite,
        backend.argmax(x),
        *backend.greedy(x, jnp.arange(70) % 2 == 0),
        *backend.draw(x, x.argmax(1), drawing),
        backend.logsumexp(x),
        backend.gate(x),
        backend.scale_logits(x, 0.5, 2.0),
    ]


def _step(backend: Backend) -> list[jax.Array]:
    """Decoding rows and prompts through each kind of layer and the head, adapted, and two steps that check drafts."""

    def weights(spec: Spec) -> np.ndarray:
        return (normal(*spec.shape) / 8).astype(jnp.bfloat16).astype(np.float32)

    form = WeightFormat(jnp.float32, narrow=True)
    (params,) = build_for_devices(_HYBRID, form, weights, [(None, 0)], backend.lay_out)
    batch, table = example_batch()
    batch = batch.replace(tokens=np.arange(len(batch.tokens), dtype=np.int32))

    runs, _ = example_runs()
    lora = {
        f"layers.1.mlp.experts.{name}.weight": LoraFactors(normal(2, 4, 64) / 8, normal(2, outputs, 4) / 8)
        for name, outputs in (("gate_up_proj", 128), ("down_proj", 64))
    }

    def step(params: Any, cache: PagedCache, batch: Batch) -> tuple[PagedCache, jax.Array]:
        places = jnp.asarray(batch.slots) % 2 - 1
        cache, hidden, _ = decoder.step(params, cache, batch, backend, adapter_places=places)
        return cache, decoder.logits(params, hidden[np.flatnonzero(batch.slots >= 0)], backend)

    def new_cache(records: int) -> PagedCache:
        sizes = {"pages": 12, "slots": 5, "block_size": GPU_BLOCK_SIZE, "max_len": 320, "records": records}
        cache = make_cache(_HYBRID, backend.cache_dtype(jnp.float32), **sizes, on_cpu=True, allocate=jnp.zeros)
        return cache.replace(page_table=jnp.asarray(table))

    @jax.jit
    def run(params: Any) -> list[jax.Array]:
        _, checked = jax.lax.scan(lambda cache, _: step(params, cache, runs), new_cache(records=3), length=2)
        adapted = own_table(lora, _HYBRID).attached_to(params)
        return [step(adapted, new_cache(records=0), batch)[1], checked]

    return run(params)


def _products(backend: Backend) -> list[Any]:
    """Those that `_step` lacks."""
    x = normal(7, 128)
    weight = jnp.asarray(normal(128, 128))
    turn = Turn(jnp.exp(normal(128)), rotation=64)
    codings = Coding(6, 16, "int8", zero=32, span=128), Coding(4, 32, "float16", table=tuple(range(-120, 120, 15)))
    packed = [int4.quantize_turned(weight, 64, turn), *(coded.quantize(weight, coding) for coding in codings)]
    matrices = [backend.lay_out(each, WeightFormat(jnp.float32), False) for each in (weight, *packed)]
    products = [jax.jit(matmul, static_argnums=2)(x, matrix, backend) for matrix in matrices]
    products.append(jax.jit(backend.embed)(matrices[2], np.array([0, 77], np.int32)))
    ranks: Any = np.full((2, 2), 4, np.int32)
    adapters = LowRank(normal(2, 2, 4, 128), normal(2, 4, 128), ranks, widths=(100, 28))
    places = np.array([1, NO_ADAPTER, 0, 0, 1, 1, 0], np.int32)
    return [*products, jax.jit(backend.add_low_rank)(x, x, adapters, places)]


def _tower(backend: Backend) -> jax.Array:
    """One product with every stage, and attention over more than a span."""
    product = Affine(backend.lay_out_tower(jnp.asarray(normal(96, 32) / 8), jnp.float32), jnp.asarray(normal(96)))
    norm = LayerNorm(jnp.asarray(normal(32)), jnp.asarray(normal(32)), 1e-6)

    def run(product: Affine, x: jax.Array, live: jax.Array) -> jax.Array:
        qkv = backend.affine(x, product, live, norm=norm, activation="gelu", onto=jnp.tile(x, (1, 3)))
        return backend.full_attention(qkv.reshape(len(x), 3, 2, 16), live)[:133]

    return jax.jit(run)(product, normal(140, 32), np.int32(133))
