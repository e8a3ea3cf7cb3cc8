"""Decides how a model is held on its devices, and loads it there. All that can be refused is refused before loading."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.tensors import Tensors
from ...checkpoints.weights import random_fetcher
from ...model import mtp
from ...model.backend import Backend
from ...model.base.errors import OptionError
from ...model.config import ModelConfig
from ...model.weights.formats import Places, WeightFormat, abstract_described, build_described
from ...model.weights.int4 import Rounded
from ...model.weights.specs import HEAD, Spec, describe, describe_draft_head
from ..common.engine_options import EngineOptions, SpeculativeConfig
from ..common.progress import Progress
from . import hardware, weight_cache
from .hardware import Memory
from .mesh import Mesh
from .planner import Capacity, Planner, choose_format, streamed_bytes
from .speculation.draft_model import DraftModel
from .speculation.lengths import Drafting
from .speculation.mtp import Mtp
from .speculation.ngram import Ngram

log = logging.getLogger("headrace")

# The options that concern the model's own weights, and not those of a draft model.
_OWN_OPTIONS = ("group_size", "quantize_head", "keep_dense", "int8_head", "int8_activations", "speculative_config")


@dataclasses.dataclass(frozen=True)
class Weights:
    """A tree of weights: where it comes from, and how it is held."""

    described: Any  # a tree of `Spec`s
    tensors: Tensors | None  # None for random weights
    form: WeightFormat
    backend: Backend
    places: Places

    @property
    def config(self) -> ModelConfig:
        return self.described.config

    def shapes(self) -> Any:
        """On one device."""
        tp_size = max(rank for _, rank in self.places) + 1
        return abstract_described(self.described, self.form, tp_size, self.backend.lay_out)


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that is settled before a weight is read."""

    model: Weights
    draft: Weights | None
    drafting: Drafting | None
    mesh: Mesh
    capacity: Capacity

    def __str__(self) -> str:
        form = self.model.form
        backend = self.model.backend
        weights = "bfloat16" if form.narrow else jnp.dtype(form.dtype).name
        cache = jnp.dtype(backend.cache_dtype(form.dtype)).name
        precision = weights if weights == cache else f"{weights} weights in {cache}"
        if form.any_int4:
            precision = f"int4 and {precision}"
        devices = self.mesh.devices
        where = devices[0].device_kind
        if len(devices) > 1:
            where = f"each of {len(devices)} x {where}"
        drafts = f", drafting by {self.drafting.config.method}" if self.drafting else ""
        return f"{precision} on {where} with {backend}{drafts}: {self.capacity}"


def plan(checkpoint: Checkpoint, options: EngineOptions, mesh: Mesh, draft_checkpoint: Checkpoint | None) -> Setup:
    memory = hardware.measure_memory(mesh.devices, options.gpu_memory_utilization)
    model = _settle(checkpoint, options, mesh, memory, split=bool(mesh.grid))
    draft = None
    drafting = None
    if speculative := options.speculative_config:
        greedy = speculative.draft_sample_method == "greedy"
        if draft_checkpoint:
            draft, drafting = _draft_model(draft_checkpoint, speculative, options, mesh, memory, greedy)
        elif speculative.method == "mtp":
            draft, drafting = _draft_head(model, speculative, mesh, greedy)
        else:
            shortest, longest = speculative.lookup_lengths
            drafting = Drafting(Ngram(shortest=shortest, longest=longest), None, speculative)
    capacity = Planner(model.config, model.form, model.backend, options, memory, mesh.tp_size, drafting).plan()
    if capacity.max_len == model.config.dual_chunk_from and not options.max_model_len:
        log.warning("dual_chunk_attention_config is not implemented, so the context ends where it would begin to act")
    return Setup(model, draft, drafting, mesh, capacity)


def _settle(checkpoint: Checkpoint, options: EngineOptions, mesh: Mesh, memory: Memory, split: bool) -> Weights:
    """Unless it is `split`, each device gets all of it."""
    gpu = mesh.devices[0].platform != "cpu"
    tp_size = mesh.tp_size if split else 1
    config = checkpoint.config
    form = choose_format(config, options, gpu, memory, {}, tp_size)  # it refuses bad options before a download
    tensors = None
    if not options.random_weights:
        speculative = options.speculative_config
        tensors = Tensors(checkpoint, draft_head=speculative is not None and speculative.method == "mtp")
        config = tensors.config
        form = choose_format(config, options, gpu, memory, tensors.packings, tp_size)

    backend = hardware.choose_backend(options, mesh.devices, config, form, tp_size)
    backend = dataclasses.replace(backend, split=split)
    if options.dtype == "auto" and backend.widens_weights:
        if form.dtype == jnp.float32:  # there is room for float32 weights, but those that come narrower stay so
            form = dataclasses.replace(form, narrow=tensors is None or tensors.all_bfloat16)
        elif not Planner(config, form, backend, options, memory, tp_size).holds_context():
            backend = backend.in_bfloat16()  # there is no room for a float32 cache either
    places = mesh.places if split else [(device, 0) for device in mesh.devices]
    return Weights(describe(config, form.own_head), tensors, form, backend, places)


