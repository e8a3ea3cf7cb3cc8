"""The weights that an engine holds, read back whole from its devices and its back end's layout."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...checkpoints.saving import cut_apart, on_host
from ...model.config import ModelConfig
from ...model.weights import matrices, parallel
from ...model.weights.formats import WeightFormat
from ...model.weights.matrices import OnHost, Rows
from ...model.weights.params import Params, plain
from ...model.weights.specs import Spec, held_arrays, specs
from .mesh import Mesh


class Held:
    def __init__(self, params: Params, config: ModelConfig, form: WeightFormat, mesh: Mesh) -> None:
        self._config = config
        self._tp_size = mesh.tp_size
        self.specs = [piece for spec in specs(config, form.own_head) for piece in form.pieces(spec)]
        self.on_each = collections.defaultdict[str, list[Any]](list)  # by a spec's name, in the order of `Mesh.places`
        for part in mesh.parts(params):
            for spec, weight in held_arrays(part):
                self.on_each[spec.name].append(weight)

    def whole(self, spec: Spec) -> OnHost:
        """On the host."""
        parts: list[Any] = [on_host(plain(weight)) for weight in self.on_each[spec.name][: self._tp_size]]
        whole = matrices.joined(parts, lambda arrays: parallel.joined(arrays, spec, self._config))
        if not (isinstance(whole, Rows) and whole.turn and parallel.split_by_input(spec)):
            return whole
        scales = np.concatenate([part.turn.scales for part in parts])
        return matrices.changed(whole, turn=whole.turn.replace(scales=scales))

    def input_scales(self, spec: Spec) -> jax.Array | None:
        """Those of a matrix's turn, as an `InputScales`."""
        turns = [weight.turn for weight in self.on_each[spec.name][: self._tp_size]]
        if turns[0] is None:
            return None
        return jnp.asarray(
            np.concatenate([turn.scales for turn in turns[: None if parallel.split_by_input(spec) else 1]])
        )

    def tensors(self) -> Iterator[tuple[str, OnHost]]:
        """By Hugging Face's names."""
        for spec in self.specs:
            yield from cut_apart(spec, self.whole(spec))
