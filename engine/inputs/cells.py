"""A table's cell as it is stored, for an output that gives the input's columns back."""

import json
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pyarrow

Titles = dict[str, str]  # from a column's name, which no other has, to its heading, which may be blank or repeated


class Cell(NamedTuple):
    value: object = None
    shown: str | None = None  # if the input says how it reads as text
    number_format: str | None = None  # Excel's
    arrow: "pyarrow.Array | None" = None  # of one item, in a Parquet file's own type

    @property
    def text(self) -> str:
        if self.shown is not None:
            return self.shown
        if isinstance(self.value, bool | list | dict):
            return json.dumps(self.value, ensure_ascii=False, default=str)
        return "" if self.value is None else str(self.value)
