"""Reads the arguments of a call as Gemma 4 writes them: JSON with bare keys, and text between marks with no escapes.

    {city:<|"|>Paris<|"|>,days:3}

Ordinary JSON is read too, as that is what a grammar has the model write.
"""

import json
import re
from typing import Any

_TOKEN = re.compile(
    r"""\s*(?:<\|"\|>(?P<text>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|[][{},:]|(?P<word>[^][{},:"<\s][^][{},:"<]*))""", re.DOTALL
)
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}


def read(text: str, at: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends. Raises `ValueError` unless it is whole."""
    pieces = []
    depth = 0
    while token := _TOKEN.match(text, at):
        at = token.end()
        piece = token[0].strip()
        depth += _DEPTH.get(piece, 0)
        if token["text"] is not None:
            piece = json.dumps(token["text"])
        elif token["word"] and text.startswith(":", at):
            piece = json.dumps(piece)
        elif piece == "None":  # as the template spells null
            piece = "null"
        pieces.append(piece)
        if depth <= 0:
            return json.loads("".join(pieces), strict=False), at
    raise ValueError


_KEY = re.compile(r"""[\s,]*(?:<\|"\|>|["'])?([\w$.-]+)(?:<\|"\|>|["'])?\s*[:=]\s*""")
_CLOSER = re.compile(r"[\s,]*([]})])")
_END = r"(?=\s*(?:[]})]|,\s*[\w$.-]+\s*[:=]))"
_SCALAR = r"(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null|True|False|None)"
_UNMARKED = r"""((?:(?!<\|"\|>).)*?)"""
# In the order in which they are tried.
_TEXTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r'<\|"\|>(.*?)<\|"\|>',
        r"'(.*?)'(?=\s*[]}),])",
        _UNMARKED + r'(?<![:=,\[])<\|"\|>(?=\s*[]}),])',  # with only its closing mark
    )
]
_JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)


def read_loosely(text: str) -> Any:
    """The same with the model's slips allowed for. `text` is all of the arguments, with their brackets."""
    value, end = _object(text, 1)
    if text[end:].strip():
        raise ValueError
    return value


def _object(text: str, at: int) -> tuple[dict[str, Any], int]:
    fields = {}
    while not (closer := _CLOSER.match(text, at)):
        if not (key := _KEY.match(text, at)):
            raise ValueError
        fields[key[1]], at = _value(text, key.end(), _END)
    return fields, closer.end()


def _list(text: str, at: int) -> tuple[list[Any], int]:
    items = []
    while not (closer := _CLOSER.match(text, at)):
        item, at = _value(text, len(text) - len(text[at:].lstrip(" \n,")), r"(?=\s*[],])")
        items.append(item)
    return items, closer.end()


def _value(text: str, at: int, end: str) -> tuple[Any, int]:
    if text.startswith("{", at):
        return _object(text, at + 1)
    if text.startswith("[", at):
        return _list(text, at + 1)
    if found := re.compile(_SCALAR + end).match(text, at) or _JSON_TEXT.match(text, at):
        spelled = found[0] if found[0].startswith('"') else found[0].lower().replace("none", "null")
        return json.loads(spelled, strict=False), found.end()
    for pattern in (*_TEXTS, re.compile(_UNMARKED + end, re.DOTALL)):
        if (found := pattern.match(text, at)) and found.end() > at:
            return found[1], found.end()
    raise ValueError
