"""The mappings of Gemma 3 and Gemma 4, whose sliding and full layers each have settings of their own."""

from typing import Any

from ..base.errors import CheckpointError, brief
from . import parts
from .config import AttentionConfig, LayerConfig, ModelConfig
from .parts import FULL, SLIDING
from .settings import ConfigKeys, LayerOverrides

_GEMMA4_ROPE = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma3(s: ConfigKeys) -> ModelConfig:
    given = _by_layer_type(s.rope_parameters or {})
    ropes = {
        SLIDING: {"rope_theta": s.rope_local_base_freq} | given[SLIDING],
        FULL: {"rope_theta": s.rope_theta} | given[FULL] | (s.rope_scaling or {}),
    }
    layers = []
    for kind in parts.layer_types(s, SLIDING, lambda i: (i + 1) % s.sliding_window_pattern):
        attention = _attention(s, kind, ropes[kind], scale=s.query_pre_attn_scalar**-0.5)
        layers.append(LayerConfig(attention, s.need("intermediate_size"), activation="gelu", out_norms=True))
    return _model(s, layers, norm_offset=1.0)


def gemma4(s: ConfigKeys) -> ModelConfig:
    types = parts.layer_types(s, SLIDING, lambda i: (i + 1) % 6)
    types[-1] = FULL
    ropes = _by_layer_type(s.rope_parameters or _GEMMA4_ROPE)
    experts = None
    if s.enable_moe_block:
        experts = parts.experts(s, "moe_intermediate_size", "top_k_experts", own_norms=True)
    layers = []
    for index, kind in enumerate(types):
        kv_layer = _kv_layer(s, types, index)
        sized = s.model_copy(update=_overrides(s, index, kind).model_dump(exclude_none=True))
        k_as_v = s.attention_k_eq_v and kind == FULL and kv_layer is None
        attention = _attention(sized, kind, ropes[kind], scale=1.0, v_norm=True, k_as_v=k_as_v, kv_layer=kv_layer)
        width = s.need("intermediate_size") * (2 if s.use_double_wide_mlp and kv_layer is not None else 1)
        layers.append(LayerConfig(attention, width, False, "gelu", experts, out_norms=True, stream_scale=True))
    if s.hidden_size_per_layer_input and s.vocab_size_per_layer_input != s.vocab_size:
        raise CheckpointError("a vocab_size_per_layer_input other than vocab_size is not implemented")
    return _model(s, layers, layer_input_width=s.hidden_size_per_layer_input or 0)


def _model(s: ConfigKeys, layers: list[LayerConfig], **traits: Any) -> ModelConfig:
    unscaled = s.model_copy(update={"rope_scaling": None})
    return parts.model(
        unscaled, layers, embedding_scale=s.hidden_size**0.5, logit_cap=s.final_logit_softcapping, **traits
    )


def _by_layer_type(given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if given.keys() - {SLIDING, FULL} or not all(isinstance(each, dict | None) for each in given.values()):
        raise CheckpointError(f"rope_parameters must have one entry for each layer type, not {brief(given)}")
    return {kind: given.get(kind) or {} for kind in (SLIDING, FULL)}


def _attention(s: ConfigKeys, kind: str, rope: dict[str, Any], **traits: Any) -> AttentionConfig:
    own = s.model_copy(update={"rope_parameters": rope, "rope_scaling": None})
    return parts.attention(own, kind, qk_norm=True, **traits)


def _overrides(s: ConfigKeys, index: int, kind: str) -> LayerOverrides:
    if s.per_layer_config is not None:
        return s.per_layer_config.get(index, LayerOverrides())
    if kind == SLIDING:
        return LayerOverrides()
    kv_heads = s.num_global_key_value_heads if s.attention_k_eq_v else None
    return LayerOverrides(head_dim=s.global_head_dim, num_key_value_heads=kv_heads)


def _kv_layer(s: ConfigKeys, types: list[str], index: int) -> int | None:
    """The last layers read the keys and values of the last layer of their own type that makes any."""
    makers = len(types) - s.num_kv_shared_layers
    if index < makers:
        return None
    earlier = [i for i in range(makers) if types[i] == types[index]]
    if not earlier:
        raise CheckpointError(f"num_kv_shared_layers={s.num_kv_shared_layers} leaves layer {index} no keys to read")
    return earlier[-1]
