"""Reads OpenAI's request bodies, for chat completions and completions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..model.errors import OptionError, RequestError, brief
from .frontend import CHAT_KEYS, Prompt
from .options import SamplingParams, suggest
from .tools import ToolUse

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# Settings of OpenAI's and vLLM's that aren't implemented, each with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    "bad_words": ([],),
} | dict.fromkeys(
    (
        *("functions", "function_call", "reasoning_effort", "verbosity", "suffix", "prediction", "web_search_options"),
        *("logprob_token_ids", "truncate_prompt_tokens", "chat_template", "logits_processors"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "typical_p", "num_beams", "do_sample"),
    ),
    (),
)
# Fields that change nothing in a reply.
_LABELS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_ALIASES = ("max_completion_tokens", "max_new_tokens", "top_logprobs", "response_format")
TOOL_KEYS = ("tool_choice", "parallel_tool_calls")
SETTING_KEYS = frozenset((*SamplingParams.model_fields, *_ALIASES, "return_token_ids", *UNIMPLEMENTED))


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


def sampling_params(fields: Mapping[str, Any], defaults: SamplingParams) -> SamplingParams:
    """Reads the `SETTING_KEYS` among the fields. Null means unset."""
    given = {key: value for key, value in fields.items() if key in SETTING_KEYS and value is not None}
    for key, value in given.items():
        if key in UNIMPLEMENTED and value not in UNIMPLEMENTED[key]:
            raise OptionError(f"{key}={brief(value)} is not implemented; leave it out")
    settings = {key: value for key, value in given.items() if key in SamplingParams.model_fields}
    for key in ("max_new_tokens", "max_completion_tokens"):
        if key in given:
            settings["max_tokens"] = given[key]
    if given.get("top_logprobs") and given.get("logprobs") is not True:
        raise OptionError("top_logprobs needs logprobs to be true")
    if isinstance(given.get("logprobs"), bool):
        settings["logprobs"] = given.get("top_logprobs", 0) if given["logprobs"] else None
    if "response_format" in given:
        settings = with_response_format(settings, given["response_format"])
    return defaults.clone(**settings) if settings else defaults


@dataclasses.dataclass(frozen=True)
class Call:
    """One request's body, read."""

    url: str
    prompts: list[Prompt]
    params: SamplingParams
    token_ids: bool  # the response lists them
    tools: ToolUse | None = None
    echo: bool = False
    stream: bool = False
    stream_usage: bool = False


def make_call(url: str, prompts: list[Prompt], fields: Mapping[str, Any], defaults: SamplingParams) -> Call:
    """`fields` has no nulls."""
    params, tools = sampling_params(fields, defaults), ToolUse.of(fields)
    if tools and not params.detokenize:
        raise RequestError("tool calls are read from the text; leave detokenize on")
    if tools and tools.required:
        params = params.clone(structured_outputs={"json": tools.reply_schema()})
    elif tools and params.structured_outputs:
        raise RequestError("a response format leaves no way to call a tool; set tool_choice to none or required")
    return Call(url, prompts, params, _switch(fields, "return_token_ids") or not params.detokenize, tools)


def _switch(fields: Mapping[str, Any], key: str) -> bool:
    if not isinstance(fields.get(key), bool | None):
        raise OptionError(f"{key} must be true or false, not {brief(fields[key])}")
    return bool(fields.get(key))


def parse_body(url: Any, body: Any, defaults: SamplingParams, *, live: bool = False) -> Call:
    """Only a `live` request may stream."""
    if url not in (CHAT, COMPLETIONS):
        raise RequestError(f"url={brief(url)} is not implemented; use {CHAT} or {COMPLETIONS}")
    if not isinstance(body, dict):
        raise RequestError(f"body must be a JSON object, not {brief(body)}")
    main, extra_keys = ("messages", CHAT_KEYS) if url == CHAT else ("prompt", ("add_special_tokens",))
    fields = {key: value for key, value in body.items() if value is not None}
    if url == CHAT and fields.get("add_special_tokens") is False:
        del fields["add_special_tokens"]
    known = {main, *extra_keys, *_LABELS, *SETTING_KEYS, *(TOOL_KEYS if url == CHAT else ())}
    echo, stream = url == COMPLETIONS and _switch(fields, "echo"), live and _switch(fields, "stream")
    usage = _wants_usage(fields.pop("stream_options", {})) if stream else False
    for key in ["echo"] * echo + ["stream"] * stream:
        del fields[key]
    if "stream_options" in fields:
        raise RequestError("stream_options needs stream to be true")
    if main not in fields:
        raise RequestError(f"a request to {url} needs {main}")
    for key in fields.keys() - known:
        raise RequestError(f"{brief(key)} is not a setting that headrace implements for {url}{suggest(key, known)}")
    if url == COMPLETIONS and "max_tokens" not in defaults.model_fields_set:
        fields = {"max_tokens": 16} | fields
    extras, given = {key: fields[key] for key in extra_keys if key in fields}, fields[main]
    if url == CHAT and isinstance(given, list):  # `developer` is OpenAI's newer name, which templates don't know
        given = [m | {"role": "system"} if isinstance(m, dict) and m.get("role") == "developer" else m for m in given]
    prompts: list[Prompt] = [{main: given, **extras}]
    if url == COMPLETIONS and isinstance(given, list) and given:
        listed = [given] if isinstance(given[0], int) else given
        prompts = [{main: item, **extras} if isinstance(item, str) else {"prompt_token_ids": item} for item in listed]
    call = make_call(url, prompts, fields, defaults)
    params = call.params.clone(prompt_logprobs=call.params.logprobs) if echo else call.params
    if (echo and "prompt_logprobs" in fields) or (stream and params.prompt_logprobs is not None):
        raise RequestError("the prompt's logprobs come with echo and logprobs, or prompt_logprobs, and can't stream")
    return dataclasses.replace(call, params=params, echo=echo, stream=stream, stream_usage=usage)


def _wants_usage(options: Any) -> bool:
    if not isinstance(options, dict) or any(value for key, value in options.items() if key != "include_usage"):
        raise OptionError(f"stream_options={brief(options)} is not implemented; only include_usage is")
    return _switch(options, "include_usage")
