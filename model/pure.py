"""The model as pure functions of rectangular arrays, for use under your own `jit`. `headrace.model` exports them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from . import cache as paged
from . import decoder
from .backends.xla import for_default_device
from .base.errors import RequestError, brief
from .cache import NO_SLOT, Batch, Blocks
from .decoder import Probe
from .steering import Steering, check_steering, layer_indices
from .weights.adapters import own_table
from .weights.lora import Lora, by_part
from .weights.params import LowRank, Params

Ids = ArrayLike | Sequence[int] | Sequence[Sequence[int]]
States = dict[int, jax.Array]  # the float32 residual stream after each layer that `hidden_states` names
StepResult = tuple["Cache", jax.Array] | tuple["Cache", jax.Array, States]

_LOGITS_AT_ONCE = 1 << 24  # in `token_logprobs`


class Cache(struct.PyTreeNode):
    """Room for a fixed number of sequences. Only `lengths` and `max_len` are public."""

    pools: paged.PagedCache
    lengths: jax.Array  # int32 [sequences]: the tokens that each has so far
    max_len: int = struct.field(pytree_node=False)


class _Run(NamedTuple):
    """The model with what a call's keywords add to it."""

    params: Params  # with any adapter attached
    adapted: bool
    head: LowRank | None
    probe: Probe | None
    layers: dict[int, int]  # see `layer_indices`

    @staticmethod
    def of(
        params: Params, lora: Lora | None, steering: Steering | None, hidden_states: Sequence[int] | None, slots: int
    ) -> "_Run":
        if not isinstance(params, Params):
            raise RequestError(f"the first argument is a Params, and an adapter goes in lora=; not {brief(params)}")
        config = params.config
        head = None
        if lora is not None:
            table = own_table(by_part(lora, config), config)
            params = table.attached_to(params)
            head = table.head
        if steering is not None:
            check_steering(steering, config)
        layers = layer_indices(hidden_states, config)
        probe = None
        if steering or layers:
            data, function = (steering.data, steering.function) if steering else (None, None)
            probe = Probe(data, jnp.ones(slots, bool), function, tuple(sorted(set(layers.values()))))
        return _Run(params, lora is not None, head, probe, layers)

    def places(self, rows: int) -> jax.Array | None:
        return jnp.zeros(rows, jnp.int32) if self.adapted else None

    def states(self, probed: Sequence[jax.Array]) -> States:
        by_index = dict(zip(self.probe.layers if self.probe else (), probed, strict=True))
        return {number: by_index[index] for number, index in self.layers.items()}

    def logits(self, hidden: jax.Array) -> jax.Array:
        if self.params.config.headless:
            raise RequestError("this is an embedding model, whose checkpoint has no output head; it gives no logits")
        rows = hidden.reshape(-1, hidden.shape[-1]).astype(self.params.dtype)
        adapters = (self.head, jnp.zeros(len(rows), jnp.int32)) if self.head else None
        scores = decoder.logits(self.params, rows, for_default_device(), adapters=adapters)
        return scores.reshape(*hidden.shape[:-1], -1)


