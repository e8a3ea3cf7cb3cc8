"""Qwen3.5's head for multi-token prediction: one more attention layer, with keys and values of its own.

At position t it takes the model's final state at t and the token at t + 1, and predicts the token at t + 2. To predict
further, its own final state stands in for the model's.
"""

import jax
import jax.numpy as jnp

from . import decoder
from .backend import Backend
from .cache import Batch, PagedCache, live_rows
from .layers.inputs import embed
from .layers.linear import matmul
from .weights.params import DraftHead, Params


def as_model(head: DraftHead, params: Params) -> Params:
    """A model of one layer, with the embedding and the output head of `params`."""
    config = params.config.one_layer("attention")
    return Params(params.embedding, (head.layer,), head.norm, params.head if head.head is None else head.head, config)


@jax.named_scope("mtp")
def step(
    head: DraftHead, params: Params, cache: PagedCache, batch: Batch, hidden: jax.Array, backend: Backend
) -> tuple[PagedCache, jax.Array]:
    """hidden: [rows, hidden], the states at the batch's positions. The batch's tokens are those that follow them.

    Returns the head's cache and its final states.
    """
    dtype = backend.activation_dtype(params.dtype)

    def normed(x: jax.Array, weight: jax.Array) -> jax.Array:
        return backend.add_norm(x.astype(jnp.float32), None, weight, dtype, params.config)[1][: len(x)]

    embedded = embed(params, batch.tokens, backend)
    both = jnp.concatenate([normed(embedded, head.embedding_norm), normed(hidden, head.hidden_norm)], axis=1)
    x = matmul(both, head.fc, backend, live_rows(batch.slots))
    cache, hidden, _ = decoder.step(as_model(head, params), cache, batch, backend, x=x)
    return cache, hidden
