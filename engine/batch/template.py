"""Makes a prompt from a record's columns. A cell's text is never a template."""

import itertools
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from ...model.base.errors import OptionError, RequestError, brief
from ..inputs.json import parse
from ..inputs.table import Wanted, fold
from ..text.markup import Markup

log = logging.getLogger("headrace")

_BRACES = re.compile(r"\{\{|\{(?P<name>(?!\s*(?:\}|[\"'][^{}]*[\"']\s*:))[^{}\n]+)\}|[{}]")  # JSON is no placeholder
_LEGACY_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^\W\d][\w .-]*(?:\[[^\[\]{}]+\])*)\}")
_INDEXED = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])+)")
_INDEX = re.compile(r"\[['\"]?(.+?)['\"]?\]")
_MOST_READINGS = 256  # of a template's placeholders, among which a table's header is looked for


def find_key(fields: Mapping[str, Any], column: str) -> str | None:
    """The field of that name, in any case."""
    if column in fields:
        return column
    folded = fold(column)
    return next((key for key in fields if fold(key) == folded), None)


def cell(fields: Mapping[str, Any], column: str) -> Any:
    if (key := find_key(fields, column)) is None:
        raise RequestError(f"it has no {brief(column)}")
    if fields[key] is None:
        raise RequestError(f"its {brief(key)} is empty")
    return fields[key]


def warn_of_typed_escapes(name: str, text: str | None) -> None:
    if typed := re.search(r"\\[nt]", text or ""):
        log.warning("%s has a typed %s, which goes in as those two characters; in bash, write $'...'", name, typed[0])


class Template:
    """`{Price [USD]}` is the column of that name, or else an item of the column `Price`."""

    def __init__(self, text: str, markup: Markup, legacy: bool, may_be_constant: bool = False) -> None:
        self._markup = markup
        self._own, self._names = _parsed(text, _LEGACY_BRACES if legacy else _BRACES)
        if not self._names and not may_be_constant:
            raise OptionError(f"template={brief(text)} names no column; write one as {{name}}")
        self._legacy = legacy

    @property
    def wanted(self) -> Wanted:
        names = list(dict.fromkeys(self._names))
        readings = itertools.product(*(dict.fromkeys((_split(name)[0], name)) for name in names))
        return [*itertools.islice(readings, _MOST_READINGS), names]

    def columns(self, fields: Mapping[str, Any]) -> list[str]:
        """Those that it reads of a record."""
        return [self._resolved(fields, name)[0] for name in self._names]

    def fill(self, fields: Mapping[str, Any]) -> str:
        """Special tokens in a cell stay text."""
        cells = []
        for name in self._names:
            column, indices = self._resolved(fields, name)
            if find_key(fields, column) is None:
                raise RequestError(f"it has no {brief(column)} for the template; write a brace as {{{{ or }}}}")
            value = cell(fields, column)
            for index in indices:
                value = _item(value, index, f"{{{name}}}")
            cells.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return self._markup.filled(self._own, cells)

    def _resolved(self, fields: Mapping[str, Any], name: str) -> tuple[str, list[str]]:
        return (name, []) if not self._legacy and find_key(fields, name) is not None else _split(name)


def _parsed(text: str, braces: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """The template's own pieces of text, and the names between them."""
    own = [""]
    names = []
    opened = []  # `}}` is one brace, unless it closes two single ones, as in an example of JSON
    at = 0
    while found := braces.search(text, at):
        own[-1] += text[at : found.start()]
        at = found.end()
        if found["name"]:
            names.append(found["name"])
            own.append("")
            continue
        own[-1] += found[0][0]
        if found[0] != "}":
            opened.append(found[0])
        elif (opened.pop() if opened else "{{") == "{{" and text.startswith("}", at):
            at += 1
    own[-1] += text[at:]
    return own, names


def _split(name: str) -> tuple[str, list[str]]:
    """A column, and the indices after it."""
    found = _INDEXED.fullmatch(name)
    return (found[1], _INDEX.findall(found[2])) if found else (name, [])


def _item(value: Any, index: str, placeholder: str) -> Any:
    """In a table, a list or a mapping is a cell of JSON."""
    try:
        holder = parse(value) if isinstance(value, str) else value
        item = holder[int(index)] if isinstance(holder, list) else holder[index]
    except (ValueError, LookupError, TypeError):
        item = None
    if item is None:
        raise RequestError(f"it has nothing for {placeholder}, as {brief(value)} has no item {index}")
    return item
