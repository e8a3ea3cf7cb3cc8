"""The keys of the option `speculative_config`."""

import os
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from ...model.base.errors import brief
from .checked import Int, Options

MAX_DRAFTS = 15  # with the token before them, a CPU's block
MAX_LOOKUP = 32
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
    quantization: Literal["int4", "int8"] | None = None
    max_model_len: Int | None = Field(default=None, ge=2)
    draft_tensor_parallel_size: Int | None = Field(default=None, ge=1)
    draft_sample_method: Literal["probabilistic", "greedy"] | None = None
    draft_vocab_size: Int | None = Field(default=None, ge=64, multiple_of=64)

    @model_validator(mode="before")
    @classmethod
    def _with_method(cls, given: object) -> object:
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
