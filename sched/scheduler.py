"""Continuous batching over a fixed pool of pages and slots.

The scheduler runs ahead of the device: it plans a call before the last one's tokens are known, assuming that no
sequence stops early. A sequence that did stop gives its pages back at once, even with a call in flight that writes
to them. That is safe because calls run in order, so the next owner's writes come later.
"""

import itertools
import operator
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from .pools import Pages, Slots, extend_keys

_MOST_OVERTAKES = 8  # by smaller requests, of one that waits for memory. One that was preempted is never overtaken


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

    @property
    def all_slots(self) -> int:
        return self.slots + self.spare_slots


@dataclass(eq=False)
class Sequence:
    """One stream of tokens. While it decodes, computed == len(tokens) + awaited - 1."""

    tokens: list[int]  # the prompt, then the output that has come back so far
    max_len: int  # it ends on reaching this many tokens
    # From this position on, the host masks each token and so must have seen all before it. Its owner may move this.
    steered_from: int | None = None
    salt: bytes | None = None  # sequences with equal salts share prefixes. None shares nothing
    reusable: int | None = None  # the most positions that it may take from others. Unset: all but the last
    likely_branch: int = 0  # a position from which a later prompt is expected to differ
    group: object = None  # sequences of different groups never run together. None runs with any
    cached: int | None = None  # positions that it took from others when first admitted
    keys: list[bytes] = field(default_factory=list)  # of its whole blocks
    branches: set[int] = field(default_factory=set)  # counts of blocks after which to take a snapshot
    lost: int = 0  # positions that it had when it was last preempted
    overtaken: int = 0  # by later arrivals, while it waited
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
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
        if self.steered_from is None:
            return self.unplanned
        free = self.steered_from - len(self.tokens) - self.awaited
        return min(self.unplanned, free if free > 0 else int(not self.awaited))


class Row(NamedTuple):
    """One sequence's share of a call. It stays valid whatever happens to the sequence afterwards."""

    sequence: Sequence
    slot: int
    start: int  # the first position that it computes
    count: int  # type: ignore[assignment]  # positions: a chunk's tokens, or a decode's steps
    pages: list[int]  # those that hold these positions
    samples: int  # tokens that come back
    # The rest is for chunks.
    source: int | None = None  # the slot whose recurrent state it continues; None for a zero state
    snapshots: tuple[tuple[int, int], ...] = ()  # a position, and the slot that gets a copy of the state before it
    shared: list[int] | None = None  # in the first chunk after an admission: the pages before `start`


