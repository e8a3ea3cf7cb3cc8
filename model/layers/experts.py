"""A mixture of experts: a router picks a few gated MLPs for each token, and their results are added by their shares."""

import jax
import jax.numpy as jnp

from ..backend import Context, total
from ..weights import parallel
from ..weights.params import Experts
from .linear import adapted, input_of
from .norm import norm


@jax.named_scope("experts")
def experts(p: Experts, stream: jax.Array, x: jax.Array, dense: jax.Array | None, context: Context) -> jax.Array:
    """x is the normed stream, and `dense` the partials of any MLP beside the experts. Returns those of both."""
    backend = context.backend
    config = context.layer.experts
    assert config is not None
    router_input = x
    if p.norms:
        router_input = norm(stream, p.norms.router * stream.shape[1] ** -0.5, context, x.dtype)
        x = norm(stream, p.norms.input, context, x.dtype)
    scores = adapted(input_of(p.router, router_input, backend), p.router, context)[: context.rows]
    routed = backend.experts(p, scores[:, : config.count], input_of(p.gate_up, x, backend), context)
    if backend.split:
        routed = jax.lax.psum(routed, parallel.AXIS)
    if dense is None:
        return routed[None]

    beside = total(dense, context.rows)
    if config.shared_gate:
        gates = jnp.broadcast_to(scores[:, config.count :], beside.shape)
        beside = backend.gate(jnp.concatenate([gates, beside], axis=1), "sigmoid")
    if p.norms:
        routed = norm(routed, p.norms.output, context)
        beside = norm(beside, p.norms.dense_output, context)
    return (routed + beside)[None]
