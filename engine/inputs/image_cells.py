"""A cell of images: paths, URLs, a file's bytes, or what a data set or a DataFrame holds."""

import ast
import contextlib
import os
from collections.abc import Mapping

from .table import fold


def items_of(cell: object) -> list[object]:
    """One for each image. Text is a path or a URL."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a list, as JSON or pandas writes it
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip().replace("\\/", "/"))
    return [_source(item) for item in _listed(cell)]


def _listed(cell: object) -> list[object]:
    is_column = getattr(cell, "dtype", None) == "O" or getattr(cell, "shape", None) == (0,)  # as against pixels
    return list(cell) if isinstance(cell, list | tuple) or is_column else [cell]  # type: ignore[call-overload]


def _source(item: object) -> object:
    if isinstance(item, Mapping):  # Hugging Face's has bytes or a path
        return item.get("bytes") or item.get("path") or item.get("url")
    return os.fspath(item) if isinstance(item, os.PathLike) else item


def set_apart(row: Mapping[str, object], column: str | None) -> tuple[Mapping[str, object], object]:
    """The row with only the names of any images that it holds whole, and then the cell that has those."""
    key = next((key for key in row if fold(str(key)) == fold(column)), None) if column else None
    if key is None or all(isinstance(item, str | int | float | None) for item in items_of(row[key])):
        return row, None
    cell = row[key]
    items = _listed(cell)
    names = [item.get("path") if isinstance(item, Mapping) else getattr(item, "filename", None) for item in items]
    return {**row, key: names[0] if items[0] is cell else names}, cell
