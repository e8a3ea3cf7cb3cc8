"""The tools that a request offers, and how it allows them to be called."""

import contextlib
import functools
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...model.base.errors import RequestError, brief
from .offers import Offer, as_functions

MAX_TOOLS = 128
# Keywords of a schema that allow any value.
_ANNOTATIONS = frozenset(("title", "description", "default", "examples", "deprecated", "$comment"))
_MADE_UP_PREFIX = re.compile(r"\A(functions?|tools?|default_api|mcp)[.:]")
_BRANCHES = ("anyOf", "oneOf", "allOf")

Schema = dict[str, Any]


@dataclass(frozen=True)
class ToolUse:
    schemas: dict[str, Schema]  # of each function's parameters, by its name
    required: bool  # the reply is a JSON list of calls
    parallel: bool
    strict: frozenset[str] = frozenset()  # the functions whose calls must fit their schemas
    formatted: bool = False  # a response format binds the content
    bare: bool = True  # a call may be JSON with no mark before it, as Llama 3's are
    short_ids: bool = False  # the template wants Mistral's ids
    offers: dict[str, Offer] = field(default_factory=dict)  # what each function is to the client
    legacy: bool = False

    @staticmethod
    def of(fields: Mapping[str, Any], formatted: bool = False) -> "ToolUse | None":
        """From `tools`, `tool_choice` and `parallel_tool_calls`. None if the reply is to be plain text."""
        tools, choice, offers = offered(fields)
        parallel = fields.get("parallel_tool_calls", True)
        if not isinstance(parallel, bool):
            raise RequestError("parallel_tool_calls must be true or false")
        schemas = dict(map(_function, tools))
        strict = frozenset(tool["function"]["name"] for tool in tools if tool["function"].get("strict"))
        match choice:
            case "none" | "auto" if choice == "none" or not tools:
                return None
            case "auto" | "required" if tools:
                return ToolUse(schemas, choice == "required", parallel, strict, formatted, offers=offers)
            case {"type": "function", "function": {"name": str(name)}}:
                return ToolUse({name: schemas[name]}, True, False, strict, formatted, offers=offers)
        raise RequestError(f"tool_choice={brief(choice)} must be none, auto, required, or a function among tools")

    @property
    def constrained(self) -> bool:
        """Whether a grammar guides the reply."""
        return self.required or self.formatted or bool(self.strict)

    @property
    def allows_slips(self) -> bool:
        """A grammar leaves none to allow for."""
        return not (self.constrained or self.legacy)

    def function_named(self, name: object) -> str:
        """A model may drop a namespace, or add a usual prefix. Raises `ValueError` unless one function is meant."""
        if isinstance(name, str) and name in self.schemas:
            return name
        if not isinstance(name, str) or name in self.offers or not self.allows_slips:
            raise ValueError
        bare = _MADE_UP_PREFIX.sub("", name.strip(" \"'"))
        if bare in self.schemas:
            return bare
        (meant,) = (key for key in self.schemas if self.offers.get(key, Offer(key)).name == bare)
        return meant


def offered(fields: Mapping[str, Any]) -> tuple[list[Any], object, dict[str, Offer]]:
    """`as_functions` of a body's `tools` and `tool_choice`."""
    tools = fields.get("tools") or []
    if isinstance(tools, list) and len(tools) <= MAX_TOOLS:
        functions, choice, offers = as_functions(tools, fields.get("tool_choice") or "auto")
        if len(functions) <= MAX_TOOLS:
            return functions, choice, offers
    raise RequestError(f"tools must be a list of at most {MAX_TOOLS}")


def _function(tool: Any) -> tuple[str, Schema]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
            if isinstance(schema, dict):
                return name, {"type": "object"} | schema
    raise RequestError(
        f'a tool is {{"type": "function", "function": {{"name": ..., "parameters": SCHEMA}}}}, not {brief(tool)}'
    )


class Parameter:
    """What a schema says of one argument. Qwen3.5 writes text with no quotes, so only this tells 42 from "42"."""

    def __init__(self, function: Schema, key: str) -> None:
        properties = function.get("properties")
        self.schema = properties.get(key) if isinstance(properties, dict) else None
        self._nodes = nodes_of(self.schema, function)
        self.words = _words(self._nodes)
        self.types = types_of(self._nodes)

    def allows_any(self, kind: str) -> bool:
        """Whether every value of a JSON type fits."""
        typed = (node for node in self._nodes if kind in _listed(node.get("type")))
        return self._is_a_union and any(node.keys() - _ANNOTATIONS == {"type"} for node in typed)

    @property
    def is_any_text(self) -> bool:
        return self.allows_any("string")

    @property
    def is_words(self) -> bool:
        """Whether it takes only `words`, and perhaps null."""
        for node in self._nodes:
            keys = node.keys() - _ANNOTATIONS - {"anyOf", "$ref"}
            values = values_of(node)
            if keys - {"type", "enum", "const"} or any(not isinstance(value, str | None) for value in values):
                return False
            if keys and not values and node.get("type") != "null":
                return False
        return self._is_a_union and bool(self.words)

    @property
    def _is_a_union(self) -> bool:
        """Whether a value that fits one of the innermost schemas fits the whole."""
        outer = (node for node in self._nodes if node.keys() & {*_BRANCHES, "$ref"})
        return all(node.keys() - _ANNOTATIONS in ({"anyOf"}, {"$ref"}) for node in outer)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def values_of(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else _listed(node.get("enum", []))


def _words(nodes: list[Schema]) -> list[str]:
    return [value for node in nodes for value in values_of(node) if isinstance(value, str)]


def types_of(nodes: list[Schema]) -> list[Any]:
    return [kind for node in nodes for kind in _listed(node.get("type", []))] + ["string"] * bool(_words(nodes))


def nodes_of(schema: Any, root: Schema) -> list[Schema]:
    """A schema, its alternatives, and what its references into `root` name."""
    nodes = []
    pending = [schema]
    followed = set()
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        nodes.append(node)
        pending += [option for key in _BRANCHES for option in _listed(node.get(key, []))]
        if isinstance(path := node.get("$ref"), str) and path not in followed:
            followed.add(path)
            with contextlib.suppress(LookupError, TypeError):
                pending.append(functools.reduce(operator.getitem, path.split("/")[1:], root))
    return nodes
