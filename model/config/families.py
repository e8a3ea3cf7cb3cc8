"""Maps a Hugging Face `config.json` to a `ModelConfig`, and refuses by name whatever the decoder doesn't implement."""

from collections.abc import Mapping
from typing import Any

import pydantic
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from ..errors import CheckpointError, brief, explain
from . import rope
from .config import AttentionConfig, DeltaNetConfig, Mixer, ModelConfig

# By `model_type`: the values that transformers assumes for keys that a config leaves out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_QWEN3_5 = _QWEN | {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
}

# Keys that would change the maths, with the one value that the decoder implements.
_FIXED = {"hidden_act": "silu", "attn_output_gate": True, "rope_interleaved": False, "is_causal": True}

_MAX_LAYERS = 1024


class _Settings(BaseModel, allow_inf_nan=False):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=_MAX_LAYERS)
    num_attention_heads: PositiveInt
    max_position_embeddings: int = Field(gt=1, lt=2**31)
    num_key_value_heads: PositiveInt | None = None
    head_dim: int | None = Field(default=None, gt=0, le=4096)
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(default=4, gt=1)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32


def text_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's part of a config. As in transformers, the outer `tie_word_embeddings` wins."""
    inner = raw.get("text_config")
    if not isinstance(inner, dict):
        return dict(raw)
    return inner | {key: raw[key] for key in ("tie_word_embeddings", "quantization_config") if key in raw}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    family, text = raw.get("model_type"), text_settings(raw)
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise CheckpointError(f"model_type {brief(family)} is not implemented; use one of {', '.join(_DEFAULTS)}")
    _refuse_unimplemented(raw.get("architectures"), text)
    try:
        return _build(family.removesuffix("_text"), _Settings(**_DEFAULTS[family] | text))
    except pydantic.ValidationError as error:
        raise CheckpointError(explain(error)) from None


def _refuse_unimplemented(architectures: object, text: Mapping[str, Any]) -> None:
    for name in architectures if isinstance(architectures, list) else []:
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise CheckpointError(f"architecture {brief(name)} does not generate text; use a causal language model")
    for key, value in _FIXED.items():
        if text.get(key) not in (None, value):
            raise CheckpointError(f"{key}={brief(text[key])} is not implemented (only {value!r} is)")


def _build(family: str, s: _Settings) -> ModelConfig:
    hybrid = family == "qwen3_5"
    kv_heads = s.num_key_value_heads or s.num_attention_heads
    head_dim = s.head_dim or s.hidden_size // s.num_attention_heads
    if s.num_attention_heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads={kv_heads} must divide num_attention_heads")
    if hybrid and s.linear_num_value_heads % s.linear_num_key_heads:
        raise CheckpointError(f"linear_num_key_heads={s.linear_num_key_heads} must divide linear_num_value_heads")

    rope_settings = _rope_settings(s)
    if not hybrid and rope_settings.partial_rotary_factor != 1:
        raise CheckpointError(f"partial_rotary_factor is not implemented for {family}")
    frequencies, rope_scale = rope.frequencies(rope_settings, head_dim)
    max_positions = s.max_position_embeddings
    if rope_settings.rope_type == "yarn":  # Qwen's recipe adds the scaling and leaves max_position_embeddings alone
        stretched = rope_settings.original_max_position_embeddings * rope_settings.need("factor")
        max_positions = max(max_positions, int(stretched))

    layer_types = _layer_types(family, s)
    mixers: tuple[Mixer, ...] = tuple("deltanet" if t == "linear_attention" else "attention" for t in layer_types)
    bias = s.attention_bias and family not in ("mistral", "qwen2")
    deltanet = DeltaNetConfig(
        key_heads=s.linear_num_key_heads,
        value_heads=s.linear_num_value_heads,
        key_dim=s.linear_key_head_dim,
        value_dim=s.linear_value_head_dim,
        conv_taps=s.linear_conv_kernel_dim,
    )
    return ModelConfig(
        vocab_size=s.vocab_size,
        hidden_size=s.hidden_size,
        mlp_width=s.intermediate_size,
        mixers=mixers,
        attention=AttentionConfig(
            heads=s.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            frequencies=frequencies,
            rope_scale=rope_scale,
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            qk_norm=family in ("qwen3", "qwen3_5"),
            gated=hybrid,
        ),
        deltanet=deltanet if "deltanet" in mixers else None,
        max_positions=max_positions,
        norm_eps=s.rms_norm_eps,
        norm_offset=1.0 if hybrid else 0.0,
        mlp_bias=s.mlp_bias and family == "llama",
        tied_head=s.tie_word_embeddings,
        sliding_window=s.sliding_window if family == "mistral" or "sliding_attention" in layer_types else None,
    )


def _rope_settings(s: _Settings) -> rope.RopeSettings:
    """Gathers RoPE's settings from the places where successive versions of transformers put them."""
    given = s.rope_scaling or s.rope_parameters or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise CheckpointError("rope_parameters that differ by layer type are not implemented")
    settings = {
        "rope_type": given.get("type", "default"),
        "rope_theta": s.rope_theta,
        "partial_rotary_factor": s.partial_rotary_factor,
        "original_max_position_embeddings": s.max_position_embeddings,
    } | given
    if s.original_max_position_embeddings:
        settings["original_max_position_embeddings"] = s.original_max_position_embeddings
    return rope.RopeSettings(**settings)


def _layer_types(family: str, s: _Settings) -> list[str]:
    layers = range(s.num_hidden_layers)
    if family == "qwen3_5":
        other = "linear_attention"
        implied = [other if (i + 1) % s.full_attention_interval else "full_attention" for i in layers]
    else:
        other = "sliding_attention"
        implied = [other if s.use_sliding_window and i >= s.max_window_layers else "full_attention" for i in layers]
    types = s.layer_types or implied
    if len(types) != len(layers):
        raise CheckpointError(f"layer_types has {len(types)} entries for num_hidden_layers={len(layers)}")
    if unknown := set(types) - {"full_attention", other}:
        raise CheckpointError(f"layer type {brief(min(unknown))} is not implemented for {family}")
    return types


# The shape of the reference model, so that it can be run on random weights with no download.
REFERENCE_MODEL = "Qwen/Qwen3.5-4B"
REFERENCE_SETTINGS = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}
