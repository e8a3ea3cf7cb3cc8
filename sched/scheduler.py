"""Continuous batching over a fixed pool of pages and slots.

The scheduler runs ahead of the device: it plans a call before the last one's tokens are known, assuming that no
sequence stops early. A sequence that did stop gives its pages back at once, even with a call in flight that writes
to them. That is safe because calls run in order, so the next owner's writes come later.
"""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable

from .plan import Limits, Plan, Row, Sequence
from .pools import PagePool, SlotPool, extend_keys

# While a request waits for memory, later ones that need less may be admitted first. After this many have, no more are.
# A request that was preempted is never overtaken.
_MOST_OVERTAKES = 8
_MOST_UNREADY = 64  # requests that wait for their images, past which it looks for one that can start


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        draft_lengths: Callable[[list[Sequence]], list[int]] | None = None,
        images_ready: Callable[[Sequence, int], bool] = lambda sequence, start: True,
    ) -> None:
        """`draft_lengths` chooses one, below the block size, for each sequence of a decode call.

        `images_ready` says whether a sequence's images from a position on are encoded, and else sees to it.
        """
        self._images_ready = images_ready
        self._unready = 0  # of the sequences that the last plan came across
        self.limits = limits
        self._draft_lengths = draft_lengths
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # an ordered set, oldest first
        self.running: dict[Sequence, None] = {}  # likewise
        self._start_empty()
        self.preemptions = 0
        self.recomputed_tokens = 0

    @property
    def cache_usage(self) -> float:
        """The share of the pages that running sequences hold, in the fuller pool."""
        return max(len(pool.holders) / pool.count for pool in self.pools)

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
        if self.window_pages:
            for sequence in self.running:
                self.window_pages.slide(sequence)
        decoding = self._make_room_to_decode()
        if decoding is None or not all(sequence.reach for sequence in decoding):
            return None
        chunks = self._plan_chunks(self.limits.token_budget - len(decoding))
        if not chunks and not self.limits.chunked_prefill:
            # A prompt that can't be cut, and doesn't fit beside the decoding rows, gets a step to itself.
            chunks = self._plan_chunks(self.limits.token_budget)
            if chunks:
                decoding = []
        if not chunks and not decoding:
            return None
        counts = [1] * len(decoding) if chunks else self._with_drafts(decoding)
        drafts = max(counts, default=1) - 1
        if not chunks and not drafts:
            steps = self._decode_steps(decoding)
            counts = [min(steps, sequence.reach) for sequence in decoding]
        decodes = [self._advance(each, count, new_tokens=count) for each, count in zip(decoding, counts, strict=True)]
        self.calls_in_flight += 1
        return Plan(decodes, chunks, drafts)

    def update(self, results: list[tuple[Row, list[int]]]) -> None:
        """Takes the tokens of the oldest call in flight. The caller then finishes the sequences that stopped."""
        self.calls_in_flight -= 1
        for row, tokens in results:
            row.sequence.tokens += tokens
            row.sequence.awaited -= row.new_tokens
            row.sequence.computed -= row.new_tokens - len(tokens)

    def restart(self) -> None:
        """Forgets the calls in flight and the cache's contents. Running sequences will be computed again."""
        for sequence in reversed(list(self.running)):
            self._requeue(sequence)
        self._start_empty()

    def _start_empty(self) -> None:
        limits = self.limits
        self.pages = PagePool(limits.pages, limits.block_size, limits.kept_pages)
        self.window_pages: PagePool | None = None
        self.pools = [self.pages]
        if limits.window:
            self.window_pages = PagePool(limits.window_pages, limits.block_size, limits.kept_pages, limits.window)
            self.pools.append(self.window_pages)
        self.slots = SlotPool(limits.all_slots, limits.kept_snapshots)
        self.calls_in_flight = 0

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget()
        self.slots.forget()

    def _make_room_to_decode(self) -> list[Sequence] | None:
        """The sequences that can take a step, after preempting the newest until each has a page for it."""
        while True:
            decoding = [s for s in self.running if s.prefilled and s.unplanned > 0]
            if self._pages_reach([(s, s.computed + 1) for s in decoding]):
                for pool, sequence in itertools.product(self.pools, decoding):
                    pool.reserve(sequence, sequence.computed + 1)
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
            room = self._room(budget, sequence, shared=0, spare=0)
            count = self._chunk_size(len(sequence.tokens) - sequence.computed, room)
            if count:
                chunks.append(self._advance_prompt(sequence, count, source=sequence.slot))
                budget -= count
        return chunks + self._plan_admissions(budget)

    def _plan_admissions(self, budget: int) -> list[Row]:
        """The first chunks of waiting prompts."""
        chunks = []
        passed: list[Sequence] = []  # those that memory has no room for
        self._unready = 0
        while len(passed) < _MOST_OVERTAKES and self._unready < _MOST_UNREADY and len(self.running) < self.limits.slots:
            sequence = next(itertools.islice(self.waiting, len(passed) + self._unready, None), None)
            if sequence is None or self._another_group_runs(sequence) or self._adapter_must_wait(sequence):
                break
            shared, cached_blocks = self._find_prefix(sequence)
            if not self._images_ready(sequence, shared * self.limits.block_size):
                self._unready += 1
                continue
            room = self._room(budget, sequence, shared, spare=len(self.running))
            count = self._chunk_size(len(sequence.tokens) - shared * self.limits.block_size, room)
            if not count:
                break
            held_by_others = sum(page in self.pages.holders for page in self.pages.prefix(sequence, shared).values())
            needed = len(self.pages.missing(sequence, len(sequence.tokens))) - held_by_others
            if self._has_room(sequence, needed):
                source = self._admit(sequence, shared, cached_blocks)
                row = self._advance_prompt(sequence, count, source)
                pages, window_pages = self._pages_of(sequence, 0, row.start)
                chunks.append(row._replace(shared=pages, shared_window=window_pages))
                budget -= count
                for earlier in passed:
                    earlier.overtaken += 1
            else:
                passed.append(sequence)
            if any(earlier.lost or earlier.overtaken >= _MOST_OVERTAKES for earlier in passed):
                break
        return chunks

    def _room(self, budget: int, sequence: Sequence, shared: int, spare: int) -> int:
        """The tokens that its chunk may have, if it first shares so many blocks and leaves `spare` window pages.

        Those are taken a chunk at a time, so a long prompt never holds more than a window and a chunk.
        """
        if self.window_pages is None:
            return budget
        return min(budget, max(self.window_pages.free_beside(sequence, shared) - spare, 0) * self.limits.block_size)

    def _another_group_runs(self, sequence: Sequence) -> bool:
        return sequence.group is not None and any(other.group not in (None, sequence.group) for other in self.running)

    @property
    def adapters_in_use(self) -> set[bytes]:
        return {sequence.adapter for sequence in self.running if sequence.adapter}

    def _adapter_must_wait(self, sequence: Sequence) -> bool:
        return sequence.adapter is not None and len(self.adapters_in_use | {sequence.adapter}) > self.limits.adapters

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        if sequence.salt is None:
            return []
        extend_keys(sequence.keys, sequence.salt, sequence.tokens, sequence.marks, self.limits.block_size)
        positions = len(sequence.tokens) - 1 if sequence.reusable is None else sequence.reusable
        return sequence.keys[: positions // self.limits.block_size]

    def _find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """How many of its blocks it can start after, and how many are in the cache."""
        keys = list(itertools.takewhile(lambda key: key in self.pages.by_key, self._reusable_keys(sequence)))
        ends = set.intersection(*(pool.prefix_ends(keys) for pool in self.pools))
        return max(end for end in ends if not end or self._has_state(keys[end - 1])), len(keys)

    def _has_state(self, key: bytes) -> bool:
        """A recurrent model can start only where there is a snapshot."""
        return not self.limits.recurrent or key in self.slots.snapshots

    def _admit(self, sequence: Sequence, shared: int, cached_blocks: int) -> int | None:
        """Gives it its pages and a slot. Returns the slot of the snapshot that it starts from, if any."""
        del self.waiting[sequence]
        self.running[sequence] = None
        for pool in self.pools:
            pool.share(sequence, shared)
        sequence.computed = shared * self.limits.block_size
        self.pages.reserve(sequence, len(sequence.tokens))
        self.recomputed_tokens += max(sequence.lost - sequence.computed, 0)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        source = None
        if self.limits.recurrent and sequence.salt is not None:
            if shared:
                key = sequence.keys[shared - 1]
                self.slots.snapshots.move_to_end(key)
                source = self.slots.snapshots[key]
            sequence.branches = self._branches(sequence, cached_blocks)
        sequence.slot = self.slots.take()
        return source

    def _branches(self, sequence: Sequence, cached_blocks: int) -> set[int]:
        """A snapshot is large, so it is taken only where this prompt differs from another that begins like it.

        That other is an earlier prompt, the next in the queue, or the expected next turn of a conversation.
        """
        next_keys = self._reusable_keys(next(iter(self.waiting))) if self.waiting else []
        common_blocks = sum(map(operator.eq, sequence.keys, next_keys))
        return {cached_blocks, common_blocks, sequence.likely_branch // self.limits.block_size}

    def _has_room(self, newcomer: Sequence, needed: int) -> bool:
        """Whether its pages are free, and admitting it forces no preemption in the next block of steps."""
        free = self.pages.free - needed
        if free < 0:
            return False
        if not self.running or free > len(self.running):  # in a block of steps, each sequence takes at most one page
            return True
        return self._peak_growth(newcomer, needed) <= free

    def _peak_growth(self, newcomer: Sequence, needed: int) -> int:
        """The most pages that will be in use during the next block of steps, beyond those in use at its start.

        A sequence takes a page when its last one fills up, and gives its pages back when it reaches `max_len`.
        """
        block_size = self.limits.block_size
        change = [0] * block_size  # in the pages in use, by step
        for sequence in (*self.running, newcomer):
            steps_left = sequence.unplanned
            if not sequence.prefilled:
                steps_left -= 1  # its prefill samples one token
            steps_left = max(steps_left, 0)
            written = max(sequence.computed, len(sequence.tokens))
            steps_until_full = -written % block_size
            new_pages = 1 if steps_until_full < steps_left else 0
            change[steps_until_full] += new_pages
            if steps_left < block_size:
                own_pages = needed if sequence is newcomer else self._unshared_pages(sequence)
                change[steps_left] -= own_pages + new_pages
        return max(itertools.accumulate(change))

    def _unshared_pages(self, sequence: Sequence) -> int:
        return sum(self.pages.holders[page] == 1 for page in sequence.pages.values())

    def _chunk_size(self, rest: int, budget: int) -> int:
        """Prompts are cut only at block boundaries, so their blocks are the same whatever runs beside them."""
        if rest <= budget:
            return rest
        return budget - budget % self.limits.block_size if self.limits.chunked_prefill else 0

    def _decode_steps(self, decoding: list[Sequence]) -> int:
        if self._unready:  # they take turns with the encoder, as they would with a long prompt
            return 1
        left = [sequence.unplanned for sequence in decoding]
        # While prompts wait, the call ends when the first row does, which may let one in.
        steps = min(self.limits.decode_steps, min(left) if self.waiting else max(left))
        for sequence in decoding:
            if sequence.reach < sequence.unplanned:  # a mask holds it back, and it must not sit steps out
                steps = min(steps, sequence.reach)
        return steps if self._pages_suffice(decoding, [min(steps, each.reach) for each in decoding]) else 1

    def _with_drafts(self, decoding: list[Sequence]) -> list[int]:
        """Each one's positions in a call that checks drafts: all 1 if there is to be none."""
        plain = [1] * len(decoding)
        rooms = [sequence.unplanned if sequence.masked else sequence.reach for sequence in decoding]
        if not self._draft_lengths or rooms == plain or any(sequence.probed for sequence in decoding):
            return plain
        counts = [min(1 + drafts, room) for drafts, room in zip(self._draft_lengths(decoding), rooms, strict=True)]
        return counts if self._pages_suffice(decoding, counts) else plain

    def _pages_suffice(self, decoding: list[Sequence], counts: list[int]) -> bool:
        return self._pages_reach([(s, s.computed + count) for s, count in zip(decoding, counts, strict=True)])

    def _pages_reach(self, ends: list[tuple[Sequence, int]]) -> bool:
        """Whether each sequence can have pages for so many positions."""
        return all(sum(map(len, itertools.starmap(pool.missing, ends))) <= pool.free for pool in self.pools)

    def _advance_prompt(self, sequence: Sequence, count: int, source: int | None) -> Row:
        """Plans a chunk, and offers the blocks that it completes to later prompts."""
        sequence.prefilled = sequence.computed + count == len(sequence.tokens)
        new_tokens = 1 if sequence.prefilled and sequence.unplanned > 0 else 0
        row = self._advance(sequence, count, new_tokens)
        block_size = self.limits.block_size
        snapshots = []
        for block in range(row.start // block_size, min(row.end // block_size, len(sequence.keys))):
            key = sequence.keys[block]
            for pool in self.pools:
                pool.remember(sequence, block)
            if block + 1 in sequence.branches and key not in self.slots.snapshots and self.slots.free:
                slot = self.slots.take()
                self.slots.snapshots[key] = slot
                snapshots.append(((block + 1) * block_size, slot))
        return row._replace(source=source, snapshots=tuple(snapshots))

    def _advance(self, sequence: Sequence, count: int, new_tokens: int) -> Row:
        assert sequence.slot is not None
        start = sequence.computed
        for pool in self.pools:
            pool.reserve(sequence, start + count)
        sequence.computed += count
        sequence.awaited += new_tokens
        pages, window_pages = self._pages_of(sequence, start, start + count)
        return Row(sequence, sequence.slot, start, count, pages, new_tokens, window_pages=window_pages)

    def _pages_of(self, sequence: Sequence, start: int, end: int) -> tuple[list[int], list[int]]:
        window_pages = self.window_pages.pages(sequence, start, end) if self.window_pages else []
        return self.pages.pages(sequence, start, end), window_pages

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if sequence.salt is not None and sequence.prefilled and not self.limits.recurrent:
            # The next turn of a conversation begins with this output. Its last token was never run.
            known = len(sequence.keys)
            extend_keys(sequence.keys, sequence.salt, sequence.tokens[:-1], sequence.marks, self.limits.block_size)
            for pool, block in itertools.product(self.pools, range(known, len(sequence.keys))):
                pool.remember(sequence, block)
        for pool in self.pools:
            pool.release(sequence)
        if sequence.slot is not None:
            self.slots.empty.append(sequence.slot)
        sequence.slot = None

    def _requeue(self, sequence: Sequence) -> None:
        sequence.lost = sequence.computed
        self._release(sequence)
        sequence.computed = 0
        sequence.awaited = 0
        sequence.prefilled = False
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
