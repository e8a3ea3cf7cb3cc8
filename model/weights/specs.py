"""Which of a checkpoint's tensors make each array of the parameter tree.

This one description yields the tree's shapes, its loading and its random weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from ..config import AttentionConfig, DeltaNetConfig, ExpertsConfig, LayerConfig, ModelConfig
from .matrices import Plain, Stack, is_weight
from .params import (
    Attention,
    DeltaNet,
    DraftHead,
    ExpertNorms,
    Experts,
    Layer,
    LayerInput,
    LayerInputs,
    Linear,
    Params,
    plain,
)

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
LAYER_EMBEDDING = "embed_tokens_per_layer.weight"

Tensor = tuple[str, tuple[int, ...]]  # its name, without the model's prefix, and its shape


@dataclass(frozen=True)
class Spec:
    """One array of the tree: the checkpoint's tensors, stacked along their first axis, that it is made of."""

    tensors: tuple[Tensor, ...]
    # Only a projection or head is rounded on load. A vector is any small array, and is always float32.
    kind: Literal["projection", "head", "matrix", "vector"]
    fused: Tensor | None = None  # one tensor that a checkpoint may have in place of them all
    experts: int = 0  # among which its rows are shared out
    kv_heads: int = 0  # of the keys and values that it makes

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(shape[0] for _, shape in self.tensors), *self.tensors[0][1][1:])

    @property
    def name(self) -> str:
        return self.tensors[0][0]

    def split(self) -> list["Spec"]:
        return [replace(self, tensors=(tensor,), fused=None) for tensor in self.tensors]


def describe(config: ModelConfig, own_head: bool = False) -> Params:
    """The parameter tree with a `Spec` in the place of each array. `own_head` gives a tied model a head too."""
    table = (config.vocab_size, config.hidden_size)
    return Params(
        embedding=_spec(EMBEDDING, table, "matrix"),
        layers=tuple(_describe_layer(config, f"layers.{i}", layer) for i, layer in enumerate(config.layers)),
        norm=_spec("norm.weight", (config.hidden_size,)),
        head=_spec(HEAD, table, "head") if own_head or not config.tied_head else None,
        config=config,
        layer_inputs=_describe_layer_inputs(config) if config.layer_input_width else None,
    )


def describe_draft_head(config: ModelConfig, vocab_size: int | None = None) -> DraftHead:
    """With `vocab_size`, it drafts only the ids below that."""
    hidden = config.hidden_size
    return DraftHead(
        embedding_norm=_spec("mtp.pre_fc_norm_embedding.weight", (hidden,)),
        hidden_norm=_spec("mtp.pre_fc_norm_hidden.weight", (hidden,)),
        fc=_spec("mtp.fc.weight", (hidden, 2 * hidden), "matrix"),
        layer=_describe_layer(config, "mtp.layers.0", config.one_layer("attention").layers[0]),
        norm=_spec("mtp.norm.weight", (hidden,)),
        head=_spec(HEAD, (vocab_size, hidden), "head") if vocab_size else None,
        config=config,
    )


def specs(config: ModelConfig, own_head: bool = False) -> list[Spec]:
    return jax.tree.leaves(describe(config, own_head))


def arrays(params: Params) -> Iterator[tuple[Spec, Plain]]:
    """Each array of the tree, in the plain layout, with the tensors that it holds."""
    return ((spec, plain(weight)) for spec, weight in held_arrays(params))


def held_arrays(params: Params) -> Iterator[tuple[Spec, Any]]:
    """The same, in whatever layout each is."""
    weights = jax.tree.leaves(params, is_leaf=is_weight)
    for spec, weight in zip(specs(params.config, params.head is not None), weights, strict=True):
        yield from zip(spec.split(), weight.pieces, strict=True) if isinstance(weight, Stack) else [(spec, weight)]


def _spec(name: str, shape: tuple[int, ...], kind: Any = "vector") -> Any:
    return Spec(((name, shape),), kind)


def _linear(
    scope: str,
    inputs: int,
    outputs: dict[str, int],
    bias: bool = False,
    kind: Any = "projection",
    fused: str | None = None,
    kv_heads: int = 0,
) -> Linear:
    """Projections that share an input become one, so that they take one pass."""
    matrices = tuple((f"{scope}.{name}.weight", (size, inputs)) for name, size in outputs.items())
    vectors = tuple((f"{scope}.{name}.bias", (size,)) for name, size in outputs.items())
    whole = (f"{scope}.{fused}.weight", (sum(outputs.values()), inputs)) if fused else None
    weight: Any = Spec(matrices, kind, whole, kv_heads=kv_heads)
    biases: Any = Spec(vectors, "vector", kv_heads=kv_heads)
    return Linear(weight, biases if bias else None)


