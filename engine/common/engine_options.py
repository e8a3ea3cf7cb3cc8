"""Every setting, defined once: the keywords of `LLM` and `SamplingParams`, and the flags of the same names."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
import pydantic
from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from ...checkpoints.pooling import PoolingType
from ...model.base.errors import brief
from . import vllm_arguments
from .checked import Float, Int, Options, TokenId
from .outputs import RequestOutputKind
from .porting import Table

log = logging.getLogger("headrace")

MAX_LOGPROBS = 20  # that every engine's programs find, unless `max_logprobs` is higher
MAX_BAD_WORDS = 1024
MAX_COMPLETIONS = 4096
MAX_STOPS = 64  # strings, and ids
MAX_STOP_LENGTH = 1024
MAX_DRAFTS = 15  # with the token before them, a CPU's block
MAX_LOOKUP = 32
MAX_LORA_RANK = 512
USUAL_LORA_RANK = 16
SIZES = "max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"  # these may be written as 8k or 1G

LogprobsMode = Literal["raw_logprobs", "temperature_logprobs", "processed_logprobs"]
LOGPROBS_MODES = get_args(LogprobsMode)
# vLLM's names for how a release is quantised, each with the layouts of its files.
RELEASES = {
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "auto-round": ("awq", "gptq"),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors", "fp8"),
    "fp8": ("fp8",),
    "modelopt": ("fp8",),
}


def _not_zero(value: int | None) -> int | None:
    if value == 0:
        raise ValueError("it must be a number of tokens, or -1 for as many as fit")
    return value


TruncatedLength = Annotated[Int | None, Field(ge=-1), pydantic.AfterValidator(_not_zero)]


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "json"')  # vLLM's name, and that of a deprecated pydantic method

    class StructuredOutputsParams(Options):
        """The form that an answer must have. Set one field."""

        ported: ClassVar[Table] = vllm_arguments.STRUCTURE

        json: dict[str, Any] | None = None  # type: ignore[assignment]  # a mapping, JSON text or a pydantic model
        regex: str | None = Field(default=None, description="A pattern that the whole answer matches.")
        choice: list[Annotated[str, Field(strict=True)]] | None = Field(
            default=None, min_length=1, fail_fast=True, description="One of these."
        )
        json_object: bool | None = Field(default=None, description="Any JSON object.")

        @field_validator("json", mode="before")
        @classmethod
        def _as_schema(cls, value: Any) -> Any:
            if isinstance(value, type) and issubclass(value, BaseModel):
                return value.model_json_schema()
            return pydantic.TypeAdapter(Any).validate_json(value) if isinstance(value, str) else value

        @model_validator(mode="after")
        def _one_field(self) -> Self:
            if sum(value is not None and value is not False for _, value in self) != 1:
                raise ValueError("structured output needs exactly one of json, regex, choice and json_object")
            return self


# Lists and mappings fail fast, since a report on each of a million bad items takes gigabytes.
class SamplingParams(Options):
    """How one request is sampled and when it ends. The names and their meanings are vLLM's."""

    ported: ClassVar[Table] = vllm_arguments.SAMPLING

    n: Int = Field(default=1, ge=1, le=MAX_COMPLETIONS, description="Independent samples for each prompt.")
    temperature: Float = Field(default=1.0, ge=0, le=2, description="0 is greedy. Other values under 0.01 act as 0.01.")
    top_k: Int = Field(default=0, ge=-1, description="Keep the k likeliest tokens. 0 and -1 keep all.")
    top_p: Float = Field(
        default=1.0, gt=0, le=1, description="Keep the likeliest tokens that together have this probability."
    )
    min_p: Float = Field(
        default=0.0, ge=0, le=1, description="Drop tokens under this share of the top token's probability."
    )
    presence_penalty: Float = Field(
        default=0.0, ge=-2, le=2, description="Taken from the logit of a token in the output."
    )
    frequency_penalty: Float = Field(
        default=0.0, ge=-2, le=2, description="Taken once for each time it is in the output."
    )
    repetition_penalty: Float = Field(
        default=1.0, ge=1e-6, le=1e6, description="Above 1, makes tokens of the prompt and the output less likely."
    )
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[Float, Field(ge=-1e9, le=1e9)]] | None = Field(
        default=None, fail_fast=True, description="Added to the logits, by token id."
    )
    allowed_token_ids: list[TokenId] | None = Field(
        default=None, min_length=1, fail_fast=True, description="Sample only these ids."
    )
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=MAX_STOP_LENGTH, strict=True)]] = Field(
        default=[], max_length=MAX_BAD_WORDS, fail_fast=True, description="Words whose tokens the output may not have."
    )
    truncate_prompt_tokens: TruncatedLength = Field(
        default=None, description="Keep only the prompt's last so many tokens. -1: all that leave room for one more."
    )
    seed: Int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Makes the draws repeatable. -1 is no seed."
    )
    max_tokens: Int | None = Field(
        default=None, ge=0, description="The most tokens to generate. Unset: the rest of the context."
    )
    min_tokens: Int = Field(default=0, ge=0, description="Tokens to generate before any stop applies.")
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH, strict=True)]] = Field(
        default=[], max_length=MAX_STOPS, fail_fast=True, description="Text that ends the output."
    )
    stop_token_ids: list[TokenId] = Field(
        default=[], max_length=MAX_STOPS, fail_fast=True, description="Ids that end it, beside the model's."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the model's end tokens.")
    include_stop_str_in_output: bool = Field(default=False, description="Keep the stop string or token in the text.")
    skip_special_tokens: bool = Field(default=True, description="Leave special tokens out of the text.")
    detokenize: bool = Field(default=True, description="Turn the output's ids into text.")
    logprobs: Int | None = Field(
        default=None,
        ge=-1,
        description="Report each token's logprob, and those of this many top tokens. -1 is all.",
    )
    prompt_logprobs: Int | None = Field(default=None, ge=-1, description="The same for each token of the prompt.")
    logprobs_mode: LogprobsMode = Field(
        default="raw_logprobs", description="From the model's logits, after temperature alone, or after everything."
    )
    structured_outputs: StructuredOutputsParams | None = Field(
        default=None,
        description='The form of the answer: {"json": SCHEMA}, {"regex": PATTERN} or {"choice": [TEXT, ...]}.',
    )
    thinking_token_budget: Int | None = Field(
        default=None, ge=0, description="End a model's thinking after so many tokens."
    )
    output_kind: RequestOutputKind = Field(default=RequestOutputKind.CUMULATIVE, exclude=True)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("structured_outputs" if name == "guided_decoding" else name, value)

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _true_is_one(cls, value: Any) -> Any:
        return int(value) if isinstance(value, bool) else value

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}")
        if self.n > 1 and self.temperature == 0:
            raise ValueError(f"n={self.n} with temperature=0 would give equal samples; raise the temperature")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        for name in ("min_tokens", "ignore_eos", "allowed_token_ids", "bad_words") if self.structured_outputs else ():
            if getattr(self, name):
                raise ValueError(f"{name} could leave structured_outputs no way to go on; set only one of them")
        if self.allowed_token_ids and self.thinking_token_budget is not None:
            raise ValueError("allowed_token_ids could ban the token that thinking_token_budget forces; set only one")
        return self