def _draft_model(
    checkpoint: Checkpoint,
    speculative: SpeculativeConfig,
    options: EngineOptions,
    mesh: Mesh,
    memory: Memory,
    greedy: bool,
) -> tuple[Weights, Drafting]:
    tp_size = speculative.draft_tensor_parallel_size or 1
    if tp_size not in (1, mesh.tp_size):
        raise OptionError(f"draft_tensor_parallel_size={tp_size} must be 1 or the model's own, which is {mesh.tp_size}")
    longest = checkpoint.config.longest_sequence
    max_len = speculative.max_model_len or longest
    if max_len > longest:
        raise OptionError(
            f"speculative_config's max_model_len={max_len} is above the draft model's {longest}; lower it"
        )
    shared = {name: value for name, value in options.settings().items() if name not in _OWN_OPTIONS}
    shared["quantization"] = speculative.quantization
    shared["max_model_len"] = min(max_len, options.max_model_len or max_len)
    draft = _settle(checkpoint, EngineOptions(**shared), mesh, memory, split=tp_size > 1)
    shapes = draft.shapes()
    drafter = DraftModel(
        config=shapes.config, dtype=shapes.dtype, backend=draft.backend, max_len=max_len, greedy=greedy
    )
    return draft, Drafting(drafter, shapes, speculative, streamed_bytes(shapes, draft.backend))


def _draft_head(model: Weights, speculative: SpeculativeConfig, mesh: Mesh, greedy: bool) -> tuple[Weights, Drafting]:
    config = model.config
    vocab_size = speculative.draft_vocab_size
    if "deltanet" not in config.mixers:
        raise OptionError(
            "speculative_config's method 'mtp' is implemented for Qwen3.5 alone; use 'ngram' or 'draft_model'"
        )
    if vocab_size and (vocab_size > config.vocab_size or vocab_size % mesh.tp_size):
        raise OptionError(
            f"draft_vocab_size={vocab_size} must be at most the model's {config.vocab_size} ids, "
            "and a multiple of tensor_parallel_size"
        )
    draft = dataclasses.replace(model, described=describe_draft_head(config, vocab_size))
    shapes = draft.shapes()
    streamed = streamed_bytes(mtp.as_model(shapes, model.shapes()), model.backend)
    return draft, Drafting(Mtp(greedy=greedy), shapes, speculative, streamed)


def load(weights: Weights, mesh: Mesh) -> Any:
    """In the back end's layout, joined over the mesh. Mapped from the cache folder, where that is possible."""
    path = _cached_place(weights, mesh)
    device = mesh.devices[0]
    if path and (mapped := weight_cache.load(path, device)):
        return mapped
    built = _build(weights, mesh)
    if path and path == _cached_place(weights, mesh) and weight_cache.save(path, built):
        return weight_cache.load(path, device) or built
    return built


def _cached_place(weights: Weights, mesh: Mesh) -> Path | None:
    backend = weights.backend
    tensors = weights.tensors
    if mesh.grid or backend.machine is None or tensors is None or (identity := tensors.identity()) is None:
        return None
    facts = identity, jax.tree.flatten(weights.described), weights.form, backend.rounding["int8_head"], backend.machine
    return weight_cache.place(f"{tensors.label}-{'int4' if weights.form.any_int4 else 'dense'}", facts)


def _build(weights: Weights, mesh: Mesh) -> Any:
    config = weights.config
    form = weights.form
    as_stored = dataclasses.replace(form, dtype=jnp.bfloat16) if form.narrow else form
    fetch = weights.tensors.fetcher(as_stored) if weights.tensors else random_fetcher(config, as_stored)
    total = sum(math.prod(spec.shape) for spec in jax.tree.leaves(weights.described))
    with Progress("Loading", total, "weight", keep=False) as bar:

        def fetch_and_count(spec: Spec) -> Any:
            bar.update(math.prod(spec.shape))
            if spec.experts or spec.name == HEAD:  # the last layer's many small tensors have left gigabytes in the heap
                hardware.trim_heap()
            rows, *_ = spec.shape
            if spec.name != HEAD or rows == config.vocab_size:
                return fetch(spec)
            whole: Any = fetch(Spec(((HEAD, (config.vocab_size, config.hidden_size)),), spec.kind))
            return (
                whole.select(lambda array: array[:rows].copy()) if isinstance(whole, Rounded) else whole[:rows].copy()
            )

        trees = build_described(weights.described, form, fetch_and_count, weights.places, weights.backend.lay_out)
    hardware.trim_heap()
    return mesh.join(trees)