def _describe_layer(config: ModelConfig, scope: str, layer: LayerConfig) -> Layer:
    hidden = config.hidden_size
    width = layer.mlp_width

    def norm(name: str) -> Any:
        return _spec(f"{scope}.{name}.weight", (hidden,))

    mixer: Attention | DeltaNet
    if isinstance(layer.mixer, AttentionConfig):
        mixer = _describe_attention(layer.mixer, f"{scope}.self_attn", hidden)
    else:
        mixer = _describe_deltanet(layer.mixer, f"{scope}.linear_attn", hidden)
    described = Layer(norm("input_layernorm"), mixer, norm("post_attention_layernorm"), None, None)
    if width:
        mlp = f"{scope}.mlp.shared_expert" if layer.experts and layer.experts.shared_gate else f"{scope}.mlp"
        described = described.replace(
            gate_up=_linear(mlp, hidden, {"gate_proj": width, "up_proj": width}, layer.mlp_bias, fused="gate_up_proj"),
            down=_linear(mlp, width, {"down_proj": hidden}, layer.mlp_bias),
        )
    if layer.experts:
        described = described.replace(experts=_describe_experts(layer.experts, scope, hidden))
    if layer.out_norms:
        described = described.replace(
            mixer_out_norm=norm("post_attention_layernorm"),
            mlp_norm=norm("pre_feedforward_layernorm"),
            mlp_out_norm=norm("post_feedforward_layernorm"),
        )
    if inputs := config.layer_input_width:
        gate = _linear(scope, hidden, {"per_layer_input_gate": inputs})
        out = _linear(scope, inputs, {"per_layer_projection": hidden})
        described = described.replace(layer_input=LayerInput(gate, out, norm("post_per_layer_input_norm")))
    if layer.stream_scale:
        described = described.replace(stream_scale=_spec(f"{scope}.layer_scalar", (1,)))
    return described


def _describe_attention(a: AttentionConfig, scope: str, hidden: int) -> Attention:
    makes_keys = a.kv_layer is None
    outputs = {"q_proj": a.query_width}
    if makes_keys:
        outputs["k_proj"] = a.kv_width
    if makes_keys and not a.k_as_v:
        outputs["v_proj"] = a.kv_width
    return Attention(
        qkv=_linear(scope, hidden, outputs, a.qkv_bias, fused="qkv_proj", kv_heads=a.kv_heads),
        out=_linear(scope, a.heads * a.head_dim, {"o_proj": hidden}, a.out_bias),
        q_norm=_spec(f"{scope}.q_norm.weight", (a.head_dim,)) if a.qk_norm else None,
        k_norm=_spec(f"{scope}.k_norm.weight", (a.head_dim,)) if a.qk_norm and makes_keys else None,
    )


def _describe_deltanet(d: DeltaNetConfig, scope: str, hidden: int) -> DeltaNet:
    return DeltaNet(
        qkvz=_linear(scope, hidden, {"in_proj_qkv": d.conv_width, "in_proj_z": d.value_width}),
        gates=_linear(scope, hidden, {"in_proj_b": d.value_heads, "in_proj_a": d.value_heads}, kind="matrix"),
        conv=_spec(f"{scope}.conv1d.weight", (d.conv_width, 1, d.conv_taps)),
        a_log=_spec(f"{scope}.A_log", (d.value_heads,)),
        dt_bias=_spec(f"{scope}.dt_bias", (d.value_heads,)),
        norm=_spec(f"{scope}.norm.weight", (d.value_dim,)),
        out=_linear(scope, d.value_width, {"out_proj": hidden}),
    )


def _describe_experts(e: ExpertsConfig, scope: str, hidden: int) -> Experts:
    def stacked(names: tuple[str, ...], outputs: int, inputs: int, fused: str) -> Linear:
        at = f"{scope}.mlp.experts"
        tensors = tuple((f"{at}.{i}.{name}.weight", (outputs, inputs)) for i in range(e.count) for name in names)
        whole = f"{at}.{fused}", (e.count, len(names) * outputs, inputs)
        weight: Any = Spec(tensors, "projection", whole, experts=e.count)
        return Linear(weight)

    routes = {"gate": e.count, "shared_expert_gate": 1} if e.shared_gate else {"gate": e.count}
    described = Experts(
        router=_linear(f"{scope}.mlp", hidden, routes, kind="matrix"),
        gate_up=stacked(("gate_proj", "up_proj"), e.width, hidden, "gate_up_proj"),
        down=stacked(("down_proj",), hidden, e.width, "down_proj"),
    )
    if not e.own_norms:
        return described
    norms = ExpertNorms(
        router=_spec(f"{scope}.router.scale", (hidden,)),
        input=_spec(f"{scope}.pre_feedforward_layernorm_2.weight", (hidden,)),
        output=_spec(f"{scope}.post_feedforward_layernorm_2.weight", (hidden,)),
        dense_output=_spec(f"{scope}.post_feedforward_layernorm_1.weight", (hidden,)),
    )
    return described.replace(scales=_spec(f"{scope}.router.per_expert_scale", (e.count,)), norms=norms)


def _describe_layer_inputs(config: ModelConfig) -> LayerInputs:
    width = len(config.layers) * config.layer_input_width
    return LayerInputs(
        embedding=_spec(LAYER_EMBEDDING, (config.vocab_size, width), "matrix"),
        projection=_spec("per_layer_model_projection.weight", (width, config.hidden_size), "matrix"),
        norm=_spec("per_layer_projection_norm.weight", (config.layer_input_width,)),
    )
