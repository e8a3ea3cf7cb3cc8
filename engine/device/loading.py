"""Reads weights onto their devices, or maps them from the cache folder."""

import dataclasses
import math
from pathlib import Path
from typing import Generic, cast

import jax
import jax.numpy as jnp
import numpy as np

from ...checkpoints.quantize.strengths import Calibration
from ...checkpoints.tensors import Tensors
from ...checkpoints.weights import random_fetcher
from ...model.backend import Backend
from ...model.config import ModelConfig
from ...model.weights import matrices
from ...model.weights.building import Places, Tree, Value, abstract_described, build_described
from ...model.weights.formats import WeightFormat
from ...model.weights.params import DraftHead, Params
from ...model.weights.specs import HEAD, Spec
from ..common.progress import Progress
from . import hardware, weight_cache
from .mesh import Mesh


@dataclasses.dataclass(frozen=True)
class Loadable(Generic[Tree]):
    """A tree of weights: where it comes from, and how it is held."""

    described: Tree  # with a `Spec` for each array
    tensors: Tensors | None  # None for random weights
    form: WeightFormat
    backend: Backend
    places: Places
    sample: np.ndarray | None = None  # the ids to calibrate on, if the format has turns

    @property
    def config(self) -> ModelConfig:
        return self.described.config

    def shapes(self) -> Tree:
        """On one device."""
        tp_size = max(rank for _, rank in self.places) + 1
        return abstract_described(self.described, self.form, tp_size, self.backend.lay_out)


DraftLoadable = Loadable[Params] | Loadable[DraftHead]


def load(weights: Loadable[Tree], mesh: Mesh) -> Tree:
    """In the back end's layout, joined over the mesh. Mapped from the cache folder, where that is possible."""
    path = _cached_place(weights, mesh)
    device = mesh.devices[0]
    if path and (mapped := weight_cache.load(path, device)):
        return cast(Tree, mapped)
    built = _build(weights, mesh)
    if path and path == _cached_place(weights, mesh) and weight_cache.save(path, built):
        return cast(Tree, weight_cache.load(path, device) or built)
    return built


def _cached_place(weights: Loadable[Tree], mesh: Mesh) -> Path | None:
    backend = weights.backend
    tensors = weights.tensors
    if mesh.grid or backend.machine is None or tensors is None or (identity := tensors.identity()) is None:
        return None
    facts = identity, jax.tree.flatten(weights.described), weights.form, backend.rounding["int8_head"], backend.machine
    sample = None if weights.sample is None else weights.sample.tolist()
    return weight_cache.place(f"{tensors.label}-{weights.form.label or 'dense'}", (facts, sample))


def _calibrated(weights: Loadable[Tree]) -> dict[str, jax.Array]:
    """The input scales of the matrices that are to be rounded, by tensor."""
    form = weights.form
    config = weights.config
    pieces = (piece for spec in jax.tree.leaves(weights.described) for piece in form.pieces(spec))
    rounded = (form.packing_of(piece) for piece in pieces if piece.name not in form.stored)
    if weights.tensors is None or weights.sample is None or not any(each and each.turn for each in rounded):
        return {}
    with Progress("Calibrating", len(config.layers), "layer", keep=False) as bar:
        scales = Calibration(config, weights.tensors.dense, weights.sample, lambda: bar.update(1)).scales
    hardware.trim_heap()
    return scales


def _build(weights: Loadable[Tree], mesh: Mesh) -> Tree:
    config = weights.config
    form = weights.form
    as_stored = dataclasses.replace(form, dtype=jnp.bfloat16) if form.narrow else form
    fetch = weights.tensors.fetcher(as_stored) if weights.tensors else random_fetcher(config, as_stored)
    scales = _calibrated(weights)
    total = sum(math.prod(spec.shape) for spec in jax.tree.leaves(weights.described))
    with Progress("Loading", total, "weight", keep=False) as bar:

        def fetch_and_count(spec: Spec) -> Value:
            bar.update(math.prod(spec.shape))
            if spec.experts or spec.name == HEAD:  # the last layer's many small tensors have left gigabytes in the heap
                hardware.trim_heap()
            rows, *_ = spec.shape
            if spec.name != HEAD or rows == config.vocab_size:
                return fetch(spec)
            whole = fetch(Spec(((HEAD, (config.vocab_size, config.hidden_size)),), spec.kind))
            return matrices.selected(whole, lambda array: array[:rows].copy())

        arguments = form, fetch_and_count, weights.places, weights.backend.lay_out
        trees = build_described(weights.described, *arguments, input_scales=lambda spec: scales.get(spec.name))
    hardware.trim_heap()
    return mesh.join(trees)
