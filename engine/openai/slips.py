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

from .tools import Schema, nodes_of, types_of

DECODER = json.JSONDecoder(strict=False)  # models write real line breaks inside strings

_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*?)(?:</function>(?:\s*</tool_call>)?|</tool_call>)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?")
_PARAMETER_END = re.compile(r"\n?</parameter[\w/]*>?\s*\Z|\n\Z")
_GARBLED_END = re.compile(r"</?\w*(param|meter)\w*>?\s*\Z")  # which may as well be part of the value
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def read_tags(text: str, at: int) -> tuple[str, dict[str, str] | str, int]:
    """The function's name, each argument's text or else all that is between its tags, and where it ends."""
    if not (function := _FUNCTION.match(text, at)):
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
    nodes = nodes_of(schema, root)
    types = types_of(nodes)
    if types and not _is_among(value, types):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                meant = _meant(value.strip())
                value = meant if _is_among(meant, types) else value
        elif isinstance(value, int | float) and "string" in types:
            value = json.dumps(value)
    if isinstance(value, list):
        items = {"anyOf": [node["items"] for node in nodes if "items" in node]}
        return [typed(item, items, root) for item in value]
    if isinstance(value, dict):
        named = [node["properties"] for node in nodes if isinstance(node.get("properties"), dict)]
        return {key: typed(item, {"anyOf": [each.get(key) for each in named]}, root) for key, item in value.items()}
    return value


def _is_among(value: object, types: list[Any]) -> bool:
    kind = _KINDS.get(type(value), "null")
    is_whole = kind == "integer" or (isinstance(value, float) and value.is_integer())
    return kind in types or (is_whole and ("integer" in types or "number" in types))


def _meant(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = DECODER.decode(text)
    except ValueError:
        value = _python_value(text)
    json.dumps(value, allow_nan=False)
    return value
