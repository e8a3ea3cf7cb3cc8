"""The product of activations with a dense or int4 matrix."""

import jax
import jax.numpy as jnp

from ..int4 import Int4Weight, Stack, Weight, dequantize
from . import Kernels


def matmul(x: jax.Array, weight: Weight, kernels: Kernels) -> jax.Array:
    """x: [rows, in] times weight: [out, in], of one dtype. Returns float32 [rows, out]."""
    if isinstance(weight, Stack):
        return jnp.concatenate([matmul(x, piece, kernels) for piece in weight.pieces], axis=1)
    if isinstance(weight, Int4Weight):
        if weight.order is not None:
            x, weight = x[:, weight.order], weight.replace(order=None)
        if "int4_matmul" in kernels.pallas:
            from .int4_matmul import int4_matmul

            return int4_matmul(x, weight, hopper=kernels.hopper, interpret=kernels.interpret)
        # Adding a zero that depends on x keeps the unpacking here. Otherwise XLA moves it out of the decode loop, and
        # holds every matrix unpacked at once.
        weight = dequantize(weight.replace(packed=weight.packed + (jnp.isnan(x[0, 0]) & jnp.isinf(x[0, 0]))))
    rows = len(x)
    if rows == 1 and x.dtype == jnp.bfloat16 and not kernels.gpu:
        x = jnp.pad(x, ((0, 1), (0, 0)))  # on a CPU, JAX 0.10 widens the whole matrix for a single row
    if rows <= 64 and x.dtype == jnp.float32 and not kernels.gpu:
        # A CPU repacks the right operand for each product, which few rows don't repay. The barrier keeps this order.
        return jax.lax.optimization_barrier(contract("oi,ri->or", weight, x)).T
    return contract("ri,oi->ro", x, weight)[:rows]


def contract(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum that sums in float32, and that doesn't let a GPU round float32 inputs to TF32."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=jnp.float32)
