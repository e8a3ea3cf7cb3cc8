"""Plays timed requests against an engine in this process, on a clock that stands still while programs compile."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...engine import LLM, CompletionOutput, OptionError
from ...engine.common.outputs import RequestOutputKind
from ...engine.llm import engine_of
from .traffic import Visit
from .work import greedy


def warm_up(llm: LLM) -> None:
    """A first call also pays for touching the weights and the cache."""
    engine_of(llm).stop_compiling_ahead()
    llm.generate([[0]], greedy(2), use_tqdm=False)


def play(llm: LLM, visits: Sequence[Visit], until: Callable[[], bool] = lambda: False) -> dict[str, Any]:
    """Fills in the visits. Returns what only the engine knows: preemptions, and how full the cache was."""
    engine = engine_of(llm)
    longest = max(len(visit.prompt) + visit.output_len for visit in visits)
    if longest > engine.max_len:
        raise OptionError(f"prompt and reply take {longest} tokens, and the context is {engine.max_len}")
    engine.loop.forget_prefixes()
    due = collections.deque(enumerate(visits))
    before = engine.loop.stats()
    start = engine.loop.now()
    last = 0.0  # seconds from the start to the last step's end
    byte_seconds = 0.0  # of the cache in use
    with engine.inbox() as inbox:
        while (due or inbox) and not until():
            while due and due[0][1].sent <= engine.loop.now() - start:
                index, visit = due.popleft()
                prepared = engine.preparer.prepare(visit.prompt, greedy(visit.output_len))
                inbox.submit(index, str(index), prepared, RequestOutputKind.DELTA)
            if not inbox:
                _, next_visit = due[0]
                if next_visit.sent == math.inf:
                    raise OptionError("the streams ended before the long prompts came; raise --input_len")
                time.sleep(max(next_visit.sent - (engine.loop.now() - start), 0))
                last = engine.loop.now() - start
                continue
            outputs = inbox.wait()
            now = engine.loop.now() - start
            byte_seconds += (now - last) * engine.loop.live_cache_bytes()
            last = now
            for index, output in outputs:
                _record(visits[index], output.outputs[0], now)
    after = engine.loop.stats()
    tokens = sum(len(visit.prompt) + visit.tokens for visit in visits)
    return {
        "preemptions": after.preemptions - before.preemptions,
        "recomputed_share": (after.recomputed_tokens - before.recomputed_tokens) / tokens,
        "mean_cache_fill": byte_seconds / last / engine.layout.pool_bytes,
    }


def _record(visit: Visit, piece: CompletionOutput, now: float) -> None:
    visit.chunks.append(now)
    visit.tokens += len(piece.token_ids)
    if piece.finish_reason:
        visit.error = None if piece.finish_reason == "length" else str(piece.stop_reason)
