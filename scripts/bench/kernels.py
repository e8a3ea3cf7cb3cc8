"""Times a model's hot operations alone, on random data: all its projections, and one layer of each mixer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import flags as absl_flags
from jax.typing import DTypeLike

from ...checkpoints.weights import random_fetcher
from ...engine.common.engine_options import EngineOptions
from ...engine.core.opened import open_model
from ...engine.device import cache_folder, hardware
from ...model import decoder
from ...model.backend import Backend, Context
from ...model.cache import Batch, Blocks, make_cache
from ...model.config import LayerConfig, ModelConfig
from ...model.weights.building import build_for_devices, build_params
from ...model.weights.formats import WeightFormat
from ...model.weights.params import Attention, size_in_bytes
from ...model.weights.specs import Spec, arrays, specs
from .. import flags
from . import comparison, profile, report, work
from .floors import Floors, best_seconds
from .report import Figure

_OPTIONS = ("revision", "random_weights", "group_size", "kernels", "num_threads", "disabled_kernels", "tuning")

Case = tuple[Figure, Callable[[], Any], float]  # what to fill in, a call of `turns` turns, and one turn's floor


class Step(NamedTuple):
    """Of one mixer."""

    call: Callable[[], Any]
    moved: float  # the least bytes, in one turn
    operations: float


def define(values: flags.Values) -> None:
    flags.define_model(values)
    flags.define_fields(values, EngineOptions, _OPTIONS)
    absl_flags.DEFINE_multi_integer(
        "rows", [1, 8, 16, 64, 256, 2048], "Of the projections. Repeat it for more.", 1, flag_values=values
    )
    absl_flags.DEFINE_bool("compare", False, "Run the installed peers on the same work.", flag_values=values)
    work.define_inspection(values)


def run(values: flags.Values) -> int:
    options = EngineOptions(quantization="int4", dtype="bfloat16", **flags.given(values, EngineOptions))
    name = flags.model_name(values)
    config = open_model(name, options).checkpoint.config
    packed = WeightFormat(jnp.bfloat16, True, options.group_size)
    shapes = [
        (*spec.shape, packing.group)
        for spec in specs(config)
        if not spec.experts and (packing := packed.packing_of(spec))
    ]
    job = {"shapes": shapes, "rows": values.rows, "dtype": "bfloat16"}
    peers = comparison.run_peers(["torch"], job).get("torch", {}) if values.compare else {}

    target = hardware.open_device(None)
    floors = Floors.measure(options, config)
    cache_folder.keep_programs()
    backend = hardware.choose_backend(options, [target], config, packed)
    floors = floors.with_native_product(backend, packed)
    turns = 8 if backend.gpu else 1
    figures = []
    profiles = {}
    for cases in (
        _projections(config, WeightFormat(jnp.bfloat16), backend, floors, values.rows, turns, peers.get("dense")),
        _projections(config, packed, backend, floors, values.rows, turns, peers.get("int4")),
        _mixers(config, backend, floors, turns),
    ):
        for figure, call, floor in cases:
            seconds = best_seconds(call) / turns
            figures.append(dataclasses.replace(figure, value=seconds * 1e3, floor_share=floor / seconds))
            if values.profile:
                profiles[figure.name] = profile.time_by_kernel(lambda call=call: jax.block_until_ready(call()))  # type: ignore[misc]
    text = "\n\n".join([report.figure_table(figures), *(f"{k}\n{profile.table(v)}" for k, v in profiles.items())])
    about = {"model": name} | report.kernels(backend) | report.machine() | floors.about()
    report.show(values, about, text, {"figures": figures, **({"profile": profiles} if profiles else {})})
    return 0


def _normal(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def repeated(turns: int, turn: Callable[..., Any], state: Any, *arguments: Any) -> Callable[[], Any]:
    """Calls `turn(i, state, *arguments)` in a loop on the device, which spreads the cost of a dispatch."""
    loop = jax.jit(lambda s, *a: jax.lax.fori_loop(0, turns, lambda i, s: turn(i, s, *a), s), donate_argnums=0)

    def call() -> Any:
        nonlocal state
        state = loop(state, *arguments)
        return state

    return call


def _projections(
    config: ModelConfig,
    form: WeightFormat,
    backend: Backend,
    floors: Floors,
    counts: list[int],
    turns: int,
    peer: list[float] | None,
) -> Iterator[Case]:
    params = build_params(dataclasses.replace(config, vocab_size=1), form, random_fetcher(config, form))
    projections = [(spec, weight) for spec, weight in arrays(params) if spec.kind == "projection" and not spec.experts]
    weights = [backend.lay_out(weight, form, False) for _, weight in projections]

    @functools.partial(jax.jit, static_argnums=2)  # so that each shape is lowered once
    def project(x: jax.Array, weight: Any, gated: bool) -> jax.Array:
        """As in a step, where SwiGLU is fused in, and the operation that follows adds up a product's partials."""
        return backend.swiglu(x, weight) if gated else backend.partial_sums(x, weight, weight.dtype)

    def turn(i: jax.Array, _: Any, xs: dict[int, jax.Array], weights: list[Any]) -> list[jax.Array]:
        xs = {width: x + i.astype(x.dtype) for width, x in xs.items()}
        return [project(xs[w.shape[1]], w, _is_gated(spec)) for (spec, _), w in zip(projections, weights, strict=True)]

    for index, rows in enumerate(counts):
        xs = {w.shape[1]: _normal(rows, w.shape[1]) for w in weights}
        outputs = [jnp.zeros(a.shape, a.dtype) for a in jax.eval_shape(turn, jnp.int32(0), None, xs, weights)]
        name = f"{len(weights)} {'int4' if form.int4 else 'bfloat16'} projections, {rows} rows"
        floor = floors.seconds(size_in_bytes(weights), 2 * rows * sum(w.shape[0] * w.shape[1] for w in weights))
        figure = Figure(name, 0, "ms", peers={"torch": peer[index] * 1e3} if peer else {})
        yield figure, repeated(turns, turn, outputs, xs, weights), floor


