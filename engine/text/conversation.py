"""Checks a conversation, and puts it in the form that chat templates are written for.

Clients and data sets spell messages in many ways, and a template passes over whatever it doesn't expect.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...model.base.errors import RequestError, brief
from . import image_parts

Message = dict[str, Any]
Render = Callable[[list[Message]], str | None]  # None if the template refuses

# OpenAI's and ShareGPT's other names for the four roles that templates know.
_ROLE_ALIASES = {"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"}
_REPLY_ROLES = ("assistant", "gpt", "model", "bot", "chatgpt", "bard", "bing", "ai", "function_call")  # in data sets
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_BESIDE_NO_CONTENT = frozenset(("role", "name", "tool_call_id", "reasoning", "reasoning_content", "refusal"))
_TEXT_PARTS = ("text", "input_text", "output_text")
_SHORT_ID = 9  # letters and digits, which is what Mistral's templates demand


def is_empty(value: Any) -> bool:
    """Such a field means the same as none. False and 0 are values."""
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def is_system(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role", message.get("from")) in ("system", "developer")


def is_reply(message: object) -> bool:
    return isinstance(message, dict) and (message.get("role") or message.get("from")) in _REPLY_ROLES


def full_name(name: object, namespace: object) -> object:
    """Of a tool, as the model knows it."""
    return f"{namespace}.{name}" if namespace else name


def plain_tools(tools: Any) -> list[dict[str, Any]] | None:
    if is_empty(tools):
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RequestError(f"tools must be a list of JSON schemas, not {brief(tools)}")
    return [_without_nulls(tool) for tool in tools]


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Of a tool or a call, and of its function. Inside a schema or arguments, null is a value."""
    kept = {key: value for key, value in fields.items() if value is not None}
    if isinstance(kept.get("function"), Mapping):
        kept["function"] = {key: value for key, value in kept["function"].items() if value is not None}
    return kept


def plain_messages(messages: Any, template: str, images: list[object], legacy: bool = False) -> list[Message]:
    """Content comes out as text, a list of parts, or a tool's result as data.

    An image's source goes to `images`, and its part has only its `index` there, so that no template can touch it.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a list of at least one message, not {brief(messages)}")
    # A template that names one of the other roles gets it as it is.
    aliases = {name: role for name, role in _ROLE_ALIASES.items() if not re.search(f"['\"]{name}['\"]", template)}
    plain = [
        _plain_message(message, index, index == len(messages) - 1, images) for index, message in enumerate(messages)
    ]
    merges = "developer" in aliases and any(message["role"] == "developer" for message in plain)
    merged: list[Message] = []
    for message in plain:
        message["role"] = aliases.get(message["role"], message["role"])
        if "tool_calls" in message and "tool_calls" not in template:
            calls = [call.get("function", call) for call in message["tool_calls"]]
            written = _as_json(calls) if legacy else _as_asked_for(calls, template)
            message["content"] = _joined("\n", as_text(message["content"]), written)
        if merges and merged and message["role"] == merged[-1]["role"] == "system":
            merged[-1]["content"] = _joined("\n\n", as_text(merged[-1]["content"]), as_text(message["content"]))
        else:
            merged.append(message)
    return merged


def _as_asked_for(calls: list[dict[str, Any]], template: str) -> str:
    """For a template that tells the model how to write calls, and can't write them itself."""
    if "<tool_call>" in template:  # SmolLM3
        each = (_as_json({"name": call.get("name"), "arguments": call["arguments"]}) for call in calls)
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in each)
    if "<|tool_call|>" in template:  # Granite
        return f"<|tool_call|>{_as_json(calls)}"
    return _as_json(calls)


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    """At the end of the opening system message, or as one."""
    if not is_system(messages[0]):
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": _joined("\n\n", as_text(messages[0]["content"]), text)}, *messages[1:]]


