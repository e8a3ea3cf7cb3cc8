"""A back end: the table of operations that layers call, and the layout in which it wants weights.

Two conventions spare a decode step the small kernels that would sit between the large ones:

- A projection gives `partials`, its partial sums [splits, rows, out], which the next operation adds up.
- A result may have spare rows at its end, up to the multiple of 8 that a product needs. They hold anything.

`live`, where an operation takes it, is an int32 scalar. The rows from there on are padding, and may be skipped.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import DTypeLike

from .cache import CPU_BLOCK_SIZE, GPU_BLOCK_SIZE, Batch, RecurrentState, Replay, Rotary, live_rows
from .config import Activation, AttentionConfig, LayerConfig, ModelConfig
from .weights.adapters import NO_ADAPTER
from .weights.formats import WeightFormat
from .weights.matrices import Plain, Weight
from .weights.params import Attention, DeltaNet, Experts, Linear, LowRank
from .weights.tower import Affine, LayerNorm

# How a program repeats its steps. On a GPU, XLA waits for the host at each loop or conditional that data decides,
# unless that lies in a CUDA graph.
#   fixed: a fixed number of turns, of which a conditional in the graph skips those that aren't needed
#   graph: a loop that data decides, in the graph
#   host: the same loop, with XLA's own settings
#   no_graphs: the same with CUDA graphs off, for a driver on which they fail
Loops = Literal["fixed", "graph", "host", "no_graphs"]

Matrix: TypeAlias = Any  # as the back end's own `lay_out` gave it
Carry = TypeVar("Carry")

_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONDITIONAL,DYNAMIC_SLICE_FUSION"
_COMPILER_OPTIONS: dict[Loops, dict[str, int | str]] = {
    "fixed": {"xla_gpu_graph_min_graph_size": 1},
    "graph": {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": f"{_IN_GRAPHS},WHILE"},
    "host": {},
    "no_graphs": {"xla_gpu_enable_command_buffer": ""},
}


def total(partials: jax.Array, rows: int) -> jax.Array:
    """Returns float32 [rows, out]."""
    return partials[:, :rows].astype(jnp.float32).sum(0)


class HeadRows(NamedTuple):
    """How many rows go through the head at once, after a prefill."""

    sampled: int
    scored: int


class Drawing(NamedTuple):
    """How each row's token is drawn. All lead with [rows]."""

    temperature: jax.Array  # at 0 the row takes its best token
    top_k: jax.Array  # 0 is off
    top_p: jax.Array
    min_p: jax.Array
    key: jax.Array  # uint32 [rows, 2]
    position: jax.Array


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """Programs are compiled for one back end, and are cached under its fields."""

    gpu: bool = False
    split: bool = False  # the step runs on each device of a mesh, with that device's part of the model
    loops: Loops = "host"

    @abstractmethod
    def __str__(self) -> str:
        """For the log."""

    # How programs are built

    @property
    def block_size(self) -> int:
        return GPU_BLOCK_SIZE if self.gpu else CPU_BLOCK_SIZE

    @property
    def compiler_options(self) -> dict[str, int | str]:
        return _COMPILER_OPTIONS[self.loops]

    @property
    def machine(self) -> str | None:
        """If its compiled programs and its weights' layout may be kept on disk: names the machines that they suit."""
        return None

    def load_kernels(self, names: Iterable[str]) -> bool:
        """Those that a kept program calls, which tracing would have loaded. False if one is missing."""
        return False

    def repeat(
        self,
        turn: Callable[[jax.Array, Carry], Carry],
        needed: Callable[[jax.Array, Carry], jax.Array],
        start: Carry,
        most: int,
    ) -> Carry:
        """`carry = turn(i, carry)` for i from 0, while `needed(i, carry)`. That turns false for good, by `most`."""

        def turn_if_needed(i: jax.Array, carry: Carry) -> Carry:
            return lax.cond(needed(i, carry), turn, lambda _, carry: carry, i, carry)

        def advance(counted: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            i, carry = counted
            return i + 1, turn(i, carry)

        if self.loops == "fixed":
            return lax.fori_loop(0, most, turn_if_needed, start)
        return lax.while_loop(lambda counted: needed(*counted), advance, (jnp.int32(0), start))[1]

    def lazy_records(self, rows: int) -> int:
        """The most DeltaNet records that a step of so many sequences leaves pending, to spare it writing their states.

        It never falls as `rows` grows.
        """
        return 0

    # How weights and activations are held

    def lay_out(self, weight: Plain, form: WeightFormat, is_head: bool) -> Weight:
        """A matrix as the operations below want it: unchanged, or as a `LaidOut`."""
        return weight

    @property
    def widens_weights(self) -> bool:
        """Whether it makes use of `WeightFormat.narrow`."""
        return False

    @property
    def applies_turns(self) -> bool:
        """Whether its products turn their inputs at no cost, so that nothing is gained by `folding`."""
        return False

    @property
    def rounding(self) -> dict[str, bool]:
        """What it rounds to 8 bits, by the names of the engine's options."""
        return {"int8_activations": False, "int8_head": False}

    def in_bfloat16(self) -> "Backend":
        """With a bfloat16 cache beside bfloat16 weights."""
        return self

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """A pool of the cache, with any contents."""
        return jnp.zeros(shape, dtype)

    def streamed(self, weight: Matrix) -> Weight:
        """The part of such a matrix that a product reads."""
        return weight

    def activation_dtype(self, weights: DTypeLike) -> DTypeLike:
        """Of what passes between operations, beside weights of that dtype."""
        return weights

    def cache_dtype(self, weights: DTypeLike) -> DTypeLike:
        """Of the cached keys, values and convolution inputs."""
        return weights

    @abstractmethod
    def scratch_floats(self, config: ModelConfig, form: WeightFormat, slots: int, tokens: int) -> int:
        """An upper estimate of what the operations hold beside their inputs and results."""

    @property
    @abstractmethod
    def head_rows(self) -> HeadRows: ...

    @property
    def batch_invariant(self) -> bool:
        """Whether a row has the same bits in any batch."""
        return False

    @property
    def slow_to_lower(self) -> bool:
        """Whether its lowered programs are worth keeping on disk."""
        return False

    # The decoder's operations

    @abstractmethod
    def embed(self, table: Matrix, tokens: jax.Array) -> jax.Array:
        """Returns float32 [rows, hidden]. On a mesh, an id outside this device's table gives zeros."""

    @abstractmethod
    def partial_sums(self, x: jax.Array, weight: Matrix, dtype: DTypeLike, live: jax.Array | None = None) -> jax.Array:
        """x: [rows, in] times a matrix [out, in]. Returns partials. A single one may be rounded to `dtype`."""

    @abstractmethod
    def add_low_rank(self, y: jax.Array, x: jax.Array, p: LowRank, places: jax.Array) -> jax.Array:
        """y: float32 [rows, out], a product of x. Adds what any adapter at each row's place makes of x."""

    @abstractmethod
    def swiglu(
        self, x: jax.Array, weight: Matrix, live: jax.Array | None = None, activation: Activation = "silu"
    ) -> jax.Array:
        """The weight is a gate projection above an up projection. Returns [rows, out / 2], maybe with spare rows."""

    @abstractmethod
    def gate(self, both: jax.Array, activation: Activation = "silu") -> jax.Array:
        """SwiGLU of float32 [rows, 2 * width] that is already projected."""

    @abstractmethod
    def experts(self, p: Experts, scores: jax.Array, x: jax.Array, context: "Context") -> jax.Array:
        """scores: float32 [rows, experts], from the router. x is the experts' input, and may have spare rows.

        Returns float32 [rows, hidden]: the chosen experts' results by their shares. A row with no slot chooses none.
        """

    @abstractmethod
    def scale_logits(self, logits: jax.Array, scale: float, cap: float | None) -> jax.Array:
        """float32 [rows, n] times `scale`, and then brought within any cap."""

    @abstractmethod
    def add_norm(
        self, x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        """x: float32 [rows, hidden]. Returns x plus any partials, and its norm in `dtype`, maybe with spare rows."""

    @abstractmethod
    def rotation(self, config: AttentionConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """positions: [rows]. Returns RoPE's cosines and sines, each [rows, 1, pairs]."""

    @abstractmethod
    def attention(
        self, p: Attention, pool: jax.Array | None, partials: jax.Array, x: jax.Array, context: "Context"
    ) -> tuple[jax.Array | None, jax.Array]:
        """All between the projections. `partials` are those of `p.qkv`, and x is its input. Both may have spare rows.

        A layer that reads another's keys and values gets that one's pool, and has partials of its queries alone.
        Returns the pool and [rows, heads * dim], with 0 for padding and maybe with spare rows.
        """

    @abstractmethod
    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, partials: jax.Array, x: jax.Array, context: "Context"
    ) -> tuple[RecurrentState | None, jax.Array]:
        """Like `attention`, for the partials of `p.qkvz`. Returns the pool and [rows, value width]."""

    # A vision tower's operations

    def for_tower(self, exact: bool) -> "Backend":
        """The one that runs a tower. Unless it is to be `exact`, it may round by less than bfloat16 would."""
        return self

    def lay_out_tower(self, weight: jax.Array, dtype: DTypeLike) -> Weight:
        """A float32 matrix as `affine` wants it, beside a language model of that dtype."""
        return weight.astype(dtype)

    @abstractmethod
    def affine(
        self,
        x: jax.Array,
        p: Affine,
        live: jax.Array,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        onto: jax.Array | None = None,
    ) -> jax.Array:
        """activation(norm(x) times the matrix, plus its bias). It is float32 if it is added `onto` a stream."""

    @abstractmethod
    def full_attention(self, qkv: jax.Array, live: jax.Array) -> jax.Array:
        """qkv: [rows, 3, heads, dim]. Every live row sees all of them. Returns [rows, heads * dim]."""

    # The sampler's operations, each along the rows of float32 [rows, n]

    @abstractmethod
    def argmax(self, x: jax.Array) -> jax.Array:
        """int32 [rows]: the first of the largest."""

    @abstractmethod
    def greedy(self, logits: jax.Array, allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """allowed: bool [n]. Returns the `argmax` among those, and `all_finite` of the whole row."""

    @abstractmethod
    def draw(self, scores: jax.Array, best: jax.Array, drawing: Drawing) -> tuple[jax.Array, jax.Array]:
        """`best` is the scores' `argmax`. Returns each row's token, and its floor.

        Truncation keeps the ids whose score less the best is at least the floor, and so keeps ties together. The token
        is the one among them with the largest sum of scaled score and Gumbel noise, which is a draw from the softmax.
        A row's noise is `jax.random.gumbel(fold_in(key, position), (n,))`.
        """

    @abstractmethod
    def all_finite(self, x: jax.Array) -> jax.Array:
        """bool [rows]."""

    @abstractmethod
    def logsumexp(self, x: jax.Array) -> jax.Array:
        """[rows]."""


class Context(struct.PyTreeNode):
    """What the layers of one kind share in a step, and pass on to the operations."""

    batch: Batch | None  # None when the rows are one whole sequence, and nothing is cached
    table: jax.Array | None
    rotation: tuple[jax.Array, ...]  # RoPE's cosines and sines, in an attention layer
    live: jax.Array | None  # int32 []: the rows from here on are padding
    rows: int = struct.field(pytree_node=False)
    config: ModelConfig = struct.field(pytree_node=False)
    layer: LayerConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)
    replay: Replay | None = None  # None if the recurrent state has no records
    adapter_places: jax.Array | None = None  # int32 [rows], if the layers have adapters

    @staticmethod
    def of_batch(
        config: ModelConfig,
        batch: Batch,
        table: jax.Array,
        backend: Backend,
        block_size: int,
        layer: LayerConfig | None = None,
        max_len: int = 0,
    ) -> "Context":
        """`layer` is by default the model's first."""
        layer = layer or config.layers[0]
        rotation = _rotation(layer, batch.rotary or Rotary((batch.positions,)), max_len, backend)
        rows = len(batch.positions)
        return Context(batch, table, rotation, live_rows(batch.slots), rows, config, layer, backend, block_size)

    @staticmethod
    def of_sequence(config: ModelConfig, length: int, backend: Backend, layer: LayerConfig) -> "Context":
        rotation = _rotation(layer, Rotary((jnp.arange(length),)), length, backend)
        return Context(None, None, rotation, None, length, config, layer, backend, backend.block_size)

    @property
    def attention(self) -> AttentionConfig:
        assert isinstance(self.layer.mixer, AttentionConfig)
        return self.layer.mixer

    def with_adapters(self, y: jax.Array, x: jax.Array, layer: Linear) -> jax.Array:
        """y: float32, the product of x with the layer's matrix. Both may have spare rows."""
        if layer.low_rank is None:
            return y
        assert self.adapter_places is not None
        places = jnp.pad(self.adapter_places, (0, max(len(x) - self.rows, 0)), constant_values=NO_ADAPTER)
        return self.backend.add_low_rank(y, x, layer.low_rank, places[: len(x)])


def _rotation(layer: LayerConfig, rotary: Rotary, max_len: int, backend: Backend) -> tuple[jax.Array, ...]:
    if not isinstance(layer.mixer, AttentionConfig):
        return ()
    by_axis = [backend.rotation(layer.mixer.for_context(max_len), positions) for positions in rotary.positions]
    cos, sin = by_axis[0]
    for axis, (own_cos, own_sin) in enumerate(by_axis[1:], start=1):
        own = np.array(rotary.axes) == axis
        cos = jnp.where(own, own_cos, cos)
        sin = jnp.where(own, own_sin, sin)
    return cos, sin
