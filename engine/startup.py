"""Builds an engine. Everything that can be refused is checked before a weight is read."""

import dataclasses
import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..checkpoints.tensors import Tensors
from ..checkpoints.weights import random_fetcher
from ..model.backends.select import select_kernels
from ..model.weights.formats import abstract_params, build_parts
from ..model.weights.params import Spec, specs
from . import device
from .capacity import Capacity, choose_format, context_limit, plan_capacity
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
    with jax.default_device(target):
        kernels = select_kernels(options.kernels, target, config, form, device.verdict_folder())
    kernels = dataclasses.replace(kernels, split=bool(spread.mesh))
    defaults = device.GPU_DEFAULTS if gpu else device.CPU_DEFAULTS
    capacity = plan_capacity(config, form, kernels, options, defaults, memory, spread.parts)
    log.info(
        "%s%s on %s%s with %s: %s",
        "int4 and " if form.any_int4 else "",
        jnp.dtype(form.dtype).name,
        f"each of {len(places)} x " if places[1:] else "",
        target.device_kind,
        f"Pallas kernels ({', '.join(sorted(kernels.pallas))})" if kernels.pallas else "XLA kernels",
        capacity,
    )

    allowed = np.zeros(config.vocab_size, bool)
    allowed[[token for token in frontend.tokenizer.known_ids if token < config.vocab_size]] = True
    fetch = tensors.fetcher(form) if tensors else random_fetcher(config, form)
    total = sum(math.prod(spec.shape) for spec in specs(config, form.own_head))
    with out_of_memory_explained():
        with Progress("Loading", total, "weight", keep=False) as bar:

            def counted(spec: Spec) -> Any:
                bar.update(math.prod(spec.shape))
                return fetch(spec)

            params = spread.join(build_parts(config, form, counted, places))
        shapes = abstract_params(config, form, spread.parts) if spread.mesh else params
        runner = Runner(params, Programs(shapes, capacity.limits, capacity.max_len, kernels, spread), allowed)
    loop = Loop(frontend, runner, options.seed)
    return Engine(loop, capacity, Residence(loop, config, form))
