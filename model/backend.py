"""A back end: the table of operations that layers call, and the layout in which it wants weights.

Two conventions spare a decode step the small kernels that would sit between the large ones:

- A projection gives `parts`: [parts, rows, out], which the next operation adds up.
- A result may have spare rows at its end, up to the multiple of 8 that a product needs. They hold anything.

`live`, where an operation takes it, is an int32 scalar. The rows from there on are padding, and may be skipped.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from .cache import RecurrentState
from .config import AttentionConfig, ModelConfig
from .weights.formats import WeightFormat
from .weights.params import Attention, DeltaNet

if TYPE_CHECKING:
    from .context import Context


def total(parts: jax.Array, rows: int) -> jax.Array:
    """Returns float32 [rows, out]."""
    return parts[:, :rows].astype(jnp.float32).sum(0)


class HeadRows(NamedTuple):
    """How many rows go through the head at once, after a prefill."""

    sampled: int
    scored: int


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """Programs are compiled for one back end, and are cached under its fields."""

    gpu: bool = False
    split: bool = False  # the step runs on each device of a mesh, with that device's part of the model

    @abstractmethod
    def __str__(self) -> str:
        """For the log."""

    # How weights and activations are held

    def lay_out(self, weight: Any, form: WeightFormat, is_head: bool) -> Any:
        """A dense or int4 matrix as the operations below want it: unchanged, or as a `LaidOut`."""
        return weight

    @property
    def widens_weights(self) -> bool:
        """Whether it makes use of `WeightFormat.narrow`."""
        return False

    @property
    def rounding(self) -> dict[str, bool]:
        """What it rounds to 8 bits, by the names of the engine's options."""
        return {"int8_activations": False, "int8_head": False}

    def without(self, rounding: Iterable[str]) -> "Backend":
        """With those kinds of rounding off. It runs on the same laid-out weights."""
        return self

    def in_bfloat16(self) -> "Backend":
        """With a bfloat16 cache beside bfloat16 weights."""
        return self

    def streamed(self, weight: Any) -> Any:
        """The part of such a matrix that a product reads."""
        return weight

    def activation_dtype(self, weights: Any) -> Any:
        """Of what passes between operations, beside weights of that dtype."""
        return weights

    def cache_dtype(self, weights: Any) -> Any:
        """Of the cached keys, values and convolution inputs."""
        return weights

    def import_pool(self, pool: Any) -> Any:
        """A layer's pool in the order of `cache.py`, in this back end's own order. Only checks need it."""
        return pool

    def export_pool(self, pool: Any) -> Any:
        """The reverse of `import_pool`."""
        return pool

    @abstractmethod
    def scratch_floats(self, config: ModelConfig, form: WeightFormat, slots: int, tokens: int) -> int:
        """An upper estimate of what the operations hold beside their inputs and results."""

    @property
    @abstractmethod
    def head_rows(self) -> HeadRows: ...

    @property
    def slow_to_lower(self) -> bool:
        """Whether its lowered programs are worth keeping on disk."""
        return False

    # The decoder's operations

    @abstractmethod
    def embed(self, table: Any, tokens: jax.Array) -> jax.Array:
        """Returns float32 [rows, hidden]. On a mesh, an id outside this device's table gives zeros."""

    @abstractmethod
    def partial_sums(self, x: jax.Array, weight: Any, dtype: Any, live: jax.Array | None = None) -> jax.Array:
        """x: [rows, in] times a matrix [out, in]. Returns parts. If there is only one, it may be rounded to `dtype`."""

    @abstractmethod
    def swiglu(self, x: jax.Array, weight: Any, live: jax.Array | None = None) -> jax.Array:
        """The weight is a gate projection above an up projection. Returns [rows, out / 2], maybe with spare rows."""

    @abstractmethod
    def gate(self, both: jax.Array) -> jax.Array:
        """SwiGLU of float32 [rows, 2 * width] that is already projected."""

    @abstractmethod
    def add_norm(
        self, x: jax.Array, parts: jax.Array | None, weight: jax.Array, dtype: Any, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        """x: float32 [rows, hidden]. Returns x plus any parts, and its norm in `dtype`, maybe with spare rows."""

    @abstractmethod
    def rotation(self, config: AttentionConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """positions: [rows]. Returns RoPE's cosines and sines, each [rows, 1, pairs]."""

    @abstractmethod
    def attention(
        self, p: Attention, pool: jax.Array | None, parts: jax.Array, x: jax.Array, context: "Context"
    ) -> tuple[jax.Array | None, jax.Array]:
        """All between the projections. `parts` are those of `p.qkv`, and x is its input. Both may have spare rows.

        Returns the pool and [rows, heads * dim], with 0 for padding and maybe with spare rows.
        """

    @abstractmethod
    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, parts: jax.Array, x: jax.Array, context: "Context"
    ) -> tuple[RecurrentState | None, jax.Array]:
        """Like `attention`, for the parts of `p.qkvz`. Returns the pool and [rows, value width]."""

    # The sampler's reductions, each along the rows of float32 [rows, n]

    @abstractmethod
    def argmax(self, x: jax.Array) -> jax.Array:
        """int32 [rows]: the first of the largest."""

    @abstractmethod
    def all_finite(self, x: jax.Array) -> jax.Array:
        """bool [rows]."""

    @abstractmethod
    def sum(self, x: jax.Array) -> jax.Array:
        """[rows]."""

    @abstractmethod
    def cumsum(self, x: jax.Array) -> jax.Array:
        """[rows, n]."""

    @abstractmethod
    def logsumexp(self, x: jax.Array) -> jax.Array:
        """[rows]."""
