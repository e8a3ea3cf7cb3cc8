"""Reads one sheet of an Excel workbook, as its CSV would be read."""

import contextlib
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any

from ...model.base.errors import BatchError, brief
from . import number_formats
from .cells import Cell
from .streams import InputRecord, seekable
from .table import HEADER_WITHIN, Reading, TableRow, filled, has_columns, is_title, no_columns, records

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

MAX_UNPACKED_BYTES = 1 << 30  # a workbook's texts are all held in memory
MAX_PIPED_BYTES = 1 << 28
MAX_ROWS = 1 << 20  # Excel's own
MAX_CELLS = 1 << 26  # with the empty ones before a row's last


def read_excel(stream: IO[bytes], path: str, reading: Reading) -> Iterator[InputRecord]:
    with seekable(stream, path, MAX_PIPED_BYTES) as stream:
        try:
            with (
                contextlib.closing(_open(stream, path, values=True)) as book,
                contextlib.closing(_open(stream, path, values=False)) as formulas,
            ):
                chosen, at = _find_sheet(book, path, reading)
                rows = itertools.islice(_checked_rows(chosen, formulas[chosen.title], path, reading), at, None)
                yield from records(path, next(rows).texts, rows, reading)
        except BatchError:
            raise
        except Exception as error:  # of zipfile, the XML parser or openpyxl
            raise BatchError(f"can't read {path} as an Excel workbook: it is damaged or cut short ({error})") from None


def _open(stream: IO[bytes], path: str, *, values: bool) -> Any:
    """openpyxl gives either the values that were saved with formulas, or the formulas."""
    import openpyxl

    with zipfile.ZipFile(stream) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise BatchError(f"{path} is a zip file and no Excel workbook; unpack it, or save it as .xlsx or CSV")
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise BatchError(f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES >> 30} GiB; save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # they are about styles
        return openpyxl.load_workbook(stream, read_only=True, data_only=values)


def _find_sheet(book: Any, path: str, reading: Reading) -> tuple[Any, int]:
    """The one that has the wanted columns, and the index of its header."""
    name = reading.sheet
    sheets = [sheet for sheet in book.worksheets if name in (None, sheet.title)]
    if not sheets:
        raise BatchError(f"{path} has no sheet {brief(name)}; it has {brief(book.sheetnames, 200)}")
    found = [(sheet, at) for sheet in sheets if (at := _header_row(sheet, path, reading)) is not None]
    if not found:
        raise no_columns(path, reading.wanted, list(filter(filled, _head(sheets[0], path, reading))))
    if len(found) > 1:
        titles = brief([sheet.title for sheet, _ in found], 200)
        raise BatchError(f"the sheets {titles} of {path} each have those columns; set sheet to one of them")
    return found[0]


def _header_row(sheet: Any, path: str, reading: Reading) -> int | None:
    wanted = reading.wanted
    head = _head(sheet, path, reading)
    found = [at for at, cells in enumerate(head) if has_columns(cells, wanted)]
    if not found:
        return None
    width = max(column + 1 for cells in head for column, cell in enumerate(cells) if cell)
    first = (head[found[0]] + [""] * width)[:width]  # as its CSV would have it
    return next((at for at in found[1:] if is_title(path, first, head[at], wanted)), found[0])


def _head(sheet: Any, path: str, reading: Reading) -> list[list[str]]:
    rows = itertools.islice(_rows(sheet, path), HEADER_WITHIN)
    return [[_as_text(cell, reading.legacy) for cell in cells] for cells in rows]


def _rows(sheet: Any, path: str) -> Iterator[Sequence[Any]]:
    """openpyxl makes up each row and cell that the file skips."""
    sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
    total = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        total += len(cells)
        if number > MAX_ROWS or total > MAX_CELLS:
            raise BatchError(f"{path} is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells; save it as CSV")
        yield cells


def _checked_rows(sheet: Any, formulas: Any, path: str, reading: Reading) -> Iterator[TableRow]:
    """A program that writes a formula may not compute it, and then the cell only looks empty."""
    for number, (cells, written) in enumerate(zip(_rows(sheet, path), _rows(formulas, path), strict=True), start=1):
        error = None
        for cell, formula in zip(cells, written, strict=True):
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                error = f"the formula in {formula.coordinate} has no saved value; save the workbook from a spreadsheet"
        if cells or number <= HEADER_WITHIN:
            row = TableRow(number, [_as_text(cell, reading.legacy) for cell in cells], error)
            if reading.titles is not None:
                row = row._replace(cells=list(map(_stored, cells, row.texts)))
            yield row


def _unescaped(value: object) -> object:
    from openpyxl.utils.escape import unescape

    return unescape(value) if isinstance(value, str) else value


def _stored(cell: "ReadOnlyCell", shown: str) -> Cell:
    """Its text is what the sheet shows, unless that could hide a sign, digits or part of a date."""
    plain = _as_text(cell, legacy=True)
    is_number = isinstance(cell.value, int | float)
    is_whole = isinstance(cell.value, str) or (is_number and _is_all_shown(plain, shown))
    return Cell(_unescaped(cell.value), shown if is_whole else plain, cell.number_format)


def _is_all_shown(number: str, shown: str) -> bool:
    digits, shown_digits = ("".join(filter(str.isdigit, text)).strip("0") for text in (number, shown))
    return digits == shown_digits and ("-" in shown or not number.startswith("-"))


def _as_text(cell: Any, legacy: bool) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        value = str(_unescaped(value)).replace("\r\n", "\n")
    if not legacy and (text := number_formats.shown(value, cell.number_format)) is not None:
        return text
    if isinstance(value, float):
        return number_formats.general(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
