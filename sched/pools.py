"""Who holds each page and slot, and which prefixes the idle ones still remember.

A block's key is a hash of every token up to its end, so equal keys mean equal contents. An entry is made when its work
is planned, not when it has run: calls, and the blocks within a call, run in the order in which they were planned.

On a CPU a page or slot costs memory from its first write. So those that have been used go out before the others, and
what is kept only for reuse grows into the unused ones only up to a limit.
"""

import hashlib
from array import array
from collections import OrderedDict


def extend_keys(keys: list[bytes], salt: bytes, tokens: list[int], block_size: int) -> None:
    """Brings `keys` up to one for each whole block of `tokens`."""
    for start in range(len(keys) * block_size, len(tokens) - block_size + 1, block_size):
        block = array("i", tokens[start : start + block_size]).tobytes()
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
    """Each page is empty, held by one or more sequences, or idle: held by none, with contents that may be of use."""

    def __init__(self, count: int, most_kept: int | None = None) -> None:
        super().__init__(count, most_kept)
        self.holders: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self.empty) + len(self.idle)

    def take(self) -> int:
        page = self._take_empty(len(self.idle))
        if page is None:
            page, _ = self.idle.popitem(last=False)
        if page in self._keys:
            del self.by_key[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self.idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self._keys:
                self.idle[page] = None
            else:
                self.empty.append(page)

    def remember(self, key: bytes, page: int) -> None:
        """If another page has the same contents, it stays the one that is shared."""
        twin = self.by_key.get(key)
        if twin is None:
            self.by_key[key] = page
            self._keys[page] = key
        elif twin in self.idle:
            self.idle.move_to_end(twin)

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
