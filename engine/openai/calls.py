"""Finds the tool calls in a reply, whole or as it streams.

Qwen2.5, Qwen3    <tool_call>{"name": NAME, "arguments": {...}}</tool_call>
Qwen3.5           <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
Llama 3           {"name": NAME, "parameters": {...}}, at a line's start or after <|python_tag|>
Mistral, Granite  [TOOL_CALLS] or <|tool_call|>, and a JSON list of calls
Newer Mistral     [TOOL_CALLS]NAME[ARGS]{...}
Gemma 4           <|tool_call>call:NAME{KEY:VALUE,...}<tool_call|>

A call that a request demands is a JSON list with no mark. A grammar makes it, so any model can.
`slips.py` reads calls that are almost in these forms.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import gemma_arguments, slips
from .slips import DECODER
from .tools import Parameter, ToolUse

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
LIST_MARKS = ("[TOOL_CALLS]", "<|tool_call|>")
PYTHON_TAG = "<|python_tag|>"
GEMMA_OPEN = "<|tool_call>"
GEMMA_CLOSE = "<tool_call|>"
FUNCTION = "<function="  # Qwen may begin here, with no `OPEN`
MARKS = (OPEN, *LIST_MARKS, PYTHON_TAG, GEMMA_OPEN, FUNCTION)
_CLOSING = {OPEN: CLOSE, FUNCTION: CLOSE, GEMMA_OPEN: GEMMA_CLOSE}
# How a call with no mark begins, up to its name. llguidance reads this pattern too.
BARE_START = r'\{[ \t\n]{0,16}("type": ?"function",[ \t\n]{0,16})?"name": ?'
_LONGEST_BARE_START = 64

_IN_A_THOUGHT = re.compile(f"{OPEN}|{FUNCTION}")
_BLANK = re.compile(r"\s*")
_FUNCTION = re.compile(r"<function=([^<>\n]+)>\s*")
_PARAMETER = re.compile(
    r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>\s*(?:</tool_call>|\Z))", re.DOTALL
)
_NEXT_PARAMETER = re.compile(r"^<parameter=[^<>\n]+>$", re.MULTILINE)
_INLINE = re.compile(r"^<parameter=([^<>\n]+)>", re.MULTILINE)  # the same, with its value on that line
_NAME_AND_ARGS = re.compile(r"([^\[\]\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_GEMMA_NAME = re.compile(r"call:([^{}\s]+)\s*")
_LOOSE_GEMMA = re.compile(r"(?:call)?:?\s*([^{}()\s]+)\s*([{(].*?)<tool_call\|>", re.DOTALL)
_ARGUMENTS = {"arguments", "parameters"}
_LABELS = {"name", "type", "id"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallFinder:
    """Splits one reply into content and calls. What is no whole, well-formed call of a known tool stays content."""

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._text = ""
        self._given = 0  # where the text that is held back begins
        self._searched = 0  # no call begins between that and this
        self._call_end = -1
        self.found = 0
        marks = [mark for mark in MARKS if mark != FUNCTION or not use.legacy]
        names = [json.dumps(name, ensure_ascii=False) for name in use.schemas]
        self._opener = re.compile("|".join(map(re.escape, marks)) + (r"|\{" if use.bare or use.allows_slips else ""))
        self._bare = re.compile(f"{BARE_START}({'|'.join(map(re.escape, names))})")
        self._bare_length = _LONGEST_BARE_START + max(map(len, names))

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        """Text is held back while it could be part of a call, or of the blank space around one."""
        self._text += text
        if self._use.required:
            return self._listed() if last else ("", [])
        content = ""
        calls: list[ToolCall] = []
        while (start := self._next_start(last)) is not None:
            try:
                found, end = self._read_or_mend(start, last)
                if self._is_only_mentioned(start, end):
                    raise ValueError
            except (ValueError, RecursionError):
                if not last:  # it may yet become a call
                    return content + self._release(start), calls
                self._searched = start + 1
                continue
            content += self._release(start)
            calls += found if self._use.parallel else found[: 0 if self.found else 1]
            self.found += len(found)
            self._given = self._searched = self._call_end = end
        if not last:
            return content + self._release(self._searched), calls
        return content + (self._release(len(self._text)) if self.found else self._text[self._given :]), calls

    def _release(self, end: int) -> str:
        ready = self._text[self._given : end].rstrip()
        if self._given == self._call_end and ready.lstrip() in (";", ","):  # Llama 3 puts one between calls
            return ""
        self._given += len(ready)
        return ready

    def _next_start(self, last: bool) -> int | None:
        """Of a call, or of what could become one."""
        text = self._text
        while opener := self._opener.search(text, self._searched):
            start = self._searched = opener.start()
            if self._may_start(start, opener[0], last):
                return start
            self._searched += 1
        self._searched = max(self._searched, len(text) - _begun(text, MARKS))
        return None

    def _may_start(self, start: int, opener: str, last: bool) -> bool:
        text = self._text
        since = max(self._call_end, 0)
        opens_the_reply = start - since < 64 and text[since:start].strip() in (("", ";", ",") if self.found else ("",))
        if self._use.formatted and not opens_the_reply:  # the answer only quotes it
            return False
        if opener == FUNCTION:  # unless it is quoted as code
            return not (text.count("```", since, start) % 2 or text.endswith("`", 0, start))
        if opener != "{":
            return True
        if not opens_the_reply and text[start - 1] != "\n":
            return False
        if text.count("```", since, start) % 2 or text.endswith(f"{OPEN}\n", 0, start):  # an example, or a broken call
            return False
        return bool(self._bare.match(text, start)) or (not last and len(text) - start < self._bare_length)

    def _read_or_mend(self, start: int, last: bool) -> tuple[list[ToolCall], int]:
        """Only at the reply's end is it sure that a call is not well-formed."""
        try:
            return self._read(start, last)
        except ValueError:
            if not (last and self._use.allows_slips):
                raise
        values, end = self._mended(start)
        if not values:
            raise ValueError
        return list(map(self._call, values)), end

    def _is_only_mentioned(self, start: int, end: int) -> bool:
        """In the middle of a line, and with neither of a call's outer tags."""
        text = self._text
        before = text[max(text.rfind("\n", 0, start), self._call_end, 0) : start]
        return text.startswith(FUNCTION, start) and bool(before.strip()) and not text.endswith(CLOSE, 0, end)

    def _mark_at(self, start: int) -> tuple[str, int]:
        """The mark of the call that begins here, if it has one, and where the call's own text begins."""
        mark = next((mark for mark in MARKS if self._text.startswith(mark, start)), "")
        return mark, start if mark == FUNCTION else self._past_blanks(start + len(mark))

    def _mended(self, start: int) -> tuple[list[Any], int]:
        text = self._text
        mark, at = self._mark_at(start)
        if text.startswith(FUNCTION, at):
            written, inner, end = slips.read_tags(text, at)
            name = self._use.function_named(written)
            if isinstance(inner, str):
                (arguments,) = slips.read_objects(inner)
            else:
                schema = self._use.schemas[name]
                arguments = {key: _typed(value, Parameter(schema, key), False) for key, value in inner.items()}
            return [{"name": name, "arguments": arguments}], end
        if mark == GEMMA_OPEN and (named := _LOOSE_GEMMA.match(text, at)):
            return [{"name": named[1], "arguments": gemma_arguments.read_loosely(named[2])}], named.end()
        if mark == OPEN and (ending := re.compile(f"{CLOSE}|(?={OPEN})").search(text, at)):
            return slips.read_objects(text[at : ending.start()]), ending.end()
        raise ValueError

    def _read(self, start: int, last: bool) -> tuple[list[ToolCall], int]:
        """The calls that begin here, and where they end. Raises `ValueError` unless they are whole."""
        text = self._text
        mark, at = self._mark_at(start)
        lacks_opening = not mark and not self._use.bare  # only its closing tag shows that it is a call
        closing = CLOSE if lacks_opening else _CLOSING.get(mark)
        if closing and not last and text.find(closing, at) < 0:
            raise ValueError
        if mark in (OPEN, FUNCTION) and text.startswith("<", at):
            value, at = self._read_tags(at)
        elif mark in LIST_MARKS and (named := _NAME_AND_ARGS.match(text, at)):
            arguments, at = DECODER.raw_decode(text, self._past_blanks(named.end()))
            value = {"name": named[1], "arguments": arguments}
        elif mark == GEMMA_OPEN and (named := _GEMMA_NAME.match(text, at)):
            arguments, at = gemma_arguments.read(text, named.end())
            value = {"name": named[1], "arguments": arguments}
        elif mark or self._bare.match(text, at):
            value, at = DECODER.raw_decode(text, at)
        else:
            raise ValueError
        if closing:
            at = self._past_blanks(at)
            if text.startswith(closing, at):
                at += len(closing)
            elif lacks_opening or not last or at < len(text):  # the reply may end with no closing tag
                raise ValueError
        if not mark and not value.keys() & _ARGUMENTS:
            raise ValueError
        return list(map(self._call, value if isinstance(value, list) and value else [value])), at

    def _past_blanks(self, at: int) -> int:
        blanks = _BLANK.match(self._text, at)
        return blanks.end() if blanks else at

    def _read_tags(self, at: int) -> tuple[Any, int]:
        text = self._text
        if not (function := _FUNCTION.match(text, at)) or function[1] not in self._use.schemas:
            raise ValueError
        name = function[1]
        arguments = {}
        at = function.end()
        while tagged := _PARAMETER.match(text, at):
            key, value = tagged.groups()
            strict = name in self._use.strict
            if not strict and _NEXT_PARAMETER.search(value):  # its own closing tag is missing
                raise ValueError
            schema = self._use.schemas[name]
            if self._use.allows_slips and any(Parameter(schema, other).schema for other in _INLINE.findall(value)):
                raise ValueError
            arguments[key] = _typed(value, Parameter(schema, key), strict)
            at = tagged.end()
        if not text.startswith("</function>", at):
            raise ValueError
        return {"name": name, "arguments": arguments}, at + len("</function>")

    def _call(self, value: Any) -> ToolCall:
        use = self._use
        name = use.function_named(value.get("name") if isinstance(value, dict) else None)
        if value.keys() - _LABELS and not value.keys() & _ARGUMENTS:  # its arguments are somewhere else
            raise ValueError
        arguments = value.get("arguments", value.get("parameters")) or {}
        arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError
        if not (use.legacy or use.required or name in use.strict):
            arguments = slips.typed(arguments, use.schemas[name], use.schemas[name])
        return ToolCall(name, _as_json(arguments))

    def _listed(self) -> tuple[str, list[ToolCall]]:
        """The list is the last line. Any content stands before it."""
        content, _, line = self._text.rpartition("\n")
        with contextlib.suppress(ValueError, RecursionError):  # it was cut short
            listed, _ = DECODER.raw_decode(line.lstrip())  # the end token may follow
            if isinstance(listed, list) and listed:
                calls = list(map(self._call, listed))
                self.found = len(calls)
                return content, calls
        return self._text, []


