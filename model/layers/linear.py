"""Projections: a matrix or a stack of them, its bias, and the sum over devices."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..backend import Backend, Context, total
from ..weights import parallel
from ..weights.matrices import Stack, Weight
from ..weights.params import Linear


def matmul(x: jax.Array, weight: Weight, backend: Backend, live: jax.Array | None = None) -> jax.Array:
    """x: [rows, in]. weight: [out, in]. Returns float32 [rows, out]."""
    return total(_partials(x, weight, jnp.float32, backend, live), len(x))


def adapted(x: jax.Array, layer: Linear, context: Context) -> jax.Array:
    """`matmul` with the layer's matrix and each row's adapter."""
    return context.with_adapters(matmul(x, layer.weight, context.backend, context.live), x, layer)


def project(x: jax.Array, layer: Linear, context: Context, *, merge: bool = False) -> jax.Array:
    """Returns partials. `merge` marks a projection whose inputs are split among devices."""
    backend = context.backend
    x = input_of(layer, x, backend)
    merge = merge and backend.split
    if layer.bias is None and layer.low_rank is None and not merge:
        return _partials(x, layer.weight, x.dtype, backend, context.live)
    y = adapted(x, layer, context)
    if merge:
        y = jax.lax.psum(y, parallel.AXIS)
    if layer.bias is not None:
        y += layer.bias
    return y.astype(x.dtype)[None]


def input_of(layer: Linear, x: jax.Array, backend: Backend) -> jax.Array:
    if layer.tap:
        layer.tap(x)
    return x.astype(backend.activation_dtype(layer.weight.dtype))


def _partials(x: jax.Array, weight: Weight, dtype: DTypeLike, backend: Backend, live: jax.Array | None) -> jax.Array:
    if not isinstance(weight, Stack):
        return backend.partial_sums(x, weight, dtype, live)
    products = [matmul(x, piece, backend, live) for piece in weight.pieces]
    return jnp.concatenate(products, axis=1).astype(dtype)[None]
