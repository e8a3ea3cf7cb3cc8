"""Who holds each page and slot, and which prefixes the idle ones still remember.

A block's key is a hash of every token and image up to its end, so equal keys mean equal contents. An entry is made
when its work is planned, not when it has run: calls, and the blocks within a call, run in the order of their planning.

On a CPU a page or slot costs memory from its first write. So those that have been used go out before the others, and
what is kept only for reuse grows into the unused ones only up to a limit.
"""

import hashlib
import operator
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping

from .plan import Sequence


def blocks_behind(window: int, block_size: int) -> int:
    """How many earlier blocks the tokens of a block may see."""
    return -(-(window - 1) // block_size)


def extend_keys(keys: list[bytes], salt: bytes, tokens: list[int], marks: Mapping[int, bytes], block_size: int) -> None:
    """Brings `keys` up to one for each whole block of `tokens`."""
    for start in range(len(keys) * block_size, len(tokens) - block_size + 1, block_size):
        block = array("i", tokens[start : start + block_size]).tobytes()
        if marks:
            block += b"".join(marks.get(position, b"") for position in range(start, start + block_size))
        keys.append(hashlib.blake2b(block, key=keys[-1] if keys else salt, digest_size=16).digest())


class _Pool:
    def __init__(self, count: int, most_kept: int | None = None) -> None:
        self.empty = list(reversed(range(count)))  # a stack, with the unused ones at the bottom
        self.unused = count
        self._most_kept = count if most_kept is None else most_kept

    def _take_empty(self, kept: int) -> int | None:
        """None if one of the `kept` ones must give way."""
        if len(self.empty) > self.unused:
            return self.empty.pop()
        if not self.unused or kept > self._most_kept:
            return None
        self.unused -= 1
        return self.empty.pop()


class PagePool(_Pool):
    """Each page is empty, held by one or more sequences, or idle: held by none, with contents that may be of use.

    Sliding layers have a second pool, with a `window` and the same keys. A sequence gives those pages back as its
    window moves on, and a prefix can be reused where the window before its end is still there.
    """

    def __init__(self, count: int, block_size: int, most_kept: int | None = None, window: int | None = None) -> None:
        super().__init__(count, most_kept)
        self.count = count
        self._block_size = block_size
        # A sequence's pages in this pool, for a run of blocks with no gap.
        self.table: Callable[[Sequence], dict[int, int]] = operator.attrgetter("window_pages" if window else "pages")
        self._behind = blocks_behind(window, block_size) if window else sys.maxsize
        self.holders: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self.empty) + len(self.idle)

    def pages(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """Those that hold these positions, with 0 for one that it has given back."""
        table = self.table(sequence)
        return [table.get(block, 0) for block in range(start // self._block_size, -(-end // self._block_size))]

    def missing(self, sequence: Sequence, positions: int) -> Collection[int]:
        """The blocks that it needs pages for, to hold so many positions."""
        table = self.table(sequence)
        last = (positions - 1) // self._block_size
        if last in table:
            return ()
        return range(next(reversed(table)) + 1 if table else sequence.computed // self._block_size, last + 1)

    def reserve(self, sequence: Sequence, positions: int) -> None:
        for block in self.missing(sequence, positions):
            page = self._take_empty(len(self.idle))
            if page is None:
                page, _ = self.idle.popitem(last=False)
            if page in self._keys:
                del self.by_key[self._keys.pop(page)]
            self.holders[page] = 1
            self.table(sequence)[block] = page

    def prefix_ends(self, keys: list[bytes]) -> set[int]:
        """The counts of these blocks after which a sequence can start."""
        ends = {0}
        run = 0  # of blocks that are there
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self.by_key else 0
            if run >= min(self._behind, count):
                ends.add(count)
        return ends

    def prefix(self, sequence: Sequence, blocks: int) -> dict[int, int]:
        """The table that it would have, if it started after so many blocks."""
        return {block: self.by_key[sequence.keys[block]] for block in range(max(blocks - self._behind, 0), blocks)}

    def free_beside(self, sequence: Sequence, blocks: int) -> int:
        """The pages that would be free once it shared that prefix."""
        return self.free - sum(page in self.idle for page in self.prefix(sequence, blocks).values())

    def share(self, sequence: Sequence, blocks: int) -> None:
        for block, page in self.prefix(sequence, blocks).items():
            self.idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1
            self.table(sequence)[block] = page

    def remember(self, sequence: Sequence, block: int) -> None:
        """Offers a whole block to later prompts. If another page has the same contents, that stays the shared one."""
        key = sequence.keys[block]
        page = self.table(sequence).get(block)
        twin = self.by_key.get(key)
        if page is None:
            return
        if twin is None:
            self.by_key[key] = page
            self._keys[page] = key
        elif twin in self.idle:
            self.idle.move_to_end(twin)

    def slide(self, sequence: Sequence) -> None:
        """Takes back the pages that no later call can read."""
        surely_computed = min(sequence.computed, len(sequence.tokens) - 1)  # drafts in flight may be rejected
        oldest = surely_computed // self._block_size - self._behind
        table = self.table(sequence)
        while table and (block := next(iter(table))) < oldest:
            self._release(table.pop(block))

    def release(self, sequence: Sequence) -> None:
        """From the last, so that a prefix outlives what follows it."""
        table = self.table(sequence)
        while table:
            self._release(table.popitem()[1])

    def _release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self._keys:
                self.idle[page] = None
            else:
                self.empty.append(page)

    def forget(self) -> None:
        self.empty += self.idle
        for remembered in (self.idle, self.by_key, self._keys):
            remembered.clear()


class SlotPool(_Pool):
    """Each slot is empty, a sequence's, or a snapshot: the recurrent state at the end of a block."""

    def __init__(self, count: int, most_kept: int | None = None) -> None:
        super().__init__(count, most_kept)
        self.snapshots: OrderedDict[bytes, int] = OrderedDict()  # by key, least recently used first

    @property
    def free(self) -> int:
        return len(self.empty) + len(self.snapshots)

    def take(self) -> int:
        slot = self._take_empty(len(self.snapshots))
        if slot is None:
            _, slot = self.snapshots.popitem(last=False)
        return slot

    def forget(self) -> None:
        self.empty += self.snapshots.values()
        self.snapshots.clear()
