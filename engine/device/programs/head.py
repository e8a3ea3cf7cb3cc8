"""What `sample` and `score` share: they run the head over some of a prefill's final states."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ....model.backend import Backend
from ....model.cache import NO_SLOT, write
from ..layout import Layout
from ..sampler import SampledTokens, SamplerState
from .program import zeros

Group = tuple[SamplerState, SampledTokens]


def example_states(layout: Layout) -> jax.Array:
    params = layout.models.params
    return zeros((layout.most_rows, params.config.hidden_size), layout.backend.activation_dtype(params.dtype))


def in_groups(
    n: int,
    fields: jax.Array,
    state: SamplerState,
    run: Callable[[SamplerState, jax.Array, jax.Array], Group],
    backend: Backend,
) -> Group:
    """Calls `run(state, indices, columns)` on n columns of the fields at a time, as far as the first is in use.

    So one program serves any number of rows, and holds the logits of only n.
    """
    size = fields.shape[1]
    n = min(n, size)
    padded = jnp.pad(fields, ((0, 0), (0, -size % n)), constant_values=NO_SLOT)

    def group(i: jax.Array, carry: Group) -> Group:
        state, results = carry
        indices = i * n + jnp.arange(n)
        state, sampled = run(state, indices, lax.dynamic_slice_in_dim(padded, i * n, n, axis=1))
        return state, jax.tree.map(lambda all_rows, new: write(all_rows, (0, indices), new), results, sampled)

    used = (fields[0] != NO_SLOT).sum()
    start = state, SampledTokens.empty(1, size, top=state.most_logprobs)
    return backend.repeat(group, lambda i, _: i * n < used, start, most=padded.shape[1] // n)
