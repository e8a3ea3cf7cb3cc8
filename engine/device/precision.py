"""Chooses the form in which weights are held, and the back end that runs them."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.tensors import Tensors
from ...model.base.errors import CheckpointError
from ...model.config import ModelConfig
from ...model.weights.building import abstract_params
from ...model.weights.coded import Coding
from ...model.weights.formats import Packing, Rounding, WeightFormat, check_split
from ...model.weights.matrices import fits_int4
from ...model.weights.params import Params, size_in_bytes
from ...model.weights.specs import EMBEDDING, LAYER_EMBEDDING, describe
from ..common.engine_options import EngineOptions
from ..common.progress import human
from . import hardware
from .hardware import Memory
from .loading import Loadable
from .mesh import Mesh
from .planner import Planner

log = logging.getLogger("headrace")

_MOST_WIDENED = 0.75  # of the memory

Sample = Callable[[], np.ndarray]  # gives the ids to calibrate on


def choose_format(
    config: ModelConfig,
    options: EngineOptions,
    gpu: bool,
    memory: Memory,
    stored: Mapping[str, Packing | Coding],
    tp_size: int = 1,
) -> WeightFormat:
    wide = WeightFormat(
        jnp.float32,
        int4=options.quantization == "int4",
        group_size=options.group_size,
        quantize_head=options.quantize_head,
        keep_dense=tuple(options.keep_dense),
        stored=stored,
        int8=options.quantization == "int8",
        rounding=rounding_for(options, gpu),
    )
    wide.check(config)
    check_split(config, wide, tp_size)
    half = dataclasses.replace(wide, dtype=jnp.bfloat16)
    if options.dtype != "auto":
        return wide if options.dtype == "float32" else half
    if gpu:
        return half
    fits = size_in_bytes(abstract_params(config, wide, tp_size)) <= memory.allowed // 2
    return wide if fits else half


def _for_a_gpu(config: ModelConfig, form: WeightFormat, memory: Memory, tp_size: int) -> WeightFormat:
    """It has kernels for int4 alone. Other codings run fastest as floats. If those don't fit, XLA unpacks them."""
    stored: dict[str, Packing | Coding] = {}
    for name, packing in form.stored.items():
        if isinstance(packing, Packing):
            stored[name] = packing
        elif fits_int4(packing) and name not in (EMBEDDING, LAYER_EMBEDDING):
            stored[name] = Packing(packing.group, packing.order, packing.turn)
    widened = dataclasses.replace(form, stored=stored)
    sizes = [size_in_bytes(abstract_params(config, each, tp_size)) for each in (widened, form)]
    if form.int4 or form.int8 or sizes[0] > memory.allowed * _MOST_WIDENED:
        log.warning("A GPU has kernels for int4 alone, so XLA unpacks the other weights in each step, which is slow")
        return form
    if len(stored) < len(form.stored):
        log.info(
            "A GPU has kernels for int4 alone, so the other weights are held as floats: %s in all, in place of %s",
            *map(human, sizes),
        )
    return widened


def rounding_for(options: EngineOptions, gpu: bool) -> Rounding:
    """On a GPU a rotation would take a kernel of its own, where scales fold into the operation before."""
    if options.rounding:
        return options.rounding
    if options.quantization and not gpu:
        return "rotated"  # it also evens out the activations, which int8 loses more by than by its weights
    return "scaled" if options.quantization == "int4" else "nearest"


def _open_tensors(checkpoint: Checkpoint, options: EngineOptions, gpu: bool) -> Tensors:
    """With the draft head, if that may be used. Unless it was asked for, a fault in it only leaves it out."""
    if options.speculative_config:
        return Tensors(checkpoint, draft_head=options.speculative_config.method == "mtp")
    native = not gpu and options.kernels in ("auto", "native")
    if "deltanet" not in checkpoint.config.mixers or not options.wants_drafts(native):
        return Tensors(checkpoint)
    try:
        headed = Tensors(checkpoint, draft_head=None)
    except CheckpointError as error:
        plain = Tensors(checkpoint)
        log.warning("The draft head is not used: %s", error)
        return plain
    if headed.draft_head and not headed.all_bfloat16 and (plain := Tensors(checkpoint)).all_bfloat16:
        return plain  # a head in another dtype would have all weights held in float32
    return headed


def settle(
    checkpoint: Checkpoint, options: EngineOptions, mesh: Mesh, memory: Memory, split: bool, sample: Sample
) -> Loadable[Params]:
    """Unless it is `split`, each device gets all of it."""
    gpu = mesh.devices[0].platform != "cpu"
    tp_size = mesh.tp_size if split else 1
    config = checkpoint.config
    form = choose_format(config, options, gpu, memory, {}, tp_size)  # it refuses bad options before a download
    tensors = None
    if not options.random_weights:
        tensors = _open_tensors(checkpoint, options, gpu)
        config = tensors.config
        tensors.check_rounding(form)
        form = choose_format(config, options, gpu, memory, tensors.packings, tp_size)
        tensors.report_widening(form)
    if gpu and any(each.turn and each.turn.rotation > 1 for each in form.stored.values()):
        log.warning("These weights are rotated, which slows a GPU's decoding; make them with --rounding=scaled")
    if gpu and form.any_coded:
        form = _for_a_gpu(config, form, memory, tp_size)

    backend = hardware.choose_backend(options, mesh.devices, config, form, tp_size)
    backend = dataclasses.replace(backend, split=split)
    if options.dtype == "auto" and backend.widens_weights:
        if form.dtype == jnp.float32:  # there is room for float32 weights, but those that come narrower stay so
            form = dataclasses.replace(form, narrow=tensors is None or tensors.all_bfloat16)
        elif not Planner(config, form, backend, options, memory, mesh if split else None).holds_context():
            backend = backend.in_bfloat16()  # there is no room for a float32 cache either
    places = mesh.places if split else [(device, 0) for device in mesh.devices]
    return Loadable(
        describe(config, form.own_head), tensors, form, backend, places, sample() if form.any_turned else None
    )
