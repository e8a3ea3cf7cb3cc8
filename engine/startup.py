"""Builds an engine. Everything that can be refused is checked before a weight is read."""

import logging
import math

import jax.numpy as jnp
import numpy as np

from ..checkpoints.tensors import TensorFiles
from ..checkpoints.weights import load_params, random_params
from ..model.kernels.select import select_kernels
from ..model.params import specs
from . import device
from .capacity import Capacity, choose_format, context_limit, plan_capacity
from .frontend import Frontend
from .loop import Loop, out_of_memory_explained
from .progress import Progress
from .runner import Runner

log = logging.getLogger("headrace")


def start(frontend: Frontend) -> tuple[Loop, Capacity]:
    config, source, options = frontend.checkpoint.config, frontend.checkpoint.source, frontend.options
    context_limit(config, options)
    target = device.open_device(options.gpu_memory_utilization)
    device.enable_compile_cache()
    gpu = target.platform != "cpu"
    memory = device.measure_memory(target, options.gpu_memory_utilization)
    form = choose_format(config, options, gpu, memory)
    kernels = select_kernels(options.kernels, target, config, form)

    files = None if options.random_weights or source is None else TensorFiles(source, config)
    config = files.config if files else config
    capacity = plan_capacity(
        config, form, kernels, options, device.GPU_DEFAULTS if gpu else device.CPU_DEFAULTS, memory
    )
    log.info(
        "%s%s on %s with %s: %s",
        "int4 and " if form.int4 else "",
        jnp.dtype(form.dtype).name,
        target.device_kind,
        f"Pallas kernels ({', '.join(sorted(kernels.pallas))})" if kernels.pallas else "XLA kernels",
        capacity,
    )

    allowed = np.zeros(config.vocab_size, bool)
    allowed[[token for token in frontend.tokenizer.known_ids if token < config.vocab_size]] = True
    with out_of_memory_explained():
        with Progress("Loading", sum(math.prod(spec.shape) for spec in specs(config)), "weight", keep=False) as bar:
            params = load_params(files, form, bar.update) if files else random_params(config, form, bar.update)
        runner = Runner(params, capacity.limits, capacity.max_len, kernels, allowed)
    return Loop(frontend, runner, options.seed), capacity
