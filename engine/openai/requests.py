"""Reads OpenAI's request bodies, for chat completions and completions."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import pydantic
from pydantic import BaseModel, Field, StrictBool, model_validator

from ...checkpoints.adapters import Adapter
from ...model.base.errors import OptionError, RequestError, brief, explain
from ..common.checked import suggest
from ..common.request_options import (
    MAX_COMPLETIONS,
    SAMPLING_SETTINGS,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
)
from ..core import embedding
from ..core.opened import OpenedModel
from ..core.preparer import Extras, Prepared, Preparer
from ..core.prompts import CHAT_KEYS, Prompt
from ..text.conversation import is_empty
from .call_grammar import reply_rules
from .calls import OPEN
from .fitting import fitted
from .tools import ToolUse, offered

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"

# Settings of OpenAI's and vLLM's that aren't implemented, each with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "spaces_between_special_tokens": (True,),
} | dict.fromkeys(
    (
        *("functions", "function_call", "suffix", "web_search_options"),
        *("logprob_token_ids", "chat_template", "logits_processors"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "typical_p", "num_beams", "do_sample"),
    ),
    (),
)
# Fields that change nothing in a reply.
LABELS = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "client_metadata"),
    "prediction",  # a guess at the reply, which may only speed it up
)
# Settings that a body has and a plain batch line doesn't, since there such names are a user's own data.
_BODY_UNIMPLEMENTED = {"priority": (0,), "return_tokens_as_token_ids": (False,), "documents": ()}
_BODY_ONLY = ("request_id", "include_reasoning", "cache_salt", *_BODY_UNIMPLEMENTED)
# Empty, these are the same as absent. An empty list of stops is not: it overrides a job's own.
_ABSENT_IF_EMPTY = frozenset(
    (*UNIMPLEMENTED, *_BODY_ONLY, *CHAT_KEYS, "response_format", "structured_outputs", "bad_words")
)
_ALIASES = ("max_completion_tokens", "max_new_tokens", "top_logprobs", "response_format")
TOOL_KEYS = ("tool_choice", "parallel_tool_calls")
SETTING_KEYS = frozenset((*SAMPLING_SETTINGS, *_ALIASES, "return_token_ids", *UNIMPLEMENTED))
_CHAT_BODY_KEYS = frozenset(("messages", *CHAT_KEYS, *TOOL_KEYS, *LABELS, *_BODY_ONLY, *SETTING_KEYS))
_COMPLETION_BODY_KEYS = frozenset(("prompt", "add_special_tokens", *LABELS, *_BODY_ONLY, *SETTING_KEYS))
_COMPLETION_TOKENS = 16  # OpenAI's default there


# Each of these models checks some fields of a body, and passes over the rest.


class _ChatBody(BaseModel):
    messages: Any  # the chat template checks them


class _CompletionBody(BaseModel):
    prompt: Any  # the preparer checks it
    echo: StrictBool = False


class _Reply(BaseModel):
    return_token_ids: StrictBool = False


class _Extras(BaseModel):
    request_id: str | None = Field(default=None, max_length=256)
    include_reasoning: StrictBool = True
    cache_salt: str | None = None


class _StreamOptions(BaseModel, extra="allow"):
    include_usage: StrictBool | None = None
    continuous_usage_stats: StrictBool | None = None
    include_obfuscation: StrictBool | None = None  # padding, which changes no reply

    @model_validator(mode="after")
    def _asks_for_nothing_else(self) -> Self:
        if any((self.model_extra or {}).values()):
            raise ValueError("only include_usage and continuous_usage_stats are implemented")
        return self


class _Streaming(BaseModel):
    stream: StrictBool = False
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _options_need_a_stream(self) -> Self:
        if self.stream_options and self.stream_options.model_fields_set and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self


_Model = TypeVar("_Model", bound=BaseModel)


def checked(model: type[_Model], fields: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        raise RequestError(explain(error)) from None


def with_response_format(settings: Mapping[str, Any], response_format: Any) -> dict[str, Any]:
    """`settings`, with the `structured_outputs` that a `response_format` stands for."""
    if settings.get("structured_outputs") is not None:
        raise OptionError("response_format and structured_outputs say the same thing; give only one")
    match response_format:
        case {"type": "text"}:
            form = None
        case {"type": "json_object"}:
            form = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            form = {"json": schema}
        case _:
            raise OptionError(
                f"response_format={brief(response_format)} is not implemented; its type must be text, json_object, or "
                'json_schema with "json_schema": {"schema": ...}'
            )
    return {**settings, "structured_outputs": form}


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    def absent(key: str, value: Any) -> bool:
        return value is None or (key in _ABSENT_IF_EMPTY and is_empty(value)) or (key == "stop" and value == "")

    return {key: value for key, value in fields.items() if not absent(key, value)}


def refuse_unimplemented(fields: Mapping[str, Any], neutral: Mapping[str, tuple[Any, ...]]) -> None:
    for key, value in fields.items():
        if key in neutral and value not in neutral[key]:
            raise OptionError(f"{key}={brief(value)} is not implemented; leave it out")


def sampling_params(fields: Mapping[str, Any], defaults: SamplingParams) -> SamplingParams:
    """Reads the `SETTING_KEYS` among the fields."""
    given = {key: value for key, value in _given(fields).items() if key in SETTING_KEYS}
    refuse_unimplemented(given, UNIMPLEMENTED)
    settings = {key: value for key, value in given.items() if key in SAMPLING_SETTINGS}
    for key in ("max_new_tokens", "max_completion_tokens"):
        if key in given:
            settings["max_tokens"] = given[key]
    if settings.get("top_p") == 0 and settings["top_p"] is not False:  # OpenAI's way to keep only the likeliest token
        settings["top_p"] = sys.float_info.min
    if given.get("top_logprobs") and given.get("logprobs") is not True:
        raise OptionError("top_logprobs needs logprobs to be true")
    if isinstance(given.get("logprobs"), bool):
        settings["logprobs"] = given.get("top_logprobs", 0) if given["logprobs"] else None
    if "response_format" in given:
        settings = with_response_format(settings, given["response_format"])
    return defaults.clone(**settings) if settings else defaults


@dataclasses.dataclass(frozen=True)
class ApiRequest:
    """One request's body, read."""

    url: str
    prompts: list[Prompt]
    params: SamplingParams
    token_ids: bool  # the response lists them
    tools: ToolUse | None = None
    echo: bool = False
    stream: bool = False
    stream_usage: bool = False  # in a last chunk
    running_usage: bool = False  # in every chunk
    request_id: str | None = None
    include_reasoning: bool = True
    cache_salt: str | None = None  # only requests with the same one share prefixes
    content_form: StructuredOutputsParams | None = None  # beside tools, the response format
    pooling: PoolingParams | None = None  # of a request for embeddings
    base64: bool = False  # those are sent as bytes
    repeated: dict[str, Any] | None = None  # of a request for /v1/responses: the settings that its reply repeats
    drops_turns: bool = False  # the oldest, if the conversation is too long

    def for_model(self, opened: OpenedModel) -> "ApiRequest":
        """With what the chat template shows of how the model makes calls."""
        if not self.tools:
            return self
        template = opened.tokenizer.chat_template.source(with_tools=True)
        tools = dataclasses.replace(
            self.tools, bare=OPEN not in template, short_ids="[TOOL_CALLS]" in template, legacy=opened.legacy
        )
        return dataclasses.replace(self, tools=tools)

    def prepare(
        self, preparer: Preparer, prompt: Prompt, params: SamplingParams, adapter: Adapter | None = None
    ) -> Prepared:
        """One of its prompts."""
        assert isinstance(prompt, Mapping)
        prompt = {**prompt, "cache_salt": self.cache_salt} if self.cache_salt else prompt
        if self.pooling is not None:
            return embedding.prepare(preparer, prompt, self.pooling, adapter)
        grammar = None
        if self.tools and self.tools.constrained:
            grammar = preparer.opened.grammars.compile_calls(reply_rules(self.tools, self.content_form))
        extras = Extras(
            adapter=adapter, grammar=grammar, shows_calls=bool(self.tools), stops_anywhere=self.url == COMPLETIONS
        )
        prepare = functools.partial(preparer.prepare, params=params, extras=extras)
        return fitted(prompt, prepare, preparer.max_len) if self.drops_turns else prepare(prompt)


