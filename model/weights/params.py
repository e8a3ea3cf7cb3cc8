"""The parameter tree. `specs.py` says what fills it."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
from flax import struct
from jax.typing import DTypeLike

from ..config import ModelConfig
from .coded import Coded
from .matrices import LaidOut, Weight

Tree = TypeVar("Tree")


class LowRank(struct.PyTreeNode):
    """What LoRA adapters add to one `Linear`, whose matrix is a stack of *parts*. Each adapter has a *place*.

    Routed experts have a place for each adapter and expert: adapter * experts + expert.
    """

    a: jax.Array  # [places, parts, rank, in]
    b: jax.Array  # [places, rank, out], with each adapter's scale in it
    ranks: jax.Array  # int32 [places, parts]. Beyond its rank, a part has zeros
    widths: tuple[int, ...] = struct.field(pytree_node=False)  # each part's outputs


class Linear(struct.PyTreeNode):
    weight: Weight  # [out, in]
    bias: jax.Array | None = None  # [out]
    tap: Callable[[jax.Array], None] | None = struct.field(pytree_node=False, default=None)  # is shown its input
    low_rank: LowRank | None = None  # only inside a step: see `adapters.py`


class Attention(struct.PyTreeNode):
    qkv: Linear
    out: Linear
    q_norm: jax.Array | None
    k_norm: jax.Array | None


class DeltaNet(struct.PyTreeNode):
    qkvz: Linear
    gates: Linear  # b, then a. Never int4: it is tiny, and its errors would compound in the state
    conv: jax.Array  # [channels, 1, taps]
    a_log: jax.Array
    dt_bias: jax.Array
    norm: jax.Array
    out: Linear


class ExpertNorms(struct.PyTreeNode):
    """See `ExpertsConfig.own_norms`."""

    router: jax.Array
    input: jax.Array
    output: jax.Array
    dense_output: jax.Array  # for the MLP beside the experts


class Experts(struct.PyTreeNode):
    router: Linear  # a row for each expert, and then any shared expert's gate. Never int4: its errors change the choice
    gate_up: Linear  # [experts * 2 * width, hidden]: one expert after another, each with its gate first
    down: Linear  # [experts * hidden, width]
    scales: jax.Array | None = None  # [experts]: multiplies each one's share
    norms: ExpertNorms | None = None


class LayerInput(struct.PyTreeNode):
    """A third branch, which gates the layer's own input from the token."""

    gate: Linear
    out: Linear
    norm: jax.Array


class Layer(struct.PyTreeNode):
    mixer_norm: jax.Array
    mixer: Attention | DeltaNet
    mlp_norm: jax.Array
    gate_up: Linear | None
    down: Linear | None
    experts: Experts | None = None
    mixer_out_norm: jax.Array | None = None
    mlp_out_norm: jax.Array | None = None
    layer_input: LayerInput | None = None
    stream_scale: jax.Array | None = None  # [1]


class LayerInputs(struct.PyTreeNode):
    """What makes each layer's input from a token."""

    embedding: jax.Array | Coded  # [vocab, layers * width]
    projection: jax.Array  # [layers * width, hidden], of the token's ordinary embedding
    norm: jax.Array  # [width]


class Params(struct.PyTreeNode):
    embedding: jax.Array | Coded  # [vocab, hidden]
    layers: tuple[Layer, ...]
    norm: jax.Array
    head: Weight | None  # [vocab, hidden]; None when the embedding serves as the head
    config: ModelConfig = struct.field(pytree_node=False)
    layer_inputs: LayerInputs | None = None

    @property
    def dtype(self) -> DTypeLike:
        """Of the matrices. In the pure functions, it is also that of the activations and the cache."""
        return self.embedding.dtype

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        arrays = all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves)
        held = f"{size_in_bytes(self) / 1e6:,.1f} MB in {len(leaves)} arrays" if arrays else f"{len(leaves)} leaves"
        config = self.config
        return f"Params({len(self.layers)} layers, hidden_size={config.hidden_size}, vocab={config.vocab_size}, {held})"


class DraftHead(struct.PyTreeNode):
    """Qwen3.5's head for multi-token prediction: see `mtp.py`."""

    embedding_norm: jax.Array
    hidden_norm: jax.Array
    fc: jax.Array  # [hidden, 2 * hidden]
    layer: Layer
    norm: jax.Array
    head: Weight | None  # the model's own head for the lowest ids; None to use all of that
    config: ModelConfig = struct.field(pytree_node=False)  # of the model that it belongs to


def plain(params: Tree) -> Tree:
    """The tree as users see it. A matrix in a back end's own layout is copied, and the other arrays are shared."""
    return jax.tree.map(_plain, params, is_leaf=lambda node: isinstance(node, LaidOut))


def _plain(weight: object) -> object:
    return weight.plain() if isinstance(weight, LaidOut) else weight


def size_in_bytes(tree: object) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))
