"""The estimate of time left, on a simulated engine whose clock is exact."""

import random
import threading
from types import SimpleNamespace

import pytest
from headrace.engine.batch.unread import UnreadLines
from headrace.engine.core.forecast import Forecast

SLOTS = 32


def simulate(lengths, prompt_seconds):
    """A length of None is a line that is refused. Returns the times, the estimates at them, and the end."""
    loop = SimpleNamespace(generated_tokens=500, prompt_seconds=9.0, step_seconds=0.0, lock=threading.RLock(), clock=60)
    loop.now = lambda: loop.clock
    loop.scheduler = SimpleNamespace(running=[], waiting=[])
    running = loop.scheduler.running
    forecast = Forecast(loop)
    unread = UnreadLines(len(lengths))
    lines = lengths[::-1]
    estimates = []
    while lines or running:
        while lines and len(running) < SLOTS:
            length = lines.pop()
            unread.take(length is not None)
            if length is not None:
                running.append(SimpleNamespace(generated=0, tokens=[], max_len=1000, length=length))
                loop.clock += prompt_seconds
                loop.prompt_seconds += prompt_seconds
        loop.step_seconds = 0.02 + 0.004 * len(running)
        loop.clock += loop.step_seconds
        for each in list(running):
            if each.length:
                each.generated += 1
                each.tokens.append(0)
                loop.generated_tokens += 1
            if each.generated == each.length:
                running.remove(each)
                outputs = [SimpleNamespace(token_ids=each.tokens)]
                forecast.note(SimpleNamespace(outputs=outputs, prompt_token_ids=[0], num_cached_tokens=0))
        estimates.append((loop.clock - 60, forecast.seconds_left(unread.sequences())))
    return estimates, loop.clock - 60


LOADS = {
    "equal": (lambda rng, at: 100, 0.1),
    "varied": (lambda rng, at: 1 + int(rng.expovariate(1 / 60)), 0.1),
    "long prompts": (lambda rng, at: rng.randint(1, 9), 1.0),
    "embeddings": (lambda rng, at: 0, 0.1),
    "refused at first": (lambda rng, at: None if at < 400 else rng.randint(20, 80), 0.1),
    "refused throughout": (lambda rng, at: None if rng.random() < 0.5 else rng.randint(20, 80), 0.1),
}


@pytest.mark.parametrize("load", LOADS)
def test_it_is_near_the_truth_from_when_it_is_first_given(load):
    rng = random.Random(0)
    length, prompt_seconds = LOADS[load]
    estimates, end = simulate([length(rng, at) for at in range(1000)], prompt_seconds)
    given = [(now, left) for now, left in estimates if left is not None and now < 0.8 * end]
    assert given[0][0] < 0.1 * end
    assert all(0.6 < left / (end - now) < 1.6 for now, left in given)
