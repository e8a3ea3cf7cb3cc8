"""The parts of a `ModelConfig` that families read from their settings in the same way."""

from collections.abc import Callable, Iterable
from typing import Any

from ..base.errors import CheckpointError, brief
from . import rope
from .config import AttentionConfig, DeltaNetConfig, ExpertsConfig, LayerConfig, ModelConfig
from .settings import ConfigKeys

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


def model(s: ConfigKeys, layers: Iterable[LayerConfig], **traits: Any) -> ModelConfig:
    dual_chunks = s.dual_chunk_attention_config
    layers = tuple(layers)
    mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, AttentionConfig)]
    return ModelConfig(
        vocab_size=s.vocab_size,
        hidden_size=s.hidden_size,
        layers=layers,
        max_positions=_max_positions(s),
        norm_eps=s.rms_norm_eps,
        tied_head=s.tie_word_embeddings,
        dual_chunk_from=dual_chunks.same_up_to if dual_chunks else None,
        short_context=min((mixer.long_from for mixer in mixers if mixer.long_from), default=None),
        **traits,
    )


def _max_positions(s: ConfigKeys) -> int:
    """Qwen's recipe for YaRN adds the scaling and leaves `max_position_embeddings` alone."""
    given = s.rope_scaling or s.rope_parameters or {}
    if given.get("rope_type", given.get("type")) != "yarn":
        return s.max_position_embeddings
    yarn = _rope_settings(s)
    return max(s.max_position_embeddings, int(yarn.original_max_position_embeddings * yarn.need("factor")))


def layer_types(s: ConfigKeys, other: str, is_other: Callable[[int], Any]) -> list[str]:
    """Each is `FULL` or the `other`. `is_other` decides by a layer's index, if the config has no list."""
    count = s.num_hidden_layers
    types = s.layer_types or [other if is_other(i) else FULL for i in range(count)]
    if len(types) != count:
        raise CheckpointError(f"layer_types has {len(types)} entries for num_hidden_layers={count}")
    if unknown := set(types) - {FULL, other}:
        raise CheckpointError(f"layer type {brief(min(unknown))} is not implemented for this family")
    return list(types)


def attention(s: ConfigKeys, layer_type: str, partial_rope: bool = False, **traits: Any) -> AttentionConfig:
    kv_heads = s.num_key_value_heads or s.num_attention_heads
    head_dim = s.head_dim or s.hidden_size // s.num_attention_heads
    if s.num_attention_heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads={kv_heads} must divide num_attention_heads")
    settings = _rope_settings(s)
    if settings.partial_rotary_factor != 1 and not partial_rope and settings.rope_type != "proportional":
        raise CheckpointError("partial_rotary_factor is not implemented for this family")
    fields: dict[str, Any] = {"qkv_bias": s.attention_bias, "out_bias": s.attention_bias}
    fields |= rope.resolve(settings, head_dim, s.max_position_embeddings)._asdict()
    window = s.sliding_window if layer_type == SLIDING else None
    return AttentionConfig(s.num_attention_heads, kv_heads, head_dim, window=window, **fields | traits)


def _rope_settings(s: ConfigKeys) -> rope.RopeSettings:
    """Gathers RoPE's settings from the places where successive versions of transformers put them."""
    given = s.rope_scaling or s.rope_parameters or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise CheckpointError("rope_parameters that differ by layer type are not implemented for this family")
    settings = {
        "rope_type": given.get("type", "default"),
        "rope_theta": s.rope_theta,
        "partial_rotary_factor": s.partial_rotary_factor,
        "original_max_position_embeddings": s.max_position_embeddings,
    } | given
    if s.original_max_position_embeddings:
        settings["original_max_position_embeddings"] = s.original_max_position_embeddings
    return rope.RopeSettings(**settings)


def deltanet(s: ConfigKeys) -> DeltaNetConfig:
    if s.linear_num_value_heads % s.linear_num_key_heads:
        raise CheckpointError(f"linear_num_key_heads={s.linear_num_key_heads} must divide linear_num_value_heads")
    return DeltaNetConfig(
        key_heads=s.linear_num_key_heads,
        value_heads=s.linear_num_value_heads,
        key_dim=s.linear_key_head_dim,
        value_dim=s.linear_value_head_dim,
        conv_taps=s.linear_conv_kernel_dim,
    )


def experts(s: ConfigKeys, width_key: str, chosen_key: str = "num_experts_per_tok", **traits: Any) -> ExpertsConfig:
    count = s.num_local_experts or s.need("num_experts")
    chosen = s.need(chosen_key)
    if chosen > count:
        raise CheckpointError(f"{chosen_key}={chosen} is more than the {count} experts")
    return ExpertsConfig(count, chosen, s.need(width_key), **traits)
