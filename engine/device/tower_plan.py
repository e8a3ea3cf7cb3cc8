"""The sizes that a vision tower runs at, and the memory that it needs."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...model.backend import Backend
from ...model.config.vision import VisionConfig
from ...model.kernels.xla.tower import queries_at_once
from ...model.weights.params import size_in_bytes
from ...model.weights.tower import ReadTensor, Tower, build_tower

CPU_MOST_PIXELS = 1 << 19  # at Qwen3.5's own limit, two cores would work on a phone's photo for half an hour
_GPU_BYTES_A_PIXEL = 4096  # of which the tower works in a twenty-fifth
_FEWEST_TOKENS = 64


def pixels_for(gpu_bytes: int) -> int:
    """The most in one image, by default. On a small GPU, room for a huge one would take most of the cache."""
    return 1 << max(gpu_bytes // _GPU_BYTES_A_PIXEL, CPU_MOST_PIXELS).bit_length() - 1


@dataclass(frozen=True)
class TowerForm:
    """All that its programs depend on, but for a size. Every device of a mesh runs all of it."""

    config: VisionConfig
    backend: Backend
    dtype: DTypeLike  # the language model's

    def build(self, read: ReadTensor) -> Tower:
        return build_tower(self.config, read, lambda matrix: self.backend.lay_out_tower(matrix, self.dtype))

    def shapes(self) -> Tower:
        return _shapes(self)

    def bucket(self, patches: int) -> int:
        """Tiles are all of one size. Other images are padded to a power of two of tokens."""
        if self.config.kind == "siglip":
            return patches
        each = self.config.merge**2
        return each * max(1 << (-(-patches // each) - 1).bit_length(), _FEWEST_TOKENS)

    def layer_work(self, patches: int) -> int:
        """In multiplications."""
        c = self.config
        return patches * c.width * (4 * c.width + 2 * c.mlp_width + 2 * patches)

    def working_bytes(self, patches: int) -> int:
        """An upper estimate, which tests hold against XLA's own count."""
        c = self.config
        rows = self.bucket(patches)
        scores = 0 if self.backend.batch_invariant else 3 * c.heads * queries_at_once(rows, self.backend.gpu)
        value_bytes = jnp.dtype(self.dtype).itemsize if self.backend.gpu else 4
        return value_bytes * rows * (c.patch_size + 8 * c.width + 2 * c.mlp_width + scores)


@functools.lru_cache(maxsize=8)
def _shapes(form: TowerForm) -> Tower:
    return jax.eval_shape(lambda: form.build(lambda name, shape: jnp.zeros(shape, jnp.float32)))


class TowerSize(NamedTuple):
    """What a memory plan allows for."""

    config: VisionConfig
    most_patches: int  # of one image, or one tile

    def bytes(self, backend: Backend, dtype: DTypeLike, exact: bool, context: int) -> int:
        form = TowerForm(self.config, backend.for_tower(exact), dtype)
        patches = self.most_patches
        if self.config.kind != "siglip":  # an image's tokens must fit the context
            patches = min(patches, context * self.config.merge**2)
        return size_in_bytes(form.shapes()) + form.working_bytes(patches)
