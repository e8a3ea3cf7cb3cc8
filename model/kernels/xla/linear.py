"""The product of activations with a dense or packed matrix. x is [rows, in] and the weight [out, in], of one dtype."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ...config import Activation
from ...weights import matrices
from ...weights.int4 import Int4Weight
from ...weights.matrices import Packed, Plain
from ...weights.params import LowRank


def partial_sums(x: jax.Array, weight: Plain, dtype: DTypeLike, gpu: bool) -> jax.Array:
    if isinstance(weight, Packed):
        x, weight = matrices.as_stored_takes(x, weight)
        # Adding a zero that depends on x keeps the unpacking here. Otherwise XLA moves it out of the decode loop, and
        # holds every matrix unpacked at once.
        zero = jnp.isnan(x[0, 0]) & jnp.isinf(x[0, 0])
        if isinstance(weight, Int4Weight):
            weight = matrices.values(weight.replace(packed=weight.packed + zero))
        else:
            weight = matrices.values(weight.select(lambda array: array + zero))
    if gpu:
        return contract("ri,oi->ro", x, weight, dtype)[None]
    return _on_cpu(x, weight).astype(dtype)[None]


def add_low_rank(y: jax.Array, x: jax.Array, p: LowRank, places: jax.Array) -> jax.Array:
    """Every row meets every adapter, and keeps what its own gives. Together they are still a narrow matrix."""
    reduced = contract("ti,apri->tpar", x.astype(p.a.dtype), p.a)
    own = places[:, None] == jnp.arange(len(p.a))
    reduced = jnp.where(own[:, None, :, None], reduced, 0).astype(p.b.dtype)
    parts = jnp.split(p.b, np.cumsum(p.widths)[:-1], axis=-1)
    return y + jnp.concatenate([contract("tar,aro->to", reduced[:, i], b) for i, b in enumerate(parts)], axis=1)


def gate(both: jax.Array, activation: Activation) -> jax.Array:
    gates, values = jnp.split(both, 2, axis=-1)
    return activate(gates, activation) * values


def activate(x: jax.Array, activation: Activation) -> jax.Array:
    if activation == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        return x * jax.nn.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return jax.nn.silu(x) if activation == "silu" else jax.nn.sigmoid(x)


def _on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    rows = len(x)
    if rows == 1 and x.dtype == jnp.bfloat16:
        x = jnp.pad(x, ((0, 1), (0, 0)))  # JAX 0.10 widens the whole matrix for a single row
    elif rows == 1 and jax.__version_info__ >= (0, 12, 2):
        x = jax.lax.optimization_barrier(jnp.pad(x, ((0, 1), (0, 0))))  # from then on, one row is slower than two
    if rows <= 64 and x.dtype == jnp.float32:
        # A CPU repacks the right operand for each product, which few rows don't repay. The barrier keeps this order.
        return jax.lax.optimization_barrier(contract("oi,ri->or", weight, x)).T[:rows]
    return contract("ri,oi->ro", x, weight)[:rows]


def contract(formula: str, a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """An einsum that sums in float32, and that doesn't let a GPU round float32 inputs to TF32. Returns `dtype`."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=dtype)
