"""Works out an input's format and reads its records."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Generator
from pathlib import PurePath

from ...model.base.errors import BatchError
from .cells import Titles
from .delimited import Header, find_header, heads_a_table, read_delimited
from .excel import read_excel
from .json import read_json
from .parquet import read_parquet
from .streams import InputRecord, Lines, Spool, open_bytes
from .table import HEADER_WITHIN, Reading

log = logging.getLogger("headrace")

_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
TABLES_OF_TEXT = ("csv", "tsv", "xlsx")  # their cells have no types
TABLES = (*TABLES_OF_TEXT, "parquet", "dataframe")
TEXT_COLUMN = "prompt"  # the one field of a line of plain text


class Reader:
    """`format` is known once the first record has been read."""

    def __init__(
        self, path: str, input_format: str | None, encoding: str | None, reading: Reading, spool: Spool | None = None
    ) -> None:
        self._path = path
        self._spool = spool
        self._encoding = encoding
        self._reading = reading
        self._suffix = PurePath(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower())).suffix
        self.format = input_format or _BY_SUFFIX.get(self._suffix)

    def records(self, *, quiet: bool = False, titles: Titles | None = None) -> Generator[InputRecord, None, None]:
        """A `quiet` pass leaves it to the main one to say how the input is read. `titles` is as in `Reading`."""
        reading = dataclasses.replace(self._reading, titles=titles)
        with open_bytes(self._path, self._spool) as (stream, head):
            if head.startswith(b"PAR1\x15"):
                self.format = "parquet"
            elif head.startswith(b"PK\x03\x04"):
                self.format = "xlsx"
            if self.format in ("parquet", "xlsx"):
                self._check_options()
                if self.format == "parquet":
                    yield from read_parquet(stream, self._path, reading)
                else:
                    yield from read_excel(stream, self._path, reading)
                return
            lines = Lines(stream, head, self._encoding)
            self.format = self.format or self._sniff(lines, quiet)
            self._check_options()
            if self.format == "jsonl":
                yield from read_json(lines, self._path, reading)
            elif self.format != "text":
                yield from read_delimited(lines, self._path, reading)
            else:
                for number, text in lines:
                    if fault := lines.fault(text):
                        yield InputRecord(number, number, {}, fault)
                    elif text.strip():
                        yield InputRecord(number, number, {TEXT_COLUMN: text.removesuffix("\n")})

    def _check_options(self) -> None:
        if self._reading.sheet is not None and self.format != "xlsx":
            raise BatchError(f"sheet is for an Excel workbook, and {self._path} is {self.format}; leave it unset")
        if self._reading.quoting is not None and self.format not in ("csv", "tsv"):
            raise BatchError(f"quoting is for CSV and TSV, and {self._path} is {self.format}; leave it unset")

    def count(self) -> int | None:
        """A pass of its own, for the progress bar. None if the input turns out to be unreadable."""
        with contextlib.suppress(BatchError):
            return sum(1 for _ in self.records(quiet=True))
        return None

    def _sniff(self, lines: Lines, quiet: bool) -> str:
        """For stdin, and for a name that doesn't say: `.txt` is also what Excel calls its TSV."""

        def like_json(line: str) -> bool:
            return bool(re.match(r"""\s*(\[\s*)?(\{\s*(["'}]|$)|\[\s*\]?\s*$)""", line[:200]))

        if any(map(like_json, lines.peek(1))):
            return "jsonl"
        head = lines.peek(HEADER_WITHIN)
        header = find_header(head, self._reading.wanted, self._path)
        if [TEXT_COLUMN] not in map(list, self._reading.wanted) or (header and _is_surely_a_table(head, header)):
            return "csv"
        if header or any(map(like_json, head)):
            other = "csv" if header else "jsonl"
            raise BatchError(
                f"{self._path} could be plain text or {other.upper()}; set input_format to text or {other}"
            )
        if not quiet:
            log.info("Reading %s as plain text, one prompt a line", "stdin" if self._path == "-" else self._path)
        return "text"


def _is_surely_a_table(head: list[str], header: Header) -> bool:
    """As against prose with the word "prompt" between commas."""
    if header.at:
        return False
    if len(header.cells) == 1 or header.delimiter == "\t":
        return True
    like_prose = f"{header.delimiter} " in head[0] and any(" " in cell.strip() for cell in header.cells)
    return not like_prose and heads_a_table(head, header)
