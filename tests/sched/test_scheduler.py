"""The scheduler under random load, with a fake device that answers late and checks what each row reads."""

import collections
import itertools
import random

import hypothesis.strategies as st
import pytest
from headrace.sched import Buckets, Limits, Scheduler, Sequence
from hypothesis import given, settings

BLOCK = 4


class World:
    """A token's value is its position, so a lost, repeated or misplaced one shows."""

    def __init__(self, limits):
        self.limits, self.scheduler = limits, Scheduler(limits)
        self.in_flight = collections.deque()
        self.cells, self.states = {}, {}  # what the device's pages and slots hold
        self.stops, self.aborted, self.plans = {}, set(), []

    def add(self, prompt, max_len, stop=None, steered_from=None):
        sequence = Sequence(list(range(prompt)), max_len, steered_from)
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
        assert all(1 <= row.count == row.samples <= limits.decode_steps for row in plan.decodes)
        for row in plan.chunks:
            assert row.start % BLOCK == 0
            assert row.samples == (row.start + row.count == len(row.sequence.tokens))
            assert limits.chunked_prefill or (row.start, row.samples) == (0, 1)
        for row in rows:
            self.run(row)
        self.in_flight.append([row for row in rows if row.samples])
        return True

    def run(self, row):
        sequence, end = row.sequence, row.start + row.count
        assert not sequence.finished
        assert end < sequence.max_len
        if row.samples and end >= (sequence.steered_from or sequence.max_len):
            assert (row.samples, len(sequence.tokens)) == (1, end)
        assert row.start == 0 or self.states[row.slot] == (sequence, row.start)
        self.states[row.slot] = sequence, end
        for position in range(row.start, end):
            self.cells[row.pages[position // BLOCK - row.start // BLOCK], position % BLOCK] = sequence, position
        for position in range(end):
            assert self.cells[sequence.pages[position // BLOCK], position % BLOCK] == (sequence, position)

    def collect(self):
        results = []
        for row in self.in_flight.popleft():
            end = row.start + row.count + 1
            if not row.sequence.finished:
                results.append((row, list(range(end - row.samples, min(end, self.stops[row.sequence])))))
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
        assert sorted(itertools.chain(s.free_pages, *(q.pages for q in s.running))) == list(range(self.limits.pages))
        assert sorted([*s.free_slots, *(q.slot for q in s.running)]) == list(range(self.limits.slots))
        assert {*s.running, *s.waiting} == {q for q in self.stops if not q.finished}

    def drain(self):
        for _ in range(100 + 10 * sum(q.max_len for q in self.stops)):
            if not self.in_flight and all(q.finished for q in self.stops):
                break
            self.step()
        for sequence, stop in self.stops.items():
            assert sequence.finished
            assert sequence.tokens == list(range(len(sequence.tokens) if sequence in self.aborted else stop))
        assert len(self.scheduler.free_pages) == self.limits.pages


@settings(max_examples=400)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 24), st.booleans(), st.integers(1, BLOCK))
def test_random_load(seed, slots, pages, chunked, steps):
    rng = random.Random(seed)
    longest = rng.randint(2, pages * BLOCK)
    budget = (slots - 1 + BLOCK if chunked else max(longest, slots)) + rng.choice([0, 0, 3, 40])
    world = World(Limits(slots, pages, BLOCK, budget, chunked, steps))
    for _ in range(60):
        action = rng.random()
        if action < 0.35:
            prompt = rng.randint(1, rng.choice([longest - 1, min(3, longest - 1)]))
            steered_from = rng.choice([None, None, rng.randint(prompt, longest)])
            world.add(prompt, rng.randint(prompt + 1, longest), rng.randint(prompt + 1, 2 * longest), steered_from)
        elif action < 0.42 and world.stops:
            world.abort(rng.choice(list(world.stops)))
        elif action < 0.44:
            world.in_flight.clear()
            world.scheduler.restart()
        else:
            world.step(depth=rng.randint(1, 3))
    world.drain()


def world_of(**changes):
    defaults = {"slots": 4, "pages": 100, "token_budget": 16, "chunked_prefill": True, "decode_steps": 4}
    return World(Limits(block_size=BLOCK, **defaults | changes))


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


def test_the_next_call_is_planned_before_the_last_comes_back():
    world = world_of()
    world.add(2, 100)
    assert [world.launch() for _ in range(3)] == [True] * 3
    assert [(p.decodes[0].start, p.decodes[0].count) for p in world.plans[1:]] == [(2, 4), (6, 4)]


@pytest.mark.parametrize(("smallest", "largest"), [(1, 1), (1, 256), (1, 65_536), (16, 100), (64, 8192), (16, 2**20)])
def test_buckets_are_few_and_cover_every_size(smallest, largest):
    buckets = Buckets(smallest, largest)
    assert len(buckets.sizes) <= 9
    assert (buckets.sizes[0], buckets.sizes[-1]) == (smallest, largest)
    for size in (1, largest // 3 + 1, largest):
        assert size <= buckets.fit(size) <= max(4 * size, smallest)
