"""Plays timed requests against an engine in this process, on a clock that stands still while programs compile."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...engine import LLM, OptionError
from ...engine.request import Inbox, Request
from .traffic import Visit
from .work import greedy


def warm_up(llm: LLM) -> None:
    """A first call also pays for touching the weights and the cache."""
    llm.generate([[0]], greedy(2), use_tqdm=False)


def play(llm: LLM, visits: Sequence[Visit], until: Callable[[], bool] = lambda: False) -> dict[str, Any]:
    """Fills in the visits. Returns what only the engine knows: preemptions, and how full the cache was."""
    loop, capacity, inbox = llm._loop, llm._capacity, Inbox()
    if (longest := max(len(visit.prompt) + visit.output_len for visit in visits)) > llm.max_model_len:
        raise OptionError(f"prompt and reply take {longest} tokens, and the context is {llm.max_model_len}")
    llm.reset_prefix_cache()
    due, running, before = collections.deque(visits), dict[Request, Visit](), llm.stats()
    limits = capacity.limits
    pool = limits.pages * capacity.page_bytes + limits.all_slots * capacity.slot_bytes
    start, last, filled = loop.now(), 0.0, 0.0
    while (due or running) and not until():
        while due and due[0].sent <= loop.now() - start:
            visit = due.popleft()
            prepared = llm._frontend.prepare(visit.prompt, greedy(visit.output_len), llm.max_model_len)
            running[loop.add("", prepared, inbox)] = visit
        if not running:
            if due[0].sent == math.inf:
                raise OptionError("the streams ended before the long prompts came; raise --input_len")
            time.sleep(max(due[0].sent - (loop.now() - start), 0))
            last = loop.now() - start
            continue
        changed = loop.wait(inbox)
        now, live = loop.now() - start, loop.scheduler.running
        held = sum(s.computed * capacity.page_bytes / limits.block_size + capacity.slot_bytes for s in live)
        filled, last = filled + (now - last) * held / pool, now
        for request in changed:
            visit, (piece,) = running[request], request.output(delta=True).outputs
            visit.chunks.append(now)
            visit.tokens += len(piece.token_ids)
            if piece.finish_reason:
                visit.error = None if piece.finish_reason == "length" else str(piece.stop_reason)
                del running[request]
    loop.abort(running)
    after, tokens = llm.stats(), sum(len(visit.prompt) + visit.tokens for visit in visits)
    return {
        "preemptions": after.preemptions - before.preemptions,
        "recomputed_share": (after.recomputed_tokens - before.recomputed_tokens) / tokens,
        "mean_cache_fill": filled / last,
    }
