"""The gated MLP."""

import jax

from ..backend import Context, total
from ..weights.matrices import Stack
from ..weights.params import Linear
from .linear import input_of, project


@jax.named_scope("mlp")
def mlp(gate_up: Linear, down: Linear, x: jax.Array, context: Context) -> jax.Array:
    """x: the normed residual stream. Returns the partials to add to the stream."""
    backend = context.backend
    activation = context.layer.activation
    if gate_up.bias is None and gate_up.low_rank is None and not isinstance(gate_up.weight, Stack):
        gated = backend.swiglu(input_of(gate_up, x, backend), gate_up.weight, context.live, activation)
    else:
        gated = backend.gate(total(project(x, gate_up, context), context.rows), activation)
    return project(gated, down, context, merge=True)
