"""What the scheduler works with: its limits, the sequences that it serves, and the plan of one call."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Limits:
    slots: int  # sequences that run at once
    pages: int  # enough for the longest sequence
    block_size: int  # tokens in a page
    token_budget: int  # in one step. Holds a block beside slots - 1 decodes or, with no chunking, any whole sequence
    chunked_prefill: bool
    decode_steps: int  # the most in one call; at most block_size
    recurrent: bool = False  # a prefix can be reused only as far as a snapshot of its state
    spare_slots: int = 0  # beyond `slots`, so that a full batch leaves room for snapshots
    window: int | None = None  # of sliding layers that have pages of their own: see `PagePool`
    window_pages: int = 0  # enough for a window and two blocks or, with no chunking, for the longest sequence
    adapters: int = 0  # different ones among the running sequences
    # With more than so many kept only for reuse, the oldest gives way before one that was never used. None: no limit.
    kept_pages: int | None = None  # in each pool
    kept_snapshots: int | None = None

    @property
    def all_slots(self) -> int:
        return self.slots + self.spare_slots


@dataclass(eq=False)
class Sequence:
    """One stream of tokens. While it decodes, computed == len(tokens) + awaited - 1.

    Both count every draft in flight as accepted, so they are upper bounds. The device knows the true position.
    """

    tokens: list[int]  # the prompt, then the output that has come back so far
    max_len: int  # it ends on reaching this many tokens
    # From this position on, the host masks each token and so must have seen all before it. Its owner may move this.
    masked_from: int | None = None
    salt: bytes | None = None  # sequences with equal salts share prefixes. None shares nothing
    reusable: int | None = None  # the most positions that it may take from others. Unset: all but the last
    likely_branch: int = 0  # a position from which a later prompt is expected to differ
    # By position: what else decides the states from there on, such as an image's pixels.
    marks: dict[int, bytes] = field(default_factory=dict)
    group: object = None  # sequences of different groups never run together. None runs with any
    adapter: bytes | None = None  # names its LoRA adapter
    probed: bool = False  # a call that has it drafts nothing
    cached: int | None = None  # positions that it took from others when first admitted
    keys: list[bytes] = field(default_factory=list)  # of its whole blocks
    branches: set[int] = field(default_factory=set)  # counts of blocks after which to take a snapshot
    lost: int = 0  # positions that it had when it was last preempted
    overtaken: int = 0  # by later arrivals, while it waited
    slot: int | None = None
    pages: dict[int, int] = field(default_factory=dict)  # by block, in order
    window_pages: dict[int, int] = field(default_factory=dict)
    computed: int = 0  # positions that are in the cache, or will be when the calls in flight end
    awaited: int = 0  # tokens that the calls in flight will sample
    prefilled: bool = False  # its last chunk is planned
    finished: bool = False

    @property
    def unplanned(self) -> int:
        """Tokens that it may still be given, beyond the awaited ones."""
        return self.max_len - len(self.tokens) - self.awaited

    @property
    def reach(self) -> int:
        """Tokens that the next call may give it. 0 while a mask waits for a call in flight."""
        if self.masked_from is None:
            return self.unplanned
        unmasked = self.masked_from - len(self.tokens) - self.awaited
        if unmasked > 0:
            return min(self.unplanned, unmasked)
        return 0 if self.awaited else min(self.unplanned, 1)

    @property
    def masked(self) -> bool:
        """Whether the host masks its next token. Then it can only have drafts that the host has seen."""
        return self.masked_from is not None and self.masked_from <= len(self.tokens) + self.awaited

    def forced(self) -> list[int]:
        """The next tokens, as far as its masks leave no choice."""
        return []

    def guess(self, looked_up: int, most: int) -> int:
        """Drafts for a masked sequence: up to `most`, of which only the first `looked_up` may be unforced."""
        return 0


class Row(NamedTuple):
    """One sequence's share of a call. It stays valid whatever happens to the sequence afterwards."""

    sequence: Sequence
    slot: int
    start: int  # the first position that it computes
    count: int  # type: ignore[assignment]  # positions: a chunk's tokens, a decode's steps, or a token and its drafts
    pages: list[int]  # those that hold these positions
    new_tokens: int  # that are sampled, and come back, unless a draft is rejected
    # The rest is for chunks.
    source: int | None = None  # the slot whose recurrent state it continues; None for a zero state
    snapshots: tuple[tuple[int, int], ...] = ()  # a position, and the slot that gets a copy of the state before it
    shared: list[int] | None = None  # in the first chunk after an admission: the pages before `start`
    # Like `pages` and `shared`, for sliding layers. Those that have expired are 0.
    window_pages: list[int] | None = None
    shared_window: list[int] | None = None

    @property
    def end(self) -> int:
        """The position after the last that it computes."""
        return self.start + self.count

    @property
    def admitted(self) -> bool:
        """Whether its sequence got its slot for this call."""
        return self.shared is not None


class Plan(NamedTuple):
    """One call. With no chunks it is a decode call: several plain steps, or one that checks drafts."""

    decodes: list[Row]
    chunks: list[Row]  # in order: one may read the pages and snapshots that an earlier one writes
    drafts: int = 0  # the most for a row

    @property
    def rows(self) -> list[Row]:
        return self.decodes + self.chunks

    @property
    def sampled_rows(self) -> list[Row]:
        """Those that get tokens, in the order of the results."""
        return self.decodes + [row for row in self.chunks if row.new_tokens]

    def offsets(self) -> list[tuple[Row, int]]:
        """Each row, with where it begins in the batch."""
        counts = [1] * len(self.decodes) + [row.count for row in self.chunks]
        return list(zip(self.rows, itertools.accumulate(counts, initial=0), strict=False))
