"""Reads JSON records: one a line, or the items of an array, or indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...model.base.errors import BatchError, brief
from .streams import MAX_LINE, PIECE, TOO_LONG, InputRecord, Lines
from .table import Reading, has_columns

MAX_DEPTH = 128
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

_BETWEEN = re.compile(r"[\s,\ufeff]*")  # records. Files that were joined have marks inside
_LOOKAHEAD = 64  # characters that show that a number has ended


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
    try:
        value = _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(_described(error)) from None
    level = [value] if text.count("{") + text.count("[") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(_TOO_DEEP)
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
    """The text of each record. Python's decoder finds its end, as ijson refuses the NaN that Python writes."""
    decoder = json.JSONDecoder(parse_int=str, strict=False)  # `parse` judges the rest
    text = ""
    at = 0
    in_array = False
    ended = False
    count = 0
    while True:
        at = found.end() if (found := _BETWEEN.match(text, at)) else at
        if text.startswith("]" if in_array else "[", at):
            in_array = not in_array
            at += 1
            continue
        if ended and at == len(text) and not in_array:
            return
        try:
            _, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if ended or len(text) - at > MAX_LINE:
                reason = _described(error, at) if ended else f"{_described(error, at)}, or {TOO_LONG}"
                raise BatchError(f"{path}: record {count + 1} can't be read, as {reason}; repair it") from None
        else:
            if ended or end + _LOOKAHEAD < len(text):
                count += 1
                yield text[at:end]
                at = end
                continue
        more = list(itertools.islice(pieces, 1 + (len(text) - at) // PIECE))  # so that a long record takes few tries
        ended = not more
        text = "".join([text[at:], *more])
        at = 0


def _described(error: Exception, start: int = 0) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP
    ending = "; it may be cut short" if error.pos >= len(error.doc.rstrip()) or "Unterminated" in error.msg else ""
    return f"it is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos - start + 1}{ending}"
