"""Makes a pandas DataFrame."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ....model.base.errors import BatchError
from ...openai.responses import Json
from .. import kinds
from ..source import JobInput
from ..tasks.task import BatchTask
from .join import JoinedTable, fit_unicode

if TYPE_CHECKING:
    import pandas

_DTYPES = {
    kinds.TEXT: "str",
    kinds.BOOL: "boolean",
    kinds.INT: "Int64",
    kinds.LONG: "Int64",
    kinds.FLOAT: "float64",
    kinds.DATETIME: None,  # pandas infers the unit and the zone
    kinds.INSTANT: None,
    kinds.DURATION: None,
}


def as_frame(source: JobInput, results: Iterable[Json], task: BatchTask) -> "pandas.DataFrame":
    """A DataFrame that was the input keeps its index and its types."""
    import pandas

    try:
        table = JoinedTable(source, results, task, fit_unicode)
        rows = [[cell.value for cell in cells] for cells in table.rows()]
    except OSError as error:
        raise BatchError(f"can't read {error.filename}: {error.strerror}") from None
    given = source.pandas
    series = {
        column.name: pandas.Series([row[at] for row in rows], dtype=_DTYPES.get(column.kind, "object"))
        for at, column in enumerate(table.columns)
        if given is None or column in table.added
    }
    frame = pandas.DataFrame(series)
    if given is not None:
        frame = pandas.concat([given.reset_index(drop=True), frame], axis="columns")
    return frame if source.index is None else frame.set_axis(source.index)
