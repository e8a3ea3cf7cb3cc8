"""The scheduler under random load, with a fake device that answers late and checks what each row reads."""

import collections
import dataclasses
import itertools
import random

import hypothesis.strategies as st
import pytest
from headrace.sched import Buckets, Limits, Scheduler, Sequence
from headrace.sched.pools import PagePool
from hypothesis import given, settings

BLOCK = 4


class World:
    """A cell or a state holds all the tokens that led to it, so a lost, misplaced or wrongly shared one shows."""

    def __init__(self, limits, drafts_rng=None):
        """With `drafts_rng`, calls draft at random, and a random number of their drafts is accepted."""
        self.rng, self.table, self.positions = drafts_rng, {}, {}  # the device's page table and true positions
        self.limits, self.scheduler = (
            limits,
            Scheduler(limits, drafts_rng and (lambda rows: [drafts_rng.randrange(BLOCK) for _ in rows])),
        )
        self.in_flight = collections.deque()
        self.cells, self.states = {}, {}  # what the device's pages and slots hold
        self.window_table, self.window_cells = {}, {}
        self.stops, self.texts, self.aborted, self.plans = {}, {}, set(), []

    def add(self, prompt, max_len, stop=None, masked_from=None, fork=(0, 0), **fields):
        """All sequences count from 0. From the position `fork[0]` on, this one adds `fork[1]` thousands."""
        text = [position + 1000 * fork[1] * (position >= fork[0]) for position in range(max_len)]
        sequence = Sequence(text[:prompt], max_len, masked_from, **fields)
        self.texts[sequence] = text
        self.stops[sequence] = min(stop or max_len, max_len)
        self.scheduler.add(sequence)
        return sequence

    def abort(self, sequence):
        if not sequence.finished:
            self.aborted.add(sequence)
        self.scheduler.finish(sequence)

    def launch(self):
        plan = self.scheduler.schedule()
        if plan is None:
            return False
        self.plans.append(plan)
        limits, rows = self.limits, plan.decodes + plan.chunks
        assert len({row.slot for row in rows}) == len(rows) > 0
        if plan.chunks:
            assert sum(row.count for row in rows) <= limits.token_budget
            assert all(row.count == 1 for row in plan.decodes)
        most = plan.drafts + 1 if plan.drafts else limits.decode_steps
        assert all(1 <= row.count == row.new_tokens <= most for row in plan.decodes)
        for row in plan.chunks:
            assert row.start % BLOCK == 0
            assert row.new_tokens == (row.start + row.count == len(row.sequence.tokens))
            assert limits.chunked_prefill or (row.shared is not None and row.new_tokens == 1)
        for row in rows:
            self.run(row, plan)
        self.in_flight.append([(row, self.positions[row.slot]) for row in rows if row.new_tokens])
        return True

    def run(self, row, plan):
        sequence, source = row.sequence, row.source if row in plan.chunks else row.slot
        start = row.start if row in plan.chunks else self.positions[row.slot][1]
        end = start + (self.rng.randint(1, row.count) if plan.drafts else row.count)
        self.positions[row.slot] = end - row.new_tokens if row in plan.chunks else start, end
        self.table |= {(row.slot, i): page for i, page in enumerate(row.shared or ())}
        self.table |= {(row.slot, i): page for i, page in enumerate(row.pages, row.start // BLOCK)}
        self.window_table |= {(row.slot, i): page for i, page in enumerate(row.shared_window or ())}
        self.window_table |= {(row.slot, i): page for i, page in enumerate(row.window_pages, row.start // BLOCK)}
        assert start == row.start or (self.rng and start < row.start)
        assert not sequence.finished
        assert row.end < sequence.max_len
        if row.new_tokens and end >= (sequence.masked_from or sequence.max_len):
            first = end if row in plan.chunks else start + 1  # the host has seen all before the first new token
            assert len(sequence.tokens) == first >= (sequence.masked_from or sequence.max_len)
            assert row.new_tokens == 1 or plan.drafts  # which are then the host's own

        def upto(position):
            return sequence.salt, self.texts[sequence][:position]

        if self.limits.recurrent:
            assert source is None if start == 0 else self.states[source] == upto(start)
            self.states |= {slot: upto(position) for position, slot in (*row.snapshots, (end, row.slot))}
        for position in range(start, start + row.count):
            cell = self.table[row.slot, position // BLOCK], position % BLOCK
            self.cells[cell] = upto(position + 1) if position < end else "rejected"
            if self.limits.window:
                self.window_cells[self.window_table[row.slot, position // BLOCK], cell[1]] = self.cells[cell]
        for position in range(max(start - self.limits.window + 1, 0), end) if self.limits.window else ():
            page = self.window_table[row.slot, position // BLOCK]
            assert self.window_cells[page, position % BLOCK] == upto(position + 1)
        for position in range(end):
            assert self.cells[sequence.pages[position // BLOCK], position % BLOCK] == upto(position + 1)

    def collect(self):
        results = []
        for row, (start, end) in self.in_flight.popleft():
            if not row.sequence.finished:
                results.append((row, self.texts[row.sequence][start + 1 : min(end + 1, self.stops[row.sequence])]))
        self.scheduler.update(results)
        for row, _ in results:
            if len(row.sequence.tokens) == self.stops[row.sequence]:
                self.scheduler.finish(row.sequence)

    def step(self, depth=2):
        while len(self.in_flight) < depth and self.launch():
            self.audit()
        if self.in_flight:
            self.collect()
        else:
            assert not self.scheduler.running, "stuck"
            assert not self.scheduler.waiting, "stuck"
        self.audit()

    def audit(self):
        s = self.scheduler
        assert collections.Counter(page for q in s.running for page in q.pages.values()) == s.pages.holders
        assert sorted(itertools.chain(s.pages.empty, s.pages.idle, s.pages.holders)) == list(range(self.limits.pages))
        window = s.window_pages or PagePool(0, BLOCK)
        assert collections.Counter(page for q in s.running for page in q.window_pages.values()) == window.holders
        assert sorted([*window.empty, *window.idle, *window.holders]) == list(range(self.limits.window_pages))
        for q in s.running:  # a page that is still to be written, or that holds no known prefix, has one holder
            own = [page for block, page in q.pages.items() if q.salt is None or block >= q.computed // BLOCK]
            assert all(s.pages.holders[page] == 1 for page in own)
        slots = [*s.slots.empty, *s.slots.snapshots.values(), *(q.slot for q in s.running)]
        assert sorted(slots) == list(range(self.limits.all_slots))
        assert len(s.running) <= self.limits.slots
        assert len({q.group for q in s.running} - {None}) <= 1
        assert {*s.running, *s.waiting} == {q for q in self.stops if not q.finished}

    def drain(self):
        for _ in range(100 + 10 * sum(q.max_len for q in self.stops)):
            if not self.in_flight and all(q.finished for q in self.stops):
                break
            self.step()
        for sequence, stop in self.stops.items():
            assert sequence.finished
            assert sequence.tokens == self.texts[sequence][: len(sequence.tokens) if sequence in self.aborted else stop]
        assert (self.scheduler.pages.free, self.scheduler.slots.free) == (self.limits.pages, self.limits.all_slots)


@pytest.mark.sweep
@pytest.mark.parametrize(("drafts", "slides"), [(False, False), (True, False), (False, True), (True, True)])
@settings(max_examples=600)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 24), st.booleans(), st.integers(1, BLOCK))
def test_random_load(drafts, slides, seed, slots, pages, chunked, steps):
    rng = random.Random(seed)
    salts, recurrent = rng.choice([[None], [b""], [b""], [None, b"", b"other"]]), rng.random() < 0.5
    longest = rng.randint(2, pages * BLOCK)
    budget = (slots - 1 + BLOCK if chunked else max(longest, slots)) + rng.choice([0, 0, 3, 40])
    limits = Limits(slots, pages, BLOCK, budget, chunked, steps, recurrent, rng.randint(0, 2) * recurrent)
    if slides:
        window = rng.randint(1, 13)
        fewest = (window + 2) // BLOCK + 2 if chunked else pages
        limits = dataclasses.replace(limits, window=window, window_pages=fewest + rng.choice([0, 0, 2, 9]))
    limits = dataclasses.replace(limits, kept_pages=rng.choice([None, 0, 3]), kept_snapshots=rng.choice([None, 1, 2]))
    world = World(limits, rng if drafts else None)
    for _ in range(60):
        action = rng.random()
        if action < 0.35:
            prompt = rng.randint(1, rng.choice([longest - 1, min(3, longest - 1)]))
            masked_from = rng.choice([None, None, rng.randint(prompt, longest)])
            lengths = prompt, rng.randint(prompt + 1, longest), rng.randint(prompt + 1, 2 * longest)
            fork, fields = (rng.randint(0, longest), rng.randint(0, 2)), {"likely_branch": rng.randint(0, prompt)}
            world.add(
                *lengths, masked_from, fork, salt=rng.choice(salts), group=rng.choice([None] * 6 + [1, 2]), **fields
            )
        elif action < 0.42 and world.stops:
            world.abort(rng.choice(list(world.stops)))
        elif action < 0.44:
            world.in_flight.clear()
            world.scheduler.restart()
            world.cells.clear()
            world.window_cells.clear()
            world.states.clear()
        elif action < 0.46:
            world.scheduler.forget_prefixes()
        else:
            world.step(depth=rng.randint(1, 3))
    world.drain()


def world_of(**changes):
    defaults = {"slots": 4, "pages": 100, "token_budget": 16, "chunked_prefill": True, "decode_steps": 4}
    return World(Limits(block_size=BLOCK, **defaults | changes))


@pytest.mark.parametrize("more", [{}, {"window": 9, "window_pages": 100}, {"recurrent": True, "spare_slots": 40}])
def test_old_prefixes_reach_only_so_far_into_unused_memory(more):
    world = world_of(kept_pages=10, kept_snapshots=3, **more)
    for index in range(40):
        world.add(3 * BLOCK + 1, 4 * BLOCK, salt=bytes([index]), likely_branch=3 * BLOCK)
        world.drain()
    again = world.add(3 * BLOCK + 1, 4 * BLOCK, salt=bytes([39]))
    world.drain()
    rows = [row for plan in world.plans for row in plan.rows]
    assert max(page for row in rows for page in (*row.pages, *row.window_pages)) < 10 + 4
    assert max(slot for row in rows for slot in (row.slot, *dict(row.snapshots).values())) < 3 + 2
    assert again.cached == 3 * BLOCK


def test_a_conversation_that_is_longer_than_what_is_kept_is_still_reused():
    world = world_of(kept_pages=2)
    world.add(20 * BLOCK + 1, 20 * BLOCK + 2, salt=b"")
    world.drain()
    next_turn = world.add(22 * BLOCK, 23 * BLOCK, salt=b"")
    world.drain()
    assert next_turn.cached == 20 * BLOCK


def test_pages_behind_a_window_are_freed():
    world = world_of(window=9, window_pages=50)
    sequence, held = world.add(150, 390), []
    while not sequence.finished:
        world.step()
        held.append((len(sequence.window_pages), len(sequence.pages)))
    assert max(held)[0] == 2 + 16 // BLOCK  # a window and a chunk
    assert max(window for window, pages in held if pages > 45) <= 5


def test_a_prefix_needs_only_the_window_before_its_end():
    world = world_of(window=9, window_pages=8)
    world.add(70, 71, salt=b"")
    world.drain()
    later, earlier = (world.add(70, 71, fork=(at, 1), salt=b"") for at in (69, 21))
    world.drain()
    assert (later.cached, earlier.cached) == (68, 0)


def test_two_that_outgrow_the_pool_both_finish_and_the_newer_gives_way():
    world = world_of(pages=128 // BLOCK)
    older, newer = world.add(10, 100), world.add(10, 100)
    world.drain()
    admissions = [row.sequence for plan in world.plans for row in plan.chunks if row.start == 0]
    assert admissions == [older, newer, newer]
    assert world.scheduler.preemptions == 1
    assert 60 <= world.scheduler.recomputed_tokens <= 64


def test_a_long_prompt_shares_its_steps_with_the_decodes():
    world = world_of()
    short = world.add(2, 100)
    world.step()
    long = world.add(50, 60)
    world.drain()
    shared = [plan for plan in world.plans if plan.chunks and plan.chunks[0].sequence is long]
    assert [plan.chunks[0].count for plan in shared] == [12, 12, 12, 14]
    assert all([row.sequence for row in plan.decodes] == [short] for plan in shared)


def test_short_prompts_are_packed_by_their_real_tokens():
    world = world_of(slots=16, token_budget=19)
    for _ in range(16):
        world.add(1, 5)
    assert len(world.scheduler.schedule().chunks) == 16


def test_admission_does_not_reserve_all_of_max_tokens():
    world = world_of(pages=10)
    for _ in range(4):
        world.add(2, 40)
    assert len(world.scheduler.schedule().chunks) == 4


def test_small_requests_overtake_one_that_waits_for_memory_but_not_for_good():
    world = world_of(pages=12, token_budget=64)
    world.add(20, 28)
    large = world.add(40, 44)
    for i in range(40):
        world.add(2, 4 + i % 5)
    world.drain()
    admitted = [row.sequence for plan in world.plans for row in plan.chunks]
    assert 1 < admitted.index(large) <= 9


def test_a_request_that_is_about_to_end_makes_room_for_the_next():
    for max_len, admitted in ((17, 2), (24, 1)):
        world = world_of(pages=6, token_budget=64)
        world.add(15, max_len)
        world.add(6, 20)
        assert len(world.scheduler.schedule().chunks) == admitted


def test_the_next_call_is_planned_before_the_last_comes_back():
    world = world_of()
    world.add(2, 100)
    assert [world.launch() for _ in range(3)] == [True] * 3
    assert [(p.decodes[0].start, p.decodes[0].count) for p in world.plans[1:]] == [(2, 4), (6, 4)]


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_prefix_that_is_being_computed_is_waited_for(recurrent):
    world = world_of(recurrent=recurrent, spare_slots=1)
    sequences = [world.add(45, 50, fork=(42, i), salt=b"") for i in range(8)]
    world.drain()
    assert [q.cached for q in sequences] == [0] + [40] * 7


@pytest.mark.parametrize(("recurrent", "cached"), [(False, [0, 8, 8]), (True, [0, 0, 8])])
def test_a_prefix_is_reused_by_the_third_request_at_the_latest(recurrent, cached):
    world = world_of(recurrent=recurrent, spare_slots=1)
    for i, expected in enumerate(cached):
        sequence = world.add(15, 20, fork=(9, i), salt=b"")
        world.drain()
        assert sequence.cached == expected


def test_the_least_recently_used_prefix_goes_first():
    world, cached = world_of(pages=6), []
    for text in (1, 2, 1, 3, 1, 2):
        sequence = world.add(9, 10, fork=(0, text), salt=b"")
        world.drain()
        cached.append(sequence.cached)
    assert cached == [0, 0, 8, 0, 8, 4]


@pytest.mark.parametrize(("smallest", "largest"), [(1, 1), (1, 256), (1, 65_536), (16, 100), (64, 8192), (16, 2**20)])
def test_buckets_are_few_and_cover_every_size(smallest, largest):
    buckets = Buckets(smallest, largest)
    assert len(buckets.sizes) <= 9
    assert (buckets.sizes[0], buckets.sizes[-1]) == (smallest, largest)
    for size in (1, largest // 3 + 1, largest):
        assert size <= buckets.fit(size) <= max(4 * size, smallest)
