"""Reads a list or a DataFrame as the records that the same rows would give as JSON lines."""

import contextlib
import datetime
import decimal
import math
from collections.abc import Generator, Iterable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ...model.base.errors import BatchError, brief
from .cells import Cell, Titles
from .image_cells import set_apart
from .reader import TEXT_COLUMN
from .streams import InputRecord
from .table import Reading, has_columns, no_columns

if TYPE_CHECKING:
    import pandas
    import pyarrow

_NAME = "the DataFrame"
_TYPED = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | bytes


class MemoryReader:
    """Like `Reader`. A row is a mapping of fields, a prompt's text, or a conversation."""

    def __init__(self, table: Any, reading: Reading) -> None:
        self.format = "dataframe"
        self._image_column = reading.image_column
        self.pandas = table.copy(deep=False) if hasattr(table, "iterrows") else None
        self.index = table.index if hasattr(table, "iloc") else None  # a Series has one too
        self._typed: pandas.DataFrame | pyarrow.Table | None = None
        if self.pandas is not None:
            self._typed = _of_pandas(table, reading)
            table = self._typed.to_dict("records")
        elif hasattr(table, "to_dicts"):  # Polars
            _checked(table.columns, reading)
            self._typed = table.to_arrow() if find_spec("pyarrow") else None
            table = table.to_dicts()
        elif hasattr(table, "to_pylist") and hasattr(table, "column_names"):  # Arrow
            self._typed = table.rename_columns(_checked(table.column_names, reading))
            table = self._typed.to_pylist()
        elif hasattr(table, "to_pylist"):  # one of its arrays
            self.format = "jsonl"
            table = table.to_pylist()
        elif not hasattr(table, "column_names"):  # which a Hugging Face data set has
            self.format = "jsonl"
        if isinstance(table, Mapping | bytes) or not isinstance(table, Iterable):
            raise BatchError(f"the input is a path, a list of rows or a DataFrame, not {brief(table)}")
        self._rows = list(table)

    def count(self) -> int:
        return len(self._rows)

    def records(self, *, quiet: bool = False, titles: Titles | None = None) -> Generator[InputRecord, None, None]:
        columns = {} if titles is None else _arrow_columns(self._typed)
        for number, given in enumerate(self._rows, start=1):
            row, images = set_apart(given, self._image_column) if isinstance(given, Mapping) else (given, None)
            row = as_json(row)
            fields = {TEXT_COLUMN: row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
            if not isinstance(fields, dict):
                yield InputRecord(number, number, {}, f"a row is a mapping, a text or a conversation, not {brief(row)}")
                continue
            record = InputRecord(number, number, fields, image_cell=images)
            if titles is not None and isinstance(given, Mapping):
                cells = {str(name): _cell(value, fields[str(name)]) for name, value in given.items()}
                for name, column in columns.items():
                    cells[name] = cells[name]._replace(arrow=column.slice(number - 1, 1))
                record = record._replace(cells=cells)
            yield record


def _cell(given: object, as_field: object) -> Cell:
    """JSON has no type for some values that tables have one for."""
    if as_field is not None and isinstance(given, _TYPED):
        return Cell(given, Cell(as_field).text)
    return Cell(as_field)


def _arrow_columns(table: "pandas.DataFrame | pyarrow.Table | None") -> dict[str, "pyarrow.Array"]:
    """Those that have a type of their own, which Parquet can keep."""
    if table is None or not find_spec("pyarrow"):
        return {}
    import pyarrow

    if isinstance(table, pyarrow.Table | pyarrow.RecordBatch):
        whole = pyarrow.table(table)
        return {name: whole[name].combine_chunks() for name in whole.column_names}
    columns = {}
    for name, series in table.items():
        with contextlib.suppress(pyarrow.ArrowException, TypeError, ValueError, OverflowError):
            column = pyarrow.table({name: series})[name].combine_chunks()
            if series.dtype != object or pyarrow.types.is_decimal(column.type):  # Arrow would coerce other objects
                columns[name] = column
    return columns


def _of_pandas(table: "pandas.DataFrame", reading: Reading) -> "pandas.DataFrame":
    """An index that has a name is a column too."""
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    if named and not reading.legacy:
        table = table.reset_index(named)
    return table.set_axis(_checked(table.columns, reading), axis="columns")


def _checked(columns: Iterable[object], reading: Reading) -> list[str]:
    names = reading.distinct(_NAME, list(map(str, columns)))
    if names and not (has_columns(names, [*reading.wanted, ["body"]]) or reading.legacy):  # OpenAI's lines have a body
        raise no_columns(_NAME, reading.wanted, [names])
    return names


def as_json(value: Any) -> Any:
    """A cell as JSON would give it. Arrow's and pandas' nulls come as NaN, or as objects of their own."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
