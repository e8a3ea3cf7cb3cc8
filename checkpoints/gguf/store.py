"""A GGUF file's tensors, by the names and in the arrangement of the checkpoint that it was made from."""

import collections
import logging
import math
from collections.abc import Iterator

import jax
import numpy as np

from ...model.base.errors import CheckpointError
from ...model.config import ModelConfig
from ...model.weights import coded, matrices
from ...model.weights.coded import Coded, Coding
from ...model.weights.formats import exact_in_bfloat16
from ...model.weights.names import is_unused
from ...model.weights.specs import EMBEDDING, LAYER_EMBEDDING, Spec, describe_draft_head, specs
from ..stores import Entry
from . import blocks
from .architectures import ROPE_TENSORS, architecture_of
from .container import Container, StoredTensor
from .views import TensorView, Views

log = logging.getLogger("headrace")

_WEIGHTS_AT_ONCE = 1 << 20  # that are decoded, which a cache holds


class GgufModule:
    """As a `PackedModule`."""

    def __init__(self, container: Container, view: TensorView, packing: Coding) -> None:
        self._container = container
        self._view = view
        self.packing = packing

    def decode(self, expert: int | None = None) -> Coded:
        view = self._view
        rows = _raw_rows(self._container, view)
        step = max(_WEIGHTS_AT_ONCE // view.shape[1], 1)
        weight = matrices.joined(
            [blocks.as_coded(rows[i : i + step], view.stored.type) for i in range(0, len(rows), step)]
        )
        if (heads := view.heads) is not None:
            weight = weight.cut_at(view.shape[1] // len(heads)).select(lambda array: _by_heads(array, heads))
        return coded.generalised(weight) if self.packing == coded.GENERAL else weight


class GgufStore:
    """Every tensor is accounted for before any is read. `read` gives floats, and `modules` those that stay packed."""

    def __init__(self, container: Container, config: ModelConfig) -> None:
        self._container = container
        self._views: dict[str, TensorView] = {}
        self.modules: dict[str, GgufModule] = {}
        self.widened: dict[StoredTensor, None] = {}  # large ones that have no coding
        self.entries: list[Entry] = []
        for kind, tensor in {tensor.type: tensor for tensor in container.tensors.values()}.items():
            if not blocks.is_decodable(kind):
                raise CheckpointError(f"{tensor} is {kind}, which is not implemented; use a file such as Q4_K_M")
        views = Views(container, architecture_of(container), config)
        has_draft_head = f"blk.{len(config.layers)}.nextn.eh_proj.weight" in container.tensors and config.deltanet
        for spec in specs(config) + (jax.tree.leaves(describe_draft_head(config)) if has_draft_head else []):
            self._add(spec, dict(views.of(spec)))
        self._refuse_unused(config)

    def _add(self, spec: Spec, views: dict[str, TensorView]) -> None:
        self._views |= views
        large = spec.kind in ("projection", "head") or spec.name in (EMBEDDING, LAYER_EMBEDDING)
        codings = {name: _coding_of(view) if large else None for name, view in views.items()}
        if spec.experts and len(set(codings.values())) > 1:  # a layer's experts are one matrix
            codings = dict.fromkeys(codings, coded.GENERAL if all(codings.values()) else None)
        for name, view in views.items():
            stored = view.stored
            dtype = stored.type if stored.type in blocks.FLOATS else "F32"
            if coding := codings[name]:
                self.modules[name] = GgufModule(self._container, view, coding)
            elif large and stored.type not in blocks.FLOATS:
                self.widened[stored] = None
            elif spec.kind == "matrix" and not large and exact_in_bfloat16(self._floats(view)):
                dtype = "BF16"  # a router is always stored wide, which would keep the other matrices wide too
            self.entries.append(Entry(stored.path, name, view.shape, dtype))

    def _refuse_unused(self, config: ModelConfig) -> None:
        used = {view.stored.name for view in self._views.values()} | {*ROPE_TENSORS, *_shared_keys_and_values(config)}
        if unknown := [tensor for name, tensor in self._container.tensors.items() if name not in used]:
            raise CheckpointError(f"{unknown[0]} is not implemented, or has no place in a model of these settings")

    def read(self, entry: Entry, index: int | None = None) -> np.ndarray:
        return self._floats(self._views[entry.name])

    def _floats(self, view: TensorView) -> np.ndarray:
        if len(view.shape) == 1:
            values = blocks.as_floats(self._container.read(view.stored), view.stored.type).ravel()
            values = values[view.first : view.first + view.shape[0]]
            values = values if view.rows is None else values[view.rows]
        else:
            values = blocks.as_floats(_raw_rows(self._container, view), view.stored.type)
        if view.heads is not None:
            values = _by_heads(values, view.heads)
        return (view.undo(values.astype(np.float32)) if view.undo else values).reshape(view.shape)

    def report_widening(self, bytes_a_weight: int) -> None:
        if not self.widened:
            return
        counts = collections.Counter(tensor.type for tensor in self.widened)
        log.warning(
            "%s tensors have no kernel, and are held as floats: %.0f MB in place of %.0f MB, which slows decoding",
            " and ".join(f"{count} {kind}" for kind, count in counts.items()),
            sum(math.prod(tensor.shape) for tensor in self.widened) * bytes_a_weight / 1e6,
            sum(tensor.rows * tensor.row_bytes for tensor in self.widened) / 1e6,
        )


def _coding_of(view: TensorView) -> Coding | None:
    coding = blocks.CODINGS.get(view.stored.type)
    if coding is None or view.heads is None:
        return coding
    head = view.shape[1] // len(view.heads)
    return None if head % coded.RUN else coding.cut_at(head)


def _raw_rows(container: Container, view: TensorView) -> np.ndarray:
    rows = container.read(view.stored, view.first, view.shape[0])
    return rows if view.rows is None else rows[view.rows]


def _by_heads(array: np.ndarray, heads: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), len(heads), -1)[:, heads].reshape(array.shape)


def _shared_keys_and_values(config: ModelConfig) -> Iterator[str]:
    """A layer that reads another's may still come with projections for its own."""
    for index in range(len(config.layers)):
        if is_unused(f"layers.{index}.self_attn.k_proj.weight", config):
            yield from (f"blk.{index}.{module}.weight" for module in ("attn_k", "attn_v", "attn_k_norm"))
