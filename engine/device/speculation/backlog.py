"""What a draft model has yet to read of each sequence, and the chunks that bring it up to date."""

from collections.abc import Iterator

from ....sched import Plan, Row, Sequence
from .draft_model import MOST_LAG, DraftModel


class Backlog:
    def __init__(self, drafter: DraftModel, block_size: int) -> None:
        self._max_len = drafter.max_len
        self._recurrent = "deltanet" in drafter.config.mixers  # it can't go back to a block's start
        self._block_size = block_size
        self._read: dict[int, int] = {}  # by slot: positions that it has surely run
        self._pages: set[int] = set()  # those of prompts that it has run to their end, which others may share

    def note(self, plan: Plan) -> None:
        """Every plan must pass through here, before anything else is done for it."""
        for row in plan.rows:
            self._pages.difference_update(row.pages)
            if row.admitted:
                self._read.pop(row.slot, None)

    def can_draft(self, row: Row) -> bool:
        """A sequence may have ended, and lost its pages, since its row was planned."""
        return row.count > 1 and row.end <= self._max_len and not row.sequence.finished

    def tokens(self, sequences: list[Sequence]) -> int:
        """About how many it would have to catch up on, to draft for these."""
        return sum(
            each.computed - self._start(each, each.slot) for each in sequences if self._lags(each.slot, each.computed)
        )

    def catch_up(self, rows: list[Row], size: int) -> tuple[list[Plan], list[int]]:
        """The chunks to run before these rows draft, in plans of `size` tokens, and the rows' `Rows.caught_up`."""
        chunks: list[Row] = []
        caught_up = []
        for row in rows:
            known = len(row.sequence.tokens)
            end = -1
            if self.can_draft(row):
                if self._lags(row.slot, row.start):
                    end = max(known - 1, 1)  # the drafting itself must run a token, to get logits
                    chunks += self._chunks(row, end, size)
                self._read[row.slot] = known
            caught_up.append(end)
        return list(_in_plans(chunks, size)), caught_up

    def _lags(self, slot: int | None, position: int) -> bool:
        return slot not in self._read or position + 1 - self._read[slot] > MOST_LAG

    def _start(self, sequence: Sequence, slot: int | None) -> int:
        if self._recurrent:
            return 0
        block = self._read[slot] // self._block_size if slot in self._read else 0
        while block < len(sequence.pages) and sequence.pages[block] in self._pages:
            block += 1
        return block * self._block_size

    def _chunks(self, row: Row, end: int, size: int) -> list[Row]:
        sequence = row.sequence
        block_size = self._block_size
        chunks = []
        for start in range(self._start(sequence, row.slot), end, size):
            count = min(size, end - start)
            pages = sequence.pages[start // block_size : (start + count - 1) // block_size + 1]
            chunks.append(Row(sequence, row.slot, start, count, pages, 0, source=row.slot if start else None))
            self._pages.update(pages[: count // block_size])
        return chunks


def _in_plans(chunks: list[Row], size: int) -> Iterator[Plan]:
    together: list[Row] = []
    for chunk in chunks:
        if sum(each.count for each in together) + chunk.count > size:
            yield Plan([], together)
            together = []
        together.append(chunk)
    if together:
        yield Plan([], together)
