"""What a token brings to the decoder: its embedding and, in Gemma 4's small models, an input for each layer."""

import jax
import jax.numpy as jnp
import numpy as np

from ..backend import Backend, Context, total
from ..config import ModelConfig
from ..weights import parallel
from ..weights.coded import Coded
from ..weights.params import LayerInput, LayerInputs, Params
from .linear import matmul, project
from .norm import norm


def embed(params: Params, tokens: jax.Array, backend: Backend) -> jax.Array:
    return _look_up(params.embedding, tokens, params.config.embedding_scale, backend)


def _look_up(table: jax.Array | Coded, tokens: jax.Array, scale: float, backend: Backend) -> jax.Array:
    """As in transformers, the scale is rounded to the table's dtype."""
    if backend.split:
        own = tokens - jax.lax.axis_index(parallel.AXIS) * table.shape[0]
        rows = jax.lax.psum(backend.embed(table, own), parallel.AXIS)
    else:
        rows = backend.embed(table, tokens)
    return rows if scale == 1 else rows * float(np.asarray(scale, table.dtype))


@jax.named_scope("layer_inputs")
def layer_inputs(
    p: LayerInputs, tokens: jax.Array, x: jax.Array, config: ModelConfig, backend: Backend
) -> list[jax.Array]:
    """x: the tokens' embeddings. Returns float32 [rows, width] for each layer."""
    width = config.layer_input_width
    own = _look_up(p.embedding, tokens, width**0.5, backend).reshape(-1, width)
    projected = matmul(x.astype(backend.activation_dtype(p.projection.dtype)), p.projection, backend)
    _, normed = backend.add_norm(projected.reshape(-1, width) * x.shape[1] ** -0.5, None, p.norm, jnp.float32, config)
    # The back end adds, as XLA could fuse that with the scaling in some programs and not in others.
    both, _ = backend.add_norm(own, normed[None], p.norm, jnp.float32, config)
    return list((both * 0.5**0.5).reshape(len(x), -1, width).swapaxes(0, 1))


@jax.named_scope("layer_input")
def layer_input(p: LayerInput, x: jax.Array, given: jax.Array, context: Context) -> jax.Array:
    """x: the residual stream, not normed. Returns the partials to add to it."""
    gates = total(project(x, p.gate, context), context.rows)
    gated = context.backend.gate(jnp.concatenate([gates, given], axis=1), context.layer.activation)
    return norm(total(project(gated, p.out, context), context.rows), p.norm, context)[None]
