"""Builds an engine. Everything that can be refused is checked before a weight is read."""

import dataclasses
import logging
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..checkpoints.tensors import Tensors
from ..checkpoints.weights import random_fetcher
from ..model.backend import Backend
from ..model.weights.formats import WeightFormat, build_parts
from ..model.weights.params import Spec, specs
from . import device
from .capacity import Capacity, choose_format, context_limit, holds_context, plan_capacity
from .frontend import Frontend
from .loop import Loop, out_of_memory_explained
from .lowering import Programs
from .progress import Progress
from .residence import Residence
from .runner import Runner
from .spread import Spread

log = logging.getLogger("headrace")


class Engine(NamedTuple):
    loop: Loop
    capacity: Capacity
    residence: Residence


def start(frontend: Frontend, mesh: Any = None, mesh_axis: str | None = None) -> Engine:
    context_limit(frontend.checkpoint.config, frontend.options)
    with Spread.scope():
        device.open_device(frontend.options.gpu_memory_utilization)
        device.enable_compile_cache()
        return _start(frontend, Spread.choose(frontend.options.tensor_parallel_size, mesh, mesh_axis))


def _start(frontend: Frontend, spread: Spread) -> Engine:
    checkpoint, options, places = frontend.checkpoint, frontend.options, spread.places
    config, target = checkpoint.config, places[0][0]
    gpu = target.platform != "cpu"
    memory = device.measure_memory([each for each, _ in places], options.gpu_memory_utilization)
    choose_format(config, options, gpu, memory, {}, spread.parts)  # refuses bad options before a long download
    tensors = None if options.random_weights else Tensors(checkpoint)
    config = tensors.config if tensors else config
    form = choose_format(config, options, gpu, memory, tensors.packings if tensors else {}, spread.parts)
    backend = device.choose_backend(options, [each for each, _ in places], config, form)
    backend = dataclasses.replace(backend, split=bool(spread.mesh))
    defaults = device.GPU_DEFAULTS if gpu else device.CPU_DEFAULTS
    if options.dtype == "auto" and backend.widens_weights:
        if form.dtype == jnp.float32:  # there is room for float32 weights, but those that come narrower stay so
            form = dataclasses.replace(form, narrow=tensors is None or tensors.all_bfloat16)
        elif not holds_context(config, form, backend, options, defaults, memory, spread.parts):
            backend = backend.in_bfloat16()  # there is no room for a float32 cache either
    capacity = plan_capacity(config, form, backend, options, defaults, memory, spread.parts)
    log.info(
        "%s%s on %s%s with %s: %s",
        "int4 and " if form.any_int4 else "",
        _precision(form, backend),
        f"each of {len(places)} x " if places[1:] else "",
        target.device_kind,
        backend,
        capacity,
    )

    allowed = np.zeros(config.vocab_size, bool)
    allowed[[token for token in frontend.tokenizer.known_ids if token < config.vocab_size]] = True
    as_stored = dataclasses.replace(form, dtype=jnp.bfloat16) if form.narrow else form
    fetch = tensors.fetcher(as_stored) if tensors else random_fetcher(config, as_stored)
    total = sum(math.prod(spec.shape) for spec in specs(config, form.own_head))
    with out_of_memory_explained():
        with Progress("Loading", total, "weight", keep=False) as bar:

            def counted(spec: Spec) -> Any:
                bar.update(math.prod(spec.shape))
                return fetch(spec)

            params = spread.join(build_parts(config, form, counted, places, backend.lay_out))
        device.trim_heap()
        shapes = spread.shapes_on_each(params)
        runner = Runner(params, Programs(shapes, capacity.limits, capacity.max_len, backend, spread), allowed)
    loop = Loop(frontend, runner, options.seed)
    return Engine(loop, capacity, Residence(loop, config, form))


def _precision(form: WeightFormat, backend: Backend) -> str:
    weights = "bfloat16" if form.narrow else jnp.dtype(form.dtype).name
    cache = jnp.dtype(backend.cache_dtype(form.dtype)).name
    return weights if weights == cache else f"{weights} weights in {cache}"
