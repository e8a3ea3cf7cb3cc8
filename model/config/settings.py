"""The keys of a Hugging Face `config.json` that any family reads, with their types and their usual defaults."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, ValidationError

from ..base.errors import CheckpointError, problems

ROPE_NUMBERS = "rope_theta", "partial_rotary_factor"  # beside `rope_scaling`, or inside `rope_parameters`
_MAX_LAYERS = 1024
_MAX_EXPERTS = 1024


class _DualChunks(BaseModel):
    chunk_size: PositiveInt
    local_size: NonNegativeInt = 0
    original_max_position_embeddings: NonNegativeInt = 0  # beyond it, scores are scaled
    sparse_attention_enabled: bool = False
    sparse_attention_threshold: PositiveInt = 32_768

    @property
    def same_up_to(self) -> int:
        """Within its first chunk it is ordinary attention."""
        sparse_from = self.sparse_attention_threshold if self.sparse_attention_enabled else 0
        chunk = max(self.chunk_size - self.local_size, 1)
        return min(filter(None, (chunk, self.original_max_position_embeddings, sparse_from)))


class LayerOverrides(BaseModel, extra="forbid"):
    head_dim: int | None = Field(default=None, gt=0, le=4096)
    num_key_value_heads: PositiveInt | None = None


class ConfigKeys(BaseModel, allow_inf_nan=False):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=_MAX_LAYERS)
    num_attention_heads: PositiveInt
    max_position_embeddings: int = Field(gt=1, lt=2**31)
    intermediate_size: PositiveInt | None = None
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
    dual_chunk_attention_config: _DualChunks | None = None
    # Qwen3.5
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(default=4, gt=1)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    # Experts
    num_experts: int | None = Field(default=None, ge=0, le=_MAX_EXPERTS)
    num_local_experts: int | None = Field(default=None, ge=0, le=_MAX_EXPERTS)
    num_experts_per_tok: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    # Granite
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    # SmolLM3
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: PositiveInt = 4
    # Gemma
    query_pre_attn_scalar: PositiveFloat = 256
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: PositiveInt = 6
    rope_local_base_freq: PositiveFloat = 10_000.0
    global_head_dim: int = Field(default=512, gt=0, le=4096)
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, LayerOverrides] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: NonNegativeInt = 262_144

    _faults: dict[str, str] = PrivateAttr(default_factory=dict)  # by key

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """A bad value is refused only when a family asks for it, since releases carry other families' keys."""
        try:
            return cls(**given)
        except ValidationError as error:
            keys = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
            faults = dict(zip(keys, problems(error), strict=True))
        for key in (key for key in faults if cls.model_fields[key].is_required()):
            raise CheckpointError(faults[key])
        settings = cls(**{key: value for key, value in given.items() if key not in faults})
        settings._faults = faults
        for key in faults:
            del vars(settings)[key]
        return settings

    if not TYPE_CHECKING:  # where it would hide misspelt names

        def __getattr__(self, name: str) -> object:
            if name in type(self).model_fields:
                raise CheckpointError(self._faults[name])
            return super().__getattr__(name)

    def need(self, name: str) -> Any:
        if not (value := getattr(self, name)):
            raise CheckpointError(f"{name} is required")
        return value


def text_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's part of a config. As in transformers, the outer `tie_word_embeddings` wins."""
    inner = raw.get("text_config")
    if not isinstance(inner, dict):
        return dict(raw)
    return inner | {key: raw[key] for key in ("tie_word_embeddings", "quantization_config") if key in raw}


def with_kept_rope_numbers(text: dict[str, Any]) -> dict[str, Any]:
    """Model cards say to add `rope_scaling` by hand. It replaces `rope_parameters`, where newer configs keep these."""
    given = text.get("rope_parameters")
    if not text.get("rope_scaling") or not isinstance(given, dict):
        return text
    return text | {key: given[key] for key in ROPE_NUMBERS if key in given and text.get(key) is None}
