"""The program that drafts, and checks the drafts in one step.

A draft is accepted when it equals the token that the sampler picks at its position. So the output is that of plain
decoding, whatever the drafts are.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, live_rows, write
from .. import sampler
from ..layout import Layout
from ..programs.call import Call, Field
from ..programs.decode import DecodeFields, pack_rows, with_planned_pages
from ..programs.program import AnyProgram, Program, banned_tokens, columns, sent
from ..sampler import NO_TOKEN, SampledTokens, SamplerState
from ..state import Models, State, Stepped
from .drafter import Wanted, batch_of_runs, drafter_of, only

_FREE_ROWS = 64  # a GPU multiplies padding too, and beyond so many rows that takes time

Checked = tuple[SampledTokens, jax.Array]  # samples [drafts + 1, rows], and how many drafts each row had


class DraftFields(NamedTuple, Generic[Field]):
    """As in `Wanted`. They follow a decode call's fields. After them come the host's own drafts, or NO_TOKEN."""

    counts: Field
    caught_up: Field


class SpeculateInputs(NamedTuple):
    fields: jax.Array
    banned: jax.Array  # for each position in turn, its rows


@dataclass(frozen=True)
class Speculate(Program[SpeculateInputs, Checked]):
    size: int  # a bucket of rows
    drafts: int  # the most for a row

    def pack(self, layout: Layout, call: Call, rows: list[DraftFields[int]]) -> SpeculateInputs:
        given = np.full((self.drafts, self.size), NO_TOKEN, np.int32)
        masks = dict(call.masks)
        for row, guesses in call.guesses.items():
            for index, guess in enumerate(guesses):
                given[index, row] = guess.token
                if guess.mask is not None:
                    masks[(index + 1) * self.size + row] = guess.mask
        fields = pack_rows(call.plan.decodes, self.size), columns(DraftFields, rows, self.size), given
        return SpeculateInputs(
            sent(np.concatenate(fields)), banned_tokens(layout, masks, (self.drafts + 1) * self.size)
        )

    def example(self, layout: Layout) -> SpeculateInputs:
        return self.pack(layout, Call(), [])

    def run(self, models: Models, state: State, inputs: SpeculateInputs) -> tuple[State, Checked]:
        drafter = drafter_of(models)
        split = len(DecodeFields._fields)
        fields = DecodeFields(*inputs.fields[:split])
        asked = DraftFields(*inputs.fields[split : -self.drafts])
        given = inputs.fields[-self.drafts :].T
        slots = state.sampler.live(fields.slot)
        positions = state.sampler.position[fields.slot]
        state = with_planned_pages(state, fields).with_tokens(slots, positions, state.sampler.last_token[slots])
        wanted = Wanted(only(asked.counts > 0, slots), positions, jnp.maximum(asked.counts, 0), asked.caught_up)
        state, drafts = drafter.draft(models, state, wanted, self.drafts)
        ahead = positions[:, None] + 1 + jnp.arange(self.drafts)
        state = state.with_tokens(only(given != NO_TOKEN, slots[:, None]), ahead, given)
        drafts += (given != NO_TOKEN).sum(1)

        batch = batch_of_runs(state, slots, positions, 1 + drafts, self.drafts + 1)
        runs = batch.decoding(self.size)
        state, hidden, _ = state.step(models, batch)
        logits = state.logits(models, hidden, batch.slots, batch.decodes)
        after, sampled = _sample_in_order(state.sampler, logits, batch, inputs.banned, models.backend)

        kept = after.position[slots] - positions
        state = state.replace(cache=state.cache.without_last(slots, runs.lengths - kept), sampler=after)
        ends = jnp.where(slots == NO_SLOT, -1, runs.starts + kept - 1)
        last = write(jnp.zeros(len(hidden), bool), ends, jnp.array(True))
        return drafter.follow(models, state, Stepped(batch, hidden, last, batch.tokens)), (sampled, drafts)


def _sample_in_order(
    state: SamplerState, logits: jax.Array, batch: Batch, banned: jax.Array, backend: Backend
) -> tuple[SamplerState, SampledTokens]:
    """A position at a time, as far as each row's drafts hold. So stops, penalties and logprobs need no undoing."""
    runs = batch.runs
    assert runs is not None
    banned = banned.reshape(runs.width, len(runs.slots), -1)
    Carry = tuple[SamplerState, jax.Array, SampledTokens]

    def turn(i: jax.Array, carry: Carry) -> Carry:
        state, slots, results = carry
        rows = runs.starts + i
        state, sampled = sampler.sample(state, logits[rows], slots, batch.positions[rows] + 1, banned[i], backend)
        goes_on = (i + 1 < runs.lengths) & (sampled.token == batch.tokens[rows + 1])
        results = jax.tree.map(lambda old, new: old.at[i].set(new), results, sampled)
        return state, only(goes_on, state.live(slots)), results

    start = state, runs.slots, SampledTokens.empty(runs.width, len(runs.slots), top=state.most_logprobs)
    state, _, results = backend.repeat(turn, lambda _, carry: live_rows(carry[1]) > 0, start, runs.width)
    return state, results


def of_bucket(layout: Layout, size: int) -> list[Speculate]:
    """From the narrowest."""
    most = layout.most_drafts.get(size, 0)
    shorter = [drafts for drafts in (1, 3, 7) if drafts < most and size * (drafts + 1) >= _FREE_ROWS]
    return [Speculate(size, drafts) for drafts in (*shorter, most) if drafts]


def up_to(layout: Layout, rows: int) -> list[AnyProgram]:
    """All that drafting for so many sequences needs, with the drafter's own."""
    programs = [program for size in layout.row_buckets.up_to(rows) for program in of_bucket(layout, size)]
    return [*programs, *drafter_of(layout.models).programs(layout)] if programs else []
