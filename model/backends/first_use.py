"""Checks the native kernels against XLA before their first use on a machine.

It runs in a child process, because machine code that this machine or a new JAX can't take ends its process.
"""

import dataclasses
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite
import numpy as np

from .. import decoder
from ..backend import Backend
from ..cache import make_cache
from ..config import AttentionConfig, DeltaNetConfig, ModelConfig
from ..kernels.native import isa
from ..layers.linear import matmul
from ..weights import int4
from ..weights.formats import WeightFormat, build_parts
from ..weights.params import Spec
from . import verdicts
from .examples import example_batch, normal
from .native import Cpu, Native
from .xla import Xla

DEADLINE = 180  # seconds

_HYBRID = ModelConfig(
    vocab_size=80,
    hidden_size=64,
    mlp_width=64,
    mixers=("deltanet", "attention"),
    attention=AttentionConfig(heads=2, kv_heads=1, head_dim=32, frequencies=(1.0, 0.1), qk_norm=True, gated=True),
    deltanet=DeltaNetConfig(key_heads=1, value_heads=2, key_dim=16, value_dim=16, conv_taps=4),
    max_positions=512,
    norm_eps=1e-6,
)


def check_once(folder: Path) -> str | None:
    """What keeps the native kernels from running here, if anything."""
    facts = llvmlite.__version__, isa.choose(), sorted(isa.host_features())
    return verdicts.check_once("native", facts, _check_in_child, folder)


def _check_in_child() -> str | None:
    command = [sys.executable, "-P", "-m", __name__]
    # The reference is compiled for this one run, so it is not worth optimising.
    settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=DEADLINE,
        )
    except subprocess.TimeoutExpired:
        return f"their check did not end within {DEADLINE} s"
    except OSError as error:
        return f"their check could not start ({error})"
    if done.returncode < 0:
        return f"their check crashed ({signal.strsignal(-done.returncode)})"
    if done.returncode:
        return f"in their check, {''.join(done.stderr.strip().splitlines()[-1:])}"
    return None


def check(cpu: Cpu) -> str | None:
    exact = Native(cpu=cpu)
    rounding = dataclasses.replace(exact, bfloat16=True, int8_activations=True, int8_head=True)
    cached = functools.cache(examples)
    return verdicts.compare(cached, exact, Xla(), 1e-4) or verdicts.compare(cached, rounding, Xla(), 3e-2)


def examples(backend: Backend) -> list[Any]:
    """Between them they call every kernel, and every kind of product."""
    return jax.tree.leaves(
        [_step(backend), _products(backend), jax.jit(functools.partial(_rows, backend))(normal(3, 70))]
    )


def _rows(backend: Backend, x: jax.Array) -> list[jax.Array]:
    finite = backend.all_finite(x.at[1, 69].set(jnp.inf))
    return [finite, backend.argmax(x), backend.sum(x), backend.cumsum(x), backend.logsumexp(x), backend.gate(x)]


def _step(backend: Backend) -> jax.Array:
    """Decoding rows and prompts through both mixers and the head."""

    def weights(spec: Spec) -> np.ndarray:
        return (normal(*spec.shape) / 8).astype(jnp.bfloat16).astype(np.float32)

    form = WeightFormat(jnp.float32, narrow=True)
    (params,) = build_parts(_HYBRID, form, weights, [(None, 0)], backend.lay_out)
    batch, table = example_batch()
    batch = batch.replace(tokens=np.arange(len(batch.tokens), dtype=np.int32))

    @jax.jit
    def run(params: Any) -> jax.Array:
        dtype = backend.cache_dtype(jnp.float32)
        cache = make_cache(_HYBRID, dtype, pages=12, slots=5, block_size=64, max_len=320, on_cpu=True)
        _, hidden, _ = decoder.step(params, cache.replace(page_table=jnp.asarray(table)), batch, backend)
        return decoder.logits(params, hidden[np.flatnonzero(batch.slots >= 0)], backend)

    return run(params)


def _products(backend: Backend) -> list[Any]:
    """Those that `_step` lacks."""
    x = normal(7, 128)
    weight = jnp.asarray(normal(128, 128))
    matrices = [backend.lay_out(each, WeightFormat(jnp.float32), False) for each in (weight, int4.quantize(weight, 64))]
    return [jax.jit(matmul, static_argnums=2)(x, matrix, backend) for matrix in matrices]


if __name__ == "__main__":
    sys.exit(check(Cpu(isa.choose(), threads=2)))
