"""Writes CSV and TSV."""

import codecs
import csv
import itertools
import logging
import re
from typing import BinaryIO

from ...inputs.cells import Cell
from .join import JoinedTable

log = logging.getLogger("headrace")

# A spreadsheet also takes + - @ to begin a formula. Such a cell stays as it is unless it calls a function or a program,
# or refers to another sheet, as it is far more often a number, a telephone number, a list or a user's name.
_FORMULA = re.compile(r"\s*(=|[-+@].*?(\w\(|\||\w'?![$\w]))", re.DOTALL)


def write_delimited(table: JoinedTable, file: BinaryIO, *, delimiter: str) -> None:
    """With a byte-order mark, without which Excel doesn't take it for UTF-8."""
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), delimiter=delimiter)
    guarded = 0
    for cells in itertools.chain([[Cell(column.title) for column in table.columns]], table.rows()):
        texts = [cell.text for cell in cells]
        for at in (at for at, text in enumerate(texts) if _FORMULA.match(text)):
            texts[at] = f"'{texts[at]}"
            guarded += 1
        writer.writerow(texts)
    if guarded:
        log.warning(
            "Cells that a spreadsheet would run as formulas have a ' before them: %s in all. "
            "An .xlsx or .parquet output keeps them as they are",
            f"{guarded:,}",
        )