class Plan(NamedTuple):
    """One call. With no chunks it is a decode call, which may run several steps."""

    decodes: list[Row]
    chunks: list[Row]  # in order: one may read the pages and snapshots that an earlier one writes


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # an ordered set, oldest first
        self.running: dict[Sequence, None] = {}  # likewise
        self.pages, self.slots = Pages(limits.pages), Slots(limits.all_slots)
        self.calls_in_flight = 0
        self.preemptions = 0
        self.recomputed_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence in any state: stopped, aborted or failed."""
        sequence.finished = True
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            self._release(sequence)

    def schedule(self) -> Plan | None:
        """Plans the next call. None means that nothing can run until a call in flight has come back."""
        decoding = self._make_room_to_decode()
        if decoding is None or not all(sequence.reach for sequence in decoding):
            return None
        chunks = self._plan_chunks(self.limits.token_budget - len(decoding))
        if not chunks and not self.limits.chunked_prefill and (chunks := self._plan_chunks(self.limits.token_budget)):
            decoding = []  # a prompt that can't be cut and doesn't fit beside the decodes gets a step to itself
        if not chunks and not decoding:
            return None
        steps = 1 if chunks else self._decode_steps(decoding)
        self.calls_in_flight += 1
        counts = [min(steps, sequence.reach) for sequence in decoding]
        return Plan([self._advance(s, count, count) for s, count in zip(decoding, counts, strict=True)], chunks)

    def update(self, results: list[tuple[Row, list[int]]]) -> None:
        """Takes the tokens of the oldest call in flight. The caller then finishes the sequences that stopped."""
        self.calls_in_flight -= 1
        for row, tokens in results:
            row.sequence.tokens += tokens
            row.sequence.awaited -= row.samples

    def restart(self) -> None:
        """Forgets the calls in flight and the cache's contents. Running sequences will be computed again."""
        for sequence in reversed(list(self.running)):
            self._requeue(sequence)
        self.pages, self.slots = Pages(self.limits.pages), Slots(self.limits.all_slots)
        self.calls_in_flight = 0

    def forget_prefixes(self) -> None:
        self.pages.forget()
        self.slots.forget()

    def _make_room_to_decode(self) -> list[Sequence] | None:
        """The sequences that can take a step, after preempting the newest until each has a page for it."""
        while True:
            decoding = [s for s in self.running if s.prefilled and s.unplanned > 0]
            if sum(self._missing_pages(s, s.computed + 1) for s in decoding) <= self.pages.free:
                for sequence in decoding:
                    self._reserve(sequence, sequence.computed + 1)
                return decoding
            if self.calls_in_flight:
                return None  # recomputing needs every token, and the call may free pages anyway
            self.preemptions += 1
            self._requeue(next(reversed(self.running)))

    def _plan_chunks(self, budget: int) -> list[Row]:
        """Continues unfinished prompts, then admits waiting ones in order of arrival, as far as they fit.

        A prompt that is cut leaves less than a block of the budget. So whoever shares its prefix waits for it.
        """
        chunks = []
        for sequence in [s for s in self.running if not s.prefilled]:
            if count := self._chunk_size(len(sequence.tokens) - sequence.computed, budget):
                chunks.append(self._advance_prompt(sequence, count, sequence.slot))
                budget -= count
        passed: list[Sequence] = []  # those that memory has no room for
        while len(passed) < min(len(self.waiting), _MOST_OVERTAKES) and len(self.running) < self.limits.slots:
            sequence = next(itertools.islice(self.waiting, len(passed), None))
            if sequence.group is not None and any(s.group not in (None, sequence.group) for s in self.running):
                break
            shared, known = self._find_prefix(sequence)
            if not (count := self._chunk_size(len(sequence.tokens) - len(shared) * self.limits.block_size, budget)):
                break
            needed = self._missing_pages(sequence, len(sequence.tokens)) - sum(p in self.pages.holders for p in shared)
            if self._has_room(sequence, needed):
                source = self._admit(sequence, shared, known)
                chunks.append(self._advance_prompt(sequence, count, source)._replace(shared=shared))
                budget -= count
                for earlier in passed:
                    earlier.overtaken += 1
            else:
                passed.append(sequence)
            if any(earlier.lost or earlier.overtaken >= _MOST_OVERTAKES for earlier in passed):
                break
        return chunks

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        if sequence.salt is None:
            return []
        extend_keys(sequence.keys, sequence.salt, sequence.tokens, self.limits.block_size)
        positions = len(sequence.tokens) - 1 if sequence.reusable is None else sequence.reusable
        return sequence.keys[: positions // self.limits.block_size]

    def _find_prefix(self, sequence: Sequence) -> tuple[list[int], int]:
        """The pages that it can start after, and how many of its blocks are in the cache."""
        keys = list(itertools.takewhile(self.pages.by_key.__contains__, self._reusable_keys(sequence)))
        usable = len(keys)
        while self.limits.recurrent and usable and keys[usable - 1] not in self.slots.snapshots:
            usable -= 1
        return [self.pages.by_key[key] for key in keys[:usable]], len(keys)

    def _admit(self, sequence: Sequence, shared: list[int], known: int) -> int | None:
        """Returns the slot of the snapshot that it starts from."""
        self.running[sequence] = self.waiting.pop(sequence)
        size, source = self.limits.block_size, None
        for page in shared:
            self.pages.share(page)
        sequence.pages, sequence.computed = list(shared), len(shared) * size
        self._reserve(sequence, len(sequence.tokens))
        self.recomputed_tokens += max(sequence.lost - sequence.computed, 0)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        if self.limits.recurrent and sequence.salt is not None:
            if shared:
                self.slots.snapshots.move_to_end(sequence.keys[len(shared) - 1])
                source = self.slots.snapshots[sequence.keys[len(shared) - 1]]
            # A snapshot is large, so it is taken only where this prompt parts from an earlier one, from the next in
            # the queue, or from an expected one.
            following = self._reusable_keys(next(iter(self.waiting))) if self.waiting else []
            common = sum(map(operator.eq, sequence.keys, following))
            sequence.branches = {known, common, sequence.likely_branch // size}
        sequence.slot = self.slots.take()
        return source

    def _has_room(self, newcomer: Sequence, needed: int) -> bool:
        """Whether its pages are free and the next block of steps needs no preemption, which would undo admitting it.

        A sequence that reaches its `max_len` in those steps gives pages back, which spares keeping as many free.
        """
        size, free = self.limits.block_size, self.pages.free - needed
        if free < 0 or free > len(self.running) or not self.running:
            return free >= 0
        change = [0] * (size + 1)  # in the pages in use, by step
        for s in (*self.running, newcomer):
            written, left = max(s.computed, len(s.tokens)), max(s.unplanned - (not s.prefilled), 0)
            grows = (full := -written % size) < left
            change[full] += grows
            if left < size:
                own = needed if s is newcomer else sum(self.pages.holders[page] == 1 for page in s.pages)
                change[left] -= own + grows
        return max(itertools.accumulate(change)) <= free

    def _chunk_size(self, rest: int, budget: int) -> int:
        """Prompts are cut only at block boundaries, so their blocks are the same whatever runs beside them."""
        if rest <= budget:
            return rest
        return budget - budget % self.limits.block_size if self.limits.chunked_prefill else 0

    def _decode_steps(self, decoding: list[Sequence]) -> int:
        left = [sequence.unplanned for sequence in decoding]
        # While prompts wait, the call ends when the first row does, which may let one in.
        steps = min(self.limits.decode_steps, min(left) if self.waiting else max(left))
        steps = min([steps, *(s.reach for s in decoding if s.reach < s.unplanned)])  # a steered row sits out no steps
        missing = sum(self._missing_pages(s, s.computed + min(steps, s.reach)) for s in decoding)
        return steps if missing <= self.pages.free else 1

    def _advance_prompt(self, sequence: Sequence, count: int, source: int | None) -> Row:
        sequence.prefilled = sequence.computed + count == len(sequence.tokens)
        row = self._advance(sequence, count, samples=int(sequence.prefilled and sequence.unplanned > 0))
        size, snapshots = self.limits.block_size, []
        for block in range(row.start // size, min(sequence.computed // size, len(sequence.keys))):
            key = sequence.keys[block]
            self.pages.remember(key, sequence.pages[block])
            if block + 1 in sequence.branches and key not in self.slots.snapshots and self.slots.free:
                slot = self.slots.snapshots[key] = self.slots.take()
                snapshots.append(((block + 1) * size, slot))
        return row._replace(source=source, snapshots=tuple(snapshots))

    def _advance(self, sequence: Sequence, count: int, samples: int) -> Row:
        assert sequence.slot is not None
        start, size = sequence.computed, self.limits.block_size
        self._reserve(sequence, start + count)
        sequence.computed += count
        sequence.awaited += samples
        pages = sequence.pages[start // size : (start + count - 1) // size + 1]
        return Row(sequence, sequence.slot, start, count, pages, samples)

    def _missing_pages(self, sequence: Sequence, positions: int) -> int:
        return max(-(-positions // self.limits.block_size) - len(sequence.pages), 0)

    def _reserve(self, sequence: Sequence, positions: int) -> None:
        while len(sequence.pages) * self.limits.block_size < positions:
            sequence.pages.append(self.pages.take())

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if sequence.salt is not None and sequence.prefilled and not self.limits.recurrent:
            # The next turn of a conversation begins with this output. Its last token was never run.
            known, size = len(sequence.keys), self.limits.block_size
            extend_keys(sequence.keys, sequence.salt, sequence.tokens[:-1], size)
            for key, page in zip(sequence.keys[known:], sequence.pages[known:], strict=False):
                self.pages.remember(key, page)
        for page in reversed(sequence.pages):  # so that a prefix outlives what follows it
            self.pages.release(page)
        if sequence.slot is not None:
            self.slots.empty.append(sequence.slot)
        sequence.slot, sequence.pages = None, []

    def _requeue(self, sequence: Sequence) -> None:
        sequence.lost = sequence.computed
        self._release(sequence)
        sequence.computed, sequence.awaited, sequence.prefilled = 0, 0, False
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
