"""The tuner on imaginary devices, whose times and acceptance are known. Nothing here reads a clock."""

import collections
import random

import pytest
from headrace.engine.device.speculation.tuner import Tuner

MOST = 7


class Device:
    """A step takes 1, or its share of arithmetic beyond `free` tokens. Results come back one call late."""

    def __init__(self, free=4, draft=0.08, prompt=512):
        self.free, self.draft, self.rng = free, draft, random.Random(0)
        self.tuner = Tuner(draft)
        self.tuner.observe_prefill(prompt, self.seconds(prompt))
        self.lag = 36  # the tokens of a row that a draft model has not seen

    def seconds(self, tokens):
        return max(1, tokens / self.free) + 0.01 * tokens / self.free

    def ideal(self, rows, acceptance):
        """The best gain of any fixed length."""
        gains = []
        for k in range(MOST + 1):
            seconds = self.seconds(rows * (k + 1)) + k * self.draft * self.seconds(rows)
            gains.append(sum(acceptance**i for i in range(k + 1)) * self.seconds(rows) / seconds)
        return max(gains)

    def run(self, rows, acceptance, tokens, found=1.0):
        """The gain over plain decoding."""
        made, spent, late = 0, 0, collections.deque()
        while made < tokens * rows:
            backlog = rows * self.lag if self.draft and self.lag > 32 else 0
            length, noise = self.tuner.choose(rows, MOST, backlog), self.rng.uniform(0.9, 1.1)
            self.lag = 0 if length else self.lag + 4
            if length:
                drafts = [length * (self.rng.random() < found) for _ in range(rows)]
                results = [(n, next((i for i in range(n) if self.rng.random() >= acceptance), n)) for n in drafts]
                seconds = self.seconds(rows + sum(drafts)) + length * self.draft * self.seconds(rows)
                made += rows + sum(accepted for _, accepted in results)
                late.append((self.tuner.observe_check, rows, results, None if backlog else seconds * noise))
                seconds += self.draft * self.seconds(backlog) if backlog else 0
            else:
                seconds, made = 4 * self.seconds(rows), made + 4 * rows
                late.append((self.tuner.observe_plain, rows, 4, seconds * noise))
            spent += seconds
            if len(late) == 2:
                record, *arguments = late.popleft()
                record(*arguments)
        return made / rows * self.seconds(rows) / spent


@pytest.mark.parametrize(("free", "rows"), [(4, 1), (4, 2), (64, 1), (64, 16), (256, 32)])
@pytest.mark.parametrize("acceptance", [0.5, 0.7, 0.95])
def test_it_comes_near_the_best_fixed_length(free, rows, acceptance):
    device = Device(free)
    assert device.run(rows, acceptance, 4000) > 0.88 * device.ideal(rows, acceptance)


@pytest.mark.parametrize("rows", [16, 32])
def test_a_short_prompt_does_not_make_drafts_look_dear(rows):
    device = Device(free=256, prompt=36)
    assert device.run(rows, 0.7, 1000) > 0.88 * device.ideal(rows, 0.7)


@pytest.mark.parametrize(
    ("rows", "acceptance", "found", "draft"), [(64, 0.8, 1, 0.08), (1, 0, 1, 0.08), (1, 0.2, 1, 0.5), (8, 0.1, 0.1, 0)]
)
def test_a_flood_or_a_poor_drafter_costs_little(rows, acceptance, found, draft):
    assert Device(draft=draft).run(rows, acceptance, 2000, found) > 0.97


@pytest.mark.parametrize(("draft", "found"), [(0.08, 1), (0, 0)])
def test_it_resumes_when_the_text_becomes_easy(draft, found):
    device = Device(draft=draft)
    device.run(1, 0, 2000, found)
    assert device.run(1, 0.9, 500) > 0.8 * device.ideal(1, 0.9)


def test_a_trial_waits_until_it_can_pay_for_catching_up():
    tuner = Tuner(0.1)
    tuner.observe_prefill(512, 128)
    for _ in range(20):
        tuner.observe_plain(64, 4, 64)
    assert tuner.choose(64, MOST, backlog=10_000) == 0
    assert [tuner.choose(64, MOST, backlog) for backlog in (100, 0, 0)] == [1, 1, 0]  # the second call is timed
