"""Drafts by lookup: where the latest tokens have occurred before, what followed them then may follow again."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ....model.cache import NO_SLOT, read
from ..state import Models, State
from .drafter import Drafter, Wanted, only

SEARCHED = 16_384  # the latest tokens that are searched, so that a step's time doesn't follow the context limit
_LONGEST_ON_HOST = 8
_COPYING = 6  # a reply that repeats so many tokens is likely to go on repeating


def look_up(tokens: list[int], shortest: int) -> int | None:
    """On the host: the token after the earliest of the longest matches, if one is that long."""
    ids = np.array(tokens[-SEARCHED:])
    ends = np.arange(len(ids) - 1)
    for back in range(_LONGEST_ON_HOST):
        longer = ends[ends >= back]
        longer = longer[ids[longer - back] == ids[-1 - back]]
        if not len(longer):
            return int(ids[ends[0] + 1]) if back >= shortest else None
        ends = longer
    return int(ids[ends[0] + 1])


@dataclass(frozen=True, kw_only=True)
class Ngram(Drafter):
    shortest: int
    longest: int

    def promises(self, tokens: list[int]) -> bool:
        return look_up(tokens, _COPYING) is not None

    @jax.named_scope("ngram")
    def draft(self, models: Models, state: State, wanted: Wanted, most: int) -> tuple[State, jax.Array]:
        history, end = _history(state, wanted)
        lengths = self._match_lengths(history, end)
        match = lengths.argmax(1)  # the earliest of the longest
        length = lengths.max(1)
        # A short match says little about what is far ahead.
        counts = jnp.where(length == self.longest, wanted.counts, jnp.minimum(wanted.counts, length))
        counts = jnp.where((length >= self.shortest) & (wanted.slots != NO_SLOT), counts, 0)

        ahead = jnp.arange(most)
        period = jnp.maximum(end - match, 1)[:, None]  # a draft that reaches the end goes on as the text would repeat
        drafts = jnp.take_along_axis(history, match[:, None] + 1 + ahead % period, axis=1, mode="clip")
        slots = only(ahead < counts[:, None], wanted.slots[:, None])
        return state.with_tokens(slots, wanted.positions[:, None] + 1 + ahead, drafts), counts

    def _match_lengths(self, history: jax.Array, end: jax.Array) -> jax.Array:
        """For each earlier place, how many of the tokens up to it equal those up to the end."""
        width = history.shape[1]
        padded = jnp.pad(history, ((0, 0), (self.longest, 0)), constant_values=-1)
        matching = jnp.arange(width) < end[:, None]
        lengths = jnp.zeros(history.shape, jnp.int32)
        for back in range(self.longest):
            shifted = padded[:, self.longest - back :][:, :width]
            matching &= shifted == jnp.take_along_axis(shifted, end[:, None], axis=1, mode="clip")
            lengths += matching
        return lengths


def _history(state: State, wanted: Wanted) -> tuple[jax.Array, jax.Array]:
    """Each row's latest pages of tokens, as [rows, tokens], and the place of its last token in them."""
    assert state.tokens is not None
    cache = state.cache
    block_size = cache.block_size
    count = min(SEARCHED // block_size, cache.page_table.shape[1])
    start = jnp.maximum(wanted.positions // block_size + 1 - count, 0) * block_size
    pages = cache.pages_of(wanted.slots[:, None], start[:, None] + jnp.arange(count) * block_size)
    return read(state.tokens, pages, jnp.int32).reshape(len(pages), -1), wanted.positions - start
