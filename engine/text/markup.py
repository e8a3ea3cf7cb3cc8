"""Keeps users' text from becoming a model's markup: its special tokens, and its tags for thoughts and tools.

On its way through a template, each such token in a user's text has a secret mark inside it, so the template doesn't
know it. The result is `Quoted` text, which tells the tokenizer where the marks were.
"""

import itertools
import re
import secrets
import string
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import SupportsIndex

from ...model.base.errors import RequestError

MAX_QUOTED = 100_000  # tokens of markup in the users' part of one prompt
IMAGE_PLACEHOLDERS = {"qwen3_5": "<|image_pad|>", "siglip": "<image>"}  # by kind of tower

# Letters pass through a template's filters unchanged.
_MARK = "".join(secrets.choice(string.ascii_lowercase) for _ in range(20))


class Quoted(str):
    """Text with `breaks`, which are offsets that no token of markup may span. Slices and `+` keep them."""

    breaks: tuple[int, ...] = ()

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = super().__getitem__(key)
        if not isinstance(key, slice) or key.step not in (None, 1):
            return text
        start, end, _ = key.indices(len(self))
        return _with_breaks(text, [at - start for at in self.breaks if start < at < end])

    def __add__(self, other: str) -> str:
        return _joined(self, other)

    def __radd__(self, other: str) -> str:
        return _joined(other, self)

    def matches(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """Those that span no break."""
        for start, end in itertools.pairwise((0, *self.breaks, len(self))):
            yield from pattern.finditer(self, start, end)


def _with_breaks(text: str, breaks: Sequence[int]) -> str:
    if not breaks:
        return text
    quoted = Quoted(text)
    quoted.breaks = tuple(breaks)
    return quoted


def _joined(first: str, second: str) -> str:
    before, after = (text.breaks if isinstance(text, Quoted) else () for text in (first, second))
    return _with_breaks("".join((first, second)), [*before, *(len(first) + at for at in after)])


class Markup:
    """With no tokens, it leaves all text as it is."""

    def __init__(self, tokens: Collection[str] = ()) -> None:
        self.tokens = frozenset(token for token in tokens if len(token) > 1)
        self.pattern = re.compile(_any_of(sorted(self.tokens)) or "(?!)")
        self._longest = max(map(len, self.tokens), default=0)
        self._beginnings = {token[:end] for token in self.tokens for end in range(1, len(token))}

    def marked(self, values: Iterable[object]) -> list[object]:
        """Users' texts, or lists and mappings of them, as a template is to get them."""
        count = itertools.count(1)

        def mark(value: object) -> object:
            if isinstance(value, Mapping):
                return {mark(key): mark(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(mark, value))
            if not isinstance(value, str):
                return value
            cuts = []
            for start in self._starts(value):
                if next(count) > MAX_QUOTED:
                    raise RequestError(f"the text spells out more than the limit of {MAX_QUOTED:,} special tokens")
                cuts.append(start + 1)
            return _MARK.join(value[start:end] for start, end in itertools.pairwise((0, *cuts, len(value))))

        try:
            return list(map(mark, values))
        except RecursionError:
            raise RequestError("a message is nested too deep, or holds itself") from None

    def _starts(self, text: str) -> Iterator[int]:
        """Of each token, and of an ending that the next text could make into one."""
        last = -1
        while found := self.pattern.search(text, last + 1):
            last = found.start()
            yield last
        end = len(text.rstrip())
        yield from (at for at in range(max(end - self._longest, last + 1), end) if text[at:end] in self._beginnings)

    def unmarked(self, text: str) -> str:
        """A template's result."""
        pieces = text.split(_MARK)
        plain = "".join(pieces)
        breaks = itertools.accumulate(map(len, pieces[:-1]))
        return _with_breaks(plain, [at for at in breaks if self._is_spanned(plain, at)])

    def _is_spanned(self, text: str, at: int) -> bool:
        start = max(at - self._longest, 0)
        while (found := self.pattern.search(text, start, at + self._longest)) and found.start() < at:
            if found.end() > at:
                return True
            start = found.start() + 1
        return False

    def filled(self, own: Sequence[str], cells: Sequence[str]) -> str:
        """The pieces of a template's `own` text, with a cell between each two."""
        between = [f"{_MARK}{cell}" for cell in self.marked(cells)]
        return self.unmarked("".join(map("".join, zip(own, [*between, ""], strict=True))))


def _any_of(words: Sequence[str]) -> str:
    """A pattern for the longest of these sorted words. As a tree, it takes no longer for a thousand than for ten."""
    branches = []
    for first, group in itertools.groupby(filter(None, words), key=lambda word: word[0]):
        branches.append(re.escape(first) + _any_of([word[1:] for word in group]))
    if not branches:
        return ""
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


NO_MARKUP = Markup()