class ThoughtFilter:
    """Qwen3.5 sometimes makes its calls and ends the reply without closing its thought.

    A call in a thought that goes on, or closes, was only considered.
    """

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._held = ""

    def feed(self, reasoning: str, *, over: bool, unclosed: bool) -> tuple[str, str]:
        """Returns what is sure to be thought and, once it is `over`, the text of any calls that end an unclosed one."""
        held = self._held + reasoning
        self._held = ""
        if not over:
            found = _IN_A_THOUGHT.search(held)
            start = found.start() if found else len(held) - _begun(held, (OPEN, FUNCTION))
            ready = held[:start].rstrip()
            self._held = held[len(ready) :]
            return ready, ""
        for mark in _IN_A_THOUGHT.finditer(held) if unclosed and not self._use.constrained else ():
            content, calls = CallFinder(self._use).feed(held[mark.start() :], last=True)
            if calls and not content:
                return held[: mark.start()].rstrip(), held[mark.start() :]
        return held, ""


def _begun(text: str, marks: Iterable[str]) -> int:
    """The length of the longest ending that could become one of these."""
    return max(size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size]))


def _typed(text: str, parameter: Parameter, strict: bool) -> Any:
    """The template spells True and None as Python does. Under a grammar, text with further limits is in quotes."""
    word = _PYTHON_WORDS.get(text.strip(), text)
    unquoted = (parameter.is_any_text or parameter.is_words) if strict else "string" in parameter.types
    is_null = "null" in parameter.types and word == "null" and text not in parameter.words
    if unquoted and not is_null:
        return text
    with contextlib.suppress(ValueError, RecursionError):
        value = DECODER.decode(word)
        _as_json(value)
        return value
    return text


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
