"""Learns a block's rounding and clipping by gradient, against what the block gives in full precision."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .rounding import Draft

Loss = Callable[[dict[str, jax.Array], Any, Any], jax.Array]  # of the rounded matrices, fixed arrays and one batch

# Twice the furthest that a run can move a weight, in steps, and a group's range, as a share of it.
_WEIGHT_RATE = 0.2
_RANGE_RATE = 0.03


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(loss: Loss, drafts: dict[str, Draft], fixed: Any, batch: Any, rate: float) -> dict[str, Draft]:
    """Only the gradient's sign is used. Momentum overshoots, since the loss jumps when a weight crosses a boundary."""
    import optax

    gradients = jax.grad(lambda d: loss({name: draft.dense() for name, draft in d.items()}, fixed, batch))(drafts)
    signs, _ = optax.sign_sgd(rate).update(jax.tree.map(jnp.nan_to_num, gradients), optax.sign_sgd(rate).init(drafts))
    updates = {
        name: sign.replace(
            steps=sign.steps * _WEIGHT_RATE,
            scales=sign.scales * _RANGE_RATE * drafts[name].scales,
            zeros=sign.zeros * 0,
        )
        for name, sign in signs.items()
    }
    return optax.apply_updates(drafts, updates)


def tune(drafts: dict[str, Draft], loss: Loss, fixed: Any, batches: Iterable[Any], steps: int) -> dict[str, Draft]:
    """Takes a step on each of the `steps` batches, at a rate that falls to 0."""
    for index, batch in enumerate(batches):
        drafts = jax.block_until_ready(_step(loss, drafts, fixed, batch, (1 - index / steps) / steps))
    return drafts
