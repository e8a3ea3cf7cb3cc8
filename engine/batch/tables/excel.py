"""Writes an Excel workbook."""

import bisect
import datetime
import decimal
import math
import re
from typing import BinaryIO

from ....model.base.errors import BatchError
from ...inputs.cells import Cell
from .join import Fitted, JoinedTable, fit_unicode

_MAX_CHARACTERS = 32_767  # in a cell, as UTF-16 counts them
_MAX_COLUMNS = 16_384
_MAX_DIGITS = 15
_FIRST_DAY = datetime.date(1900, 3, 1)  # spreadsheets disagree on those before
# What XML can't hold or would change is written as _x000D_. So is the underscore of text that looks like that.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")

_Native = bool | int | float | decimal.Decimal | datetime.date | datetime.time | datetime.timedelta


def fit_excel(cell: Cell) -> Fitted | None:
    encodable = fit_unicode(cell)
    text = encodable.text if encodable else cell.text
    if _length(text) <= _MAX_CHARACTERS:
        return encodable
    kept = bisect.bisect(range(1, _MAX_CHARACTERS + 1), _MAX_CHARACTERS, key=lambda count: _length(text[:count]))
    note = f"is cut from {len(text):,} characters to the {kept:,} that a cell holds"
    return Fitted(text[:kept], f"{encodable.note} and {note}" if encodable else note)


def _length(text: str) -> int:
    return len(_escaped(text).encode("utf-16-le")) // 2


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def write_excel(table: JoinedTable, file: BinaryIO) -> None:
    import openpyxl
    from openpyxl.cell import Cell as SheetCell
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font

    if len(table.columns) > _MAX_COLUMNS:
        raise BatchError(f"there are {len(table.columns):,} columns, and a workbook holds {_MAX_COLUMNS:,}")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def written(cell: Cell) -> SheetCell:
        if (value := _as_native(cell)) is not None:
            made = WriteOnlyCell(sheet)
            made.value = value
        else:
            text = cell.value if isinstance(cell.value, str) else cell.text
            made = WriteOnlyCell(sheet, _escaped(text) or None)
            if text:
                made.data_type = "s"  # openpyxl takes text for a formula or an error by its look
        if cell.number_format not in (None, "General"):
            made.number_format = cell.number_format
        return made

    header = [written(Cell(column.title)) for column in table.columns]
    for made in header:
        made.font = Font(name="Calibri", size=11, bold=True)
    try:
        sheet.append(header)
        for cells in table.rows():
            sheet.append(list(map(written, cells)))
    finally:
        book.save(file)  # which also removes openpyxl's temporary file


def _as_native(cell: Cell) -> _Native | None:
    """None for text, and for what a spreadsheet would round or misread, which goes in as text."""
    value = cell.value
    if not isinstance(value, _Native):
        return None
    if cell.number_format:  # it comes from a workbook
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int | decimal.Decimal):
        number = decimal.Decimal(value)
        return value if number.is_finite() and len(number.as_tuple().digits) <= _MAX_DIGITS else None
    if getattr(value, "tzinfo", None):
        return None
    if isinstance(value, datetime.date) and value.toordinal() < _FIRST_DAY.toordinal():
        return None
    return value
