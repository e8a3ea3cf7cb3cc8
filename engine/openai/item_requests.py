"""Reads a body of /v1/responses, whose conversation is a list of *items*, as the chat request that it stands for.

Nothing is stored, so a client sends the whole conversation each time.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...model.base.errors import RequestError, brief
from ..common.request_options import SAMPLING_SETTINGS, SamplingParams
from ..core.prompts import given
from ..text.conversation import Message, full_name, is_empty
from .requests import CHAT, LABELS, RESPONSES, ApiRequest, parse_completion, refuse_unimplemented, refuse_unknown

_LOGPROBS = "message.output_text.logprobs"
_NEED_A_STORE = ("previous_response_id", "conversation", "prompt", "background")
_UNIMPLEMENTED = {"context_management": ()}
# What `include` may list beside logprobs. These concern hosted tools and images, of which a reply here has none.
_NOTHING_TO_INCLUDE = (
    *("file_search_call.", "web_search_call.", "computer_call_output.", "code_interpreter_call."),
    *("message.input_image.", "reasoning.encrypted_content"),
)
# These mean the same in a chat request.
_SHARED = (
    *(
        name
        for name in SAMPLING_SETTINGS
        if name not in ("n", "max_tokens", "logprobs", "prompt_logprobs", "detokenize")
    ),
    *("stream", "stream_options", "parallel_tool_calls", "chat_template_kwargs", "enable_thinking"),
    *("request_id", "cache_salt", "priority", "include_reasoning"),
)
_OWN = (
    "input",
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "text",
    "reasoning",
    "include",
    "top_logprobs",
    "truncation",
    "max_tool_calls",  # it limits hosted tools alone
)
_KEYS = frozenset((*_OWN, *_SHARED, *LABELS, *_UNIMPLEMENTED, *_NEED_A_STORE))
_REPEATED = ("instructions", "max_output_tokens", "metadata", "text", "reasoning", "top_logprobs", "truncation", "user")


def parse_items(body: Mapping[str, Any], defaults: SamplingParams, *, live: bool) -> ApiRequest:
    fields = {
        key: value for key, value in body.items() if not is_empty(value) or (key == "allowed_token_ids" and value == [])
    }
    refuse_unknown(fields, _KEYS, RESPONSES)
    refuse_unimplemented(fields, _UNIMPLEMENTED)
    for key in (key for key in _NEED_A_STORE if fields.get(key)):
        raise RequestError(f"{key} is not implemented, as nothing is stored; send the whole conversation as input")
    if fields.get("truncation") not in (None, "auto", "disabled"):
        raise RequestError(f"truncation={brief(fields['truncation'])} must be auto or disabled")
    chat = {key: fields[key] for key in _SHARED if key in fields}
    chat["messages"] = _messages(fields.get("instructions"), fields.get("input"))
    chat["max_tokens"] = fields.get("max_output_tokens")
    chat |= _tools(fields.get("tools", []), fields.get("tool_choice"))
    chat |= _text(_mapping(fields, "text", ("format", "verbosity")))
    reasoning = _mapping(fields, "reasoning", ("effort", "summary", "generate_summary", "context", "mode"))
    refuse_unimplemented(reasoning, {"context": ("auto",), "mode": ("standard",)})
    chat["reasoning_effort"] = reasoning.get("effort")
    if _wants_logprobs(fields.get("include", [])) or fields.get("top_logprobs"):
        chat |= {"logprobs": True, "top_logprobs": fields.get("top_logprobs")}
    request = parse_completion(CHAT, chat, defaults, live=live)

    repeated = {key: fields.get(key) for key in _REPEATED}
    repeated |= {"tools": fields.get("tools", []), "tool_choice": fields.get("tool_choice", "auto")}
    repeated |= {"temperature": request.params.temperature, "top_p": fields.get("top_p", request.params.top_p)}
    repeated["parallel_tool_calls"] = fields.get("parallel_tool_calls", True)
    if request.params.n != 1:
        raise RequestError(f"{RESPONSES} gives one output, and the job's n is {request.params.n}")
    return dataclasses.replace(
        request, url=RESPONSES, repeated=repeated, drops_turns=fields.get("truncation") == "auto"
    )


def _mapping(fields: Mapping[str, Any], key: str, known: tuple[str, ...]) -> dict[str, Any]:
    value = fields.get(key, {})
    if not isinstance(value, dict) or given(value).keys() - known:
        raise RequestError(f"{key} must be an object with some of {', '.join(known)}; got {brief(value)}")
    return given(value)


def _wants_logprobs(include: Any) -> bool:
    """A thought comes as plain text, which a client can send back as it would an encrypted one."""
    if not isinstance(include, list) or not all(
        str(item).startswith((_LOGPROBS, *_NOTHING_TO_INCLUDE)) for item in include
    ):
        raise RequestError(f"include={brief(include)} is not implemented; it may list {_LOGPROBS}")
    return _LOGPROBS in include


def _text(text: dict[str, Any]) -> dict[str, Any]:
    form = text.get("format")
    if isinstance(form, dict) and form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": form}
    return {"response_format": form, "verbosity": text.get("verbosity")}


def _tools(tools: Any, choice: Any) -> dict[str, Any]:
    if not isinstance(tools, list):
        raise RequestError(f"tools must be a list, not {brief(tools)}")
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_nested, allowed))}}
        case dict():
            choice = _nested(choice)
    return {"tools": list(map(_nested, tools)), "tool_choice": choice}


def _nested(flat: Any) -> dict[str, Any]:
    """A tool as a chat request has it."""
    match flat:
        case {"type": "function", "name": _}:
            return {"type": "function", "function": {key: value for key, value in flat.items() if key != "type"}}
        case {"type": "custom", "name": name, "format": {"type": "grammar", **grammar}, **rest}:
            form = {"type": "grammar", "grammar": grammar}
            return {"type": "custom", "custom": {"name": name, **rest, "format": form}}
        case {"type": "custom", "name": name, **rest}:
            return {"type": "custom", "custom": {"name": name, **rest}}
        case {"type": "namespace", "tools": list(members)}:
            return flat | {"tools": list(map(_nested, members))}
        case {"type": "namespace", "name": _}:
            return flat
    raise RequestError(f"only tools of the types function, custom and namespace are implemented, not {brief(flat)}")


def _messages(instructions: Any, items: Any) -> list[Message]:
    """The thought, text and calls of one turn are items of their own, and make one message."""
    if not isinstance(items, str | list) or not isinstance(instructions, str | None):
        raise RequestError("input must be a text or a list of items, and not empty; instructions must be a text")
    messages: list[Message] = [{"role": "developer", "content": instructions}] if instructions else []

    def turn_without(*keys: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & keys:
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                function = {"name": full_name(name, item.get("namespace")), "arguments": arguments}
                call = {"id": call_id, "type": "function", "function": function}
                turn_without().setdefault("tool_calls", []).append(call)
            case {"type": "custom_tool_call", "call_id": call_id, "name": name, "input": text}:
                custom = {"name": full_name(name, item.get("namespace")), "input": text}
                turn_without().setdefault("tool_calls", []).append({"id": call_id, "type": "custom", "custom": custom})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case {"type": "reasoning"}:
                turn_without("reasoning", "content", "tool_calls")["reasoning"] = _thought(item, index)
            case {"role": "assistant", "content": content} if item.get("type") in (None, "message"):
                turn_without("content")["content"] = content
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                messages.append({"role": role, "content": content})
            case _:
                raise RequestError(
                    f"item {index} of input is no whole message, call, call's output or reasoning: {brief(item)}"
                )
    if instructions and not (messages[1:] and messages[1]["role"] in ("system", "developer")):
        messages[0]["role"] = "system"  # as a developer's, it merges with such a message after it
    return messages


def _thought(item: Mapping[str, Any], index: int) -> str:
    parts = item.get("content") or item.get("summary") or []
    if not isinstance(parts, list) or not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
        raise RequestError(f"the reasoning in item {index} of input must be a list of parts with text")
    return "\n".join(part["text"] for part in parts)