def make_cache(params: Params, batch_size: int, max_len: int) -> Cache:
    """An empty cache for `batch_size` sequences of up to `max_len` tokens."""
    _check_length(params, max_len)
    if batch_size < 1:
        raise RequestError(f"batch_size must be at least 1, not {batch_size}")
    backend = for_default_device()
    pages = batch_size * -(-max_len // backend.block_size)
    sizes = {"pages": pages, "slots": batch_size, "block_size": backend.block_size, "max_len": max_len}
    pools = paged.make_cache(params.config, params.dtype, **sizes, on_cpu=not backend.gpu, allocate=backend.allocate)
    return Cache(pools, jnp.zeros(batch_size, jnp.int32), max_len)


def prefill(
    params: Params,
    cache: Cache,
    tokens: Ids,
    lengths: Ids | None = None,
    *,
    lora: Lora | None = None,
    steering: Steering | None = None,
    hidden_states: Sequence[int] | None = None,
) -> StepResult:
    """Appends the first `lengths`: [sequences] of tokens: [sequences, width] to each sequence. Unset: all of them.

    Returns the cache and the final states [sequences, width, hidden], which `logits` takes. A sequence that passes
    `max_len` or has an id outside the vocabulary gets NaN, as nothing can be raised under `jit`.
    The keywords are `forward`'s.
    """
    tokens = _ids(tokens, "[sequences, width]", 2, len(cache.lengths))
    count, width = tokens.shape
    block = cache.pools.block_size
    lengths = jnp.full(count, width) if lengths is None else _ids(lengths, "[sequences]", 1, count).clip(0, width)
    owners = jnp.arange(count)[:, None]
    offsets = jnp.arange(0, width, block)
    starts = (owners * width + offsets).ravel()
    blocks = Blocks(
        count=jnp.int32(len(starts)),
        starts=starts,
        lengths=(lengths[:, None] - offsets).clip(0, block).ravel(),
        sources=starts // width,
        copies=jnp.full_like(starts, NO_SLOT),
    )
    cache, hidden, states = _step(_Run.of(params, lora, steering, hidden_states, count), cache, tokens, lengths, blocks)
    return (cache, hidden) if hidden_states is None else (cache, hidden, states)


def decode(
    params: Params,
    cache: Cache,
    tokens: Ids,
    *,
    lora: Lora | None = None,
    steering: Steering | None = None,
    hidden_states: Sequence[int] | None = None,
) -> StepResult:
    """Appends tokens: [sequences], one to each. Returns the cache and the final states [sequences, hidden]."""
    tokens = _ids(tokens, "[sequences]", 1, len(cache.lengths))
    run = _Run.of(params, lora, steering, hidden_states, len(tokens))
    cache, *by_token = _step(run, cache, tokens[:, None], jnp.ones_like(tokens), None)
    hidden, states = jax.tree.map(lambda array: array[:, 0], by_token)
    return (cache, hidden) if hidden_states is None else (cache, hidden, states)


def _step(
    run: _Run, cache: Cache, tokens: jax.Array, lengths: jax.Array, blocks: Blocks | None
) -> tuple[Cache, jax.Array, States]:
    params = run.params
    count, width = tokens.shape
    pools = cache.pools
    owners = jnp.arange(count)[:, None]
    live = jnp.arange(width) < lengths[:, None]
    ends = cache.lengths + lengths
    positions = cache.lengths[:, None] + jnp.arange(width)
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
    places = run.places(tokens.size)
    pools, *by_row = decoder.step(params, pools, batch, for_default_device(), run.probe, adapter_places=places)
    hidden, probed = jax.tree.map(lambda x: jnp.where(fits[..., None], x.reshape(count, width, -1), jnp.nan), by_row)
    return Cache(pools, ends, cache.max_len), hidden, run.states(probed)


def logits(params: Params, hidden: jax.Array, *, lora: Lora | None = None) -> jax.Array:
    """hidden: [..., hidden]. Returns float32 [..., vocab]. `lora` matters if it adapts the head."""
    return _Run.of(params, lora, None, None, 1).logits(hidden)


def forward(
    params: Params,
    tokens: Ids,
    *,
    remat: bool = False,
    lora: Lora | None = None,
    steering: Steering | None = None,
    hidden_states: Sequence[int] | None = None,
) -> jax.Array | tuple[jax.Array, States]:
    """The float32 logits [..., width, vocab] that follow each of tokens: [..., width], with no cache.

    Pad on the right, where it changes nothing before it. An id outside the vocabulary gives its sequence NaN.
    With `remat`, a gradient computes each layer again and doesn't store its insides.
    With `hidden_states`, it also returns the states [..., width, hidden] of those layers.
    """
    run = _Run.of(params, lora, steering, hidden_states, 1)
    hidden, states = _final_states(run, _ids(tokens, "[..., width]", None, None), remat)
    return run.logits(hidden) if hidden_states is None else (run.logits(hidden), states)


def token_logprobs(
    params: Params,
    tokens: Ids,
    *,
    temperature: float | jax.Array = 1.0,
    lora: Lora | None = None,
    steering: Steering | None = None,
    hidden_states: Sequence[int] | None = None,
) -> jax.Array | tuple[jax.Array, States]:
    """The float32 logprobs [..., width - 1] of each of tokens: [..., width] but the first, after those before it.

    They are `forward`'s, with its logits divided by `temperature`. Neither they nor their gradient hold the logits of
    all positions, a whole attention matrix, or the insides of more than one layer.
    """
    tokens = _ids(tokens, "[..., width]", None, None)
    if tokens.shape[-1] < 2:
        raise RequestError("token_logprobs needs sequences of at least 2 tokens, as nothing predicts the first")
    if isinstance(temperature, int | float) and not temperature > 0:
        raise RequestError(f"temperature must be above 0, not {temperature}")
    run = _Run.of(params, lora, steering, hidden_states, 1)
    hidden, states = _final_states(run, tokens, remat=True)
    hidden = hidden[..., :-1, :]
    targets = tokens[..., 1:]

    @jax.checkpoint
    def of_slice(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, ids = inputs
        scores = run.logits(rows) / temperature
        return jnp.take_along_axis(scores, ids[:, None], axis=1)[:, 0] - jax.nn.logsumexp(scores, axis=1)

    slices = -(-targets.size // max(_LOGITS_AT_ONCE // params.config.vocab_size, 256))
    padding = -targets.size % slices
    rows = jnp.pad(hidden.reshape(targets.size, -1), ((0, padding), (0, 0))).reshape(slices, -1, hidden.shape[-1])
    ids = jnp.pad(targets.ravel(), (0, padding)).reshape(slices, -1)
    logprobs = jax.lax.map(of_slice, (rows, ids)).ravel()[: targets.size].reshape(targets.shape)
    return logprobs if hidden_states is None else (logprobs, states)


def _final_states(run: _Run, tokens: jax.Array, remat: bool) -> tuple[jax.Array, States]:
    params = run.params
    _check_length(params, tokens.shape[-1])

    def one(ids: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        results = decoder.forward(params, ids, for_default_device(), remat, run.probe, run.places(len(ids)))
        known = ((ids >= 0) & (ids < params.config.vocab_size)).all()
        return jax.tree.map(lambda x: jnp.where(known, x, jnp.nan), results)

    results = jax.vmap(one)(tokens.reshape(-1, tokens.shape[-1]))
    hidden, probed = jax.tree.map(lambda x: x.reshape(*tokens.shape, -1), results)
    return hidden, run.states(probed)


def _ids(values: Ids, layout: str, axes: int | None, sequences: int | None) -> jax.Array:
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
