"""The config.json that a GGUF file's keys and tensors amount to."""

from collections.abc import Callable
from typing import Any

from ...model.base.errors import CheckpointError, brief
from ...model.config.parts import FULL, LINEAR, SLIDING
from ...model.config.vision import USUAL_SECTIONS
from . import blocks
from .container import Container
from .keys import Keys

Json = dict[str, Any]

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_MOST_LAYERS = 1024
_STILL = 1e29  # a pair whose frequency is divided by more doesn't turn


class _Model:
    """One file's keys, with the settings that most families read alike."""

    def __init__(self, container: Container, architecture: str) -> None:
        self.container = container
        self.keys = keys = Keys(container.keys, f"{architecture}.")
        self.draft_layers = keys.get("nextn_predict_layers", int) or 0
        self.layers = keys.need("block_count", int) - self.draft_layers
        if not 0 < self.layers <= _MOST_LAYERS:
            raise keys.refusal("block_count")
        self.hidden = keys.need("embedding_length", int)
        self.context = keys.need("context_length", int)
        self.heads = self.same("attention.head_count") or 0
        if self.heads <= 0:
            raise keys.refusal("attention.head_count")
        self.head_dim = keys.get("attention.key_length", int) or self.hidden // self.heads
        keys.expect("attention.value_length", self.head_dim)
        keys.expect("attention.causal", True)
        keys.expect("pooling_type", 0, 3)  # none, or the last token
        keys.expect("vocab_size")  # the embedding has it

    def has(self, tensor: str) -> bool:
        return tensor in self.container.tensors

    def same(self, key: str) -> int | None:
        """In every layer that has one."""
        values = set(self.keys.by_layer(key, self.layers) or ()) - {0}
        if len(values) > 1:
            raise self.keys.refusal(key)
        return values.pop() if values else None

    def factors(self, tensor: str) -> list[float]:
        stored = self.container.tensors.get(tensor)
        if stored is None or stored.type not in blocks.FLOATS or stored.shape[0] > 4096 or len(stored.shape) > 1:
            raise CheckpointError(f"its tensor {tensor} is missing or misshapen; download it again")
        return blocks.as_floats(self.container.read(stored), stored.type).astype(float).ravel().tolist()

    def sizes(self, model_type: str, name: str) -> Json:
        if not self.has("token_embd.weight"):
            raise CheckpointError("it lacks the tensor token_embd.weight; give the file that has the whole model")
        return {
            "model_type": model_type,
            "architectures": [f"{name}ForCausalLM"],
            "vocab_size": self.container.tensors["token_embd.weight"].shape[0],
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.keys.need("attention.layer_norm_rms_epsilon", float),
            "tie_word_embeddings": not self.has("output.weight"),
            "attention_bias": self.has("blk.0.attn_output.bias"),
        }

    def usual(self, model_type: str, name: str) -> Json:
        return self.sizes(model_type, name) | {
            "head_dim": self.head_dim,
            "num_key_value_heads": self.same("attention.head_count_kv") or self.heads,
            "intermediate_size": self.same("feed_forward_length"),
            "rope_parameters": self.rope(),
        }

    def experts(self, count_key: str, width_key: str | None = None) -> Json:
        keys = self.keys
        keys.expect("expert_gating_func", 1)  # softmax
        keys.expect("expert_weights_norm", True)
        keys.expect("expert_weights_scale", 1, 0)
        found: Json = {count_key: keys.need("expert_count", int)}
        found["num_experts_per_tok"] = keys.need("expert_used_count", int)
        return found | ({width_key: self.same("expert_feed_forward_length")} if width_key else {})

    def rope(self) -> Json:
        keys = self.keys
        rope: Json = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float) or 10_000.0}
        if (dims := keys.get("rope.dimension_count", int) or self.head_dim) != self.head_dim:
            rope["partial_rotary_factor"] = (
                dims + 0.01 * (dims / self.head_dim * self.head_dim < dims)
            ) / self.head_dim
        kind = keys.get("rope.scaling.type", str)
        factor = keys.get("rope.scaling.factor", float) or keys.get("rope.scale_linear", float)
        original = keys.get("rope.scaling.original_context_length", int) or self.context
        if self.has("rope_factors_long.weight") and kind in (None, "longrope"):
            long, short = (self.factors(f"rope_factors_{each}.weight") for each in ("long", "short"))
            return rope | _divided(long, short, original, keys.get("rope.scaling.attn_factor", float) or 1.0)
        if self.has("rope_freqs.weight") and kind in (None, "none") and not factor:  # Llama 3's scaling
            divisors = self.factors("rope_freqs.weight")
            return rope | _divided(divisors, divisors, self.context, 1.0)
        if kind not in (None, "none", "linear", "yarn") or any(map(self.has, ROPE_TENSORS)):
            raise keys.refusal("rope.scaling.type")
        if kind == "yarn":
            return (
                rope
                | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
                | self._yarn()
            )
        return rope | ({"rope_type": "linear", "factor": factor} if factor and kind != "none" else {})

    def _yarn(self) -> Json:
        self.keys.expect("rope.scaling.yarn_ext_factor", 1)
        self.keys.expect("rope.scaling.finetuned")
        names = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        found: Json = {ours: self.keys.get(f"rope.scaling.yarn_{key}", float) for ours, key in names.items()}
        found["truncate"] = self.keys.get("rope.scaling.yarn_truncate", bool)
        return {key: value for key, value in found.items() if value is not None}


