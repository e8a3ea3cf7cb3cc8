"""Opens an input as bytes or as lines of text: a file or stdin, compressed or not, in whichever encoding."""

import codecs
import collections
import contextlib
import io
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ...model.base.errors import BatchError
from .cells import Cell

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_LINE = 1 << 24  # characters of one record. A million tokens of context are about a quarter of that
TOO_LONG = f"it is over the limit of {MAX_LINE:,} characters"
PIECE = 1 << 16  # characters that are read at once, where lines mean nothing

_BLANKS_PEEKED = 1000
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# Stands in for bytes that aren't text, so that only their own line fails. No decoder yields a lone surrogate.
_UNDECODABLE = "\udcff"
codecs.register_error("headrace-mark", lambda error: (_UNDECODABLE, error.end))


class InputRecord(NamedTuple):
    """One request of the input, or the reason why it can't be read."""

    line: int  # where it begins, from 1. In a JSON array or a Parquet file: its place among the records
    default_id: int
    fields: dict[str, Any]
    error: str | None = None
    image_cell: object = None  # if it holds whole images. Then `fields` has only their names
    cells: dict[str, Cell] | None = None  # of a table, if they were asked for. A row that can't be read has them too


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back. A pipe can't seek, and `peek` may give less than is needed."""

    def __init__(self, stream: Any, path: str) -> None:
        self._rest = stream
        self._path = path
        with _reading(path):
            self.head = stream.read(8)
        self._unread = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)]
        self._unread = self._unread[len(buffer) :]
        if not data:
            with _reading(self._path):
                data = self._rest.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _reading(path: str, errors: Any = Exception) -> Iterator[None]:
    """Each decompressor has exceptions of its own."""
    try:
        yield
    except BatchError:
        raise
    except errors as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise BatchError(f"can't read {path}: {reason}") from None


def _open(path: str) -> IO[bytes]:
    return open(0 if path == "-" else path, "rb", closefd=path != "-")


class Spool:
    """A pipe's content, in a temporary file with no name, so that it can be read many times."""

    def __init__(self, path: str) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        with _reading(path, OSError), _open(path) as pipe:
            shutil.copyfileobj(pipe, self.file)
            self.file.flush()


class _SpoolReader(io.RawIOBase):
    """Each has a position of its own, as one pass may begin during another."""

    def __init__(self, spool: Spool) -> None:
        self._file = spool.file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._file.seek(self._position)
        count = self._file.readinto(buffer)
        self._position += count
        return count


@contextlib.contextmanager
def open_bytes(path: str, spool: Spool | None = None) -> Iterator[tuple[IO[bytes], bytes]]:
    """Gives the unpacked stream and its first bytes. "-" is stdin. Failures while reading become `BatchError`."""
    from xopen import xopen

    with (
        _reading(path, (OSError, UnicodeError)),
        io.BufferedReader(_SpoolReader(spool)) if spool else _open(path) as file,
    ):
        start = file.tell() if file.seekable() else 0
        packed = io.BufferedReader(_Rejoined(file, path))
        unpacked = xopen(packed, "rb", threads=0)  # by its content, as a name can mislead
        stream = _Rejoined(unpacked, path)
        if stream.head.startswith(_OLD_EXCEL):
            raise BatchError(f"{path} is an old or encrypted Excel workbook; save it as .xlsx or CSV, with no password")
        if unpacked is packed and file.seekable():  # Parquet and Excel files are read from their ends
            file.seek(start)
            yield file, stream.head
        else:
            yield io.BufferedReader(stream), stream.head


@contextlib.contextmanager
def seekable(stream: IO[bytes], path: str, limit: int) -> Iterator[IO[bytes]]:
    """For a format whose index is at its end. Up to `limit` bytes of a pipe or a compressed file go to the disk."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as spool:
        while data := stream.read(1 << 20):
            if spool.tell() + len(data) > limit:
                raise BatchError(
                    f"{path} is over the limit of {limit >> 20:,} MiB for such an input when it is piped or "
                    "compressed; give it as a plain file"
                )
            spool.write(data)
        spool.seek(0)
        yield spool


class Lines:
    """Numbered lines, each ending in a newline however the file ends them. One over the limit comes cut short."""

    def __init__(self, stream: IO[bytes], head: bytes, encoding: str | None) -> None:
        marked = json.detect_encoding(head)  # it gives these three names only for a byte-order mark
        self.encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
        self._text = io.TextIOWrapper(stream, self.encoding, errors="headrace-mark", newline=None)
        self._put_back: collections.deque[tuple[int, str]] = collections.deque()
        self._number = 0
        self._inside_line = False

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> tuple[int, str]:
        if self._put_back:
            return self._put_back.popleft()
        while self._inside_line:
            self._read()
        if not (line := self._read()):
            raise StopIteration
        self._number += 1
        return self._number, line if self._inside_line else line.lstrip("\ufeff")  # joined files have marks inside

    def _read(self) -> str:
        line = self._text.readline(MAX_LINE + 2)
        self._inside_line = len(line) == MAX_LINE + 2 and not line.endswith("\n")
        return line

    def put_back(self, lines: list[tuple[int, str]]) -> None:
        self._put_back.extendleft(reversed(lines))

    def peek(self, count: int) -> list[str]:
        """The next lines that aren't blank. Blank ones before the first are dropped."""
        taken: list[tuple[int, str]] = []
        filled: list[str] = []
        while len(filled) < count and len(taken) < count + _BLANKS_PEEKED and (item := next(self, None)):
            if item[1].strip():
                filled.append(item[1].lstrip("\ufeff"))
            if filled:
                taken.append(item)
        self.put_back(taken)
        return filled

    def pieces(self) -> Iterator[str]:
        """The rest of the text with no regard for lines, for a JSON array that may be one long line."""
        while self._put_back:
            yield self._put_back.popleft()[1]
        yield from iter(lambda: self._text.read(PIECE), "")

    def fault(self, text: str) -> str | None:
        """What makes a record's text unusable, if anything."""
        if len(text) > MAX_LINE + 1:
            return TOO_LONG
        if _UNDECODABLE in text or "\0" in text:
            return (
                f"it is not {self.encoding.removesuffix('-sig')} text; save it as UTF-8, or set encoding, e.g. cp1252"
            )
        return None