def _is_gated(spec: Spec) -> bool:
    return spec.name.endswith("gate_proj.weight")


def _mixers(config: ModelConfig, backend: Backend, floors: Floors, turns: int) -> Iterator[Case]:
    defaults = hardware.defaults(backend.gpu)
    budget = defaults.max_num_batched_tokens
    for mixer in sorted(set(config.mixers)):
        for slots, new, context in ((1, 1, 4 * budget), (defaults.max_num_seqs, 1, 320), (1, budget, budget)):
            step = mixer_step(config.one_layer(mixer), backend, turns, slots, new, context)
            name = f"{mixer}, " + (f"prefill of {new}" if new > 1 else f"{slots} rows at {context} tokens")
            yield Figure(name, 0, "ms"), step.call, floors.seconds(step.moved, step.operations)


def mixer_step(config: ModelConfig, backend: Backend, turns: int, slots: int, new: int, context: int) -> Step:
    """Of a one-layer model. Each of `slots` sequences has `context` tokens, of which the last `new` are computed."""
    block = backend.block_size
    pages = context // block
    rows = slots * new
    shape = {"pages": slots * pages, "slots": slots, "block_size": block, "max_len": context}
    shape["records"] = backend.lazy_records(slots)
    cache = make_cache(config, jnp.bfloat16, **shape, on_cpu=not backend.gpu, allocate=jnp.zeros)
    pool: Any = cache.layers[0]
    table = jnp.arange(slots * pages).reshape(slots, pages)
    table = jnp.pad(table, ((0, 0), (0, max(config.max_positions // block - pages, 0))))  # as wide as an engine's
    positions = jnp.tile(jnp.arange(context - new, context), slots)
    owners = jnp.repeat(jnp.arange(slots), new)
    starts = jnp.arange(0, rows, block)
    blocks = Blocks(jnp.int32(len(starts)), starts, starts * 0 + block, starts * 0, starts * 0 - 1)
    batch = Batch(owners, positions, owners, table[owners, positions // block], jnp.int32(slots * (new == 1)))
    batch = batch.replace(blocks=blocks if new > 1 else None)
    form = WeightFormat(jnp.bfloat16)
    small = dataclasses.replace(config, vocab_size=1, layers=(LayerConfig(config.layers[0].mixer, mlp_width=0),))
    p = build_for_devices(small, form, random_fetcher(config, form), [(None, 0)], backend.lay_out)[0].layers[0].mixer
    mix: Any
    if isinstance(p, Attention):
        mix = backend.attention
        partials = _normal(1, rows, config.attentions[0].query_width + 2 * config.attentions[0].kv_width)
        width = p.out.weight.shape[1]
        moved = size_in_bytes(pool)
        operations = 4 * rows * (context - new / 2) * width
    else:
        mix = backend.deltanet
        partials = _normal(1, rows, p.qkvz.weight.shape[0])
        width = p.out.weight.shape[1]
        moved = (1 if backend.lazy_records(slots) else 2) * pool.state.nbytes + partials.nbytes + 2 * rows * width
        operations = 0

    def turn(i: jax.Array, state: Any, p: Any, partials: jax.Array, x: jax.Array, shared: Context) -> Any:
        cache, replay = decoder.plan_records(state[0], batch, backend)
        pool, out = mix(p, cache.layers[0], partials, x, shared.replace(replay=replay))
        return cache.replace(layers=(pool,)), out[:rows].astype(x.dtype)

    inputs = p, partials, _normal(rows, config.hidden_size), Context.of_batch(config, batch, table, backend, block)
    return Step(repeated(turns, turn, (cache, _normal(rows, width)), *inputs), moved, operations)
