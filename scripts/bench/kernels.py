"""Times a model's hot operations alone, on random data: all its projections, and one layer of each mixer."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags as absl_flags

from ...checkpoints.weights import random_fetcher
from ...engine import device
from ...engine.frontend import Frontend
from ...engine.options import EngineOptions
from ...model.backend import Backend
from ...model.cache import Batch, Blocks, make_cache
from ...model.config import ModelConfig
from ...model.context import Context
from ...model.weights.formats import WeightFormat, build_params, build_parts
from ...model.weights.params import Attention, arrays, size_in_bytes, specs
from .. import flags
from . import comparison, profile, report, work
from .floors import Floors, best_seconds
from .report import Figure

_OPTIONS = ("revision", "random_weights", "group_size", "kernels", "num_threads")

Case = tuple[Figure, Callable[[], Any], float]  # what to fill in, a call of `turns` turns, and one turn's floor


def define(values: flags.Values) -> None:
    flags.define_model(values)
    flags.define_fields(values, EngineOptions, _OPTIONS)
    absl_flags.DEFINE_multi_integer(
        "rows", [1, 8, 16, 64, 256, 2048], "Of the projections. Repeat it for more.", 1, flag_values=values
    )
    work.define_inspection(values)


def run(values: flags.Values) -> int:
    options, name = (
        EngineOptions(quantization="int4", dtype="bfloat16", **flags.given(values, EngineOptions)),
        flags.model_name(values),
    )
    config = Frontend(name, options).checkpoint.config
    packed = WeightFormat(jnp.bfloat16, True, options.group_size)
    shapes = [(*spec.shape, packing.group) for spec in specs(config) if (packing := packed.packing_of(spec))]
    job = {"shapes": shapes, "rows": values.rows, "dtype": "bfloat16"}
    peers = comparison.run_peers(["torch"], job).get("torch", {}) if values.compare else {}

    target, floors = device.open_device(None), Floors.measure(options, config)
    device.enable_compile_cache()
    backend = device.choose_backend(options, [target], config, packed)
    floors = floors.with_native_product(backend, packed)
    turns, figures, profiles = 8 if backend.gpu else 1, [], {}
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


def _normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def _repeated(turns: int, turn: Callable[..., Any], state: Any, *arguments: Any) -> Callable[[], Any]:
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
    weights = [backend.lay_out(weight, form, False) for spec, weight in arrays(params) if spec.kind == "projection"]

    def turn(i: jax.Array, _: Any, xs: dict[int, jax.Array], weights: list[Any]) -> list[jax.Array]:
        """As in a step, where the operation that follows adds up a product's parts."""
        return [backend.partial_sums(xs[w.shape[1]] + i.astype(w.dtype), w, w.dtype) for w in weights]

    for index, rows in enumerate(counts):
        xs = {w.shape[1]: _normal(rows, w.shape[1]) for w in weights}
        outputs = [jnp.zeros(a.shape, a.dtype) for a in jax.eval_shape(turn, jnp.int32(0), None, xs, weights)]
        name = f"{len(weights)} {'int4' if form.int4 else 'bfloat16'} projections, {rows} rows"
        floor = floors.seconds(size_in_bytes(weights), 2 * rows * sum(w.shape[0] * w.shape[1] for w in weights))
        figure = Figure(name, 0, "ms", peers={"torch": peer[index] * 1e3} if peer else {})
        yield figure, _repeated(turns, turn, outputs, xs, weights), floor


def _mixers(config: ModelConfig, backend: Backend, floors: Floors, turns: int) -> Iterator[Case]:
    defaults = device.GPU_DEFAULTS if backend.gpu else device.CPU_DEFAULTS
    block, budget = defaults.block_size, defaults.max_num_batched_tokens
    for mixer in sorted(set(config.mixers)):
        one_layer = dataclasses.replace(config, mixers=(mixer,))
        yield _mixer(one_layer, backend, floors, turns, block, 1, 1, 4 * budget)
        yield _mixer(one_layer, backend, floors, turns, block, defaults.max_num_seqs, 1, 320)
        yield _mixer(one_layer, backend, floors, turns, block, 1, budget, budget)


def _mixer(
    config: ModelConfig, backend: Backend, floors: Floors, turns: int, block: int, slots: int, new: int, context: int
) -> Case:
    """Each of `slots` sequences has `context` tokens, of which the last `new` are computed."""
    pages, rows, a = context // block, slots * new, config.attention
    shape = {"pages": slots * pages, "slots": slots, "block_size": block, "max_len": context}
    (pool,) = make_cache(config, jnp.bfloat16, **shape, on_cpu=not backend.gpu).layers
    table = jnp.arange(slots * pages).reshape(slots, pages)
    positions, owners = jnp.tile(jnp.arange(context - new, context), slots), jnp.repeat(jnp.arange(slots), new)
    starts = jnp.arange(0, rows, block)
    blocks = Blocks(jnp.int32(len(starts)), starts, starts * 0 + block, starts * 0, starts * 0 - 1)
    batch = Batch(owners, positions, owners, table[owners, positions // block], jnp.int32(slots * (new == 1)))
    batch = batch.replace(blocks=blocks if new > 1 else None)
    name = f"{config.mixers[0]}, " + (f"prefill of {new}" if new > 1 else f"{slots} rows at {context} tokens")
    form = WeightFormat(jnp.bfloat16)
    small = dataclasses.replace(config, vocab_size=1)
    p = build_parts(small, form, random_fetcher(config, form), [(None, 0)], backend.lay_out)[0].layers[0].mixer
    mix: Any
    if isinstance(p, Attention):
        mix, parts, width = backend.attention, _normal(1, rows, p.qkv.weight.shape[0]), a.heads * a.head_dim
        floor = floors.seconds(size_in_bytes(pool), 4 * rows * (context - new / 2) * width)
    else:
        mix, parts, width = backend.deltanet, _normal(1, rows, p.qkvz.weight.shape[0]), p.out.weight.shape[1]
        floor = floors.seconds(2 * size_in_bytes(pool) + parts.nbytes + 2 * rows * width, 0)

    def turn(i: jax.Array, state: Any, p: Any, parts: jax.Array, x: jax.Array, shared: Context) -> Any:
        pool, out = mix(p, state[0], parts, x, shared)
        return pool, out[:rows].astype(x.dtype)

    inputs = p, parts, _normal(rows, config.hidden_size), Context.of_batch(config, batch, table, backend, block)
    return Figure(name, 0, "ms"), _repeated(turns, turn, (pool, _normal(rows, width)), *inputs), floor
