"""The settings of one request. Each is a keyword, a flag, and a field of batch lines and HTTP bodies."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from ...checkpoints.pooling import PoolingType
from . import vllm_arguments
from .checked import Float, Int, Options, TokenId, as_list
from .outputs import RequestOutputKind
from .porting import Table

MAX_LOGPROBS = 20  # that every engine's programs find, unless `max_logprobs` is higher
MAX_BAD_WORDS = 1024
MAX_COMPLETIONS = 4096
MAX_STOPS = 64  # strings, and ids
MAX_STOP_LENGTH = 1024

LogprobsMode = Literal["raw_logprobs", "temperature_logprobs", "processed_logprobs"]
LOGPROBS_MODES = get_args(LogprobsMode)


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
        def _as_schema(cls, value: object) -> object:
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
    def _true_is_one(cls, value: object) -> object:
        return int(value) if isinstance(value, bool) else value

    _as_list = field_validator("stop", "stop_token_ids", "bad_words", mode="before")(as_list)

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
    ] = Field(default=None, description="Which tokens' states make the vector.")
    normalize: bool | None = Field(default=None, description="Scale the vector to length 1.")
    use_activation: bool | None = Field(default=None, description="vLLM's newer name for normalize.")
    dimensions: Int | None = Field(default=None, ge=1, description="Keep the vector's first so many numbers.")
    prompt_name: str | None = Field(default=None, description="One of the checkpoint's prompts. Empty is none.")
    truncate_prompt_tokens: TruncatedLength = Field(
        default=None, description="Keep only the text's first so many tokens. -1: all that fit."
    )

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
