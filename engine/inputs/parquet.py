"""Reads Parquet files."""

import base64
from collections.abc import Iterator
from typing import IO, Any

from ...model.base.errors import BatchError
from .cells import Cell
from .image_cells import set_apart
from .streams import InputRecord, seekable
from .table import Reading, has_columns, no_columns

MAX_PIPED_BYTES = 1 << 30


def read_parquet(stream: IO[bytes], path: str, reading: Reading) -> Iterator[InputRecord]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise BatchError("reading Parquet needs the extra `parquet`: pip install pyarrow") from None
    with seekable(stream, path, MAX_PIPED_BYTES) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            count = 0
            names = reading.distinct(path, file.schema_arrow.names)
            if not has_columns(names, reading.wanted):
                raise no_columns(path, reading.wanted, [names])
            if reading.titles is not None:
                reading.titles.update(zip(names, file.schema_arrow.names, strict=True))
            for batch in file.iter_batches(batch_size=16 if reading.image_column else 256):
                columns = dict(zip(names, batch.columns, strict=True))
                for at, row in enumerate(batch.rename_columns(names).to_pylist(maps_as_pydicts="strict")):
                    count += 1
                    named, images = set_apart(row, reading.image_column)
                    fields = _as_json(named)
                    record = InputRecord(count, count, fields, image_cell=images)
                    if reading.titles is not None:
                        cells = {
                            name: Cell(row[name], Cell(fields[name]).text, arrow=column.slice(at, 1))
                            for name, column in columns.items()
                        }
                        record = record._replace(cells=cells)
                    yield record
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
