"""Tool calls: what a request allows, and finding the calls in a reply, whole or as it streams.

Qwen's models write a call between <tool_call> tags, as JSON or, from Qwen3.5 on, as <function=NAME> and
<parameter=KEY> tags. A call that a request demands is made with structured output instead, so any model can make it.
"""

import contextlib
import functools
import json
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.errors import RequestError, brief

MAX_TOOLS = 128
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolUse:
    schemas: dict[str, dict[str, Any]]  # of each function's parameters, by its name
    required: bool  # the reply is a JSON list of calls
    parallel: bool

    @staticmethod
    def of(fields: Mapping[str, Any]) -> "ToolUse | None":
        """From `tools`, `tool_choice` and `parallel_tool_calls`. None if the reply is to be plain text."""
        tools, choice = fields.get("tools") or [], fields.get("tool_choice", "auto")
        parallel = fields.get("parallel_tool_calls", True)
        if not isinstance(tools, list) or len(tools) > MAX_TOOLS or not isinstance(parallel, bool):
            raise RequestError(f"tools must be a list of at most {MAX_TOOLS}, and parallel_tool_calls true or false")
        schemas = dict(map(_function, tools))
        match choice:
            case "none" | "auto" if choice == "none" or not tools:
                return None
            case "auto":
                if any(tool["function"].get("strict") for tool in tools):
                    raise RequestError("a strict tool is enforced only where tool_choice is required or names it")
                return ToolUse(schemas, False, parallel)
            case "required" if tools:
                return ToolUse(schemas, True, parallel)
            case {"type": "function", "function": {"name": str(name)}} if name in schemas:
                return ToolUse({name: schemas[name]}, True, False)
        raise RequestError(f"tool_choice={brief(choice)} must be none, auto, required, or a function among tools")

    def reply_schema(self) -> dict[str, Any]:
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": _rebased(schema, i)},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for i, (name, schema) in enumerate(self.schemas.items())
        ]
        return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if self.parallel else {"maxItems": 1})


def _function(tool: Any) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
            if isinstance(schema, dict):
                return name, {"type": "object"} | schema
    raise RequestError(
        f'a tool is {{"type": "function", "function": {{"name": ..., "parameters": SCHEMA}}}}, not {brief(tool)}'
    )


def _rebased(node: Any, index: int) -> Any:
    """A schema whose references still hold at its place in `reply_schema`."""
    if isinstance(node, list):
        return [_rebased(item, index) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rebased(value, index) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = f"#/items/anyOf/{index}/properties/arguments{target[1:]}"
    return moved


class CallFinder:
    """Splits one reply into content and calls. What is no whole, well-formed call of a known tool stays content."""

    def __init__(self, use: ToolUse) -> None:
        self._use, self._held = use, ""
        self.found = 0

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Text is held back while it could be part of a call, or of the blank space around one."""
        self._held += text
        if self._use.required:
            return self._listed() if last else ("", [])
        content, calls = "", []
        while (end := self._held.find(_CLOSE, max(self._held.find(_OPEN), 0))) >= 0:
            whole, self._held = self._held[: end + len(_CLOSE)], self._held[end + len(_CLOSE) :]
            before, opened, body = whole.removesuffix(_CLOSE).partition(_OPEN)
            if opened and (call := self._parse(body.strip())):
                content += before.rstrip()
                calls += [call] * (self._use.parallel or not self.found)
                self.found += 1
            else:
                content += whole
        if last:
            ready = self._held if self._held.strip() or not self.found else ""
        else:
            start = self._held.find(_OPEN)
            if start < 0:
                start = len(self._held) - max(n for n in range(len(_OPEN)) if self._held.endswith(_OPEN[:n]))
            ready = self._held[:start].rstrip()
        self._held = self._held[len(ready) :]
        return content + ready, calls

    def _listed(self) -> tuple[str, list[ToolCall]]:
        with contextlib.suppress(ValueError, RecursionError):  # it was cut short
            listed, _ = json.JSONDecoder().raw_decode(self._held.lstrip())  # the end token may follow
            calls = [ToolCall(call["name"], _as_json(call["arguments"])) for call in listed]
            self.found = len(calls)
            return "", calls
        return self._held, []

    def _parse(self, body: str) -> ToolCall | None:
        with contextlib.suppress(ValueError, RecursionError):
            match self._from_tags(body) if body.startswith("<") else json.loads(body):
                case {"name": str(name)} as call if name in self._use.schemas:
                    fields: Any = call
                    arguments = fields.get("arguments", fields.get("parameters", {}))
                    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                    return ToolCall(name, _as_json(arguments)) if isinstance(arguments, dict) else None
        return None

    def _from_tags(self, body: str) -> dict[str, Any] | None:
        if not (function := _FUNCTION.fullmatch(body)):
            return None
        (name, rest), arguments, at = function.groups(), {}, 0
        root = self._use.schemas.get(name, {})
        schemas = root.get("properties")
        while at < len(rest.rstrip()):
            if not (parameter := _PARAMETER.match(rest, at)):
                return None
            key, at = parameter[1], parameter.end()
            arguments[key] = _typed(parameter[2], _types(schemas.get(key) if isinstance(schemas, dict) else None, root))
        return {"name": name, "arguments": arguments}


def _typed(text: str, types: list[Any]) -> Any:
    """Tags carry no types, so the schema says whether 42 is a number. The template spells True and None as Python."""
    word = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if "string" in types and not ("null" in types and word == "null"):
        return text
    with contextlib.suppress(ValueError, RecursionError):
        _as_json(value := json.loads(word))
        return value
    return text


def _types(schema: Any, root: dict[str, Any]) -> list[Any]:
    """Those that a schema allows, through its alternatives and its references into `root`."""
    types, pending, followed = [], [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        listed = {key: value if isinstance(value, list) else [value] for key, value in node.items()}
        types += listed.get("type", [])
        types += ["string" for key in ("enum", "const") for value in listed.get(key, []) if isinstance(value, str)]
        pending += [option for key in ("anyOf", "oneOf", "allOf") for option in listed.get(key, [])]
        if isinstance(path := node.get("$ref"), str) and path not in followed:
            followed.add(path)
            with contextlib.suppress(LookupError, TypeError):
                pending.append(functools.reduce(operator.getitem, path.split("/")[1:], root))
    return types


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
