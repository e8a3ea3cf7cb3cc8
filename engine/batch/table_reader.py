"""Reads tables: CSV and TSV as spreadsheets save them, and Parquet."""

import base64
import csv
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...model.errors import BatchError, brief
from .streams import MAX_LINE, Lines, Record

HEADER_WITHIN = 50  # lines; a title and notes may stand above it
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"

Wanted = Sequence[Sequence[str]]  # a header has every column of one of these sets


def fold(name: str) -> str:
    """A column's name, as it is compared."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def _has(cells: Iterable[str], wanted: Wanted) -> bool:
    names = set(map(fold, cells))
    return any(names.issuperset(map(fold, columns)) for columns in wanted)


def find_header(head: list[str], wanted: Wanted) -> tuple[str, str] | None:
    """The first line that names the wanted columns, and the delimiter that splits it into the most."""
    for line in head:
        splits = {d: next(csv.reader([line[:100_000]], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS}
        if fitting := [d for d, cells in splits.items() if _has(cells, wanted)]:
            best = max(fitting, key=lambda d: len(splits[d]))
            return line, best if len(splits[best]) > 1 else _NO_DELIMITER
    return None


def _no_columns(path: str, wanted: Wanted, found: object) -> BatchError:
    return BatchError(
        f"{path} has no header with the column {' and '.join(map(repr, wanted[0]))}; it begins {brief(found, 200)}. "
        "Set prompt_column or template to name its columns"
    )


def _check_names(path: str, names: list[str]) -> None:
    folded = list(map(fold, names))
    if len(set(folded)) < len(folded):
        twice = next(name for name in folded if folded.count(name) > 1)
        raise BatchError(f"{path} has two columns named {brief(twice)}; rename one")


def read_delimited(lines: Lines, path: str, wanted: Wanted) -> Iterator[Record]:
    """A row with no id gets its number among the rows, which a title or a cell of several lines doesn't change."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE + 2))
    if not (head := lines.peek(HEADER_WITHIN)):
        return
    if (found := find_header(head, wanted)) is None:
        fault = lines.fault(head[0])
        raise BatchError(f"can't read {path}: {fault}") if fault else _no_columns(path, wanted, head[0].strip())
    header, delimiter = found
    next(None for _, line in lines if line.lstrip("\ufeff") == header)
    if fault := lines.fault(header):
        raise BatchError(f"can't read the header of {path}: {fault}")
    titles = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
    names = [title.strip() or f"column_{i + 1}" for i, title in enumerate(titles)]
    _check_names(path, names)
    padded = all(title.startswith(" ") for title in header.split(delimiter)[1:]) and len(names) > 1

    count = 0
    for number, cells, error in _rows(lines, delimiter, padded):
        if not error and (not any(map(str.strip, cells)) or (len(names) > 1 and cells == titles)):
            continue  # a blank row, or the header again where two files were joined
        if not error and any(cells[len(names) :]):
            error = f"it has {len(cells)} cells for {len(names)} columns; quote a cell that holds {delimiter!r}"
        count += 1
        cells += [""] * (len(names) - len(cells))
        fields = {name: cell for name, title, cell in zip(names, titles, cells, strict=False) if title.strip() or cell}
        yield Record(number, count, {} if error else fields, error)


def _rows(lines: Lines, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str], str | None]]:
    """A stray quote would swallow the rows after it. So when a row fails, all but its first line are read again."""
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        for item in lines:
            taken.append(item)
            yield item[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=padded, strict=True), None)
        except csv.Error as problem:
            lines.put_back(taken[1:])
            number, text = taken[0]
            if delimiter == "\t":  # many programs write TSV with no quoting, where a quote is only a character
                yield number, text.removesuffix("\n").split("\t"), lines.fault(text)
            else:
                yield number, [], lines.fault(text) or f'its quotes are unbalanced ({problem}); write a quote as ""'
            continue
        if cells is None:
            return
        yield taken[0][0], cells, lines.fault("".join(text for _, text in taken))


def read_parquet(stream: Any, path: str, wanted: Wanted) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise BatchError("reading Parquet needs the extra `parquet`: pip install pyarrow") from None
    with tempfile.TemporaryFile() as spool:
        if not stream.seekable():  # the format's index is at its end
            shutil.copyfileobj(stream, spool)
            stream = spool
        try:
            file, count = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False), 0
            names = file.schema_arrow.names
            _check_names(path, names)
            if not _has(names, wanted):
                raise _no_columns(path, wanted, names)
            for batch in file.iter_batches(batch_size=256):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    count += 1
                    yield Record(count, count, _as_json(row))
        except BatchError:
            raise
        except (pyarrow.ArrowException, ValueError, KeyError, OverflowError) as error:
            raise BatchError(f"can't read {path} as Parquet: {error}") from None


def _as_json(value: Any) -> Any:
    """Dates and decimals become text, and bytes that aren't text become base64."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | float | None) else str(value)
