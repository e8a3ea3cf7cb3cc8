"""Drafts with the model's own head for multi-token prediction.

The head's keys and values come from the model's states, which are not kept, so it follows every step. It runs one
position behind a decoding row, because it needs the token after each state.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ....model import decoder, mtp
from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, PagedCache, write
from ....model.context import live_rows
from ....model.weights.params import Params
from ..sampler import SamplerState
from .drafter import CacheMaker, Drafter, Models, Wanted, only


class MtpState(NamedTuple):
    layers: tuple[Any, ...]  # as in `PagedCache`
    hidden: jax.Array  # float32 [slots, hidden]: the model's final state before the last token


@dataclass(frozen=True, kw_only=True)
class Mtp(Drafter):
    def new_memory(self, params: Params, backend: Backend, make_cache: CacheMaker, most: int) -> MtpState:
        config = params.config.one_layer("attention")
        own = make_cache(config, backend.cache_dtype(params.dtype))
        return MtpState(own.layers, jnp.zeros((len(own.page_table), config.hidden_size), jnp.float32))

    def draft(
        self, models: Models, cache: PagedCache, state: SamplerState, rows: Wanted, most: int
    ) -> tuple[PagedCache, jax.Array]:
        backend = models.backend
        counts = jnp.where(rows.slots == NO_SLOT, 0, rows.wanted)
        Carry = tuple[PagedCache, jax.Array]

        def turn(i: jax.Array, carry: Carry) -> Carry:
            cache, hidden = carry
            slots = only(i < counts, rows.slots)
            newest = rows.positions + i
            tokens = cache.tokens_at(slots, newest)
            batch = Batch(tokens, newest, slots, pages=jnp.zeros_like(slots), decodes=live_rows(slots))
            cache, hidden = _step(models, cache, batch, hidden, behind=jnp.ones(len(slots), bool))
            logits = decoder.logits(mtp.as_model(models.draft, models.params), hidden, backend, live_rows(slots))
            drafts = self.pick(state, logits, slots, newest + 1, backend)
            return cache.with_tokens(slots, newest + 1, drafts), hidden.astype(jnp.float32)

        start = cache, cache.draft.hidden[rows.slots]
        cache, _ = backend.repeat(turn, lambda i, _: i < counts.max(), start, most)
        return cache, counts

    def follow(
        self, models: Models, cache: PagedCache, batch: Batch, hidden: jax.Array, last: jax.Array, nexts: jax.Array
    ) -> PagedCache:
        """The head's own result is not used, so XLA drops all of its layer after the attention."""
        hidden = hidden.astype(jnp.float32)
        rows = jnp.arange(len(hidden))
        decoding = rows < batch.decodes
        in_run = (rows > 0) & (batch.slots == jnp.roll(batch.slots, 1))
        before = jnp.where(in_run[:, None], jnp.roll(hidden, 1, axis=0), cache.draft.hidden[batch.slots])
        states = jnp.where(decoding[:, None], before, hidden)
        pairs = batch.replace(tokens=jnp.where(decoding, batch.tokens, nexts))
        cache, _ = _step(models, cache, pairs, states, behind=decoding)
        return cache.replace(
            draft=cache.draft._replace(hidden=write(cache.draft.hidden, only(last, batch.slots), hidden))
        )


def _step(
    models: Models, cache: PagedCache, batch: Batch, hidden: jax.Array, behind: jax.Array
) -> tuple[PagedCache, jax.Array]:
    """The rows that are `behind` run at the position before their own."""
    positions = jnp.maximum(batch.positions - behind, 0)
    batch = batch.replace(positions=positions, pages=cache.pages_of(batch.slots, positions))
    own = PagedCache(cache.draft.layers, cache.page_table, cache.block_size)
    own, hidden = mtp.step(models.draft, models.params, own, batch, hidden, models.backend)
    return cache.replace(page_table=own.page_table, draft=cache.draft._replace(layers=own.layers)), hidden
