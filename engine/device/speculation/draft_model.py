"""Drafts with a smaller model, whose keys and values lie in pages of the same numbers as the model's own.

It runs only in calls that draft, and so falls behind in others. A few tokens are made up for here. For more, the host
first runs `speculation.catch_up`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ....model import decoder
from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, PagedCache, write
from ....model.config import ModelConfig
from ....model.context import live_rows
from ....model.weights.params import Params
from ...common.engine_options import MAX_DRAFTS
from ..sampler import SamplerState
from .drafter import CacheMaker, Drafter, Models, Wanted, only

MOST_LAG = 2 * (MAX_DRAFTS + 1)  # tokens. The host can't tell a lag of two calls from none


class DraftModelState(NamedTuple):
    layers: tuple[Any, ...]  # as in `PagedCache`
    pending: jax.Array | None
    computed: jax.Array  # int32 [slots]: the positions that it has run


@dataclass(frozen=True, kw_only=True)
class DraftModel(Drafter):
    config: ModelConfig  # on one device
    dtype: Any  # of its weights
    backend: Backend
    max_len: int  # a longer sequence gets no drafts

    def new_memory(self, params: Params, backend: Backend, make_cache: CacheMaker, most: int) -> DraftModelState:
        # Records for a run that catches up, and for the drafts after it.
        own = make_cache(self.config, self.backend.cache_dtype(self.dtype), records=2 * most)
        return DraftModelState(own.layers, own.pending, jnp.zeros(len(own.page_table), jnp.int32))

    def step(self, weights: Params, cache: PagedCache, batch: Batch) -> tuple[PagedCache, jax.Array]:
        own, hidden, _ = decoder.step(weights, _own_cache(cache), batch, self.backend)
        return _with_own_cache(cache, own), hidden

    @jax.named_scope("draft_model")
    def draft(
        self, models: Models, cache: PagedCache, state: SamplerState, rows: Wanted, most: int
    ) -> tuple[PagedCache, jax.Array]:
        width = most + 1
        cache = _with_computed(cache, only(rows.caught_up >= 0, rows.slots), rows.caught_up)
        Carry = tuple[PagedCache, jax.Array]

        def unfinished(counts: jax.Array) -> jax.Array:
            return only(counts < rows.wanted, rows.slots)

        def turn(_: jax.Array, carry: Carry) -> Carry:
            """Runs the tokens that it has not seen. A row that reaches their end gets one more."""
            cache, counts = carry
            slots = unfinished(counts)
            computed = cache.draft.computed[slots]
            known = rows.positions + 1 + counts
            lengths = jnp.minimum(known - computed, width)
            batch = Batch.of_runs(cache, slots, computed, lengths, width)
            assert batch.runs is not None
            runs = batch.runs.replace(folds=computed <= rows.positions)  # a draft may have to be taken back
            cache, hidden = self.step(models.draft, cache, batch.replace(runs=runs))
            cache = _with_computed(cache, slots, computed + lengths)

            slots = only(computed + lengths == known, slots)
            logits = decoder.logits(
                models.draft, hidden[runs.starts + runs.lengths - 1], self.backend, live_rows(slots)
            )
            tokens = self.pick(state, logits, slots, known, models.backend)
            return cache.with_tokens(slots, known, tokens), counts + (slots != NO_SLOT)

        def needed(_: jax.Array, carry: Carry) -> jax.Array:
            return (unfinished(carry[1]) != NO_SLOT).any()

        return models.backend.repeat(turn, needed, (cache, jnp.zeros_like(rows.wanted)), most + MOST_LAG // width + 1)

    def follow(
        self, models: Models, cache: PagedCache, batch: Batch, hidden: jax.Array, last: jax.Array, nexts: jax.Array
    ) -> PagedCache:
        """Takes back the drafts that were rejected."""
        if batch.runs is None:
            return cache
        slots = only(last, batch.slots)
        computed = cache.draft.computed[slots]
        kept = jnp.minimum(computed, batch.positions + 1)
        cache = _with_own_cache(cache, _own_cache(cache).without_last(slots, computed - kept))
        return _with_computed(cache, slots, kept)


def _own_cache(cache: PagedCache) -> PagedCache:
    return PagedCache(
        cache.draft.layers, cache.page_table, cache.block_size, cache.draft.pending, max_len=cache.max_len
    )


def _with_own_cache(cache: PagedCache, own: PagedCache) -> PagedCache:
    return cache.replace(page_table=own.page_table, draft=cache.draft._replace(layers=own.layers, pending=own.pending))


def _with_computed(cache: PagedCache, slots: jax.Array, positions: jax.Array) -> PagedCache:
    return cache.replace(draft=cache.draft._replace(computed=write(cache.draft.computed, slots, positions)))
