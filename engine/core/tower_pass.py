"""One image's way through the vision tower, a layer at a time."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ...model.vision import Patches
from ...model.weights.tower import Tower
from ..device.programs.encode import EmbedPatches, EncodeInputs, EncodeLayer, MergePatches
from ..device.programs.program import sent
from ..device.runner import Runner
from ..device.tower_plan import TowerForm
from ..images.processors import Piece


class TowerPass:
    """Each piece runs alone, padded by its own size, so its rows have the same bits whatever else the engine does."""

    def __init__(self, runner: Runner, form: TowerForm, tower: Tower, pieces: Sequence[Piece]) -> None:
        self._latest: jax.Array | None = None  # the result of the last program that it has launched
        self._form = form
        self._count = len(pieces[0].pixels)
        self._layers_left = len(pieces) * len(tower.layers)
        self._rows: list[jax.Array] = []
        self._layers = self._launches(runner, tower, pieces)

    @property
    def launched(self) -> bool:
        return not self._layers_left

    def advance(self, budget: int) -> int:
        """Launches layers until they come to so many multiplications. Returns what is left of those."""
        jax.block_until_ready(self._latest)  # else all its turns would queue up ahead of the next step
        while budget > 0 and not self.launched:
            self._latest = next(self._layers)
            self._layers_left -= 1
            budget -= self._form.layer_work(self._count)
        return budget

    def rows(self) -> np.ndarray:
        """float32 [tokens, the language model's width]. It waits for the device."""
        tokens = self._count // self._form.config.merge**2
        return np.concatenate([rows[:tokens] for rows in jax.device_get(self._rows)])

    def _launches(self, runner: Runner, tower: Tower, pieces: Sequence[Piece]) -> Iterator[jax.Array]:
        form = self._form
        size = form.bucket(self._count)
        for piece in pieces:
            pixels, places, in_table = (sent(np.pad(array, ((0, size - self._count), (0, 0)))) for array in piece)
            patches = runner.layout.mesh.put(Patches(places, in_table, sent(np.int32(self._count))))
            x = runner.run(EmbedPatches(form, size), EncodeInputs(tower.stem, pixels, patches))
            for weights in tower.layers:
                x = runner.run(EncodeLayer(form, size), EncodeInputs(weights, x, patches))
                if weights is tower.layers[-1]:
                    self._rows.append(runner.run(MergePatches(form, size), EncodeInputs(tower.merger, x, patches)))
                yield x
