"""The one decoder that runs every family, as pure functions of parameters, cache and batch."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct

from .backend import Backend, Context, total
from .cache import FOLD, Batch, PagedCache, Pool, Replay, write
from .config import LayerConfig, ModelConfig
from .layers.attention import attention
from .layers.deltanet import deltanet
from .layers.experts import experts
from .layers.inputs import embed, layer_input, layer_inputs
from .layers.linear import matmul
from .layers.mlp import mlp
from .layers.norm import add_norm, norm
from .weights import parallel
from .weights.params import Attention, DeltaNet, Layer, LowRank, Params

_MIXERS: dict[type, Callable[..., tuple[Pool, jax.Array]]] = {Attention: attention, DeltaNet: deltanet}


class Probe(struct.PyTreeNode):
    """What a step does to the residual stream after each layer: it steers some slots' rows, then returns all rows."""

    data: object
    steered: jax.Array  # bool [slots]
    function: Callable[[jax.Array, int, object], jax.Array] | None = struct.field(pytree_node=False)
    layers: tuple[int, ...] = struct.field(pytree_node=False)  # those to return, in order


def step(
    params: Params,
    cache: PagedCache,
    batch: Batch,
    backend: Backend,
    probe: Probe | None = None,
    *,
    x: jax.Array | None = None,
    adapter_places: jax.Array | None = None,
) -> tuple[PagedCache, jax.Array, list[jax.Array]]:
    """Runs decoding rows, and the prompt tokens of `batch.blocks` beside them.

    x, if given, begins the residual stream in place of the tokens' embeddings. adapter_places: [rows], for
    parameters that have adapters attached.
    Returns the cache, the final states [rows, hidden], and the residual stream [rows, hidden] of each probed layer.
    """
    cache = cache.with_pages(batch.slots, batch.positions, batch.pages)
    cache, replay = plan_records(cache, batch, backend)
    config = params.config

    def context_of(kind: LayerConfig) -> Context:
        own_batch, table = cache.seen_by(kind, batch)
        context = Context.of_batch(config, own_batch, table, backend, cache.block_size, kind, cache.max_len)
        return context.replace(replay=replay, adapter_places=adapter_places)

    contexts = _for_each_layer(config, context_of)
    # A norm is fused with the addition before it, so each layer ends with the norm that the next begins with.
    first_norm, *norms = (*(weights.mixer_norm for weights in params.layers), params.norm)
    x = embed(params, batch.tokens, backend) if x is None else x
    inputs = _layer_inputs(params, batch.tokens, x, backend)
    x, normed = add_norm(x, None, first_norm, params.dtype, contexts[0])
    pools = list(cache.layers)
    probed = []
    for index, (weights, context, next_norm) in enumerate(zip(params.layers, contexts, norms, strict=True)):
        owner = index if context.layer.kv_layer is None else context.layer.kv_layer
        pools[owner], x, normed = _jitted_layer(weights, pools[owner], x, normed, next_norm, inputs[index], context)
        if probe and probe.function:
            x = _steer(x, index, probe, batch.slots)
            x, normed = add_norm(x, None, next_norm, params.dtype, context)
        if probe and index in probe.layers:
            probed.append(x)
    return cache.replace(layers=tuple(pools)), normed[: len(x)], probed


def _for_each_layer(config: ModelConfig, make: Callable[[LayerConfig], Context]) -> list[Context]:
    made = {kind: make(kind) for kind in config.kinds_of_layer}
    return [made[kind] for kind in config.layers]


def _layer_inputs(params: Params, tokens: jax.Array, x: jax.Array, backend: Backend) -> Sequence[jax.Array | None]:
    if params.layer_inputs is None:
        return [None] * len(params.layers)
    return layer_inputs(params.layer_inputs, tokens, x, params.config, backend)


def plan_records(cache: PagedCache, batch: Batch, backend: Backend) -> tuple[PagedCache, Replay | None]:
    """Also counts the records that the step will leave. A prompt leaves none, whatever its slot held before."""
    if cache.pending is None:
        return cache, None
    runs = batch.decoding(len(cache.pending))
    pending = cache.pending[runs.slots]
    folds = runs.folds
    if folds is None:
        folds = pending + runs.lengths > min(backend.lazy_records(len(pending)), cache.most_records)
    replay = Replay(pending, first=jnp.where(folds, FOLD, pending))
    counts = cache.pending if batch.blocks is None else write(cache.pending, batch.slots, jnp.int32(0))
    return cache.replace(pending=write(counts, runs.slots, replay.first + runs.lengths)), replay


def _steer(x: jax.Array, layer: int, probe: Probe, slots: jax.Array) -> jax.Array:
    function = probe.function
    assert function is not None
    changed = jax.vmap(lambda row: function(row, layer, probe.data))(x)
    return jnp.where(probe.steered[slots, None], changed.astype(x.dtype), x)


