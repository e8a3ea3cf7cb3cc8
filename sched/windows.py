"""The pages of sliding layers, which a sequence gives back as its window moves on.

They are a second pool, with the same keys as the first. A sequence takes them a chunk at a time, so a long prompt never
holds more than a window and a chunk. A prefix can be reused where the window before its end is still there.
"""

import sys
from collections.abc import Container

from .plan import Limits, Row, Sequence
from .pools import PagePool


def blocks_behind(window: int, block_size: int) -> int:
    """How many earlier blocks the tokens of a block may see."""
    return -(-(window - 1) // block_size)


class NoWindow:
    """For a model that has no such pages. It shows what the scheduler asks of `Window`."""

    pages = PagePool(0)

    def slide(self, sequence: Sequence) -> None:
        """Gives back the pages that no later call can read."""

    def suffice(self, ends: list[tuple[Sequence, int]]) -> bool:
        """Whether each sequence can have pages for so many positions."""
        return True

    def room(self, prefix: list[bytes], spare: int) -> int:
        """The tokens that a chunk may have, if it first shares the prefix of these keys and leaves `spare` pages."""
        return sys.maxsize

    def prefix_ends(self, keys: list[bytes]) -> Container[int]:
        """The counts of these blocks after which a sequence can start."""
        return range(len(keys) + 1)

    def share(self, sequence: Sequence, blocks: int) -> None:
        """Starts it after such a prefix."""

    def reserve(self, sequence: Sequence, positions: int) -> None:
        """Gives it pages from its `computed` positions up to so many."""

    def with_pages(self, row: Row) -> Row:
        return row

    def remember(self, sequence: Sequence, block: int) -> None:
        """Offers a whole block to later prompts, if it still has the page."""

    def release(self, sequence: Sequence) -> None:
        """Takes all of its pages back."""


class Window(NoWindow):
    def __init__(self, limits: Limits) -> None:
        assert limits.window is not None
        self.pages = PagePool(limits.window_pages, limits.kept_pages)
        self._block_size = limits.block_size
        self._behind = blocks_behind(limits.window, limits.block_size)

    def slide(self, sequence: Sequence) -> None:
        surely_computed = min(sequence.computed, len(sequence.tokens) - 1)  # drafts in flight may be rejected
        oldest = surely_computed // self._block_size - self._behind
        held = sequence.window_pages
        while held and (block := next(iter(held))) < oldest:
            self.pages.release(held.pop(block))

    def suffice(self, ends: list[tuple[Sequence, int]]) -> bool:
        return sum(len(self._missing(sequence, positions)) for sequence, positions in ends) <= self.pages.free

    def room(self, prefix: list[bytes], spare: int) -> int:
        idle = sum(self.pages.by_key[prefix[block]] in self.pages.idle for block in self._before(len(prefix)))
        return max(self.pages.free - idle - spare, 0) * self._block_size

    def prefix_ends(self, keys: list[bytes]) -> Container[int]:
        ends = set()
        run = 0  # of blocks that are there
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self.pages.by_key else 0
            if run >= min(self._behind, count):
                ends.add(count)
        return ends

    def share(self, sequence: Sequence, blocks: int) -> None:
        for block in self._before(blocks):
            page = self.pages.by_key[sequence.keys[block]]
            self.pages.share(page)
            sequence.window_pages[block] = page

    def reserve(self, sequence: Sequence, positions: int) -> None:
        for block in self._missing(sequence, positions):
            sequence.window_pages[block] = self.pages.take()

    def with_pages(self, row: Row) -> Row:
        held = row.sequence.window_pages
        first = row.start // self._block_size
        own = tuple(held[first + i] for i in range(len(row.pages)))
        shared = tuple(held.get(block, 0) for block in range(len(row.shared or ())))
        return row._replace(window_pages=own, shared_window=shared)

    def remember(self, sequence: Sequence, block: int) -> None:
        if block in sequence.window_pages:
            self.pages.remember(sequence.keys[block], sequence.window_pages[block])

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.window_pages.values()):
            self.pages.release(page)
        sequence.window_pages = {}

    def _before(self, block: int) -> range:
        return range(max(block - self._behind, 0), block)

    def _missing(self, sequence: Sequence, positions: int) -> list[int]:
        blocks = range(sequence.computed // self._block_size, -(-positions // self._block_size))
        return [block for block in blocks if block not in sequence.window_pages]
