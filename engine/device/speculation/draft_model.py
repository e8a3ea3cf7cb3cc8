"""Drafts with a smaller model, whose keys and values lie in pages of the same numbers as the model's own.

It runs only in calls that draft, and so falls behind in others. A few tokens are made up for as it drafts. For more,
the host first runs `CatchUp`.
"""

from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp

from ....model import decoder
from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, live_rows, write
from ....model.config import ModelConfig
from ....model.weights.formats import WeightFormat
from ....model.weights.params import Params
from ....sched import Plan
from .. import costs
from ..layout import Layout
from ..programs.prefill import PrefillFields, pack_plan, planned_batch
from ..programs.program import AnyProgram, Program
from ..state import CacheMaker, DrafterState, Models, State, Stepped
from .backlog import MOST_LAG, Backlog
from .drafter import Drafter, Wanted, batch_of_runs, only, own_cache, with_own_cache

_CATCH_UP_BLOCKS = 8  # in one step


class DraftModelState(DrafterState):
    computed: jax.Array  # int32 [slots]: the positions that it has run


@dataclass(frozen=True, kw_only=True)
class DraftModel(Drafter):
    config: ModelConfig  # on one device
    backend: Backend
    max_len: int  # a longer sequence gets no drafts
    packed: bool = False

    def new_state(self, models: Models, make_cache: CacheMaker, most: int) -> DraftModelState:
        # Records for a run that catches up, and for the drafts after it.
        own = make_cache(self.config, self.backend.cache_dtype(_params(models).dtype), 2 * most)
        return DraftModelState(own.layers, own.pending, jnp.zeros(len(own.page_table), jnp.int32))

    def programs(self, layout: Layout) -> list[AnyProgram]:
        block_size = layout.limits.block_size
        return [CatchUp(min(layout.most_rows // block_size, _CATCH_UP_BLOCKS) * block_size, self.backend)]

    def new_backlog(self, layout: Layout) -> Backlog:
        (program,) = cast(list[CatchUp], self.programs(layout))
        return Backlog(program, program.size, layout.limits.block_size, self.max_len, "deltanet" in self.config.mixers)

    def scratch_bytes(self, form: WeightFormat, tokens: int) -> int:
        return costs.working_bytes(self.config, replace(form, int4=self.packed), self.backend, 0, tokens)

    def streamed_bytes(self, models: Models) -> int:
        return costs.streamed_bytes(_params(models), self.backend)

    @jax.named_scope("draft_model")
    def draft(self, models: Models, state: State, wanted: Wanted, most: int) -> tuple[State, jax.Array]:
        width = most + 1
        state = _with_computed(state, only(wanted.caught_up >= 0, wanted.slots), wanted.caught_up)

        def unfinished(counts: jax.Array) -> jax.Array:
            return only(counts < wanted.counts, wanted.slots)

        def turn(_: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            """Runs the tokens that it has not seen. A row that reaches their end gets one more."""
            state, counts = carry
            slots = unfinished(counts)
            computed = _own(state).computed[slots]
            known = wanted.positions + 1 + counts
            lengths = jnp.minimum(known - computed, width)
            batch = batch_of_runs(state, slots, computed, lengths, width)
            assert batch.runs is not None
            runs = batch.runs.replace(folds=computed <= wanted.positions)  # a draft may have to be taken back
            state, hidden = _step(models, state, batch.replace(runs=runs), self.backend)
            state = _with_computed(state, slots, computed + lengths)

            slots = only(computed + lengths == known, slots)
            newest = hidden[runs.starts + runs.lengths - 1]
            logits = decoder.logits(_params(models), newest, self.backend, live_rows(slots))
            tokens = self.pick(state.sampler, logits, slots, known, models.backend)
            return state.with_tokens(slots, known, tokens), counts + (slots != NO_SLOT)

        def needed(_: jax.Array, carry: tuple[State, jax.Array]) -> jax.Array:
            return (unfinished(carry[1]) != NO_SLOT).any()

        return models.backend.repeat(turn, needed, (state, jnp.zeros_like(wanted.counts)), most + MOST_LAG // width + 1)

    def follow(self, models: Models, state: State, step: Stepped) -> State:
        """Takes back the drafts that were rejected."""
        if step.batch.runs is None:
            return state
        slots = only(step.last, step.batch.slots)
        computed = _own(state).computed[slots]
        kept = jnp.minimum(computed, step.batch.positions + 1)
        state = with_own_cache(state, own_cache(state).without_last(slots, computed - kept))
        return _with_computed(state, slots, kept)


@dataclass(frozen=True)
class CatchUp(Program[jax.Array, None]):
    """Runs the draft model over chunks, which `pack_plan` has packed."""

    size: int
    backend: Backend

    def example(self, layout: Layout) -> jax.Array:
        return pack_plan(Plan([], []), self.size, layout.limits.block_size)

    def run(self, models: Models, state: State, inputs: jax.Array) -> tuple[State, None]:
        return _step(models, state, planned_batch(PrefillFields(*inputs)), self.backend)[0], None


def _step(models: Models, state: State, batch: Batch, backend: Backend) -> tuple[State, jax.Array]:
    cache, hidden, _ = decoder.step(_params(models), own_cache(state), batch, backend)
    return with_own_cache(state, cache), hidden


def _params(models: Models) -> Params:
    return cast(Params, models.draft)


def _own(state: State) -> DraftModelState:
    return cast(DraftModelState, state.drafter)


def _with_computed(state: State, slots: jax.Array, positions: jax.Array) -> State:
    return state.replace(drafter=_own(state).replace(computed=write(_own(state).computed, slots, positions)))
