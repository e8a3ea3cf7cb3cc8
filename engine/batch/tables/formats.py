"""The formats that an output's name can ask for."""

import functools
import os
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from ....model.base.errors import BatchError
from ...inputs.excel import MAX_ROWS
from .delimited import write_delimited
from .excel import fit_excel, write_excel
from .join import Fit, JoinedTable, fit_unicode
from .parquet import write_parquet


class TableFormat(NamedTuple):
    write: Callable[[JoinedTable, BinaryIO], None]
    fit: Fit = fit_unicode
    max_rows: int | None = None
    holds_vectors: bool = False
    extra: str | None = None  # that it needs


_BY_SUFFIX = {
    ".csv": TableFormat(functools.partial(write_delimited, delimiter=",")),
    ".tsv": TableFormat(functools.partial(write_delimited, delimiter="\t")),
    ".xlsx": TableFormat(write_excel, fit_excel, MAX_ROWS - 1),
    ".parquet": TableFormat(write_parquet, holds_vectors=True, extra="parquet"),
}
_NOT_WRITTEN = ".gz", ".xls", ".ods"


def table_format(output: str) -> TableFormat | None:
    """None for JSON lines."""
    suffix = os.path.splitext(output.lower())[1]
    if suffix in _NOT_WRITTEN:
        raise BatchError(f"results can't be written as {suffix}; name the output .jsonl, {', '.join(_BY_SUFFIX)}")
    return _BY_SUFFIX.get(suffix)


def journal_of(output: str) -> str:
    """The file of JSON lines that a job appends to, and resumes from."""
    return f"{output}.jsonl" if table_format(output) else output
