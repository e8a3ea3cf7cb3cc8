"""Estimates how long the loop's work will take, from its work so far. Compiling doesn't count."""

import bisect
import collections
import itertools
from typing import cast

from ..common.outputs import RequestOutput
from .loop import Loop
from .request import Completion

_FEWEST_FINISHED = 3
_LEAST_SHARE_FINISHED = 0.25  # of those that have begun. Before that, only the short ones have shown their length
_LENGTHS_KEPT = 1000
_REFRESH_SECONDS = 1.0


class Forecast:
    """A count of finished requests misleads: a batch's end together, long after they began. So it counts tokens."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._start = loop.now()
        self._earlier_tokens = loop.generated_tokens
        self._earlier_prompt_seconds = loop.prompt_seconds
        self._finished = 0  # sequences
        self._prompt_tokens = 0  # of those
        self._lengths = collections.deque[int](maxlen=_LENGTHS_KEPT)  # of their outputs
        self._refreshed = self._start
        self._left: float | None = None

    def note(self, finished: RequestOutput) -> None:
        self._finished += len(finished.outputs)
        self._prompt_tokens += len(finished.prompt_token_ids) - finished.num_cached_tokens
        self._lengths.extend(len(output.token_ids) for output in finished.outputs)

    def speed(self) -> str:
        """Of generating or, for work that generates nothing, of reading."""
        tokens = self._loop.generated_tokens - self._earlier_tokens or self._prompt_tokens
        return f"{tokens / (self._loop.now() - self._start):,.0f} tokens/s" if tokens else ""

    def seconds_left(self, unsubmitted: float | None = 0) -> float | None:
        """With so many sequences still to come. None while there is too little to go by."""
        now = self._loop.now()
        if unsubmitted is not None and now - self._refreshed >= _REFRESH_SECONDS:
            self._refreshed = now
            with self._loop.lock:
                self._left = self._estimate(unsubmitted, now)
        return self._left

    def _estimate(self, unsubmitted: float, now: float) -> float | None:
        scheduler = self._loop.scheduler
        running = [cast(Completion, each) for each in scheduler.running]
        decoding = [each for each in running if each.generated]
        begun = self._finished + len(decoding)
        if self._finished < max(_FEWEST_FINISHED, _LEAST_SHARE_FINISHED * begun):
            return None
        to_begin = unsubmitted + len(scheduler.waiting) + len(running) - len(decoding)
        elapsed = now - self._start
        generated = self._loop.generated_tokens - self._earlier_tokens
        if not generated:
            return to_begin * elapsed / begun
        prompt_seconds = self._loop.prompt_seconds - self._earlier_prompt_seconds
        remaining = self._remaining_tokens(decoding)
        seconds_a_token = (elapsed - prompt_seconds) / generated
        seconds_a_sequence = (elapsed + sum(remaining) * seconds_a_token) / begun
        together = to_begin * seconds_a_sequence + sum(remaining) * seconds_a_token
        # The last few have the batch to themselves, and their tokens come no faster than steps do.
        return max(together, max(remaining, default=0) * self._loop.step_seconds)

    def _remaining_tokens(self, decoding: list[Completion]) -> list[float]:
        """Each is expected to end as the finished ones that were longer did, or else at the rate that they end at."""
        lengths = sorted(self._lengths)
        sums = [0, *itertools.accumulate(lengths)]
        shortest = lengths[0]  # none ends before this, so the tokens up to it say nothing of the rate
        seen = [*lengths, *(each.generated for each in decoding)]
        tokens_an_ending = sum(max(length - shortest, 0) for length in seen) / len(lengths)
        remaining = []
        for each in decoding:
            shorter = bisect.bisect(lengths, each.generated)
            if longer := len(lengths) - shorter:
                expected = (sums[-1] - sums[shorter]) / longer - each.generated
            else:
                expected = max(tokens_an_ending, each.generated)
            remaining.append(min(expected, each.max_len - len(each.tokens)))
        return remaining