def make_request(url: str, prompts: list[Prompt], fields: Mapping[str, Any], defaults: SamplingParams) -> ApiRequest:
    """`fields` has no nulls."""
    params = sampling_params(fields, defaults)
    form = params.structured_outputs
    tools = ToolUse.of(fields, formatted=form is not None)
    if fields.get("tools"):  # as the template is to see them
        functions, _, _ = offered(fields)
        prompts = [{**prompt, "tools": functions} for prompt in prompts if isinstance(prompt, Mapping)]
    token_ids = checked(_Reply, fields).return_token_ids or not params.detokenize
    if not tools:
        return ApiRequest(url, prompts, params, token_ids)
    if not params.detokenize:
        raise RequestError("tool calls are read from the text; leave detokenize on")
    for name in ("min_tokens", "ignore_eos", "allowed_token_ids", "bad_words") if tools.constrained else ():
        if getattr(params, name):
            raise OptionError(f"{name} could leave a strict or required call no way to go on; leave it out")
    return ApiRequest(url, prompts, params.clone(structured_outputs=None), token_ids, tools, content_form=form)


def parse_completion(url: str, body: Mapping[str, Any], defaults: SamplingParams, *, live: bool) -> ApiRequest:
    """For `CHAT` or `COMPLETIONS`. Only a `live` request may stream."""
    fields = _given(body)
    refuse_unimplemented(fields, _BODY_UNIMPLEMENTED)
    extras = checked(_Extras, fields)
    # In a batch job, `stream` stays among the fields, where UNIMPLEMENTED refuses it.
    names = ("stream", "stream_options") if live else ("stream_options",)
    streaming = checked(_Streaming, {name: fields.pop(name) for name in names if name in fields})
    request = _chat_request(fields, defaults) if url == CHAT else _completion_request(fields, defaults)
    if streaming.stream and request.params.prompt_logprobs is not None:
        raise RequestError("the prompt's logprobs can't stream; leave out prompt_logprobs, or echo with logprobs")
    options = streaming.stream_options or _StreamOptions()
    return dataclasses.replace(
        request,
        stream=streaming.stream,
        stream_usage=bool(options.include_usage),
        running_usage=bool(options.continuous_usage_stats),
        **dict(extras),
    )