def _plain_message(message: Any, index: int, is_last: bool, images: list[object]) -> Message:
    if isinstance(message, Mapping) and message.get("role") is None and "from" in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items() if value is not None}
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {index} must be a mapping with a role and content, not {brief(message)}")
    role = message["role"]
    if not re.fullmatch("[a-z_]+", role):  # most templates would write it into the prompt as it is
        raise RequestError(f"message {index} has the role {brief(role)}; use system, user, assistant or tool")
    plain = {key: value for key, value in message.items() if not is_empty(value)}
    if "function_call" in plain:  # OpenAI's older form
        if "tool_calls" in plain:
            raise RequestError(f"message {index} has both function_call and tool_calls; keep tool_calls")
        plain["tool_calls"] = [{"type": "function", "function": plain.pop("function_call")}]
    if role == "user" and "images" in plain:  # Ollama's form, which a template would pass over
        raise RequestError(
            f"message {index} has images beside its content; give them as image_url parts of the content"
        )
    content = message.get("content")
    if content is None and "tool_calls" not in plain:
        misplaced = plain.keys() - _BESIDE_NO_CONTENT
        if misplaced or (is_last and role not in ("assistant", "tool")):
            raise RequestError(f"message {index} has no content; it is {brief(message)}")
    plain["content"] = _plain_content(plain.get("refusal", "") if content is None else content, role, index, images)
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if "tool_calls" in plain:
        if not isinstance(plain["tool_calls"], list | tuple):
            raise RequestError(f"the tool_calls of message {index} must be a list")
        plain["tool_calls"] = [_plain_call(call, index) for call in plain["tool_calls"]]
    return plain


def _plain_content(content: Any, role: str, index: int, images: list[object]) -> Any:
    if isinstance(content, str):
        return content
    is_list = isinstance(content, list | tuple)
    if role in ("tool", "ipython", "function", "observation") and not (is_list and any(map(_is_part, content))):
        return content if isinstance(content, Mapping) else _as_json(content)
    if not is_list:
        raise RequestError(f"the content of message {index} must be text or a list of parts, not {brief(content)}")
    parts: list[Message] = []
    for part in content:
        if image_parts.is_image(part):
            parts.append({"type": "image", "index": len(images)})
            images.append(image_parts.source_of(part))
        else:
            parts.append({"type": "text", "text": _part_text(part, index)})
    return parts if len(parts) > 1 or _has_image(parts) else as_text(parts)


def _has_image(content: object) -> bool:
    return isinstance(content, list) and any(part["type"] == "image" for part in content)


def image_order(messages: list[Message]) -> list[int]:
    """The indices of the images of plain messages, which another spelling may have moved."""
    contents = (message["content"] for message in messages if _has_image(message["content"]))
    return [part["index"] for content in contents for part in content if part["type"] == "image"]


def _is_part(item: Any) -> bool:
    """As against an item of a tool's result, which may have a `type` of its own."""
    if not isinstance(item, Mapping):
        return False
    return item.get("type") in (*_TEXT_PARTS, *image_parts.TYPES, "input_audio") or list(item) == ["text"]


