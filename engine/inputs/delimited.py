"""Reads CSV and TSV, as spreadsheets save them and as scripts write them."""

import contextlib
import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...model.base.errors import BatchError, brief
from .streams import MAX_LINE, InputRecord, Lines
from .table import HEADER_WITHIN, Reading, TableRow, Wanted, filled, has_columns, is_title, no_columns, records

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_LINES = 8  # its cells may hold line breaks
_HEADER_CHARACTERS = 100_000
_DOUBLED_QUOTES = re.compile(
    r'(?:^|\t)"(?=[^\t]*?[^\t"]"")(?:[^"\t]|"")*+"(?=\t|$)'
)  # a cell that only a quoting writer makes


class Header(NamedTuple):
    at: int  # among the lines that aren't blank
    lines: int
    cells: list[str]
    delimiter: str


def find_header(head: list[str], wanted: Wanted, path: str) -> Header | None:
    """The first row that names the wanted columns, unless it is a title that happens to."""
    head = [line[:_HEADER_CHARACTERS] for line in head]
    found = filter(None, (_header_at(head, at, wanted) for at in range(len(head))))
    first = next(found, None)
    if first is None or filled(first.cells) == len(first.cells) > 1:
        return first
    for later in found:
        if is_title(path, first.cells, later.cells, wanted):
            return later
        if len(first.cells) == 1 and len(later.cells) > 1 and heads_a_table(head, later):
            if later.at > first.at + 1 or f"{later.delimiter} " in head[later.at]:
                either = " or ".join(brief(head[header.at].strip()) for header in (first, later))
                raise BatchError(
                    f"the header of {path} could be {either}; "
                    "remove the first if it is a title, or else put the second in quotes"
                )
            return later
    return first


def _header_at(head: list[str], at: int, wanted: Wanted) -> Header | None:
    """With the delimiter that splits it into the most."""
    fitting = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(head[at : at + _HEADER_LINES], delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            if has_columns(cells := next(reader), wanted):
                fitting.append(Header(at, reader.line_num, cells, delimiter if len(cells) > 1 else _NO_DELIMITER))
    return max(fitting, key=lambda header: len(header.cells), default=None)


def heads_a_table(head: list[str], header: Header) -> bool:
    """Whether most of the rows under it have its number of cells."""
    below = [line[:_HEADER_CHARACTERS] for line in head[header.at + header.lines :]]
    try:
        widths = list(map(len, csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)))
    except csv.Error:
        return False
    return 2 * widths.count(len(header.cells)) > len(widths)


def read_delimited(lines: Lines, path: str, reading: Reading) -> Iterator[InputRecord]:
    wanted = reading.wanted
    quoting = reading.quoting
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE + 2))
    if not (head := lines.peek(HEADER_WITHIN)):
        return
    if (header := find_header(head, wanted, path)) is None:
        fault = lines.fault(head[0])
        raise BatchError(f"can't read {path}: {fault}") if fault else no_columns(path, wanted, _every_split(head))
    above = header.at
    while above:
        above -= bool(next(lines)[1].strip())
    lines.peek(1)
    text = "".join(head[header.at : header.at + header.lines])
    if fault := lines.fault(text):
        raise BatchError(f"can't read the header of {path}: {fault}")
    delimiter = header.delimiter
    titles = next(csv.reader((line for _, line in lines), delimiter=delimiter, skipinitialspace=True))
    padded = len(titles) > 1 and all(title.startswith(" ") for title in text.split(delimiter)[1:])
    is_tsv = delimiter == "\t" or (delimiter == _NO_DELIMITER and ".tsv" in path.lower())
    if quoting is None and (not is_tsv or text.startswith('"')):
        quoting = True
    rows = _Rows(lines, path, delimiter, len(titles), padded, quoting, reading.legacy)
    yield from records(path, titles, rows, reading)


def _every_split(head: list[str]) -> list[list[str]]:
    """Each line as a header, with its commonest delimiter."""
    lines = [line[:_HEADER_CHARACTERS].strip() for line in head]
    return [[cell.strip(' "') for cell in line.split(max(_DELIMITERS, key=line.count))] for line in lines]


