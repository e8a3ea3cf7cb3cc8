"""A vision tower's weights, which are read when the first image comes."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import cast

import jax
import numpy as np

from ...checkpoints.vision import SpareTensors, Vision, check_tower
from ...model.base.errors import CheckpointError, RequestError
from ...model.weights.tower import Shape, Tower
from . import hardware, weight_cache
from .setup import Setup
from .tower_plan import TowerForm


class TowerWeights:
    def __init__(self, setup: Setup, name: str, vision: Callable[[], Vision], exact: bool) -> None:
        """`vision` may raise, or fetch a file, and so is called only for an image."""
        self._name = name
        self._vision = vision
        self._backend = setup.model.backend.for_tower(exact)
        self._dtype = setup.model.form.dtype
        self._tensors = setup.model.tensors
        self._mesh = setup.layout.mesh
        self.planned = setup.tower
        self._checked = False
        self.swapped: dict[str, np.ndarray] = {}  # by `update_weights`, in place of the files' tensors

    @property
    def form(self) -> TowerForm:
        return TowerForm(self._vision().config, self._backend, self._dtype)

    @property
    def _files(self) -> SpareTensors | None:
        """None for random weights."""
        return self._tensors and (self._vision().projector or self._tensors)

    def check(self, patches: int) -> None:
        """Whether it can encode an image of so many."""
        if not self._checked and (files := self._files):
            shapes = {**files.spare_shapes, **{name: array.shape for name, array in self.swapped.items()}}
            try:
                check_tower(self.form.config, shapes, self._name)
            except CheckpointError as error:
                raise RequestError(f"{error}{', or mend what update_weights gave it' * bool(self.swapped)}") from None
            self._checked = True
        if self.planned is None:
            raise RequestError(
                "the vision tower does not fit in memory; lower max_model_len, or max_pixels in mm_processor_kwargs"
            )
        if self._backend.gpu and patches > self.planned.most_patches:
            raise RequestError("memory was planned for smaller images; give the engine these mm_processor_kwargs")

    def swap(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.swapped = self.swapped | dict(tensors)
        self._checked = False

    def current(self, name: str, stored: np.ndarray) -> np.ndarray:
        """What a save is to have for one of the files' tensors."""
        swapped = self.swapped.get(name)
        return swapped if swapped is not None and swapped.shape == stored.shape else stored

    def load(self) -> Tower:
        """It may run on any thread. The native layout is mapped from the cache folder, where that is possible."""
        self.check(0)
        form = self.form
        files = self._files
        swapped = self.swapped
        device = self._mesh.devices[0]

        def read(name: str, shape: Shape) -> jax.Array:
            if files is None:
                return jax.device_put(random_tensor(name, shape))
            return jax.device_put(np.asarray(swapped[name] if name in swapped else files.read_spare(name), np.float32))

        path = None
        if files and not swapped and form.backend.machine and (identity := files.identity()):
            path = weight_cache.place(f"{self._name}-tower", (identity, jax.tree.flatten(form.shapes()), form.config))
        tower = weight_cache.load(path, device) if path else None
        if tower is None:
            with jax.default_device(device):
                tower = form.build(read)
            if path and weight_cache.save(path, tower):
                tower = weight_cache.load(path, device) or tower
            hardware.trim_heap()
        return self._mesh.put(cast(Tower, tower))

    def close(self) -> None:
        self._tensors = None
        self.swapped = {}


def random_tensor(name: str, shape: Shape) -> np.ndarray:
    """Of a sane size, and the same every time."""
    values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(np.float32)
    if len(shape) > 1:
        return values * np.float32(math.sqrt(3 / math.prod(shape[1:])))
    return values * np.float32(0.3) + np.float32("norm" in name and name.endswith("weight"))
