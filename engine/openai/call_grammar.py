"""The grammar of a reply whose calls must fit their schemas, in llguidance's Lark syntax. `calls.py` reads it back."""

import json
import re
from typing import Any

from ..common.request_options import StructuredOutputsParams
from ..text.grammar import answer_rules, json_rule, literal
from .calls import BARE_START, CLOSE, FUNCTION, GEMMA_CLOSE, GEMMA_OPEN, LIST_MARKS, OPEN, PYTHON_TAG
from .tools import Parameter, Schema, ToolUse

Rules = dict[str, str]

_ANY_SPACING = {"item_separator": ", ?", "key_separator": ": ?"}
_PLAIN_OBJECT = frozenset(
    (
        "type",
        "properties",
        "required",
        "additionalProperties",
        "title",
        "description",
        "$defs",
        "definitions",
        "$schema",
    )
)
_SHARED = {
    "TEXT": "/(?s:.*)/",
    "GAP": r"/[ \n]{1,2}/",
    "value[lazy]": 'TEXT "</parameter>"',
    "any_parameter": r'"<parameter=" /[^<>\n]+/ ">\n" value "\n"',
}


def reply_rules(use: ToolUse, form: StructuredOutputsParams | None) -> Rules:
    answer = answer_rules(form) if form else {}
    if use.required:
        listed = {"calls": json_rule(_list_schema(use))}
        return {"start": r'(answer "\n")? calls' if form else "calls"} | listed | answer
    rules = _SHARED | answer | _call_rules(use)
    # Each way of calling: its mark, and what must follow.
    ways = [(literal(OPEN), f"GAP? (call | function) GAP? {literal(CLOSE)}"), (literal(PYTHON_TAG), "call")]
    ways += [(literal(mark), 'GAP? ("[" call (/, ?/ call)* "]" | named)') for mark in LIST_MARKS]
    ways.append((literal(GEMMA_OPEN), f"prefixed {literal(GEMMA_CLOSE)}"))
    if form:
        calls = [f"{mark} {rest}" for mark, rest in ways]
        if use.bare:  # the lexer never goes back, so this must split into the same lexemes as a JSON answer
            rules["bare"] = json_rule(_call_schema(use, "parameters", place="#"))
            calls.append("bare")
        more = " (GAP? marked)*" if use.parallel else ""
        return {"start": f"answer | marked{more}", "marked": " | ".join(calls)} | rules
    if not use.legacy:
        ways.append((literal(FUNCTION), f"function_rest GAP? {literal(CLOSE)}"))
    if use.bare:
        for index, name in enumerate(use.schemas):
            rules[f"BARE_{index}"] = f"/{BARE_START}/ {literal(_quoted(name))}"
            ways.append((rf"/[\s;,]/ BARE_{index}", f"rest_{index}"))
    # A lazy terminal ends at its first match, so free text can't hold a mark.
    for index, (mark, _) in enumerate(ways):
        rules[f"until_{index}[lazy]"] = f"TEXT {mark}"
    for index in range(len(use.schemas)) if use.bare else ():
        rules[f"at_once_{index}[lazy]"] = f"BARE_{index}"
    calls = [f"until_{index} {rest}" for index, (_, rest) in enumerate(ways)]
    calls += [f"at_once_{index} rest_{index}" for index in range(len(use.schemas)) if use.bare]
    return {"start": f"({' | '.join(calls)})* TEXT"} | rules


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _call_rules(use: ToolUse) -> Rules:
    """One call of any tool: `call` as JSON, `function` as Qwen3.5's tags, and `named` as newer Mistral's.

    `prefixed` is Gemma 4's, but with JSON for its arguments.
    """
    rules = {}
    calls = []
    functions = []
    named = []
    prefixed = []
    for index, (name, schema) in enumerate(use.schemas.items()):
        strict = name in use.strict
        rules[f"arguments_{index}"] = json_rule(schema if strict else {"type": "object"}, **_ANY_SPACING)
        rules[f"rest_{index}"] = rf'/, ?"(arguments|parameters)": ?/ arguments_{index} /(, ?"id": ?"\w{{1,32}}")?\}}/'
        calls.append(f"{literal(_quoted(name))} rest_{index}")
        named.append(rf"{literal(name)} /(\[CALL_ID\]\w{{1,32}})?\[ARGS\]/ arguments_{index}")
        prefixed.append(f"{literal(f'call:{name}')} arguments_{index}")
        parameters = _parameters(schema, f"parameter_{index}", rules) if strict else "any_parameter*"
        if parameters is not None and _fits_a_tag(name):
            opening = literal(f"{name}>\n")
            functions.append(f'{opening} {parameters} "</function>"')
    rules["call"] = f"/{BARE_START}/ ({' | '.join(calls)})"
    rules["function_rest"] = " | ".join(functions) or "call"
    rules["function"] = f"{literal(FUNCTION)} function_rest" if functions else "call"
    rules["prefixed"] = " | ".join(prefixed)
    rules["named"] = " | ".join(named)
    return rules


