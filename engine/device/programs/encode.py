"""The three parts of a vision tower, each on one image or tile. One program serves every layer.

They take the state only so that they run in their turn among the steps.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from ....model import vision
from ....model.vision import Patches
from ....model.weights.tower import Merger, Stem, TowerLayer
from ..layout import Layout
from ..state import Models, State
from ..tower_plan import TowerForm
from .program import AnyProgram, Program, zeros

Part = TypeVar("Part", Stem, TowerLayer, Merger)


class EncodeInputs(NamedTuple, Generic[Part]):
    weights: Part
    x: jax.Array  # float32 [size, any width]
    patches: Patches


@dataclass(frozen=True)
class _Encode(Program[EncodeInputs[Part], jax.Array]):
    form: TowerForm
    size: int  # a bucket of patches

    runs_layers = False

    def _example(self, weights: Part, width: int) -> EncodeInputs[Part]:
        patches = Patches(zeros((self.size, 2), np.int32), zeros((self.size, 2), np.float32), zeros((), np.int32))
        return EncodeInputs(weights, zeros((self.size, width), np.float32), patches)


@dataclass(frozen=True)
class EmbedPatches(_Encode[Stem]):
    def example(self, layout: Layout) -> EncodeInputs[Stem]:
        return self._example(self.form.shapes().stem, self.form.config.patch_size)

    def run(self, models: Models, state: State, inputs: EncodeInputs[Stem]) -> tuple[State, jax.Array]:
        return state, vision.embed_patches(*inputs, self.form.backend)


@dataclass(frozen=True)
class EncodeLayer(_Encode[TowerLayer]):
    def example(self, layout: Layout) -> EncodeInputs[TowerLayer]:
        return self._example(self.form.shapes().layers[0], self.form.config.width)

    def run(self, models: Models, state: State, inputs: EncodeInputs[TowerLayer]) -> tuple[State, jax.Array]:
        return state, vision.tower_layer(*inputs, self.form.config, self.form.backend)


@dataclass(frozen=True)
class MergePatches(_Encode[Merger]):
    def example(self, layout: Layout) -> EncodeInputs[Merger]:
        return self._example(self.form.shapes().merger, self.form.config.width)

    def run(self, models: Models, state: State, inputs: EncodeInputs[Merger]) -> tuple[State, jax.Array]:
        return state, vision.merge_patches(*inputs, self.form.config, self.form.backend)


def tower_programs(form: TowerForm, size: int) -> list[AnyProgram]:
    return [EncodeLayer(form, size), EmbedPatches(form, size), MergePatches(form, size)]
