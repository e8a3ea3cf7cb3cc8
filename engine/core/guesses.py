"""Drafts for an output that the host masks. Each position needs its own mask, so the host makes the drafts too."""

from collections.abc import Callable

import numpy as np

from ..device.programs.call import Guess
from ..device.speculation.ngram import look_up
from ..text.guide import Guide

_SHORTEST_MATCH = 2  # the masks throw out many of the wrong guesses that so short a match makes


def guesses(
    guide: Guide, tokens: list[int], mask_of: Callable[[Guide, list[int]], np.ndarray | None], looked_up: int, most: int
) -> list[Guess]:
    """As in `Sequence.guess`. They are checked like any draft, so they change no output."""
    found: list[Guess] = []
    ahead = guide
    planned: list[int] = []
    while len(found) < most:
        planned = planned or ahead.forced()
        if planned:
            token = planned.pop(0)
        elif len(found) < looked_up and (match := look_up(tokens, _SHORTEST_MATCH)) is not None:
            token = match
        else:
            break
        mask = found[-1].mask if found else mask_of(ahead, tokens)
        if mask is not None and mask[token // 8] >> token % 8 & 1:
            break
        if ahead is guide:
            ahead = guide.fork()
        ahead.advance(token)
        if ahead.failure:
            break
        tokens = [*tokens, token]
        found.append(Guess(token, mask_of(ahead, tokens)))
    return found