# The settings that flags, batch lines and HTTP bodies have. Those have their own ways to say how output comes.
SAMPLING_SETTINGS = tuple(name for name in SamplingParams.model_fields if name != "output_kind")


class PoolingParams(Options):
    """How `embed` makes a vector. What is unset follows the checkpoint."""

    ported: ClassVar[Table] = vllm_arguments.POOLING

    pooling_type: Annotated[
        PoolingType | None, BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
    ] = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for that
    dimensions: Int | None = Field(default=None, ge=1)  # keep the first so many
    prompt_name: str | None = None  # among the checkpoint's prompts. "" is none
    truncate_prompt_tokens: TruncatedLength = None  # keep the first so many tokens

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if {self.normalize, self.use_activation} == {False, True}:
            raise ValueError("normalize and use_activation say the same thing; give only one")
        return self


# The keys of generation_config.json that are settings here, with our names for them.
GENERATION_KEYS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
GENERATION_KEYS["max_new_tokens"] = "max_tokens"


def generation_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    return {ours: generation[key] for key, ours in GENERATION_KEYS.items() if generation.get(key) is not None}


class ChatOptions(Options):
    """How the commands and batch jobs make a conversation into a prompt."""

    system: str | None = Field(default=None, description="A system message, for a conversation that has none.")
    enable_thinking: bool | None = Field(
        default=None, description="Let a thinking model think. Unset: its template decides."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(default=None, description="Variables for the chat template.")


_KEYS_OF_METHODS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": (
        *("model", "revision", "quantization", "max_model_len", "draft_tensor_parallel_size", "draft_sample_method"),
    ),
    "mtp": ("draft_vocab_size", "draft_sample_method"),
}


