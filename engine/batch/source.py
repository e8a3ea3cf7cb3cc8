"""A job's input, as the lines of its shard. It is read more than once, where it can be."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from ...model.base.errors import BatchError, OptionError
from ..inputs.cells import Titles
from ..inputs.memory import MemoryReader
from ..inputs.reader import Reader
from ..inputs.streams import InputRecord, Spool
from .identity import FILE_OPTIONS
from .ids import Id, Ids
from .lines import Interpreter, Line
from .options import BatchOptions

if TYPE_CHECKING:
    import pandas

PathArgument = str | os.PathLike[str]
Input = PathArgument | Iterable[object]  # or a list of rows, or a DataFrame

_Item = TypeVar("_Item")


def folder_of(input: Input) -> str | None:
    return os.path.dirname(os.path.abspath(input)) if isinstance(input, str | os.PathLike) else None


class JobInput:
    def __init__(self, input: Input, options: BatchOptions, interpreter: Interpreter) -> None:
        self._options = options
        self._interpreter = interpreter
        self._spool: Spool | None = None
        self._count: int | None = None
        self._rows = None
        if isinstance(input, str | os.PathLike):
            self.name = os.fspath(input)
            self.rereadable = os.path.isfile(self.name) and self.name != "-"
        else:
            for name in (name for name in FILE_OPTIONS if getattr(options, name) is not None):
                raise OptionError(f"{name} is for a file, and the input is in memory; leave it unset")
            self._rows = MemoryReader(input, interpreter.reading)
            self.name = "the input"
            self.rereadable = True
        self._reader = self._new_reader()

    @property
    def format(self) -> str | None:
        """Known once a line has been read."""
        return self._reader.format

    @property
    def index(self) -> "pandas.Index | None":
        """Of this shard's rows, if the input is a pandas DataFrame or Series."""
        if self._rows is None or self._rows.index is None:
            return None
        return self._rows.index[self._options.shard_index :: self._options.num_shards]

    @property
    def pandas(self) -> "pandas.DataFrame | None":
        """This shard's rows, if the input is a pandas DataFrame."""
        if self._rows is None or self._rows.pandas is None:
            return None
        return self._rows.pandas.iloc[self._options.shard_index :: self._options.num_shards]

    def make_rereadable(self) -> None:
        """Reads a pipe to its end."""
        if not self.rereadable:
            self._spool = Spool(self.name)
            self._reader = self._new_reader()
            self.rereadable = True

    def is_same_file(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            own = os.fstat(0) if self.name == "-" else os.stat(self.name)
            return self._rows is None and os.path.samestat(own, os.stat(path))
        return False

    def count(self) -> int | None:
        """None if the input turns out to be unreadable, or can be read only once."""
        if self._count is None and self.rereadable:
            self._count = self._new_reader().count()
        return self._count and len(range(self._options.shard_index, self._count, self._options.num_shards))

    def lines(self, *, strict_ids: bool) -> Iterator[Line]:
        with contextlib.closing(self._reader.records()) as records:
            ids = Ids(self._stated_ids, strict=strict_ids)
            yield from self._of_shard(self._interpreter.identify(record, ids) for record in records)

    def records_with_cells(self, titles: Titles) -> Iterator[InputRecord]:
        """It fills `titles` as it goes."""
        with contextlib.closing(self._new_reader().records(quiet=True, titles=titles)) as records:
            yield from self._of_shard(records)

    def is_unchanged(self, record: InputRecord, digest: int) -> bool:
        return self._interpreter.is_unchanged(record, digest)

    def _of_shard(self, items: Iterable[_Item]) -> Iterator[_Item]:
        return itertools.islice(items, self._options.shard_index, None, self._options.num_shards)

    def _new_reader(self) -> Reader | MemoryReader:
        if self._rows is not None:
            return self._rows
        options = self._options
        return Reader(self.name, options.input_format, options.encoding, self._interpreter.reading, self._spool)

    def _stated_ids(self) -> Iterator[Id]:
        """A pass of its own, made only if a line has no id. The job itself reports any damage."""
        if self.rereadable:
            with contextlib.suppress(BatchError):
                for record in self._new_reader().records(quiet=True):
                    _, name = self._interpreter.stated_id(record)
                    if name is not None:
                        yield name
