"""Reads a call that a model has written almost as its template asks. Each function raises `ValueError` if it can't.

| Family | Its known slips |
|---|---|
| Qwen3.5, Qwen3-Coder | A missing or misspelt `</parameter>`, a missing `</function>`, several functions in one call |
| Qwen2.5, Qwen3, SmolLM3 | Python's spelling, a brace too many or too few, a code fence, several calls in one |
| Llama 3 | `<function=NAME>{...}</function>`, and numbers or lists in quotes |
| Gemma 4 | A string with one mark, none or single quotes, no commas, and `NAME(KEY=VALUE)` |
"""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from .tools import Schema, nodes_of, types_of, values_of

DECODER = json.JSONDecoder(strict=False)  # models write real line breaks inside strings

_FUNCTION = re.compile(  # a closing tag in the middle of a line is part of a value
    r"<function=([^<>\n]+)>(.*?)(?<=[\n>}]) *(?:</function>(?:\s*</tool_call>)?|</tool_call>)", re.DOTALL
)
_STRAY_END = re.compile(r"(?:(?!<function=).)*?</parameter>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?")
_PARAMETER_END = re.compile(r"\n?</parameter[\w/]*>?\s*\Z|\n\Z")
_GARBLED_END = re.compile(r"</?\w*(param|meter)\w*>?\s*\Z")  # which may as well be part of the value
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_LIMITS = {"type", "enum", "const", "properties", "items"}
_OUTER = {"anyOf", "oneOf", "allOf", "$ref"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def read_tags(text: str, at: int) -> tuple[str, dict[str, str] | str, int]:
    """The function's name, each argument's text or else all that is between its tags, and where it ends."""
    if not (function := _FUNCTION.match(text, at)) or _STRAY_END.match(text, function.end()):
        raise ValueError
    before, *rest = _PARAMETER.split(function[2])
    if before.strip():
        return function[1], function[2], function.end()
    if any(map(_GARBLED_END.search, (value for value in rest[1::2] if "</parameter" not in value))):
        raise ValueError
    values = (_PARAMETER_END.sub("", value, count=1) for value in rest[1::2])
    return function[1], dict(zip(rest[::2], values, strict=True)), function.end()


def read_objects(text: str) -> list[Any]:
    """From all that is between a call's two tags."""
    text = _FENCE.sub("", text.strip()).strip()
    for mended in (text, text[1:-1] if text.startswith("{{") else text + "}", text[1:], text.removesuffix("}")):
        if mended.startswith(("{", "[")):
            with contextlib.suppress(ValueError):
                return _json_values(mended)
    value = _python_value(text)
    return value if isinstance(value, list) else [value]


def _json_values(text: str) -> list[Any]:
    values = []
    while text:
        value, end = DECODER.raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:].lstrip(" \t\n,;")
    return values


def _python_value(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError):
        raise ValueError from None


def typed(value: Any, schema: object, root: Schema) -> Any:
    """With the type that the schema asks for, where it has another and plainly means that one. It never raises."""
    nodes = [node for node in nodes_of(schema, root) if node.keys() & _LIMITS or not node.keys() & _OUTER]
    if nodes and not any(_fits(value, node) for node in nodes):
        with contextlib.suppress(ValueError, RecursionError):
            meant = _meant(value)
            value = meant if any(_fits(meant, node) for node in nodes) else value
    nodes = [node for node in nodes if _fits(value, node)]
    if isinstance(value, list):
        items = [None if "prefixItems" in node else node.get("items") for node in nodes]
        return [typed(item, _any_of(items), root) for item in value]
    if isinstance(value, dict):
        named = [each if isinstance(each := node.get("properties"), dict) else {} for node in nodes]
        return {key: typed(item, _any_of([each.get(key) for each in named]), root) for key, item in value.items()}
    return value


def _any_of(schemas: list[object]) -> Schema:
    """Where one says nothing, it allows anything."""
    return {"anyOf": [schema if isinstance(schema, dict) else {} for schema in schemas]}


def _fits(value: object, node: Schema) -> bool:
    """By its type and its `enum` alone."""
    kind = _KINDS.get(type(value), "null")
    if values := values_of(node):
        return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in values)
    types = types_of([node])
    is_whole = kind == "integer" or (isinstance(value, float) and value.is_integer())
    return not types or kind in types or (is_whole and ("integer" in types or "number" in types))


def _meant(value: object) -> Any:
    """What a text spells, or a whole number as text. A float has lost its spelling, as 3.10 has."""
    if isinstance(value, int):
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError
    text = value.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        meant = DECODER.decode(text)
    except ValueError:
        if not text.startswith(("[", "{")):  # Python reads 1,000 as a pair
            raise
        meant = _python_value(text)
    json.dumps(meant, allow_nan=False)
    return meant