class _Rows:
    """Spreadsheets quote a TSV's cells as they do a CSV's. Many scripts don't, and there a quote is only a character.

    With `quoting` None, each row is judged by itself.
    """

    def __init__(
        self, lines: Lines, path: str, delimiter: str, width: int, padded: bool, quoting: bool | None, legacy: bool
    ) -> None:
        self._lines = lines
        self._path = path
        self._delimiter = delimiter
        self._width = width
        self._padded = padded
        self._quoting = quoting
        self._legacy = legacy
        self._open_until = 0  # a quote that is open at the end of a line before this one is never closed
        self._writer_quotes = quoting is None and any(map(_DOUBLED_QUOTES.search, lines.peek(HEADER_WITHIN)))

    def __iter__(self) -> Iterator[TableRow]:
        while row := self._next():
            number, cells, error = row
            if not error and any(cells[self._width :]):
                error = (
                    f"it has {len(cells)} cells for {self._width} columns; quote a cell that holds {self._delimiter!r}"
                )
            yield TableRow(number, cells, error)

    def _next(self) -> tuple[int, list[str], str | None] | None:
        """A stray quote would swallow the rows after it. So when a row fails, all but its first line are read again."""
        lines = self._lines
        taken: list[tuple[int, str]] = []

        def feed() -> Iterator[str]:
            size = 0
            for item in lines:
                taken.append(item)
                size += len(item[1])
                if len(taken) > 1 and (item[0] <= self._open_until or size > MAX_LINE):
                    return
                yield item[1]

        quoting: Any = csv.QUOTE_NONE if self._quoting is False else csv.QUOTE_MINIMAL
        reader = csv.reader(
            feed(), delimiter=self._delimiter, skipinitialspace=self._padded, strict=True, quoting=quoting
        )
        try:
            cells = next(reader, None)
        except csv.Error as problem:
            lines.put_back(taken[1:])
            self._open_until = max(self._open_until, taken[-1][0])  # else each of them would read as far again
            number, text = taken[0]
            error = None if self._quoting is None else f'its quotes are unbalanced ({problem}); write a quote as ""'
            return number, self._split(text), lines.fault(text) or error
        if cells is None:
            return None
        number = taken[0][0]
        texts = [text for _, text in taken]
        if self._quoting is None and '"' in texts[0]:
            judged = self._judged(number, texts, cells)
            if judged is None:
                return number, cells, "its quotes could be quoting, or part of the text; set quoting to true or false"
            cells = judged
        if len(texts) > 1 and any(cells[self._width :]):
            error = f"its quotes make one row of {len(cells)} cells from it and the next {len(texts) - 1} lines"
            return number, cells, error
        return number, cells, lines.fault("".join(texts))

    def _split(self, line: str) -> list[str]:
        return line.removesuffix("\n").split(self._delimiter)

    def _judged(self, number: int, texts: list[str], quoted: list[str]) -> list[str] | None:
        """A row can be read with quotes as quoting. This decides whether it was written so. None if nothing shows."""
        plain = list(map(self._split, texts))
        is_short = len(texts) == 1 and len(plain[0]) < self._width and not self._legacy  # its last cells are left out
        if plain == [quoted] or (any(len(cells) != self._width for cells in plain) and not is_short):
            return quoted
        if any('"' in cell for cell in quoted) and re.search(r'[^\t\n"]""|""[^\t\n"]|""""', "".join(texts)):
            self._writer_quotes = True
            return quoted  # doubled quotes inside a cell
        if len(texts) == 1:
            changed = [cell for cell, written in zip(quoted, plain[0], strict=False) if cell != written]
            if len(quoted) < len(plain[0]) or not any(re.search('[,"]|^$', cell) for cell in changed):
                return plain[0]  # nothing in them needs quoting. Excel quotes a comma, even here
            return quoted if self._writer_quotes or self._legacy else None
        could_be_rows = self._width > 1 and all(cell.strip('" ') for cells in plain for cell in cells)
        has_a_lone_quote = any(cell.strip() == '"' for cells in plain for cell in cells)
        if could_be_rows or not (has_a_lone_quote or self._writer_quotes or self._legacy):
            raise BatchError(
                f"the quotes in line {number} of {self._path} could be quoting, or part of the text, which makes one "
                f"row or {len(texts)}; set quoting to true or false"
            )
        return quoted