def _chat_request(fields: dict[str, Any], defaults: SamplingParams) -> ApiRequest:
    messages = checked(_ChatBody, fields).messages
    if fields.get("add_special_tokens") is False:  # a conversation never gets any
        del fields["add_special_tokens"]
    refuse_unknown(fields, _CHAT_BODY_KEYS, CHAT)
    prompt = {"messages": messages} | {key: fields[key] for key in CHAT_KEYS if key in fields}
    return make_request(CHAT, [prompt], fields, defaults)


def _completion_request(fields: dict[str, Any], defaults: SamplingParams) -> ApiRequest:
    body = checked(_CompletionBody, fields)
    fields.pop("echo", None)
    refuse_unknown(fields, _COMPLETION_BODY_KEYS, COMPLETIONS)
    if "max_tokens" not in defaults.model_fields_set:
        fields.setdefault("max_tokens", _COMPLETION_TOKENS)
    request = make_request(COMPLETIONS, completion_prompts(body.prompt, fields), fields, defaults)
    if not body.echo:
        return request
    if "prompt_logprobs" in fields:
        raise RequestError("the prompt's logprobs come with echo and logprobs, or with prompt_logprobs; give one")
    params = request.params.clone(prompt_logprobs=request.params.logprobs)
    return dataclasses.replace(request, params=params, echo=True)


def completion_prompts(given: Any, fields: Mapping[str, Any]) -> list[Prompt]:
    """`given` is a text, a list of token ids, or a list of either."""
    extras = {key: fields[key] for key in ("add_special_tokens",) if key in fields}
    if not isinstance(given, list) or not given:
        return [{"prompt": given, **extras}]
    items = [given] if isinstance(given[0], int) else given
    if len(items) > MAX_COMPLETIONS:
        raise RequestError(f"there are {len(items):,} prompts, which is over the limit; send several requests")
    return [{"prompt": item, **extras} if isinstance(item, str) else {"prompt_token_ids": item} for item in items]


def refuse_unknown(fields: Mapping[str, Any], known: frozenset[str], url: str) -> None:
    for key in fields:
        if key not in known:
            raise RequestError(f"{brief(key)} is not a setting that headrace implements for {url}{suggest(key, known)}")
