"""The settings of an engine: the keywords of `LLM`, and the flags of the same names."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, field_validator, model_validator

from . import image_options, vllm_arguments
from .checked import Float, Int, Options, as_list
from .porting import Table
from .request_options import GENERATION_KEYS, MAX_LOGPROBS, LogprobsMode, SamplingParams, generation_settings
from .speculative_config import SpeculativeConfig

log = logging.getLogger("headrace")

MAX_LORA_RANK = 512
USUAL_LORA_RANK = 16
SIZES = "max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"  # these may be written as 8k or 1G

# vLLM's names for how a release is quantised, each with the layouts of its files.
RELEASES = {
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "auto-round": ("awq", "gptq"),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors", "fp8", "int8"),
    "fp8": ("fp8",),
    "modelopt": ("fp8",),
    "gguf": ("gguf",),
}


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
        default=None,
        description="int4 or int8 rounds the weights while loading. awq, gptq, fp8 or gguf only say what a release is.",
    )
    rounding: Literal["rotated", "scaled", "nearest"] | None = Field(
        default=None,
        description="The first two calibrate, and lose less. Unset: rotated on a CPU, and for int4 on a GPU scaled.",
    )
    group_size: Literal[128, 64, 32] | None = Field(
        default=None, description="Inputs that share a scale. Unset: the largest that divides each matrix."
    )
    quantize_head: bool = Field(default=False, description="With int4 or int8, round the output head too.")
    keep_dense: list[Annotated[str, Field(min_length=1, strict=True)]] = Field(
        default=[], description="With int4 or int8, modules to leave as they are, such as down_proj or layers.0."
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
    max_expert_lora_rank: Int | None = Field(
        default=None,
        ge=0,
        le=MAX_LORA_RANK,
        description="On a mixture's routed experts. Unset: what lora_modules need, or max_lora_rank if that fits.",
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
        default=None, ge=1, le=256, description="For the native kernels. Unset: one for each performance core."
    )
    int8_head: bool | None = Field(
        default=None,
        description="Products read an 8-bit copy of the head. Unset: with rounded weights, unless in float32.",
    )
    int8_activations: bool | None = Field(
        default=None,
        description="Native products with rounded weights round their inputs to 8 bits. Unset: yes, unless in float32.",
    )
    enable_drafts: bool | None = Field(
        default=None,
        description="Guess tokens with the model's draft head, or else by lookup. Unset: yes, with the CPU's kernels.",
    )
    speculative_config: SpeculativeConfig | None = Field(
        default=None,
        description='Choose how to draft: {"method": "ngram"}, {"method": "mtp"} or {"model": NAME}.',
    )
    language_model_only: bool | None = Field(default=None, description="Refuse images, and keep no memory for them.")
    limit_mm_per_prompt: dict[str, Any] | None = Field(
        default=None, description='The most images in a prompt, as in {"image": 4}. Unset: 999.'
    )
    mm_processor_kwargs: dict[str, Any] | None = Field(
        default=None,
        description='How images are resized, as in {"max_pixels": 1000000} or {"do_image_splitting": false}.',
    )
    media_io_kwargs: dict[str, Any] | None = Field(
        default=None, description='In place of white: {"image": {"rgba_background_color": [0, 0, 0]}}.'
    )
    allowed_local_media_path: str | None = Field(
        default=None, description="The folder whose images file: URLs may name."
    )
    allowed_media_domains: list[str] = Field(default=[], description="The hosts whose images URLs may name.")

    @property
    def most_images(self) -> int:
        return 0 if self.language_model_only else image_options.most_images(self.limit_mm_per_prompt)

    def wants_drafts(self, batch_invariant: bool) -> bool:
        """Unasked, drafts are used only where they change no bit of the output."""
        return batch_invariant if self.enable_drafts is None else self.enable_drafts

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_name(cls, value: Any) -> object:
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
        if name is not None and name.lower() not in ("int4", "int8", *RELEASES):
            raise ValueError(
                f"use int4 or int8 to round the weights, or leave it unset for a release in {', '.join(RELEASES)}"
            )
        return name and name.lower()

    @field_validator(*SIZES, mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        """As in vLLM, 8k is 8,000 and 8K is 8,192."""
        if isinstance(value, str) and (found := re.fullmatch(r"(\d{1,9})([kKmMgG])", value)):
            return int(found[1]) * (1024 if found[2].isupper() else 1000) ** (1 + "kmg".index(found[2].lower()))
        return value

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _auto_length(cls, value: object) -> object:
        return None if value in (-1, "auto") else value

    @field_validator("enable_chunked_prefill", mode="before")
    @classmethod
    def _unset_is_on(cls, value: object) -> object:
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
    def _by_name(cls, given: object) -> object:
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

    _as_list = field_validator("keep_dense", "disabled_kernels", "allowed_media_domains", mode="before")(as_list)

    @field_validator("allowed_media_domains")
    @classmethod
    def _hosts(cls, given: list[str]) -> list[str]:
        """Each may be several, with commas between."""
        hosts = [host.strip().lower() for text in given for host in text.split(",") if host.strip()]
        if not all(re.fullmatch(r"[\w.-]+|[\da-f]*(:[\da-f.]*){2,}", host) for host in hosts):
            raise ValueError("each is a host's exact name, such as images.example, with no scheme, port or wildcard")
        return hosts

    @field_validator("tokenizer", "tuning", "download_dir", "chat_template", "allowed_local_media_path", mode="before")
    @classmethod
    def _path(cls, value: object) -> object:
        return os.path.abspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("rounding", "group_size", "quantize_head", "keep_dense"):
            if getattr(self, name) and self.quantization not in ("int4", "int8"):
                raise ValueError(f"{name} applies to rounding weights; set quantization='int4' too")
        if self.lora_modules and self.enable_lora is False:
            raise ValueError("lora_modules needs enable_lora; leave that unset")
        if self.speculative_config and self.enable_drafts is False:
            raise ValueError("speculative_config needs enable_drafts; leave that unset")
        if (folder := self.allowed_local_media_path) and not os.path.isdir(os.path.expanduser(folder)):
            raise ValueError(f"allowed_local_media_path must be a folder, and there is none at {folder}")
        image_options.most_images(self.limit_mm_per_prompt)
        image_options.background_of(self.media_io_kwargs)
        return self
