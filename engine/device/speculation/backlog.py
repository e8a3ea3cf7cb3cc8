"""What a draft model has yet to read of each sequence, and the chunks that bring it up to date."""

from collections.abc import Iterator

import jax

from ....sched import Plan, Row, Sequence
from ...common.speculative_config import MAX_DRAFTS
from ..programs.prefill import pack_plan
from ..programs.program import Launcher, Program

MOST_LAG = 2 * (MAX_DRAFTS + 1)  # tokens that drafting makes up for. The host can't tell a lag of two calls from none


class Backlog:
    def __init__(
        self, program: Program[jax.Array, None], size: int, block_size: int, max_len: int, recurrent: bool
    ) -> None:
        """`program` runs chunks of `size` tokens in all. A `recurrent` model can't go back to a block's start."""
        self._program = program
        self._size = size
        self._block_size = block_size
        self._max_len = max_len
        self._recurrent = recurrent
        self._read: dict[int, int] = {}  # by slot: positions that it has surely run
        self._pages: set[int] = set()  # those of prompts that it has run to their end, which others may share

    def note(self, plan: Plan) -> None:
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

    def catch_up(self, rows: list[Row], run: Launcher) -> tuple[list[int], bool]:
        """Runs what these rows need before they draft. Returns their `Wanted.caught_up`, and whether anything ran."""
        chunks: list[Row] = []
        caught_up = []
        for row in rows:
            known = len(row.sequence.tokens)
            end = -1
            if self.can_draft(row):
                if self._lags(row.slot, row.start):
                    end = max(known - 1, 1)  # the drafting itself must run a token, to get logits
                    chunks += self._chunks(row, end)
                self._read[row.slot] = known
            caught_up.append(end)
        for plan in _in_plans(chunks, self._size):
            run(self._program, pack_plan(plan, self._size, self._block_size))
        return caught_up, bool(chunks)

    def _lags(self, slot: int | None, position: int) -> bool:
        return slot not in self._read or position + 1 - self._read[slot] > MOST_LAG

    def _start(self, sequence: Sequence, slot: int | None) -> int:
        if self._recurrent:
            return 0
        block = self._read[slot] // self._block_size if slot in self._read else 0
        while block < len(sequence.pages) and sequence.pages[block] in self._pages:
            block += 1
        return block * self._block_size

    def _chunks(self, row: Row, end: int) -> list[Row]:
        sequence = row.sequence
        block_size = self._block_size
        chunks = []
        for start in range(self._start(sequence, row.slot), end, self._size):
            count = min(self._size, end - start)
            pages = [sequence.pages[position // block_size] for position in range(start, start + count, block_size)]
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
