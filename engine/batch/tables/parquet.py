"""Writes a Parquet file, a row group at a time."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO

from ...inputs.cells import Cell
from .. import kinds
from .join import Column, JoinedTable

if TYPE_CHECKING:
    import pyarrow

_BATCH_ROWS = 128
_GROUP_BYTES = 1 << 23
_GROUP_BATCHES = 128


def write_parquet(table: JoinedTable, file: BinaryIO) -> None:
    import pyarrow.parquet

    schema = pyarrow.schema([(column.name, _type_of(column)) for column in table.columns])
    rows = table.rows()
    group: list[pyarrow.RecordBatch] = []
    size = 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            arrays = list(map(_array, table.columns, schema.types, zip(*batch, strict=True)))
            group.append(pyarrow.record_batch(arrays, schema=schema))
            size += group[-1].nbytes
            if size > _GROUP_BYTES or len(group) == _GROUP_BATCHES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
                size = 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _type_of(column: Column) -> "pyarrow.DataType":
    import pyarrow

    if column.arrow_type is not None:
        return column.arrow_type
    types = {
        kinds.BOOL: pyarrow.bool_(),
        kinds.INT: pyarrow.int64(),
        kinds.LONG: pyarrow.int64(),
        kinds.FLOAT: pyarrow.float64(),
        kinds.BYTES: pyarrow.binary(),
        kinds.DATE: pyarrow.date32(),
        kinds.DATETIME: pyarrow.timestamp("us"),
        kinds.INSTANT: pyarrow.timestamp("us", "UTC"),
        kinds.TIME: pyarrow.time64("us"),
        kinds.DURATION: pyarrow.duration("us"),
        kinds.VECTOR: pyarrow.list_(pyarrow.float32()),
    }
    item = types.get(kinds.Kind(column.kind.name), pyarrow.string())
    return pyarrow.list_(item) if column.kind.is_list else item


def _array(column: Column, arrow_type: "pyarrow.DataType", cells: Sequence[Cell]) -> "pyarrow.Array":
    import pyarrow

    if column.arrow_type is not None:
        return pyarrow.concat_arrays([cell.arrow for cell in cells])
    if arrow_type == pyarrow.string():
        return pyarrow.array([None if cell.value is None else cell.text for cell in cells], arrow_type)
    return pyarrow.array([cell.value for cell in cells], arrow_type)
