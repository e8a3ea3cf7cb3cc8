"""The model as pure functions of rectangular arrays, for use under your own `jit`. `headrace.model` exports them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from . import cache as paged
from . import decoder
from .backends.xla import for_default_device
from .cache import NO_SLOT, Batch, Blocks
from .errors import RequestError
from .weights.params import Params


class Cache(struct.PyTreeNode):
    """Room for a fixed number of sequences. Only `lengths` and `max_len` are public."""

    pools: paged.Cache
    lengths: jax.Array  # int32 [sequences]: the tokens that each has so far
    max_len: int = struct.field(pytree_node=False)


def _block_size() -> int:
    return 64 if for_default_device().gpu else 16


def make_cache(params: Params, batch_size: int, max_len: int) -> Cache:
    """An empty cache for `batch_size` sequences of up to `max_len` tokens."""
    _check_length(params, max_len)
    if batch_size < 1:
        raise RequestError(f"batch_size must be at least 1, not {batch_size}")
    sizes = {"slots": batch_size, "block_size": _block_size(), "max_len": max_len}
    pages = batch_size * -(-max_len // _block_size())
    pools = paged.make_cache(params.config, params.dtype, pages=pages, **sizes, on_cpu=not for_default_device().gpu)
    return Cache(pools, jnp.zeros(batch_size, jnp.int32), max_len)


def prefill(params: Params, cache: Cache, tokens: Any, lengths: Any = None) -> tuple[Cache, jax.Array]:
    """Appends the first `lengths`: [sequences] of tokens: [sequences, width] to each sequence. Unset: all of them.

    Returns the cache and the final states [sequences, width, hidden], which `logits` takes. A sequence that passes
    `max_len` or has an id outside the vocabulary gets NaN, as nothing can be raised under `jit`.
    """
    tokens = _ids(tokens, "[sequences, width]", 2, len(cache.lengths))
    (count, width), block = tokens.shape, cache.pools.block_size
    lengths = jnp.full(count, width) if lengths is None else _ids(lengths, "[sequences]", 1, count).clip(0, width)
    owners, offsets = jnp.arange(count)[:, None], jnp.arange(0, width, block)
    starts = (owners * width + offsets).ravel()
    blocks = Blocks(
        count=jnp.int32(len(starts)),
        starts=starts,
        lengths=(lengths[:, None] - offsets).clip(0, block).ravel(),
        sources=starts // width,
        copies=jnp.full_like(starts, NO_SLOT),
    )
    return _step(params, cache, tokens, lengths, blocks)


def decode(params: Params, cache: Cache, tokens: Any) -> tuple[Cache, jax.Array]:
    """Appends tokens: [sequences], one to each. Returns the cache and the final states [sequences, hidden]."""
    tokens = _ids(tokens, "[sequences]", 1, len(cache.lengths))
    cache, hidden = _step(params, cache, tokens[:, None], jnp.ones_like(tokens), None)
    return cache, hidden[:, 0]


def _step(
    params: Params, cache: Cache, tokens: jax.Array, lengths: jax.Array, blocks: Blocks | None
) -> tuple[Cache, jax.Array]:
    (count, width), pools = tokens.shape, cache.pools
    owners, live = jnp.arange(count)[:, None], jnp.arange(width) < lengths[:, None]
    ends, positions = cache.lengths + lengths, cache.lengths[:, None] + jnp.arange(width)
    unknown = (live & ((tokens < 0) | (tokens >= params.config.vocab_size))).any(axis=1)
    ends = jnp.where(unknown, cache.max_len + 1, ends)  # so that its later steps fail too
    fits = (ends <= cache.max_len)[:, None]
    batch = Batch(
        tokens=jnp.where(live & fits, tokens, 0).ravel(),
        positions=positions.ravel(),
        slots=jnp.where(live & fits, owners, NO_SLOT).ravel(),
        pages=(owners * pools.page_table.shape[1] + positions // pools.block_size).ravel(),
        decodes=jnp.int32(count if blocks is None else 0),
        blocks=blocks,
    )
    pools, hidden, _ = decoder.step(params, pools, batch, for_default_device())
    hidden = jnp.where(fits[..., None], hidden.reshape(count, width, -1), jnp.nan)
    return Cache(pools, ends, cache.max_len), hidden


def logits(params: Params, hidden: jax.Array) -> jax.Array:
    """hidden: [..., hidden]. Returns float32 [..., vocab]."""
    rows = hidden.reshape(-1, hidden.shape[-1]).astype(params.dtype)
    return decoder.logits(params, rows, for_default_device()).reshape(*hidden.shape[:-1], -1)


def forward(params: Params, tokens: Any, *, remat: bool = False) -> jax.Array:
    """The float32 logits [..., width, vocab] that follow each of tokens: [..., width], with no cache.

    Pad on the right, where it changes nothing before it. An id outside the vocabulary gives its sequence NaN.
    With `remat`, a gradient computes each layer again and doesn't store its insides.
    """
    tokens = _ids(tokens, "[..., width]", None, None)
    _check_length(params, tokens.shape[-1])

    def one(ids: jax.Array) -> jax.Array:
        hidden = decoder.forward(params, ids, for_default_device(), _block_size(), remat)
        return jnp.where(((ids >= 0) & (ids < params.config.vocab_size)).all(), hidden, jnp.nan)

    hidden = jax.vmap(one)(tokens.reshape(-1, tokens.shape[-1]))
    return logits(params, hidden.reshape(*tokens.shape, -1))


def _ids(values: Any, layout: str, axes: int | None, sequences: int | None) -> jax.Array:
    array = jnp.asarray(values)
    fitting = array.size and array.ndim == (axes or array.ndim or 1) and len(array) == (sequences or len(array))
    if not fitting or not jnp.issubdtype(array.dtype, jnp.integer):
        count = f" for the cache's {sequences} sequences" if sequences else ""
        raise RequestError(f"expected integers of shape {layout}{count}, not {array.dtype}{list(array.shape)}")
    return array.astype(jnp.int32)


def _check_length(params: Params, length: int) -> None:
    limit = params.config.longest_sequence
    if not 0 < length <= limit:
        raise RequestError(f"this model runs sequences of 1 to {limit} tokens, not {length}")