def _divided(long: list[float], short: list[float], original: int, scale: float) -> Json:
    """LongRoPE is the one kind of scaling that states a divisor for each frequency."""
    return {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "original_max_position_embeddings": original,
        "attention_factor": scale,
    }


def _llama(m: _Model) -> Json:
    if m.keys.get("expert_count", int):
        return m.usual("mixtral", "Mixtral") | m.experts("num_local_experts") | {"sliding_window": None}
    m.keys.expect("expert_used_count", 0)
    return m.usual("llama", "Llama") | {"mlp_bias": m.has("blk.0.ffn_down.bias")}


def _smollm3(m: _Model) -> Json:
    rotates = m.keys.by_layer("attention.rope_pattern", m.layers)
    return m.usual("smollm3", "SmolLM3") | {"pad_token_id": None} | ({"no_rope_layers": rotates} if rotates else {})


def _granite_scales(m: _Model) -> Json:
    m.keys.expect("rope.scaling.finetuned", True)  # without it, there is no RoPE
    return {
        "embedding_multiplier": m.keys.get("embedding_scale", float) or 1.0,
        "attention_multiplier": m.keys.get("attention.scale", float) or m.head_dim**-0.5,
        "residual_multiplier": m.keys.get("residual_scale", float) or 1.0,
        "logits_scaling": m.keys.get("logit_scale", float) or 1.0,
    }


def _granite(m: _Model) -> Json:
    return m.usual("granite", "Granite") | _granite_scales(m) | {"mlp_bias": m.has("blk.0.ffn_down.bias")}


def _granitemoe(m: _Model) -> Json:
    return m.usual("granitemoe", "GraniteMoe") | _granite_scales(m) | m.experts("num_local_experts")


def _phi3(m: _Model) -> Json:
    settings: Json = m.usual("phi3", "Phi3") | {"sliding_window": m.keys.get("attention.sliding_window", int) or None}
    original = settings["rope_parameters"].get("original_max_position_embeddings", m.context)
    return settings | {"original_max_position_embeddings": original, "pad_token_id": None}


def _qwen3moe(m: _Model) -> Json:
    experts = m.experts("num_experts", "moe_intermediate_size")
    return m.usual("qwen3_moe", "Qwen3Moe") | experts | {"norm_topk_prob": True}


