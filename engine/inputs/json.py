"""Reads JSON records: one a line, or the items of an array, or indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...model.base.errors import BatchError, brief
from .streams import MAX_LINE, TOO_LONG, InputRecord, Lines
from .table import Reading, has_columns

MAX_DEPTH = 128

STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_TOKEN = re.compile(STRING + r'|["\[\]{},]')


def read_json(lines: Lines, path: str, reading: Reading) -> Iterator[InputRecord]:
    """Data sets also come as one object, with the records in a list beside notes on them."""
    records = _records(lines, path)
    head = list(itertools.islice(records, 1))
    lists = [] if reading.legacy or not head else _lists_of_records(head[0].fields, reading)
    if lists:
        head += itertools.islice(records, 1)
    if not lists or len(head) > 1:
        yield from itertools.chain(head, records)
    elif len(lists) > 1:
        raise BatchError(f"{path} has records under each of {brief(lists, 200)}; give each list a file of its own")
    else:
        yield from (_record(number, item) for number, item in enumerate(head[0].fields[lists[0]], start=1))


def _lists_of_records(fields: dict[str, Any], reading: Reading) -> list[str]:
    """Their keys. None, if the object is itself a record."""

    def is_record(item: object) -> bool:
        return isinstance(item, dict) and has_columns(item, reading.wanted)

    if is_record(fields):
        return []
    return [key for key, value in fields.items() if isinstance(value, list) and any(map(is_record, value))]


def _record(number: int, value: object) -> InputRecord:
    if isinstance(value, dict):
        return InputRecord(number, number, value)
    return InputRecord(number, number, {}, f'it must be a JSON object like {{"prompt": "..."}}, not {brief(value)}')


def _records(lines: Lines, path: str) -> Iterator[InputRecord]:
    head = lines.peek(1)
    if head and not head[0].rstrip().endswith("}"):  # only then is a second line needed, which a pipe may withhold
        head = lines.peek(2)
    start = "".join(line[:200] for line in head)
    if re.match(r'\s*(\[\s*(\{|\]\s*$)|\{[ \t]*\n\s*")', start):
        texts: Iterator[tuple[int, str]] = enumerate(_items(lines.pieces(), path), start=1)
    else:
        texts = ((number, text) for number, text in lines if text.strip())
    for number, text in texts:
        try:
            if fault := lines.fault(text):
                raise ValueError(fault)
            record = _record(number, parse(text.strip()))
        except ValueError as error:
            record = InputRecord(number, number, {}, str(error))
        yield record


def parse(text: str) -> Any:
    """`json.loads`, with a limit on nesting and no key that hides another. Raises `ValueError`."""
    too_deep = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
        ) from None
    level = [value] if text.count("{") + text.count("[") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(too_deep)
    return value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"it has the key {brief(key)} twice")
        fields[key] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct)


def _items(pieces: Iterator[str], path: str) -> Iterator[str]:
    """Cuts the text at the ends of records, without parsing them, so that a bad one can fail alone."""
    text = ""
    start = 0  # of the record
    at = 0  # where the scan has reached
    depth = 0
    in_array = False
    count = 0
    while True:
        token = _TOKEN.search(text, at)
        if token is None or token[0] == '"':  # a lone quote opens a string whose end hasn't been read
            if token and "\n" in text[token.start() :]:
                raise BatchError(f"{path}: record {count + 1} has a string with no end; repair it")
            if len(text) - start > MAX_LINE + 1:
                raise BatchError(f"{path}: record {count + 1} can't be read: {TOO_LONG}, or a bracket is missing")
            if not (piece := next(pieces, "")):
                break
            at = (token.start() if token else len(text)) - start
            text = text[start:] + piece
            start = 0
            continue
        mark = token[0]
        at = token.end()
        item = None
        if mark == "[" and not depth and not in_array:
            in_array = True
            item = text[start : at - 1]
        elif mark in ("[", "{"):
            depth += 1
        elif mark in ("]", "}") and depth:
            depth -= 1
            item = None if depth else text[start:at]
        elif mark in ("]", ",") and not depth:
            in_array = in_array and mark == ","
            item = text[start : at - 1]
        if item is not None:
            start = at
            if item := item.strip().lstrip("\ufeff"):
                count += 1
                yield item
    if depth or in_array:
        raise BatchError(
            f"{path} ends inside record {count + 1} or its array: it is cut short, or a bracket is missing"
        )
    if text[start:].strip():
        yield text[start:]