def forward(
    params: Params,
    tokens: jax.Array,
    backend: Backend,
    remat: bool,
    probe: Probe | None = None,
    adapter_places: jax.Array | None = None,
) -> tuple[jax.Array, list[jax.Array]]:
    """tokens: [rows], one whole sequence, which is slot 0. Returns what `step` does, but for the cache."""
    config = params.config

    def context_of(kind: LayerConfig) -> Context:
        return Context.of_sequence(config, len(tokens), backend, kind).replace(adapter_places=adapter_places)

    contexts = _for_each_layer(config, context_of)
    x = embed(params, tokens, backend)
    inputs = _layer_inputs(params, tokens, x, backend)
    run_layer = _recomputed_layer if remat else layer
    keys_and_values: dict[int | None, Pool] = {}
    probed = []
    for index, (weights, context) in enumerate(zip(params.layers, contexts, strict=True)):
        shared = keys_and_values.get(context.layer.kv_layer)
        keys_and_values[index], x = run_layer(weights, x, context, shared, inputs[index])
        if probe and probe.function:
            x = _steer(x, index, probe, jnp.zeros_like(tokens))
        if probe and index in probe.layers:
            probed.append(x)
    return norm(x, params.norm, contexts[0], params.dtype), probed


@jax.named_scope("head")
def logits(
    params: Params,
    hidden: jax.Array,
    backend: Backend,
    live: jax.Array | None = None,
    adapters: tuple[LowRank, jax.Array] | None = None,
) -> jax.Array:
    """hidden: [rows, hidden]. `adapters` are the head's, and each row's place. Returns float32 [rows, vocab]."""
    head = params.embedding if params.head is None else params.head
    config = params.config
    scores = matmul(hidden, head, backend, live)
    if adapters:
        scores = backend.add_low_rank(scores, hidden, *adapters)
    if config.logit_scale != 1 or config.logit_cap:
        scores = backend.scale_logits(scores, config.logit_scale, config.logit_cap)
    return jax.lax.all_gather(scores, parallel.AXIS, axis=1, tiled=True) if backend.split else scores


@jax.jit
def layer(
    weights: Layer, x: jax.Array, context: Context, shared: Pool, given: jax.Array | None
) -> tuple[Pool, jax.Array]:
    """One layer over a whole sequence. x: float32 [rows, hidden], the residual stream.

    `shared` are the keys and values of any layer that it reads, and `given` is any input of its own. Returns the keys
    and values that it has used, and the stream.
    """
    normed = norm(x, weights.mixer_norm, context, weights.mixer.out.weight.dtype)
    pool, x, _ = _layer(weights, shared, x, normed, weights.mixer_norm, given, context)
    return pool, x


@jax.jit
def _recomputed_layer(
    weights: Layer, x: jax.Array, context: Context, shared: Pool, given: jax.Array | None
) -> tuple[Pool, jax.Array]:
    """`layer`, of which a gradient keeps only the inputs.

    With `jax.checkpoint` alone, XLA's CPU backend computes all the layers again before it begins on their gradients,
    and so holds as much as ever. It moves nothing out of a conditional. This one always takes its first branch.
    """
    arguments = weights, x, context, shared, given

    def blank(*_: object) -> tuple[Pool, jax.Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(layer, *arguments))

    some_weight = weights.mixer_norm[0]
    return jax.lax.cond(~(jnp.isnan(some_weight) & jnp.isinf(some_weight)), jax.checkpoint(layer), blank, *arguments)


def _layer(
    weights: Layer,
    pool: Pool,
    x: jax.Array,
    normed: jax.Array,
    next_norm: jax.Array,
    given: jax.Array | None,
    context: Context,
) -> tuple[Pool, jax.Array, jax.Array]:
    """Takes the residual stream with its norm, and returns it with the norm that the next layer begins with."""
    dtype = normed.dtype
    mix = _MIXERS[type(weights.mixer)]
    pool, mixed = mix(weights.mixer, pool, normed, context)
    x, normed = add_norm(x, _end_branch(mixed, weights.mixer_out_norm, context), weights.mlp_norm, dtype, context)

    partials = None
    if weights.gate_up and weights.down:
        partials = mlp(weights.gate_up, weights.down, normed, context)
    if weights.experts:
        partials = experts(weights.experts, x, normed, partials, context)
    assert partials is not None
    partials = _end_branch(partials, weights.mlp_out_norm, context)

    if weights.layer_input and given is not None:
        x += total(partials, len(x))
        partials = layer_input(weights.layer_input, x, given, context)
    if weights.stream_scale is not None:
        x = (x + total(partials, len(x))) * weights.stream_scale
        partials = None
    x, normed = add_norm(x, partials, next_norm, dtype, context)
    return pool, x, normed


def _end_branch(partials: jax.Array, out_norm: jax.Array | None, context: Context) -> jax.Array:
    if out_norm is not None:
        partials = norm(total(partials, context.rows), out_norm, context)[None]
    if context.layer.branch_scale != 1:
        partials = partials.astype(jnp.float32) * context.layer.branch_scale
    return partials


_jitted_layer = jax.jit(_layer)  # so that each kind of layer is traced and lowered once. XLA then inlines the calls
