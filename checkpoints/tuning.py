"""Learns how to round one block's matrices to 4 bits, against what the block gives in full precision."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..model.int4 import Rounded

Loss = Callable[[dict[str, jax.Array], Any, Any], jax.Array]  # of the rounded matrices, fixed arrays and one batch


class Choices(NamedTuple):
    """What is learned for one matrix. Zeros give rounding to nearest."""

    nudge: jax.Array  # [out, groups, group]: added to each weight before rounding, in steps
    low: jax.Array  # [out, groups, 1]: the share that is cut off each end of a group's range
    high: jax.Array


def _untuned(groups: jax.Array) -> Choices:
    return Choices(jnp.zeros_like(groups), jnp.zeros_like(groups[..., :1]), jnp.zeros_like(groups[..., :1]))


def _straight_through(change: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Exactly `change(x)`, with the gradient of x."""
    fixed = jax.lax.stop_gradient(x)
    return change(fixed) + (x - fixed)


def _round(groups: jax.Array, choices: Choices) -> tuple[jax.Array, jax.Array, jax.Array]:
    """groups: [out, groups, group]. Scales are whole bfloat16 values, so that either dtype runs the same weights."""
    low = jnp.minimum(groups.min(-1, keepdims=True), 0) * (1 - choices.low)
    high = jnp.maximum(groups.max(-1, keepdims=True), 0) * (1 - choices.high)
    scales = _straight_through(lambda s: jax.lax.reduce_precision(s, 8, 7), (high - low) / 15)
    step = jnp.where(scales > 0, scales, 1)
    zeros = _straight_through(lambda z: jnp.round(z).clip(0, 15), -low / step)
    q = _straight_through(jnp.round, groups / step + choices.nudge) + zeros
    return jnp.where(q < 0, 0, jnp.where(q > 15, 15, q)), scales, zeros


@jax.jit
def _finish(groups: jax.Array, choices: Choices | None) -> Rounded:
    q, scales, zeros = _round(groups, choices or _untuned(groups))
    return Rounded(
        q.reshape(len(q), -1).astype(jnp.uint8), scales[..., 0].astype(jnp.bfloat16), zeros[..., 0].astype(jnp.uint8)
    )


def _optimiser() -> Any:
    import optax

    return optax.scale_by_adam(b1=0.5, b2=0.95, eps=1e-20)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _step(
    loss: Loss, choices: dict[str, Choices], moments: Any, groups: Any, fixed: Any, batch: Any, rate: float
) -> tuple[dict[str, Choices], Any]:
    def of(choices: dict[str, Choices]) -> jax.Array:
        rounded = {name: _round(groups[name], own) for name, own in choices.items()}
        return loss({name: ((q - z) * s).reshape(len(q), -1) for name, (q, s, z) in rounded.items()}, fixed, batch)

    gradients = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), jax.grad(of)(choices))
    directions, moments = _optimiser().update(gradients, moments)
    moved = jax.tree.map(lambda value, direction: value - rate * direction, choices, directions)
    return {name: Choices(c.nudge, c.low.clip(-0.1, 0.6), c.high.clip(-0.1, 0.6)) for name, c in moved.items()}, moments


def tune(
    matrices: dict[str, Any], sizes: dict[str, int], loss: Loss, fixed: Any, batches: Iterable[Any], steps: int
) -> dict[str, Rounded]:
    """Rounds each of `matrices`, in groups of its size, after a step on each batch. With none, it rounds to nearest."""
    groups = {name: jnp.asarray(w, jnp.float32).reshape(len(w), -1, sizes[name]) for name, w in matrices.items()}
    choices: dict[str, Choices] = {}
    if steps and groups:
        choices = {name: _untuned(each) for name, each in groups.items()}
        moments = _optimiser().init(choices)
        for index, batch in enumerate(batches):
            rate = RATE / steps * (1 - index / steps)
            choices, moments = jax.block_until_ready(_step(loss, choices, moments, groups, fixed, batch, rate))
    return {name: jax.device_get(_finish(each, choices.get(name))) for name, each in groups.items()}


RATE = 2.0