def _fits_a_tag(name: str) -> bool:
    return bool(re.fullmatch(r"[^<>\n]+", name))


def _parameters(function: Schema, prefix: str, rules: Rules) -> str | None:
    """In the schema's order. None where tags can't keep to the schema, which leaves the model JSON."""
    properties = function.get("properties", {})
    required = function.get("required", [])
    if function.keys() - _PLAIN_OBJECT or not isinstance(properties, dict) or not isinstance(required, list):
        return None
    if not all(map(_fits_a_tag, properties)) or not all(key in list(properties) for key in required):
        return None
    sequence = []
    for index, key in enumerate(properties):
        parameter = Parameter(function, key)
        if not isinstance(parameter.schema, dict):
            return None
        if parameter.is_any_text:
            value = "value"
        else:
            rules[f"{prefix}_{index}"] = _value(parameter, function)
            spellings = " | ".join([f"{prefix}_{index}", *_python_words(parameter)])
            value = rf'({spellings}) "\n</parameter>"'
        opening = literal(f"<parameter={key}>\n")
        sequence.append(rf'({opening} {value} "\n")' + ("" if key in required else "?"))
    return " ".join(sequence)


def _value(parameter: Parameter, function: Schema) -> str:
    if parameter.is_words:
        return " | ".join(map(literal, parameter.words + ["null"] * ("null" in parameter.types)))
    whole = {"$defs": {"function": _rebased(function, "#/$defs/function")}}
    uses_references = "$ref" in json.dumps(parameter.schema)
    own = _rebased(parameter.schema, "#/$defs/function")
    return json_rule({"allOf": [own]} | whole if uses_references else own, **_ANY_SPACING)


def _python_words(parameter: Parameter) -> list[str]:
    """Qwen3.5's template writes these, so the model does."""
    return ['"True"', '"False"'] * parameter.allows_any("boolean") + ['"None"'] * parameter.allows_any("null")


def _call_schema(use: ToolUse, key: str, place: str) -> Schema:
    """Of any one call, with its arguments under `key`. It is to stand at `place` in a schema."""
    calls = []
    for index, (name, schema) in enumerate(use.schemas.items()):
        bound = schema if use.required or name in use.strict else {"type": "object"}
        properties = {"name": {"const": name}, key: _rebased(bound, f"{place}/anyOf/{index}/properties/{key}")}
        calls.append({"type": "object", "properties": properties, "required": list(properties)})
    return {"anyOf": [call | {"additionalProperties": False} for call in calls]}


def _list_schema(use: ToolUse) -> Schema:
    items = _call_schema(use, "arguments", place="#/items")
    return {"type": "array", "items": items, "minItems": 1} | ({} if use.parallel else {"maxItems": 1})


def _rebased(node: Any, place: str) -> Any:
    """A schema whose references still hold when its root stands at `place` in another."""
    if isinstance(node, list):
        return [_rebased(item, place) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rebased(value, place) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved
