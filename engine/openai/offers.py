"""Chat templates know only functions. So OpenAI's other kinds of tool become functions, and their calls are put back.

A `custom` tool takes one text, and a `namespace` is a prefix of its tools' names.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...model.base.errors import RequestError, brief
from ..text.conversation import full_name

Json = dict[str, Any]


class Offer(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False

    def call(self, arguments: str) -> Json:
        """The fields of a call, as a chat reply has them."""
        names = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if not self.custom:
            return {"type": "function", "function": names | {"arguments": arguments}}
        values = list(json.loads(arguments).values())
        text = values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
        return {"type": "custom", "custom": names | {"input": text}}


def as_functions(tools: list[Any], choice: object) -> tuple[list[Any], object, dict[str, Offer]]:
    """Returns the tools that may be called, `tool_choice`, and what each function stands for."""
    pairs = [pair for tool in tools for pair in _functions(tool, None, "")]
    offers = {function["function"]["name"]: offer for function, offer in pairs}
    functions = [function for function, _ in pairs]
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            allowed = {name for each in listed for name in _named(each, offers)}
            return [each for each in functions if each["function"]["name"] in allowed], mode, offers
        case {"type": "function" | "custom"}:
            name, *others = _named(choice, offers)
            if others:
                raise RequestError(f"tool_choice names a tool that several namespaces have: {brief([name, *others])}")
            return functions, {"type": "function", "function": {"name": name}}, offers
    return functions, choice, offers


def _functions(tool: object, namespace: str | None, about: str) -> Iterator[tuple[Json, Offer]]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if namespace is None:
            yield tool, Offer(name)  # type: ignore[misc]
        case {"type": "function", "function": {"name": str(name)} as function}:
            yield _function(dict(function), name, namespace, about), Offer(name, namespace)
        case {"type": "custom", "custom": {"name": str(name)} as custom}:
            yield _function(_taking_text(custom), name, namespace, about), Offer(name, namespace, custom=True)
        case {"type": "namespace", "name": str(name), "tools": list(members), **rest} if namespace is None:
            for member in members:
                yield from _functions(member, name, str(rest.get("description") or ""))
        case _:
            raise RequestError(
                'a tool is {"type": "function", "function": {"name": ..., "parameters": SCHEMA}}, a custom tool or a '
                f"namespace of those, not {brief(tool)}"
            )


def _function(fields: Json, name: str, namespace: str | None, about: str) -> Json:
    description = "\n".join(str(text) for text in (about, fields.get("description")) if text)
    function = fields | {"name": full_name(name, namespace), "description": description or None}
    return {"type": "function", "function": function}


def _taking_text(custom: Mapping[Any, Any]) -> Json:
    """A regex binds the text as a strict schema does. A Lark grammar can't inside JSON, so the model is shown it."""
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    match custom.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(definition)}}:
            text["pattern"] = f"^(?:{definition})$"
        case {"type": "grammar", "grammar": {"syntax": "lark", "definition": str(definition)}}:
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
        case other:
            raise RequestError(f"a custom tool's format is text, or a grammar in lark or regex, not {brief(other)}")
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {
        "name": None,
        "description": custom.get("description"),
        "parameters": schema,
        "strict": "pattern" in text or None,
    }


def _named(choice: object, offers: Mapping[str, Offer]) -> list[str]:
    """The functions that an entry of `tool_choice` means."""
    names = []
    match choice:
        case {"type": "namespace", "name": str(namespace)}:
            names = [key for key, offer in offers.items() if offer.namespace == namespace]
        case {"type": str(kind), **rest} if isinstance(named := rest.get(kind), Mapping):
            whole = full_name(named.get("name"), named.get("namespace"))
            names = [key for key in offers if key == whole] or [key for key in offers if offers[key].name == whole]
    if not names:
        raise RequestError(f"tool_choice names {brief(choice)}, which is not among tools")
    return names
