"""Puts each result beside its row. They are matched by line, and checked by the row's digest, so ids play no part."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ....model.base.errors import BatchError, brief
from ...inputs.cells import Cell, Titles
from ...inputs.table import fold
from ...openai.responses import Json
from ..kinds import TEXT, UNKNOWN, Kind, joined, kind_of
from ..source import JobInput
from ..tasks.task import BatchTask, Heading

if TYPE_CHECKING:
    import pyarrow

log = logging.getLogger("headrace")

_SURROGATES = re.compile("[\ud800-\udfff]")
_EMPTY = Cell()


class Fitted(NamedTuple):
    """What a format keeps of a cell that it can't hold."""

    text: str
    note: str


Fit = Callable[[Cell], Fitted | None]


def fit_unicode(cell: Cell) -> Fitted | None:
    """Half of a surrogate pair can't be encoded. Readers also put one for each byte that isn't text."""
    if isinstance(cell.value, str | list | dict) and _SURROGATES.search(text := cell.text):
        return Fitted(_SURROGATES.sub("\ufffd", text), "has U+FFFD in place of what is not text")
    return None


@dataclass(eq=False)
class Column:
    name: str = ""  # that no other has
    title: str = ""  # as the input has it
    kind: Kind = UNKNOWN
    arrow_type: "pyarrow.DataType | None" = None


class JoinedTable:
    """It reads the input and the results once to learn the columns, and once more for `rows`, and keeps neither."""

    def __init__(self, source: JobInput, results: Iterable[Json], task: BatchTask, fit: Fit) -> None:
        """`results` are in the input's order, and can be read twice."""
        self._source = source
        self._results = results
        self._task = task
        self._fit = fit
        self._titles: Titles = {}
        self._inputs: dict[str, Column] = {}
        self._answers = {heading: Column(kind=kind) for heading, kind in task.columns().items()}
        self._error = Column(kind=TEXT)
        self._note = Column(kind=TEXT)
        self.changed_lines = 0  # that have a cell which the format can't hold
        for row in self._joined():
            self.changed_lines += bool(self._make_fit(row))
            for column, cell in row.items():
                column.kind = joined(column.kind, kind_of(cell.value))
                if cell.arrow is not None:
                    column.arrow_type = cell.arrow.type
        self.inputs = self._named_inputs()
        self.added = self._named_results()
        self.columns = self.inputs + self.added
        self.note_column = self._note.name

    def rows(self) -> Iterator[list[Cell]]:
        for row in self._joined():
            if notes := self._make_fit(row):
                row[self._note] = Cell("; ".join(f"{brief(column.name)} {note}" for column, note in notes.items()))
            yield [row.get(column, _EMPTY) for column in self.columns]

    def _joined(self) -> Iterator[dict[Column, Cell]]:
        source = self._source
        for record, result in itertools.zip_longest(source.records_with_cells(self._titles), self._results):
            if not (
                record
                and result
                and record.line == result["line"]
                and source.is_unchanged(record, int(result["input_digest"], 16))
            ):
                line = record.line if record else result["line"]
                raise BatchError(f"{source.name} has changed at line {line} since the job read it; run the job again")
            cells = record.cells or {name: Cell(value) for name, value in record.fields.items()}
            row = {self._inputs.setdefault(name, Column()): cell for name, cell in cells.items()}
            if result.get("error"):
                row[self._error] = Cell(result["error"]["message"])
            else:
                for heading, value in self._task.cells(result).items():
                    row[self._answers.setdefault(heading, Column())] = Cell(value)
            yield row

    def _make_fit(self, row: dict[Column, Cell]) -> dict[Column, str]:
        """Returns what it has changed."""
        changed = {column: fitted for column, cell in row.items() if (fitted := self._fit(cell))}
        row |= {column: Cell(fitted.text) for column, fitted in changed.items()}
        return {column: fitted.note for column, fitted in changed.items()}

    def _named_inputs(self) -> list[Column]:
        columns = []
        for name in dict.fromkeys([*self._titles, *self._inputs]):
            column = self._inputs.setdefault(name, Column())
            column.name = self._fitted_name(name)
            column.title = self._fitted_name(self._titles.get(name, name))
            columns.append(column)
        return columns

    def _named_results(self) -> list[Column]:
        """The input's columns keep their names, so one of ours that would repeat a name gets `output_` before it."""
        headings = sorted(self._answers, key=lambda heading: (heading.sample, heading.section))
        wanted = {self._error: "error"} | {self._answers[heading]: _name_of(heading) for heading in headings}
        notes = [self._note] if self.changed_lines else []
        wanted |= dict.fromkeys(notes, "note")
        of_input = {fold(column.name) for column in self.inputs}
        taken = set()
        for column, first_choice in wanted.items():
            name = self._fitted_name(first_choice)
            while fold(name) in of_input or name in taken:
                name = f"output_{name}"
            if name != first_choice:
                log.info("The results' column %s is named %s, as another has that name", first_choice, name)
            taken.add(name)
            column.name = name
            column.title = name
        return [*(self._answers[heading] for heading in headings), self._error, *notes]

    def _fitted_name(self, name: str) -> str:
        if (fitted := self._fit(Cell(name))) is None:
            return name
        log.warning("The heading %s %s", brief(fitted.text), fitted.note)
        return fitted.text


def _name_of(heading: Heading) -> str:
    return heading.name if heading.sample == 1 else f"{heading.name}_{heading.sample}"
