"""OpenAI's request and response bodies, for chat completions and completions."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..model.errors import OptionError, RequestError, brief
from .frontend import CHAT_KEYS, Prompt
from .options import SamplingParams, suggest
from .outputs import CompletionOutput, RequestOutput
from .tokenizer import Tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# Settings of OpenAI's and vLLM's that aren't implemented, each with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "best_of": (1,),
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    "bad_words": ([],),
} | dict.fromkeys(
    (
        *("functions", "function_call", "reasoning_effort", "verbosity", "suffix", "prediction", "web_search_options"),
        *("prompt_logprobs", "logprob_token_ids", "truncate_prompt_tokens", "chat_template", "logits_processors"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "typical_p", "num_beams", "do_sample"),
    ),
    (),
)
# Fields that change nothing in a reply.
_LABELS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_ALIASES = ("max_completion_tokens", "max_new_tokens", "top_logprobs", "response_format")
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


@dataclass(frozen=True)
class Call:
    """One request's body, read."""

    url: str
    prompts: list[Prompt]
    params: SamplingParams
    token_ids: bool  # the response lists them


def parse_body(url: Any, body: Any, defaults: SamplingParams) -> Call:
    if url not in (CHAT, COMPLETIONS):
        raise RequestError(f"url={brief(url)} is not implemented; use {CHAT} or {COMPLETIONS}")
    if not isinstance(body, dict):
        raise RequestError(f"body must be a JSON object, not {brief(body)}")
    main, extra_keys = ("messages", CHAT_KEYS) if url == CHAT else ("prompt", ("add_special_tokens",))
    fields = {key: value for key, value in body.items() if value is not None}
    if url == CHAT and fields.get("add_special_tokens") is False:
        del fields["add_special_tokens"]
    known = {main, *extra_keys, *_LABELS, *SETTING_KEYS}
    if main not in fields:
        raise RequestError(f"a request to {url} needs {main}")
    for key in fields.keys() - known:
        raise RequestError(f"{brief(key)} is not a setting that headrace implements for {url}{suggest(key, known)}")
    if url == COMPLETIONS and "max_tokens" not in defaults.model_fields_set:
        fields = {"max_tokens": 16} | fields
    extras, given = {key: fields[key] for key in extra_keys if key in fields}, fields[main]
    prompts: list[Prompt] = [{main: given, **extras}]
    if url == COMPLETIONS and isinstance(given, list) and given:
        listed = [given] if isinstance(given[0], int) else given
        prompts = [{main: item, **extras} if isinstance(item, str) else {"prompt_token_ids": item} for item in listed]
    return Call(url, prompts, sampling_params(fields, defaults), fields.get("return_token_ids") is True)


def usage(results: Sequence[RequestOutput]) -> dict[str, int]:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(output.token_ids) for result in results for output in result.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def details(output: CompletionOutput, token_ids: bool) -> dict[str, Any]:
    """How an output ended, and its ids if they are wanted."""
    fields: dict[str, Any] = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
    if output.reasoning is not None:
        fields["reasoning_truncated"] = output.reasoning_truncated
    return fields | ({"token_ids": output.token_ids} if token_ids else {})


def response_body(
    call: Call, results: Sequence[RequestOutput], name: str, model: str, tokenizer: Tokenizer
) -> dict[str, Any]:
    chat, choices = call.url == CHAT, []
    for index, output in enumerate(output for result in results for output in result.outputs):
        reasoning = {} if output.reasoning is None else {"reasoning": output.reasoning}
        if chat:
            content = {"message": {"role": "assistant", "content": output.text, **reasoning}}
            logprobs = None if output.logprobs is None else {"content": token_logprobs(output, call.params, tokenizer)}
        else:
            content, logprobs = {"text": output.text, **reasoning}, _completion_logprobs(output)  # type: ignore[dict-item]
        choices.append({"index": index, **content, "logprobs": logprobs, **details(output, call.token_ids)})
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{name}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": usage(results),
    }


def token_logprobs(output: CompletionOutput, params: SamplingParams, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Each token with its likeliest rivals, as a chat completion lists them."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        piece = tokenizer.piece_bytes(token)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    listed = []
    for token, entries in zip(output.token_ids, output.logprobs or [], strict=True):
        top = sorted(entries.items(), key=lambda item: item[1].rank)[: params.logprobs]
        listed.append(entry(token, entries[token].logprob) | {"top_logprobs": [entry(t, e.logprob) for t, e in top]})
    return listed


def _completion_logprobs(output: CompletionOutput) -> dict[str, Any] | None:
    if output.logprobs is None:
        return None
    chosen = [entries[token] for token, entries in zip(output.token_ids, output.logprobs, strict=True)]
    tokens = [entry.decoded_token or "" for entry in chosen]
    return {
        "tokens": tokens,
        "token_logprobs": [entry.logprob for entry in chosen],
        "top_logprobs": [{e.decoded_token or "": e.logprob for e in entries.values()} for entries in output.logprobs],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=0))[:-1],
    }