class SpeculativeConfig(Options):
    """The keys of `speculative_config`, which docs/speculation.md describes. All but the last are vLLM's."""

    method: Literal["ngram", "draft_model", "mtp"]
    num_speculative_tokens: Int | None = Field(default=None, ge=1)
    num_speculative_tokens_per_batch_size: list[tuple[Int, Int, Int]] | None = Field(
        default=None, max_length=256, fail_fast=True
    )
    prompt_lookup_min: Int | None = Field(default=None, ge=1, le=MAX_LOOKUP)
    prompt_lookup_max: Int | None = Field(default=None, ge=1, le=MAX_LOOKUP)
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    quantization: Literal["int4"] | None = None
    max_model_len: Int | None = Field(default=None, ge=2)
    draft_tensor_parallel_size: Int | None = Field(default=None, ge=1)
    draft_sample_method: Literal["probabilistic", "greedy"] | None = None
    draft_vocab_size: Int | None = Field(default=None, ge=64, multiple_of=64)

    @model_validator(mode="before")
    @classmethod
    def _with_method(cls, given: Any) -> Any:
        """As in vLLM, a model alone means a draft model, and the model "ngram" that method."""
        if not isinstance(given, Mapping):
            return given
        settings = dict(given)
        model = settings.get("model")
        method = settings.get("method") or ("ngram" if model == "ngram" else "draft_model" if model else None)
        if method is None:
            raise ValueError("it needs a method: ngram, draft_model or mtp")
        settings["method"] = "mtp" if method == "qwen3_5_mtp" else method
        if settings["method"] not in list(_KEYS_OF_METHODS):
            raise ValueError(f"the method {brief(method)} is not implemented; use ngram, draft_model or mtp")
        if model == method == "ngram":
            del settings["model"]
        elif isinstance(model, os.PathLike):
            settings["model"] = os.path.abspath(model)
        return settings

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for method, keys in _KEYS_OF_METHODS.items():
            for key in keys:
                if getattr(self, key) is not None and key not in _KEYS_OF_METHODS[self.method]:
                    raise ValueError(f"{key} applies to the method {method}, not to {self.method}; leave it out")
        if self.method == "draft_model" and not self.model:
            raise ValueError("the method draft_model needs a model: a Hub name or a folder")
        shortest, longest = self.lookup_lengths
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min={shortest} is above prompt_lookup_max={longest}")
        ceiling = min(self.num_speculative_tokens or MAX_DRAFTS, MAX_DRAFTS)
        covered = 0
        for first, last, drafts in sorted(self.num_speculative_tokens_per_batch_size or ()):
            if not (covered < first <= last and 0 <= drafts <= ceiling):
                raise ValueError(
                    f"num_speculative_tokens_per_batch_size has {[first, last, drafts]}; each entry is [from, to, k], "
                    f"with 1 <= from <= to, k from 0 to {ceiling}, and no batch size in two entries"
                )
            covered = last
        return self

    @property
    def lookup_lengths(self) -> tuple[int, int]:
        """One that is given alone sets the other."""
        shortest = self.prompt_lookup_min
        longest = self.prompt_lookup_max
        return shortest or longest or 3, longest or shortest or 8


class EngineOptions(Options):
    """The keywords of `LLM`."""

    ported: ClassVar[Table] = vllm_arguments.ENGINE

    revision: str | None = Field(default=None, description="A Hub model's branch, tag or commit.")
    tokenizer: str | None = Field(default=None, description="A folder or Hub name to take the tokenizer from instead.")
    tokenizer_revision: str | None = Field(default=None, description="The same as revision, for the tokenizer.")
    download_dir: str | None = Field(default=None, description="For Hub models. Unset: the Hub's usual cache.")
    hf_token: str | bool | None = Field(
        default=None, exclude=True, repr=False, description="For the Hub. Unset: $HF_TOKEN, or the saved one."
    )
    hf_overrides: dict[str, Any] | None = Field(default=None, description="Keys to replace in config.json.")
    generation_config: Literal["auto", "vllm"] = Field(
        default="auto", description="vllm leaves out the checkpoint's sampling defaults."
    )
    override_generation_config: dict[str, Any] | None = Field(
        default=None, description="Sampling defaults to use in place of the checkpoint's."
    )
    chat_template: str | None = Field(
        default=None, min_length=1, description="A Jinja template, or a file with one, in place of the checkpoint's."
    )
    allow_special_tokens: bool = Field(
        default=False, description="Let users' and tools' messages, and a template's cells, spell out special tokens."
    )
    random_weights: bool = Field(
        default=False, description="Run the model's shape on random weights, to measure speed."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description="auto is bfloat16 on a GPU. A CPU computes in float32, on the weights as they come."
    )
    quantization: str | None = Field(
        default=None, description="int4 rounds the weights while loading. awq, gptq or fp8 only say what a release is."
    )
    group_size: Literal[128, 64, 32] | None = Field(
        default=None, description="Inputs that share an int4 scale. Unset: the largest that divides each matrix."
    )
    quantize_head: bool = Field(default=False, description="With int4, round the output head too.")
    keep_dense: list[Annotated[str, Field(min_length=1, strict=True)]] = Field(
        default=[], description="With int4, modules to leave as they are, such as down_proj or layers.0."
    )
    max_model_len: Int | None = Field(
        default=None,
        ge=2,
        description="The longest prompt plus output. Unset: the model's own, or the longest that fits.",
    )
    max_num_seqs: Int | None = Field(
        default=None,
        ge=1,
        le=65_536,
        description="The most sequences that run at once. Unset: 256 on a GPU, 64 on a CPU.",
    )
    max_num_batched_tokens: Int | None = Field(
        default=None, ge=1, le=2**24, description="The most tokens in one step. Unset: 8192 on a GPU, 512 on a CPU."
    )
    enable_chunked_prefill: bool = Field(default=True, description="Spread a long prompt over several steps.")
    enable_prefix_caching: bool | None = Field(default=True, description="Reuse the work on a prompt's shared start.")
    gpu_memory_utilization: Float | None = Field(
        default=None, gt=0, le=1, description="The share of a GPU's memory to use (0.9), or of a CPU's free memory."
    )
    kv_cache_memory_bytes: Int | None = Field(
        default=None,
        ge=1,
        description="The size of the KV pages and recurrent state together. Unset: from the free memory.",
    )
    tensor_parallel_size: Int | None = Field(default=None, ge=1, description="Split the model over this many devices.")
    seed: Int | None = Field(
        default=0, description="Seeds the requests that have no seed of their own. None: a fresh one."
    )
    max_logprobs: Int = Field(
        default=MAX_LOGPROBS, ge=-1, description="The most top tokens that a request may ask for. -1 is all."
    )
    logprobs_mode: LogprobsMode = Field(default="raw_logprobs", description="For requests that don't set their own.")
    enable_lora: bool | None = Field(default=None, description="Let requests name a LoRA adapter.")
    lora_modules: dict[Annotated[str, Field(min_length=1)], Annotated[str, Field(min_length=1)]] | None = Field(
        default=None, description="LoRA adapters by name, as NAME=FOLDER. It sets enable_lora."
    )
    max_loras: Int = Field(default=4, ge=1, le=256, description="The most adapters in one batch.")
    max_lora_rank: Int | None = Field(
        default=None,
        ge=1,
        le=MAX_LORA_RANK,
        description="Unset: 16, or the highest among lora_modules if that is more.",
    )
    max_cpu_loras: Int | None = Field(
        default=None, ge=1, description="Adapters that the host keeps once it has read them. Unset: twice max_loras."
    )
    kernels: Literal["auto", "native", "pallas", "xla"] = Field(
        default="auto",
        description="auto is native on a CPU and pallas on a GPU. Naming either makes a missing kernel an error.",
    )
    disabled_kernels: list[Literal["int4_matmul", "add_norm", "attention", "delta_step", "delta_scan", "experts"]] = (
        Field(
            default=[],
            description="Kernels to leave to XLA: int4_matmul, add_norm, attention, delta_step, delta_scan, experts.",
        )
    )
    tuning: str | None = Field(
        default=None,
        min_length=1,
        description="A tuning.json. Unset: the one that bench card left for this card, if any.",
    )
    num_threads: Int | None = Field(
        default=None, ge=1, le=256, description="For the native kernels. Unset: the cores that this process may use."
    )
    int8_head: bool | None = Field(
        default=None, description="Products read an 8-bit copy of the head. Unset: with int4, unless in float32."
    )
    int8_activations: bool | None = Field(
        default=None, description="Native int4 products round their inputs to 8 bits. Unset: yes, unless in float32."
    )
    speculative_config: SpeculativeConfig | None = Field(
        default=None,
        description='Check drafted tokens in each step: {"method": "ngram"}, {"method": "mtp"} or {"model": NAME}.',
    )

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_name(cls, value: Any) -> Any:
        """NumPy's, JAX's and torch's dtypes are welcome."""
        name = value
        with contextlib.suppress(TypeError, ValueError):
            if type(value).__module__ == "torch":
                name = str(value).removeprefix("torch.")
            elif value is not None and not isinstance(value, str):
                name = np.dtype(value).name
        if name in ("half", "float16"):
            log.warning("float16 is not implemented, so dtype is auto: bfloat16 on a GPU, and float32 on a CPU")
            return "auto"
        return "float32" if name == "float" else name

    @field_validator("quantization")
    @classmethod
    def _known_quantization(cls, name: str | None) -> str | None:
        if name is not None and name.lower() not in ("int4", *RELEASES):
            raise ValueError(f"use int4 to round the weights, or leave it unset for a release in {', '.join(RELEASES)}")
        return name and name.lower()

    @field_validator(*SIZES, mode="before")
    @classmethod
    def _size(cls, value: Any) -> Any:
        """As in vLLM, 8k is 8,000 and 8K is 8,192."""
        if isinstance(value, str) and (found := re.fullmatch(r"(\d{1,9})([kKmMgG])", value)):
            return int(found[1]) * (1024 if found[2].isupper() else 1000) ** (1 + "kmg".index(found[2].lower()))
        return value

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _auto_length(cls, value: Any) -> Any:
        return None if value in (-1, "auto") else value

    @field_validator("enable_chunked_prefill", mode="before")
    @classmethod
    def _unset_is_on(cls, value: Any) -> Any:
        return True if value is None else value

    @field_validator("override_generation_config")
    @classmethod
    def _sampling_defaults(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if others := (given or {}).keys() - GENERATION_KEYS.keys():
            raise ValueError(f"it can't set {min(others)}, only {', '.join(GENERATION_KEYS)}")
        SamplingParams(**generation_settings(given or {}))
        return given

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        """As flags give them, each is NAME=FOLDER, or JSON with a name and a path."""
        if isinstance(given, Mapping):
            return {name: cls._path(path) for name, path in given.items()}
        if not isinstance(given, list | tuple | str):
            return given
        modules: dict[str, str] = {}
        for entry in [given] if isinstance(given, str) else map(str, given):
            if entry.startswith("{"):
                fields = pydantic.TypeAdapter(dict[str, Any]).validate_json(entry)
                name, path = (str(fields.get(key) or "") for key in ("name", "path"))
            else:
                name, _, path = entry.partition("=")
            if not name or not path or name in modules:
                raise ValueError("each is NAME=FOLDER, with a name of its own")
            modules[name] = path
        return modules

    @field_validator("keep_dense", "disabled_kernels", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    @field_validator("tokenizer", "tuning", "download_dir", "chat_template", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return os.path.abspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("group_size", "quantize_head", "keep_dense"):
            if getattr(self, name) and self.quantization != "int4":
                raise ValueError(f"{name} applies to rounding weights; set quantization='int4' too")
        if self.lora_modules and self.enable_lora is False:
            raise ValueError("lora_modules needs enable_lora; leave that unset")
        return self
