"""Drafts with the model's own head for multi-token prediction.

The head's keys and values come from the model's states, which are not kept, so it follows every step. It runs one
position behind a decoding row, because it needs the token after each state.
"""

from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp

from ....model import decoder, mtp
from ....model.cache import NO_SLOT, Batch, live_rows, write
from ....model.weights.params import DraftHead
from .. import costs
from ..state import CacheMaker, DrafterState, Models, State, Stepped
from .drafter import Drafter, Wanted, only, own_cache, with_own_cache


class MtpState(DrafterState):
    hidden: jax.Array  # float32 [slots, hidden]: the model's final state before the last token


@dataclass(frozen=True, kw_only=True)
class Mtp(Drafter):
    def new_state(self, models: Models, make_cache: CacheMaker, most: int) -> MtpState:
        config = models.params.config.one_layer("attention")
        own = make_cache(config, models.backend.cache_dtype(models.params.dtype), 0)
        return MtpState(own.layers, None, jnp.zeros((len(own.page_table), config.hidden_size), jnp.float32))

    def streamed_bytes(self, models: Models) -> int:
        return costs.streamed_bytes(mtp.as_model(_head(models), models.params), models.backend)

    def draft(self, models: Models, state: State, wanted: Wanted, most: int) -> tuple[State, jax.Array]:
        backend = models.backend
        counts = jnp.where(wanted.slots == NO_SLOT, 0, wanted.counts)

        def turn(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, hidden = carry
            slots = only(i < counts, wanted.slots)
            newest = wanted.positions + i
            tokens = state.tokens_at(slots, newest)
            batch = Batch(tokens, newest, slots, pages=jnp.zeros_like(slots), decodes=live_rows(slots))
            state, hidden = _step(models, state, batch, hidden, behind=jnp.ones(len(slots), bool))
            logits = decoder.logits(mtp.as_model(_head(models), models.params), hidden, backend, live_rows(slots))
            drafts = self.pick(state.sampler, logits, slots, newest + 1, backend)
            return state.with_tokens(slots, newest + 1, drafts), hidden.astype(jnp.float32)

        state, _ = backend.repeat(turn, lambda i, _: i < counts.max(), (state, _own(state).hidden[wanted.slots]), most)
        return state, counts

    def follow(self, models: Models, state: State, step: Stepped) -> State:
        """The head's own result is not used, so XLA drops all of its layer after the attention."""
        batch = step.batch
        hidden = step.hidden.astype(jnp.float32)
        rows = jnp.arange(len(hidden))
        decoding = rows < batch.decodes
        in_run = (rows > 0) & (batch.slots == jnp.roll(batch.slots, 1))
        before = jnp.where(in_run[:, None], jnp.roll(hidden, 1, axis=0), _own(state).hidden[batch.slots])
        pairs = batch.replace(tokens=jnp.where(decoding, batch.tokens, step.nexts))
        state, _ = _step(models, state, pairs, jnp.where(decoding[:, None], before, hidden), behind=decoding)
        own = _own(state)
        return state.replace(drafter=own.replace(hidden=write(own.hidden, only(step.last, batch.slots), hidden)))


def _step(models: Models, state: State, batch: Batch, hidden: jax.Array, behind: jax.Array) -> tuple[State, jax.Array]:
    """The rows that are `behind` run at the position before their own."""
    positions = jnp.maximum(batch.positions - behind, 0)
    batch = batch.replace(positions=positions, pages=state.cache.pages_of(batch.slots, positions))
    cache, hidden = mtp.step(_head(models), models.params, own_cache(state), batch, hidden, models.backend)
    return with_own_cache(state, cache), hidden


def _head(models: Models) -> DraftHead:
    return cast(DraftHead, models.draft)


def _own(state: State) -> MtpState:
    return cast(MtpState, state.drafter)
