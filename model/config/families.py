"""Maps a Hugging Face `config.json` to a `ModelConfig`, and refuses by name whatever the decoder doesn't implement."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pydantic

from ..base.errors import CheckpointError, brief, explain
from . import gemma, parts
from .config import LayerConfig, ModelConfig
from .parts import FULL, LINEAR, SLIDING
from .settings import ConfigKeys, text_settings, with_kept_rope_numbers

log = logging.getLogger("headrace")

_NO_BIAS = {"qkv_bias": False, "out_bias": False}


def _layers(s: ConfigKeys, slides: Callable[[int], Any], **attention: Any) -> list[LayerConfig]:
    """Attention and a dense MLP in each."""
    types = parts.layer_types(s, SLIDING, slides)
    return [LayerConfig(parts.attention(s, kind, **attention), s.need("intermediate_size")) for kind in types]


def _llama_layers(s: ConfigKeys, **attention: Any) -> list[LayerConfig]:
    return [replace(layer, mlp_bias=s.mlp_bias) for layer in _layers(s, lambda i: False, **attention)]


def _llama(s: ConfigKeys) -> ModelConfig:
    return parts.model(s, _llama_layers(s))


def _mistral(s: ConfigKeys) -> ModelConfig:
    return parts.model(s, _layers(s, lambda i: True, **_NO_BIAS))


def _mixtral(s: ConfigKeys) -> ModelConfig:
    experts = parts.experts(s, "intermediate_size")
    return parts.model(s, (LayerConfig(layer.mixer, 0, experts=experts) for layer in _mistral(s).layers))


def _phi3(s: ConfigKeys) -> ModelConfig:
    rope = s.rope_scaling or s.rope_parameters or {}
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its older names
        s = s.model_copy(update={"rope_scaling": rope | {"rope_type": "longrope"}})
    return parts.model(s, _layers(s, lambda i: True, partial_rope=True, **_NO_BIAS))


def _smollm3(s: ConfigKeys) -> ModelConfig:
    count = s.num_hidden_layers
    rotates = s.no_rope_layers or [(i + 1) % s.no_rope_layer_interval for i in range(count)]
    if len(rotates) < count:
        raise CheckpointError(f"no_rope_layers has {len(rotates)} entries for num_hidden_layers={count}")
    layers = []
    for index, kind in enumerate(parts.layer_types(s, SLIDING, lambda i: s.use_sliding_window and not rotates[i])):
        attention = parts.attention(s, kind)
        if not rotates[index]:
            attention = replace(attention, frequencies=(0.0,) * len(attention.frequencies), rope_scale=1.0)
        layers.append(LayerConfig(attention, s.need("intermediate_size"), s.mlp_bias))
    return parts.model(s, layers)


def _granite(s: ConfigKeys) -> ModelConfig:
    layers = _llama_layers(s, scale=s.attention_multiplier)
    layers = [replace(layer, branch_scale=s.residual_multiplier) for layer in layers]
    return parts.model(s, layers, embedding_scale=s.embedding_multiplier, logit_scale=1 / s.logits_scaling)


def _granitemoe(s: ConfigKeys) -> ModelConfig:
    dense = _granite(s)
    experts = parts.experts(s, "intermediate_size")
    return replace(dense, layers=tuple(replace(layer, mlp_width=0, experts=experts) for layer in dense.layers))


def _qwen_layers(s: ConfigKeys, **attention: Any) -> list[LayerConfig]:
    return _layers(s, lambda i: s.use_sliding_window and i >= s.max_window_layers, **attention)


def _qwen2(s: ConfigKeys) -> ModelConfig:
    return parts.model(s, _qwen_layers(s, qkv_bias=True, out_bias=False))


def _qwen3(s: ConfigKeys) -> ModelConfig:
    return parts.model(s, _qwen_layers(s, qk_norm=True))


def _qwen3_moe(s: ConfigKeys) -> ModelConfig:
    experts = parts.experts(s, "moe_intermediate_size", normalised=s.norm_topk_prob)
    layers = []
    for index, layer in enumerate(_layers(s, lambda i: s.use_sliding_window, qk_norm=True)):
        dense = index in (s.mlp_only_layers or ()) or (index + 1) % s.decoder_sparse_step
        layers.append(layer if dense else LayerConfig(layer.mixer, 0, experts=experts))
    return parts.model(s, layers)


def _hybrid(s: ConfigKeys, mlp_width: int, **mlp: Any) -> ModelConfig:
    mixers = {FULL: parts.attention(s, FULL, partial_rope=True, qk_norm=True, gated=True), LINEAR: parts.deltanet(s)}
    types = parts.layer_types(s, LINEAR, lambda i: (i + 1) % s.full_attention_interval)
    return parts.model(s, (LayerConfig(mixers[kind], mlp_width, **mlp) for kind in types), norm_offset=1.0)  # type: ignore[arg-type]


def _qwen3_5(s: ConfigKeys) -> ModelConfig:
    return _hybrid(s, s.need("intermediate_size"))


def _qwen3_5_moe(s: ConfigKeys) -> ModelConfig:
    experts = parts.experts(s, "moe_intermediate_size", shared_gate=True)
    return _hybrid(s, s.shared_expert_intermediate_size, experts=experts)


# Keys that would change the maths, with the values that the decoder implements.
_FIXED: dict[str, tuple[Any, ...]] = {
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
}
_SILU = {"hidden_act": ("silu", "swish")}
_GELU = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new")}

# Keys that change the maths in some families or engines, with the value that changes nothing. For the other families
# transformers passes over them, and so does the decoder, with a warning.
_PASSED_OVER = dict.fromkeys(
    ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), 1
) | dict.fromkeys(
    (
        *("attn_logit_softcapping", "final_logit_softcapping", "attention_multiplier", "query_pre_attn_scalar"),
        *("clip_qkv", "alibi", "scale_depth", "no_rope_layers", "attention_chunk_size", "use_logn_attn"),
    ),
    0,
)
_PASSED_OVER_IN_ROPE = {"attn_factor": 1, "extrapolation_factor": 1, "llama_4_scaling_beta": 0}


class _Family(NamedTuple):
    build: Callable[[ConfigKeys], ModelConfig]
    defaults: dict[str, Any]  # the values that transformers assumes for keys that a config leaves out
    heeded: tuple[str, ...] = ()  # the keys of `_PASSED_OVER` that it reads
    fixed: Mapping[str, tuple[Any, ...]] = _SILU  # beside `_FIXED`


def _defaults(positions: int, kv_heads: int | None = None, **more: Any) -> dict[str, Any]:
    return {"max_position_embeddings": positions, "num_key_value_heads": kv_heads, **more}


_EIGHT_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_GRANITE_KEYS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
_QWEN = _defaults(32768, 32, sliding_window=4096)
_QWEN_MOE = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5 = _defaults(32768, 4, head_dim=256, partial_rotary_factor=0.25)
_QWEN3_5_MOE = _QWEN_MOE | {"num_key_value_heads": 2, "num_experts": 256, "moe_intermediate_size": 512}
_GEMMA = _defaults(131072, 4, num_attention_heads=8, head_dim=256, tie_word_embeddings=True)
_GEMMA |= {"hidden_size": 2304, "intermediate_size": 9216}
_GEMMA3 = _GEMMA | {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096, "rope_theta": 1e6}
_GEMMA4 = _GEMMA | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512}
_GEMMA4_UNIFIED = _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262_144}
_GEMMA4_UNIFIED["hidden_size_per_layer_input"] = 0

# By `model_type`.
_FAMILIES = {
    "llama": _Family(_llama, _defaults(2048)),
    "mistral": _Family(_mistral, _defaults(131072, 8, sliding_window=4096)),
    "mixtral": _Family(_mixtral, _defaults(131072, 8, rope_theta=1e6, rms_norm_eps=1e-5, **_EIGHT_EXPERTS)),
    "phi3": _Family(_phi3, _defaults(4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)),
    "smollm3": _Family(_smollm3, _defaults(32768, 4, rope_theta=2e6, tie_word_embeddings=True), ("no_rope_layers",)),
    "granite": _Family(_granite, _defaults(2048), _GRANITE_KEYS),
    "granitemoe": _Family(_granitemoe, _defaults(2048, **_EIGHT_EXPERTS), _GRANITE_KEYS),
    "qwen2": _Family(_qwen2, _QWEN),
    "qwen3": _Family(_qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": _Family(_qwen3_moe, _QWEN | _QWEN_MOE),
    "qwen3_5": _Family(_qwen3_5, _QWEN3_5),
    "qwen3_5_moe": _Family(_qwen3_5_moe, _QWEN3_5 | _QWEN3_5_MOE),
    "gemma3": _Family(gemma.gemma3, _GEMMA3, ("final_logit_softcapping", "query_pre_attn_scalar"), _GELU),
    "gemma4": _Family(gemma.gemma4, _GEMMA4, ("final_logit_softcapping",), _GELU),
    "gemma4_unified": _Family(gemma.gemma4, _GEMMA4_UNIFIED, ("final_logit_softcapping",), _GELU),
}
_AROUND_LLAMA = "idefics3", "smolvlm"  # a vision tower before a language model
_FAMILIES |= dict.fromkeys(_AROUND_LLAMA, _FAMILIES["llama"])
_FAMILIES |= {f"{name}_text": family for name, family in _FAMILIES.items() if name.startswith(("qwen3_5", "gemma"))}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    name = raw.get("model_type")
    text = text_settings(raw)
    if not isinstance(name, str) or name not in _FAMILIES:
        raise CheckpointError(f"model_type {brief(name)} is not implemented; use one of {', '.join(_FAMILIES)}")
    if name in _AROUND_LLAMA and (inner := text.get("model_type")) not in (None, "llama"):
        raise CheckpointError(
            f"a text_config of model_type {brief(inner)} is not implemented for {name} (only llama is)"
        )
    family = _FAMILIES[name]
    _refuse_unimplemented(raw.get("architectures"), name, text, {**_FIXED, **family.fixed})
    passed_over = {key: neutral for key, neutral in _PASSED_OVER.items() if key not in family.heeded}
    _warn_of_passed_over(text, passed_over, "")
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(text.get(key), dict):
            _warn_of_passed_over(text[key], _PASSED_OVER_IN_ROPE, f"{key}.")
    text = {key: value for key, value in text.items() if key not in passed_over}
    if not text.get("dual_chunk_attention_config"):
        text["dual_chunk_attention_config"] = None
    try:
        config = family.build(ConfigKeys.read(family.defaults | with_kept_rope_numbers(text)))
    except pydantic.ValidationError as error:
        raise CheckpointError(explain(error)) from None
    multimodal = isinstance(raw.get("text_config"), dict)
    return dataclasses.replace(config, family=name.removesuffix("_text"), multimodal=multimodal)


def _refuse_unimplemented(
    architectures: object, family: str, text: Mapping[str, Any], fixed: Mapping[str, Any]
) -> None:
    bare = family.replace("_", "") + "model"  # the decoder with no head, as embedding models are saved
    for name in map(str, architectures if isinstance(architectures, list) else []):
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")) and name.replace("_", "").lower() != bare:
            raise CheckpointError(f"architecture {brief(name)} does not generate text; use a causal language model")
    for key, values in fixed.items():
        if text.get(key) not in (None, *values):
            raise CheckpointError(f"{key}={brief(text[key])} is not implemented (only {values[0]!r} is)")


def _warn_of_passed_over(settings: Mapping[str, Any], neutral: Mapping[str, Any], prefix: str) -> None:
    for key in neutral:
        if settings.get(key) not in (None, [], neutral[key]):
            log.warning(
                "config.json has %s=%s, which headrace ignores, as transformers does. Other engines may apply it",
                *(prefix + key, brief(settings[key])),
            )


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
