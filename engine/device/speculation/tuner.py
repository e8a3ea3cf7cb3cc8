"""Chooses how many tokens to draft, 0 included, from measured times and acceptance.

It takes the length that gives the most tokens a second. While that is 0 it still tries drafting now and then, as often
as a small share of the time pays for.
"""

import bisect
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

_TRIAL_SHARE = 0.01  # of the time of plain decoding
_CATCH_UP_SHARE = 0.03  # the same, for a draft model's catching up before a trial
_CLEAR_GAIN = 1.05  # below this, drafting counts as a trial
_TIMES_LAST = 100  # checking steps, after which a time is measured again
_RATE_MEMORY = 0.97  # what a call leaves of the evidence before it
_PRIOR_WEIGHT = 0.5  # of a guessed rate, against 1 for a try


class _Rate:
    """A recent share of successes."""

    def __init__(self, guess: float) -> None:
        self._guess = guess
        self._successes = 0.0
        self._tries = 0.0

    @property
    def value(self) -> float:
        return (self._successes + self._guess * _PRIOR_WEIGHT) / (self._tries + _PRIOR_WEIGHT)

    def add(self, successes: int, tries: int, memory: float) -> None:
        self._successes = self._successes * memory + successes
        self._tries = self._tries * memory + tries


class _Times:
    """Of one kind of step."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=5)
        self.seconds = 0.0
        self.age = 0  # in checking steps

    def add(self, seconds: float) -> None:
        self._latest.append(seconds)
        self.seconds = statistics.median_low(self._latest)
        self.age = 0


class _Load:
    """The times of steps with about the same number of rows."""

    def __init__(self) -> None:
        self.plain = _Times()
        self.checks: defaultdict[float, _Times] = defaultdict(_Times)  # by the mean drafts of a row, in halves

    def grow_older(self) -> None:
        self.plain.age += 1
        for drafts, times in list(self.checks.items()):
            times.age += 1
            if times.age >= _TIMES_LAST:
                del self.checks[drafts]

    def costs(self, slope: float) -> Callable[[float], float]:
        """From a row's drafts to the step's time in plain steps. Past the measurements, each draft adds `slope`."""
        measured = {0.0: 1.0} | {drafts: times.seconds / self.plain.seconds for drafts, times in self.checks.items()}
        known = sorted(measured)

        def cost(drafts: float) -> float:
            below = known[bisect.bisect_right(known, drafts) - 1]
            above = next((each for each in known if each > drafts), None)
            rise = slope if above is None else (measured[above] - measured[below]) / (above - below)
            return max(measured[below] + rise * (drafts - below), 1)

        return cost


class Tuner:
    def __init__(self, draft_share: float) -> None:
        """`draft_share` is the bytes that the drafter reads for a token, over those that the model reads."""
        self._draft_share = draft_share
        self._loads: defaultdict[int, _Load] = defaultdict(_Load)
        self._quickest_step = math.inf
        self._prefill_tokens = 0  # of the largest step with a prompt, which waits least on memory
        self._prefill_seconds = 0.0
        self._found = _Rate(1.0)  # that a row gets any drafts
        self._first = _Rate(0.7)  # that its first is accepted
        self._later = _Rate(0.7)  # that a later one is, after those before it
        self._savings = 0.0  # seconds that trials may lose
        self._resumed = False  # the last call was plain
        self._untimed_trial = False  # the last choice had to catch up, so its time will say nothing

    def choose(self, rows: int, most: int, backlog: int = 0) -> int:
        """A length up to `most`. `backlog` counts the tokens that a draft model would have to catch up on."""
        load = self._load(rows)
        if not most or not load.plain.seconds or load.plain.age >= 2 * _TIMES_LAST:
            return 0
        gain, length = self._best(rows, most)
        if gain >= _CLEAR_GAIN or self._untimed_trial:
            self._untimed_trial = False
            return length
        loss = max(1 - gain, 0) * self._costs(rows)(self._found.value * length) * load.plain.seconds
        catching_up = backlog * self._draft_share * self._token_seconds()
        if max(loss, catching_up * _TRIAL_SHARE / _CATCH_UP_SHARE) > self._savings:
            return 0
        self._savings = 0
        self._untimed_trial = backlog > 0
        return length

    def expects_gain(self, rows: int, most: int) -> bool:
        return bool(most and self._load(rows).plain.seconds) and self._best(rows, most)[0] >= _CLEAR_GAIN

    def _best(self, rows: int, most: int) -> tuple[float, int]:
        """The gain over plain steps, and the length that gives it."""
        cost = self._costs(rows)
        return max((self._tokens(k) / cost(self._found.value * k), k) for k in range(1, most + 1))

    def observe_prefill(self, tokens: int, seconds: float) -> None:
        larger = tokens > 1.5 * self._prefill_tokens
        faster = tokens > self._prefill_tokens / 1.1 and seconds * self._prefill_tokens < self._prefill_seconds * tokens
        if larger or faster:
            self._prefill_tokens = tokens
            self._prefill_seconds = seconds

    def observe_plain(self, rows: int, steps: int, seconds: float) -> None:
        load = self._load(rows)
        load.plain.add(seconds / steps)
        self._quickest_step = min(self._quickest_step, load.plain.seconds)
        self._savings += _TRIAL_SHARE * seconds
        self._resumed = True

    def observe_check(self, rows: int, results: Iterable[tuple[int, int]], seconds: float | None) -> None:
        """results: the drafts and the accepted ones of each row that could draft. None is a step that wasn't timed."""
        results = list(results)
        drafted = [(drafts, accepted) for drafts, accepted in results if drafts]
        memory = 0.5 if self._resumed else _RATE_MEMORY  # the text has moved on meanwhile
        self._resumed = False
        self._found.add(len(drafted), rows, memory)
        self._first.add(sum(accepted > 0 for _, accepted in drafted), len(drafted), memory)
        later_accepted = sum(max(accepted - 1, 0) for _, accepted in drafted)
        self._later.add(later_accepted, sum(min(accepted, drafts - 1) for drafts, accepted in drafted), memory)

        load = self._load(rows)
        if not load.plain.seconds:  # the length was not this tuner's choice
            return
        mean_drafts = sum(drafts for drafts, _ in results) / rows
        load.grow_older()
        if seconds is not None:
            load.checks[round(2 * mean_drafts) / 2].add(seconds)
        tokens = 1 + sum(accepted for _, accepted in results) / rows
        saved = (tokens - self._costs(rows)(mean_drafts)) * load.plain.seconds
        self._savings = min(self._savings + saved, 0)  # a losing streak is paid for before the next trial

    def _load(self, rows: int) -> _Load:
        return self._loads[round(4 * math.log2(rows))]

    def _token_seconds(self) -> float:
        """What one more token adds to a step."""
        return max(self._prefill_seconds - self._quickest_step, 0) / max(self._prefill_tokens, 1)

    def _costs(self, rows: int) -> Callable[[float], float]:
        """Until there are measurements, a draft costs a prompt's token, and the drafter's share of a step."""
        load = self._load(rows)
        return load.costs(min(rows * self._token_seconds() / load.plain.seconds, 1) + self._draft_share)

    def _tokens(self, length: int) -> float:
        """That a row may expect of a step."""
        later = self._later.value
        return 1 + self._found.value * self._first.value * sum(later**i for i in range(length))
