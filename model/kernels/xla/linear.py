"""The product of activations with a dense or int4 matrix. x is [rows, in] and the weight [out, in], of one dtype."""

from typing import Any

import jax
import jax.numpy as jnp

from ...weights.int4 import TILE_OUT, Int4Weight, Stack, Weight, dequantize
from .. import Kernels

# The int4 kernel unpacks the weights anew for each tile of rows. With more rows than this, XLA unpacks them once.
MOST_KERNEL_ROWS = 256


def matmul(x: jax.Array, weight: Weight, kernels: Kernels) -> jax.Array:
    """Returns float32 [rows, out]."""
    return total(_parts(x, weight, kernels, jnp.float32), len(x))


def partial_sums(x: jax.Array, weight: Weight, kernels: Kernels) -> jax.Array:
    """Returns parts. If there is only one, it may be rounded to x's dtype."""
    return _parts(x, weight, kernels, x.dtype)


def total(parts: jax.Array, rows: int) -> jax.Array:
    """Returns float32 [rows, out]."""
    return parts[:, :rows].astype(jnp.float32).sum(0)


def swiglu(x: jax.Array, weight: Weight, kernels: Kernels) -> jax.Array:
    """The weight is a gate projection above an up projection. Returns [rows, out / 2], maybe with spare rows."""
    if isinstance(weight, Int4Weight) and _in_kernel(x, kernels) and weight.shape[0] % TILE_OUT == 0:
        from ..pallas import int4_matmul

        return int4_matmul.swiglu(*_in_order(x, weight), kernels)
    return gate(total(partial_sums(x, weight, kernels), len(x)))


def gate(both: jax.Array) -> jax.Array:
    gates, values = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gates) * values


def _in_kernel(x: jax.Array, kernels: Kernels) -> bool:
    return "int4_matmul" in kernels.pallas and len(x) <= MOST_KERNEL_ROWS


def _in_order(x: jax.Array, weight: Int4Weight) -> tuple[jax.Array, Int4Weight]:
    return x if weight.order is None else x[:, weight.order], weight.replace(order=None)


def _parts(x: jax.Array, weight: Weight, kernels: Kernels, dtype: Any) -> jax.Array:
    if isinstance(weight, Stack):
        return jnp.concatenate([matmul(x, piece, kernels) for piece in weight.pieces], axis=1).astype(dtype)[None]
    if isinstance(weight, Int4Weight):
        x, weight = _in_order(x, weight)
        if _in_kernel(x, kernels):
            from ..pallas import int4_matmul

            return int4_matmul.partial_sums(x, weight, kernels)
        # Adding a zero that depends on x keeps the unpacking here. Otherwise XLA moves it out of the decode loop, and
        # holds every matrix unpacked at once.
        weight = dequantize(weight.replace(packed=weight.packed + (jnp.isnan(x[0, 0]) & jnp.isinf(x[0, 0]))))
    if kernels.gpu:
        return contract("ri,oi->ro", x, weight, dtype)[None]
    return _on_cpu(x, weight).astype(dtype)[None]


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


def contract(formula: str, a: jax.Array, b: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """An einsum that sums in float32, and that doesn't let a GPU round float32 inputs to TF32. Returns `dtype`."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=dtype)
