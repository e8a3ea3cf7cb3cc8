"""The parameter tree. One description of it yields its shapes, its loading and its random weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
from flax import struct

from ..config import ModelConfig
from .int4 import Int4Weight, LaidOut, Stack, Weight

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class Linear(struct.PyTreeNode):
    weight: Weight  # [out, in]
    bias: jax.Array | None = None  # [out]
    tap: Callable[[jax.Array], None] | None = struct.field(pytree_node=False, default=None)  # is shown its input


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


class Layer(struct.PyTreeNode):
    mixer_norm: jax.Array
    mixer: Attention | DeltaNet
    mlp_norm: jax.Array
    gate_up: Linear
    down: Linear


class Params(struct.PyTreeNode):
    embedding: jax.Array  # [vocab, hidden]
    layers: tuple[Layer, ...]
    norm: jax.Array
    head: Weight | None  # [vocab, hidden]; None when the embedding serves as the head
    config: ModelConfig = struct.field(pytree_node=False)

    @property
    def dtype(self) -> Any:
        """Of the matrices. In the pure functions, it is also that of the activations and the cache."""
        return self.embedding.dtype


@dataclass(frozen=True)
class Spec:
    """One array of the tree: the checkpoint's tensors, stacked along their first axis, that it is made of."""

    parts: tuple[tuple[str, tuple[int, ...]], ...]  # name (without the model's prefix) and shape
    # A projection or head can be int4 and a matrix can't. A vector is any small array, and is always float32.
    kind: Literal["projection", "head", "matrix", "vector"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(shape[0] for _, shape in self.parts), *self.parts[0][1][1:])

    @property
    def name(self) -> str:
        return self.parts[0][0]

    def split(self) -> list["Spec"]:
        return [Spec((part,), self.kind) for part in self.parts]


def describe(config: ModelConfig, own_head: bool = False) -> Params:
    """The parameter tree with a `Spec` in the place of each array. `own_head` gives a tied model a head too."""
    table = (config.vocab_size, config.hidden_size)
    return Params(
        embedding=_spec(EMBEDDING, table, "matrix"),
        layers=tuple(_describe_layer(config, i) for i in range(len(config.mixers))),
        norm=_spec("norm.weight", (config.hidden_size,)),
        head=_spec(HEAD, table, "head") if own_head or not config.tied_head else None,
        config=config,
    )


def specs(config: ModelConfig, own_head: bool = False) -> list[Spec]:
    return jax.tree.leaves(describe(config, own_head))


def arrays(params: Params) -> Iterator[tuple[Spec, jax.Array | Int4Weight]]:
    """Each array of the tree, in the plain layout, with the tensors that it holds."""
    weights = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Int4Weight | LaidOut | Stack))
    for spec, weight in zip(specs(params.config, params.head is not None), weights, strict=True):
        pieces = zip(spec.split(), weight.pieces, strict=True) if isinstance(weight, Stack) else [(spec, weight)]
        for piece, array in pieces:
            yield piece, _plain(array)


def plain(params: Params) -> Params:
    """The tree as users see it. A matrix in a back end's own layout is copied, and the other arrays are shared."""
    return jax.tree.map(_plain, params, is_leaf=lambda node: isinstance(node, LaidOut))


def _plain(weight: Any) -> Any:
    return weight.plain() if isinstance(weight, LaidOut) else weight


def _spec(name: str, shape: tuple[int, ...], kind: Any = "vector") -> Any:
    return Spec(((name, shape),), kind)


def _linear(scope: str, inputs: int, outputs: dict[str, int], bias: bool = False, kind: Any = "projection") -> Linear:
    """Projections that share an input become one, so that they take one pass."""
    weight: Any = Spec(tuple((f"{scope}.{name}.weight", (size, inputs)) for name, size in outputs.items()), kind)
    biases: Any = Spec(tuple((f"{scope}.{name}.bias", (size,)) for name, size in outputs.items()), "vector")
    return Linear(weight, biases if bias else None)


def _describe_layer(config: ModelConfig, index: int) -> Layer:
    layer, hidden, width = f"layers.{index}", config.hidden_size, config.mlp_width
    mixer: Attention | DeltaNet
    if config.mixers[index] == "attention":
        a, scope = config.attention, f"{layer}.self_attn"
        mixer = Attention(
            qkv=_linear(
                scope, hidden, {"q_proj": a.query_width, "k_proj": a.kv_width, "v_proj": a.kv_width}, a.qkv_bias
            ),
            out=_linear(scope, a.heads * a.head_dim, {"o_proj": hidden}, a.out_bias),
            q_norm=_spec(f"{scope}.q_norm.weight", (a.head_dim,)) if a.qk_norm else None,
            k_norm=_spec(f"{scope}.k_norm.weight", (a.head_dim,)) if a.qk_norm else None,
        )
    else:
        d, scope = config.deltanet, f"{layer}.linear_attn"
        assert d is not None
        mixer = DeltaNet(
            qkvz=_linear(scope, hidden, {"in_proj_qkv": d.conv_width, "in_proj_z": d.value_width}),
            gates=_linear(scope, hidden, {"in_proj_b": d.value_heads, "in_proj_a": d.value_heads}, kind="matrix"),
            conv=_spec(f"{scope}.conv1d.weight", (d.conv_width, 1, d.conv_taps)),
            a_log=_spec(f"{scope}.A_log", (d.value_heads,)),
            dt_bias=_spec(f"{scope}.dt_bias", (d.value_heads,)),
            norm=_spec(f"{scope}.norm.weight", (d.value_dim,)),
            out=_linear(scope, d.value_width, {"out_proj": hidden}),
        )
    return Layer(
        mixer_norm=_spec(f"{layer}.input_layernorm.weight", (hidden,)),
        mixer=mixer,
        mlp_norm=_spec(f"{layer}.post_attention_layernorm.weight", (hidden,)),
        gate_up=_linear(f"{layer}.mlp", hidden, {"gate_proj": width, "up_proj": width}, config.mlp_bias),
        down=_linear(f"{layer}.mlp", width, {"down_proj": hidden}, config.mlp_bias),
    )


def size_in_bytes(tree: object) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))
