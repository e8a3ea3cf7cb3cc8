"""A change of basis for a matrix's inputs, under which rounding loses less.

The inputs are scaled, which shrinks the strong ones, and so gives their weights finer steps. Then each run of them is
rotated by a Hadamard matrix, which spreads any outlier over the run. The matrix is stored with the inverse applied, so
the product is unchanged.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class TurnKind(NamedTuple):
    """What is known of a `Turn` before any weight is read."""

    rotation: int
    digest: str = ""  # of a checkpoint's scales, so that only matrices with the same ones are joined


class Turn(struct.PyTreeNode):
    scales: jax.Array  # float32 [in]: multiplies the inputs
    rotation: int = struct.field(pytree_node=False, default=1)  # the inputs in a run: a power of two, and 1 for none

    def inputs(self, x: jax.Array) -> jax.Array:
        """x: [rows, in], as the stored matrix takes it."""
        return self._rotated(x * self.scales).astype(x.dtype)

    def stored(self, matrix: jax.Array) -> jax.Array:
        """float32 [out, in], in the new basis."""
        return self._rotated(matrix / self.scales)

    def original(self, stored: jax.Array) -> jax.Array:
        """The reverse of `stored`. The rotation is its own inverse."""
        return self._rotated(stored.astype(jnp.float32)) * self.scales

    def _rotated(self, rows: jax.Array) -> jax.Array:
        if self.rotation == 1:
            return rows
        runs = rows.reshape(-1, self.rotation)
        return jnp.matmul(runs, _hadamard(self.rotation), precision="highest").reshape(rows.shape)


def input_scales(strengths: jax.Array) -> jax.Array:
    """From each input's mean square. The fourth root shares its size evenly between the input and its weights.

    The floor keeps an input that calibration hardly saw from losing its weights. The scales are whole bfloat16 values.
    """
    floor = 0.05 * jnp.median(strengths) + 1e-8 * strengths.max() + 1e-30
    scales = (strengths + floor) ** -0.25
    scales = scales / jnp.median(scales)
    return jax.lax.reduce_precision(jnp.where(jnp.isfinite(scales).all(), scales, 1), 8, 7)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    """Sylvester's, made orthonormal."""
    index = np.arange(size)
    signs = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)
    return (signs / np.sqrt(size)).astype(np.float32)