def _hybrid(m: _Model, model_type: str, name: str) -> Json:
    keys = m.keys
    for key in ("attention.recurrent_layers", "full_attention_interval"):  # the tensors say which layers are which
        keys.expect(key)
    value_heads = keys.need("ssm.time_step_rank", int)
    settings: Json = m.usual(model_type, name) | {
        "layer_types": [LINEAR if m.has(f"blk.{index}.ssm_out.weight") else FULL for index in range(m.layers)],
        "linear_conv_kernel_dim": keys.need("ssm.conv_kernel", int),
        "linear_key_head_dim": keys.need("ssm.state_size", int),
        "linear_num_key_heads": keys.need("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.need("ssm.inner_size", int) // max(value_heads, 1),
        "mtp_num_hidden_layers": m.draft_layers,
    }
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if (sections := keys.get("rope.dimension_sections", list[int])) and tuple(sections[:3]) != USUAL_SECTIONS:
        settings["rope_parameters"]["mrope_section"] = sections[:3]
    return settings


def _qwen35moe(m: _Model) -> Json:
    shared = {"shared_expert_intermediate_size": m.same("expert_shared_feed_forward_length")}
    return _hybrid(m, "qwen3_5_moe_text", "Qwen3_5Moe") | m.experts("num_experts", "moe_intermediate_size") | shared


def _gemma(m: _Model, usual_period: int) -> Json:
    window = m.keys.get("attention.sliding_window", int)
    pattern = m.keys.by_layer("attention.sliding_window_pattern", m.layers) or [usual_period] * m.layers
    if max(pattern) > 1:  # a period, and not a flag for each layer
        pattern = [(index + 1) % max(pattern) for index in range(m.layers)]
    return {
        "sliding_window": window or m.context,
        "layer_types": [SLIDING if window and slides else FULL for slides in pattern],
        "final_logit_softcapping": m.keys.get("final_logit_softcapping", float) or None,
    }


def _sliding_rope(m: _Model) -> Json:
    return {"rope_type": "default", "rope_theta": m.keys.get("rope.freq_base_swa", float) or 10_000.0}


def _gemma3(m: _Model) -> Json:
    """No key has the scale of the scores. Only the 27B, which has 62 layers, departs from the size of a head."""
    settings: Json = m.usual("gemma3_text", "Gemma3") | _gemma(m, usual_period=6)
    settings["rope_parameters"] = {FULL: settings["rope_parameters"], SLIDING: _sliding_rope(m)}
    return settings | {
        "query_pre_attn_scalar": m.hidden // settings["num_attention_heads"] if m.layers == 62 else m.head_dim
    }


def _gemma4(m: _Model) -> Json:
    keys = m.keys
    settings = m.sizes("gemma4_text", "Gemma4") | _gemma(m, usual_period=6)
    types = settings["layer_types"]
    sliding_dim = keys.get("attention.key_length_swa", int) or m.head_dim
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, sliding_dim)
    keys.expect("rope.dimension_count", m.head_dim)
    kv_heads = dict(zip(types, keys.by_layer("attention.head_count_kv", m.layers) or [m.heads] * m.layers, strict=True))
    widths = keys.by_layer("feed_forward_length", m.layers) or [0]
    divisors = m.factors("rope_freqs.weight")
    turning = sum(divisor < _STILL for divisor in divisors)
    if divisors[:turning] != [1] * turning:
        raise CheckpointError("its tensor rope_freqs.weight slows some frequencies, which is not implemented")
    first_full = f"blk.{types.index(FULL) if FULL in types else 0}"
    has_values = m.has(f"{first_full}.attn_v.weight") or m.has(f"{first_full}.attn_qkv.weight")
    full_rope = {"rope_type": "proportional", "rope_theta": keys.need("rope.freq_base", float)}
    settings |= {
        "head_dim": sliding_dim,
        "global_head_dim": m.head_dim,
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads.get(FULL)),
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": FULL in types and not has_values,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int) or 0,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int) or 0,
        "vocab_size_per_layer_input": settings["vocab_size"],
        "rope_parameters": {
            FULL: full_rope | {"partial_rotary_factor": turning / len(divisors)},
            SLIDING: _sliding_rope(m),
        },
    }
    if not keys.get("expert_count", int):
        keys.expect("expert_used_count")
        keys.expect("expert_feed_forward_length")
        return settings
    experts = m.experts("num_experts", "moe_intermediate_size")
    return settings | {"enable_moe_block": True, "top_k_experts": experts.pop("num_experts_per_tok")} | experts


_ARCHITECTURES: dict[str, Callable[[_Model], Json]] = {
    "qwen35": lambda m: _hybrid(m, "qwen3_5_text", "Qwen3_5"),
    "qwen35moe": _qwen35moe,
    "qwen3": lambda m: m.usual("qwen3", "Qwen3"),
    "qwen3moe": _qwen3moe,
    "qwen2": lambda m: m.usual("qwen2", "Qwen2"),
    "llama": _llama,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granitemoe,
    "phi3": _phi3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}


def architecture_of(container: Container) -> str:
    name = Keys(container.keys, "general.").need("architecture", str)
    if name not in _ARCHITECTURES:
        raise CheckpointError(f"the architecture {brief(name)} is not implemented; use {', '.join(_ARCHITECTURES)}")
    return name


def settings_of(container: Container) -> Json:
    """A key of the architecture's that nothing reads may change the maths, and is refused."""
    architecture = architecture_of(container)
    Keys(container.keys, "prism.").refuse_the_rest()  # such files hold rotated weights
    model = _Model(container, architecture)
    settings = _ARCHITECTURES[architecture](model)
    model.keys.refuse_the_rest()
    return settings
