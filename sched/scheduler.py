"""Continuous batching over a fixed pool of pages and slots.

The scheduler runs ahead of the device: it plans a call before the last one's tokens are known, assuming that no
sequence stops early. A sequence that did stop gives its pages back at once, even with a call in flight that writes
to them. That is safe because calls run in order, so the next owner's writes come later.
"""

from collections import OrderedDict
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


@dataclass(eq=False)
class Sequence:
    """One stream of tokens. While it decodes, computed == len(tokens) + awaited - 1."""

    tokens: list[int]  # the prompt, then the output that has come back so far
    max_len: int  # it ends on reaching this many tokens
    # From this position on, the host masks each token and so must have seen all before it. Its owner may move this.
    steered_from: int | None = None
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


class Plan(NamedTuple):
    """One call. With no chunks it is a decode call, which may run several steps."""

    decodes: list[Row]
    chunks: list[Row]  # one that starts at 0 belongs to a sequence that was just admitted


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # an ordered set, oldest first
        self.running: dict[Sequence, None] = {}  # likewise
        self.free_pages = list(reversed(range(limits.pages)))
        self.free_slots = list(reversed(range(limits.slots)))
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
        self.free_pages = list(reversed(range(self.limits.pages)))
        self.free_slots = list(reversed(range(self.limits.slots)))
        self.calls_in_flight = 0

    def _make_room_to_decode(self) -> list[Sequence] | None:
        """The sequences that can take a step, after preempting the newest until each has a page for it."""
        while True:
            decoding = [s for s in self.running if s.prefilled and s.unplanned > 0]
            if sum(self._missing_pages(s, s.computed + 1) for s in decoding) <= len(self.free_pages):
                for sequence in decoding:
                    self._reserve(sequence, sequence.computed + 1)
                return decoding
            if self.calls_in_flight:
                return None  # recomputing needs every token, and the call may free pages anyway
            self.preemptions += 1
            self._requeue(next(reversed(self.running)))

    def _plan_chunks(self, budget: int) -> list[Row]:
        """Continues unfinished prompts, then admits waiting ones in order of arrival."""
        chunks = []
        for sequence in [s for s in self.running if not s.prefilled]:
            if count := self._chunk_size(sequence, budget):
                chunks.append(self._advance_prompt(sequence, count))
                budget -= count
        headroom = sum(map(self._headroom, self.running)) if self.waiting and self.free_slots else 0
        while self.waiting and self.free_slots:
            sequence = next(iter(self.waiting))
            headroom += self._headroom(sequence)
            needed = self._missing_pages(sequence, len(sequence.tokens)) + headroom
            if needed > len(self.free_pages) or not (count := self._chunk_size(sequence, budget)):
                break
            self.running[sequence] = self.waiting.pop(sequence)
            sequence.slot = self.free_slots.pop()
            self._reserve(sequence, len(sequence.tokens))
            chunks.append(self._advance_prompt(sequence, count))
            budget -= count
        return chunks

    def _headroom(self, sequence: Sequence) -> int:
        """A page kept free for a sequence that may outgrow its own, so that an admission isn't undone at once."""
        held = max(len(sequence.pages), -(-len(sequence.tokens) // self.limits.block_size))
        return int(sequence.max_len - 1 > held * self.limits.block_size)

    def _chunk_size(self, sequence: Sequence, budget: int) -> int:
        """Prompts are cut only at block boundaries, so their blocks are the same whatever runs beside them."""
        rest = len(sequence.tokens) - sequence.computed
        if rest <= budget:
            return rest
        return budget - budget % self.limits.block_size if self.limits.chunked_prefill else 0

    def _decode_steps(self, decoding: list[Sequence]) -> int:
        left = [sequence.unplanned for sequence in decoding]
        # While prompts wait, the call ends when the first row does, which may let one in.
        steps = min(self.limits.decode_steps, min(left) if self.waiting else max(left))
        steps = min([steps, *(s.reach for s in decoding if s.reach < s.unplanned)])  # a steered row sits out no steps
        missing = sum(self._missing_pages(s, s.computed + min(steps, s.reach)) for s in decoding)
        return steps if missing <= len(self.free_pages) else 1

    def _advance_prompt(self, sequence: Sequence, count: int) -> Row:
        sequence.prefilled = sequence.computed + count == len(sequence.tokens)
        return self._advance(sequence, count, samples=int(sequence.prefilled))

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
            sequence.pages.append(self.free_pages.pop())

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.free_pages += reversed(sequence.pages)
        if sequence.slot is not None:
            self.free_slots.append(sequence.slot)
        sequence.slot, sequence.pages = None, []

    def _requeue(self, sequence: Sequence) -> None:
        self.recomputed_tokens += sequence.computed
        self._release(sequence)
        sequence.computed, sequence.awaited, sequence.prefilled = 0, 0, False
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