def _part_text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and (part.get("type") or "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return part["text"]
    raise RequestError(f"message {index} has the part {brief(part)}; only text and images are implemented")


def _plain_call(call: Any, index: int) -> dict[str, Any]:
    """Templates expect a mapping as the arguments, and OpenAI's clients send JSON text."""
    if not isinstance(call, Mapping):
        raise RequestError(f"a tool call of message {index} must be a mapping, not {brief(call)}")
    call = _without_nulls(call)
    if isinstance(custom := call.pop("custom", None), Mapping):  # the model knows such a tool as a function of one text
        function = {key: custom.get(key) for key in ("name", "namespace")}
        function["arguments"] = {"input": custom.get("input") or ""}
        call |= {"type": "function", "function": function}
    if "function" in call:
        return call | {"function": _plain_call(call["function"], index)}
    if namespace := call.pop("namespace", None):
        call["name"] = full_name(call.get("name"), namespace)
    arguments = call.get("arguments") or {}
    try:
        return call | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    except (ValueError, RecursionError):
        raise RequestError(f"a tool call's arguments in message {index} are not JSON: {brief(arguments)}") from None


def as_text(content: Any) -> str:
    if _has_image(content):
        raise RequestError("the chat template has no place for an image in that message")
    if isinstance(content, list):
        return _joined("\n", *(part["text"] for part in content))
    return content if isinstance(content, str) else _as_json(content)


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a message holds {brief(value)}, which is not JSON: {error}") from None


# What a template does with a message is found by rendering the conversation with marks in place of its texts.


def fitted(messages: list[Message], render: Render) -> list[Message]:
    """The conversation in a form of which the template leaves nothing out."""
    messages = list(messages)
    if image_order(messages) and render(_marked(messages)) is None:
        return messages  # it is refused for another reason than its parts, which another spelling may mend
    for shape in (list, Mapping):
        shaped = [index for index, message in enumerate(messages) if isinstance(message["content"], shape)]
        for index in _not_taken(messages, shaped, render):
            messages[index] = messages[index] | {"content": as_text(messages[index]["content"])}
    left_out = _left_out(messages, render)
    for index in left_out:
        role = messages[index]["role"]
        if role != "system":
            raise RequestError(f"the chat template has no place for the role {role!r}, and would leave its message out")
    return _system_in_user_turns(messages, left_out) if left_out else messages


def _mark(index: int, part: int = 0) -> str:
    return f"90517{index:07}{part}"


def _marked(messages: list[Message]) -> list[Message]:
    return [message | {"content": message["content"] and _mark(index)} for index, message in enumerate(messages)]


def _marks_in(text: str, pattern: str = "{}") -> set[str]:
    return set(re.findall(pattern.format(r"(90517\d{8})"), text))


def _not_taken(messages: list[Message], shaped: list[int], render: Render) -> list[int]:
    """The `shaped` messages whose parts or mapping the template would refuse, drop, or print as Python does."""
    if not shaped:
        return []
    trial = _marked(messages)
    are_parts = isinstance(messages[shaped[0]]["content"], list)
    for index in shaped:
        parts = [{"type": "text", "text": _mark(index, part)} for part in (0, 1)]
        trial[index]["content"] = parts if are_parts else {"a": _mark(index, 0), "b": _mark(index, 1)}
    text = render(trial) or ""
    printed = _marks_in(text, r"""text['"]: ['"]{}""" if are_parts else "': '{}")
    taken = _marks_in(text) - printed
    return [index for index in shaped if not {_mark(index, 0), _mark(index, 1)} <= taken]


def _left_out(messages: list[Message], render: Render) -> list[int]:
    """Every template knows the user and the assistant, so what it drops of theirs, it drops on purpose."""
    doubtful = [i for i, each in enumerate(messages) if each["content"] and each["role"] not in ("user", "assistant")]
    text = render(_marked(messages)) if doubtful else None
    if text is None:
        return []
    found = _marks_in(text)
    return [index for index in doubtful if _mark(index) not in found]


def _system_in_user_turns(messages: list[Message], left_out: Sequence[int]) -> list[Message]:
    """Each of these system messages goes to the start of the next user's message."""
    moving = set(left_out)
    kept = []
    waiting = []
    for index, message in enumerate(messages):
        if index in moving:
            waiting.append(as_text(message["content"]))
        elif waiting and message["role"] == "user":
            kept.append(message | {"content": _joined("\n\n", *waiting, as_text(message["content"]))})
            waiting = []
        else:
            kept.append(message)
    if waiting:
        raise RequestError("the chat template would leave out a system message; put it before a user's message")
    return kept


# Other ways to say the same, for a template that refuses a conversation as it is.


def spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """From the nearest to the furthest."""
    yield messages
    if any("tool_calls" in message for message in messages):
        shortened = _with_short_ids(messages)
        yield shortened
        yield _one_call_a_turn(shortened)
    if any(message["role"] == "system" for message in messages[1:]):
        yield from spellings(_with_one_system(messages))


def _with_one_system(messages: list[Message]) -> list[Message]:
    texts = [as_text(message["content"]) for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": _joined("\n\n", *texts)}, *others]


def short_id(name: Any) -> str:
    if isinstance(name, str) and len(name) == _SHORT_ID and name.isalnum():
        return name
    return hashlib.sha256(repr(name).encode()).hexdigest()[:_SHORT_ID]


def _with_short_ids(messages: list[Message]) -> list[Message]:
    changed = []
    for message in map(dict, messages):
        if "tool_call_id" in message:
            message["tool_call_id"] = short_id(message["tool_call_id"])
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": short_id(call.get("id", call))} for call in message["tool_calls"]]
        changed.append(message)
    return changed


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its result. Llama 3's templates take no more than one."""
    turns = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if "tool_calls" not in message:
            turns.append(message)
            continue
        results = []
        while at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        calls = message["tool_calls"]
        places = {repr(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        content = message["content"]
        groups: list[list[Message]] = []
        for call in calls:
            groups.append([message | {"tool_calls": [call], "content": "" if groups else content}])
        for place, result in enumerate(results):
            groups[places.get(repr(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        turns += [turn for group in groups for turn in group]
    return turns
