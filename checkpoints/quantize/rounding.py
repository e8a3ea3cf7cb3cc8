"""Rounds one matrix without gradients: to nearest, or so that the errors cancel on the inputs that it will see."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ...model.kernels.xla.linear import contract
from ...model.weights import coded
from ...model.weights.coded import Coded
from ...model.weights.formats import Packing
from ...model.weights.int4 import Rounded, as_stored, round_to_nearest
from ...model.weights.matrices import Rows
from ...model.weights.turns import Turn, input_scales

_KEPT = (1.0, 0.94, 0.88, 0.8)  # the shares of each end of a group's range that are tried
_DAMPING = 0.3  # of the median input's strength: keeps an input that calibration hardly saw from absorbing any error
_COLUMNS_AT_ONCE = 32


class Draft(struct.PyTreeNode):
    """A matrix before its last rounding, in its turn's basis. Weights beyond the range of codes are clipped."""

    steps: jax.Array  # [out, groups, group]: each weight over its scale, plus its zero point
    scales: jax.Array  # [out, groups, 1]
    zeros: jax.Array
    bits: int = struct.field(pytree_node=False, default=4)
    turn: Turn | None = None

    def _codes(self, steps: jax.Array) -> jax.Array:
        return jnp.round(steps).clip(0, 2**self.bits - 1)

    def dense(self) -> jax.Array:
        """float32 [out, in], with the gradient that it would have if nothing were rounded."""
        q = _straight_through(self._codes, self.steps)
        stored = ((q - self.zeros) * _straight_through(_as_stored, self.scales)).reshape(len(q), -1)
        return jax.lax.stop_gradient(self.turn).original(stored) if self.turn else stored

    def finish(self) -> Rounded:
        """Its codes have `bits`: see `in_bits`."""
        q = self._codes(self.steps).reshape(len(self.steps), -1).astype(jnp.uint8)
        return Rounded(
            q, self.scales[..., 0].astype(jnp.bfloat16), self.zeros[..., 0].astype(jnp.uint8), None, self.turn
        )


def in_bits(finished: Rounded, bits: int) -> Rows:
    """As it is saved."""
    if bits == 4:
        return finished
    coding = coded.symmetric(bits, finished.shape[1] // finished.scales.shape[1])
    return Coded({"words": coded.pack(finished.q, bits), "scales": finished.scales}, coding, turn=finished.turn)


def drafted(matrix: jax.Array, packing: Packing, bits: int, moments: jax.Array | None, feedback: bool = True) -> Draft:
    """In the best way that `moments` allow: the sum of x x^T over its inputs, if those could be seen."""
    turn = None
    if packing.turn:
        scales = jnp.ones(matrix.shape[1]) if moments is None else input_scales(jnp.diag(moments))
        turn = Turn(scales, packing.turn.rotation)
        matrix = turn.stored(matrix)
    groups = matrix.reshape(len(matrix), -1, packing.group)
    if moments is None or not feedback:
        return nearest(groups, bits=bits).replace(turn=turn)
    return compensated(groups, turn.inputs(turn.inputs(moments).T) if turn else moments, bits).replace(turn=turn)


def _straight_through(change: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    fixed = jax.lax.stop_gradient(x)
    return change(fixed) + (x - fixed)


def _as_stored(scales: jax.Array) -> jax.Array:
    """Whole bfloat16 values, so that engines of either dtype run the same weights."""
    return as_stored(scales, jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="bits")
def nearest(
    groups: jax.Array, low_share: jax.Array | float = 1, high_share: jax.Array | float = 1, bits: int = 4
) -> Draft:
    """Above 4 bits the zero point is always in the middle."""
    if bits == 4:
        return Draft(*round_to_nearest(groups, jnp.bfloat16, low_share, high_share))
    zero = 2 ** (bits - 1)
    below = groups.min(-1, keepdims=True) * low_share / -zero
    scales = _as_stored(jnp.maximum(below, groups.max(-1, keepdims=True) * high_share / (zero - 1)))
    return Draft(jnp.round(groups / jnp.where(scales > 0, scales, 1)) + zero, scales, jnp.full_like(scales, zero), bits)


@functools.partial(jax.jit, static_argnames="bits")
def compensated(groups: jax.Array, moments: jax.Array, bits: int = 4) -> Draft:
    """GPTQ's method: round a column, then move the unrounded ones to make up for it. The strongest inputs go first.

    moments: [in, in], the sum of x x^T over the inputs. Groups stay contiguous, as their scales are fixed beforehand.
    """
    outputs, _, size = groups.shape
    strength = jnp.diag(moments)
    clipped = _best_clipping(groups, strength, bits)
    scales = clipped.scales
    zeros = clipped.zeros
    order = jnp.argsort(-strength)
    damping = _DAMPING * jnp.median(strength) + 1e-5 * strength.max() + 1e-30
    backwards = (moments + damping * jnp.eye(len(order)))[order[::-1]][:, order[::-1]]
    factor = jnp.linalg.cholesky(backwards)[::-1, ::-1]  # upper, and factor @ factor.T is the moments in `order`
    feedback = jnp.triu(jnp.nan_to_num(factor / jnp.diag(factor)), 1).T  # [column, the earlier columns]
    columns = groups.reshape(outputs, -1).T[order]
    step = jnp.where(scales > 0, scales, 1)

    def bite(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        here = start + jnp.arange(_COLUMNS_AT_ONCE)
        wanted = columns[here] + contract("ce,eo->co", feedback[here], errors)
        within = feedback[here][:, here]

        def column(own: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
            group = order[start + i] // size
            steps = (wanted[i] + contract("e,eo->o", within[i], own)) / step[:, group, 0] + zeros[:, group, 0]
            rounded = (jnp.round(steps).clip(0, 2**bits - 1) - zeros[:, group, 0]) * scales[:, group, 0]
            return own.at[i].set(columns[start + i] - rounded), steps

        own, steps = jax.lax.scan(column, jnp.zeros_like(wanted), jnp.arange(_COLUMNS_AT_ONCE))
        return errors.at[here].set(own), steps

    _, steps = jax.lax.scan(bite, jnp.zeros_like(columns), jnp.arange(0, len(order), _COLUMNS_AT_ONCE))
    return Draft(steps.reshape(columns.shape)[jnp.argsort(order)].T.reshape(groups.shape), scales, zeros, bits)


def _best_clipping(groups: jax.Array, strength: jax.Array, bits: int) -> Draft:
    shares = np.array([(a, b) for a in _KEPT for b in _KEPT], np.float32)
    weights = jnp.sqrt(strength)

    def error(pair: jax.Array) -> jax.Array:
        difference = nearest(groups, *pair, bits=bits).dense().reshape(groups.shape) - groups
        return (jnp.square(difference) * weights.reshape(groups.shape[1:])).sum(-1, keepdims=True)

    best = jnp.asarray(shares)[jax.lax.map(error, shares).argmin(0)]
    return nearest(groups, best[..., 0], best[..., 1], bits)
