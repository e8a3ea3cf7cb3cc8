"""An 8-bit copy of a head, in a form that the int4 kernel multiplies.

A weight is q * scale, with q = 16 * (high - 8) + low. So the copy is an int4 matrix with twice the inputs, the high
nibbles and then the low ones, and its product with [x, x] is that of the 8-bit matrix with x.
"""

import jax
import jax.numpy as jnp

from . import int4
from .int4 import Int4Weight
from .matrices import LaidOut

_GROUP = 128


class WithInt8(LaidOut):
    exact: jax.Array  # [out, in]
    int8: Int4Weight

    def plain(self) -> jax.Array:
        return self.exact


def with_copy(weight: jax.Array) -> WithInt8:
    return WithInt8(weight.shape, weight.dtype, weight, _rounded(weight))


def doubled(x: jax.Array) -> jax.Array:
    """x: [rows, in], as the copy takes it."""
    return jnp.tile(_in_whole_groups(x), (1, 2))


def _in_whole_groups(matrix: jax.Array) -> jax.Array:
    return jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % _GROUP)))


@jax.jit
def _rounded(weight: jax.Array) -> Int4Weight:
    """Each group's largest magnitude becomes 127. A weight that isn't finite shows in its scale."""
    groups = _in_whole_groups(weight).astype(jnp.float32).reshape(len(weight), -1, _GROUP)
    scales = int4.as_stored(jnp.abs(groups).max(-1) / 127, weight.dtype)
    steps = jnp.round(groups / jnp.where(scales > 0, scales, 1)[..., None])
    unsigned = (jnp.clip(steps, -127, 127) + 128).astype(jnp.uint8).reshape(len(weight), -1)
    return int4.pack(
        jnp.concatenate([unsigned >> 4, unsigned & 15], axis=1),
        jnp.concatenate([16 * scales, scales], axis=1).astype(weight.dtype),
        jnp.concatenate([jnp.full(scales.shape, 8), jnp.zeros(scales.shape, int)], axis=1),
    )
