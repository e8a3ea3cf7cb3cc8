"""What all tables share: telling the header from a title, and making rows into records."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...model.base.errors import BatchError, brief
from .cells import Cell, Titles
from .streams import InputRecord

HEADER_WITHIN = 50  # lines; a title and notes may stand above it

Wanted = Sequence[Sequence[str]]  # a header has every column of one of these sets


class TableRow(NamedTuple):
    line: int
    texts: list[str]
    error: str | None  # why it can't be read
    cells: list[Cell] | None = None  # where they are more than their texts


@dataclass(frozen=True)
class Reading:
    """What a caller asks of an input."""

    wanted: Wanted
    also_read: tuple[str, ...] = ()  # columns that it reads if they are there
    quoting: bool | None = None
    sheet: str | None = None
    legacy: bool = False  # see `core/legacy.py`
    image_column: str | None = None
    titles: Titles | None = None  # if it is given, a table lists its columns in it, and its records have `cells`

    def distinct(self, path: str, names: Sequence[str]) -> list[str]:
        """A name that is repeated gets a number, unless the caller would have to choose between the two."""
        used = {fold(name) for columns in (*self.wanted, self.also_read) for name in columns}
        taken = set(names)
        counts = collections.Counter[str]()
        kept = set()
        renamed = []
        for name in names:
            counts[fold(name)] += 1
            if counts[fold(name)] > 1 and fold(name) in used:
                raise BatchError(f"{path} has two columns named {brief(name)}; rename one")
            if name in kept:
                numbered = (f"{name}_{number}" for number in itertools.count(counts[fold(name)]))
                name = next(each for each in numbered if each not in taken and fold(each) not in used)
            taken.add(name)
            kept.add(name)
            renamed.append(name)
        return renamed


def fold(name: str) -> str:
    """A column's name, as it is compared."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def has_columns(cells: Iterable[str], wanted: Wanted) -> bool:
    names = set(map(fold, cells))
    return any(names.issuperset(map(fold, columns)) for columns in wanted)


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_title(path: str, cells: Sequence[str], later: Sequence[str], wanted: Wanted) -> bool:
    """Of two rows that both name the wanted columns. A spreadsheet pads a title to the table's width."""
    padded = len(cells) > 1 and not cells[-1].strip() and filled(later) > filled(cells)
    if padded and filled(cells) == 1:
        return True
    from_first = list(itertools.dropwhile(lambda cell: not cell.strip(), cells))  # pandas leaves its index unnamed
    if padded or (filled(from_first) < len(from_first) and _places(cells, wanted) != _places(later, wanted)):
        raise BatchError(
            f"the header of {path} could be {brief(list(cells), 100)} or {brief(list(later), 100)}; "
            "remove the first if it is a title, or else give each of its columns a name"
        )
    return False


def _places(cells: Sequence[str], wanted: Wanted) -> list[int]:
    names = {fold(name) for columns in wanted for name in columns}
    return [at for at, cell in enumerate(cells) if fold(cell) in names]


def no_columns(path: str, wanted: Wanted, rows: Sequence[Sequence[str]]) -> BatchError:
    """`rows` are those that might have been the header."""
    lacking = [[name for name in wanted[0] if not has_columns(cells, [[name]])] for cells in rows or [[]]]
    missing = min(lacking, key=len)
    found = list(rows[lacking.index(missing)]) if rows else []
    return BatchError(
        f"{path} has no header with the column {' and '.join(map(repr, missing))}; it has {brief(found, 200)}. "
        "Set prompt_column or template to name its columns"
    )


def records(path: str, titles: list[str], rows: Iterable[TableRow], reading: Reading) -> Iterator[InputRecord]:
    """A row with no id gets its number among the rows, which a title or a cell of several lines doesn't change."""
    names = reading.distinct(path, [title.strip() or f"column_{i + 1}" for i, title in enumerate(titles)])
    if reading.titles is not None:
        reading.titles.update(zip(names, titles, strict=True))
    count = 0
    for number, texts, error, cells in rows:
        if not error and (not filled(texts) or (len(names) > 1 and texts == titles)):
            continue  # a blank row, or the header again where two files were joined
        count += 1
        texts += [""] * (len(names) - len(texts))
        places = _places_by_name(names, texts)
        fields = {name: texts[at] for name, at in places.items() if texts[at] or titles[at].strip()}
        record = InputRecord(number, count, {} if error else fields, error)
        if reading.titles is not None:
            cells = cells or [Cell(text) for text in texts]
            record = record._replace(cells={name: cells[at] for name, at in places.items() if at < len(cells)})
        yield record


def _places_by_name(names: list[str], texts: list[str]) -> dict[str, int]:
    """With the cells that stand beyond the header's last."""
    places = {name: at for at, name in enumerate(names)}
    for at in (at for at in range(len(names), len(texts)) if texts[at]):
        name = f"column_{at + 1}"
        while name in places:
            name += "_"
        places[name] = at
    return places
