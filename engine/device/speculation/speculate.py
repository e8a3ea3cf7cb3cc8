"""The programs of speculative decoding, and the layout of their inputs.

A draft is accepted when it equals the token that the sampler picks at its position. So the output is that of plain
decoding, whatever the drafts are.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....model import decoder
from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, PagedCache, write
from ....model.context import live_rows
from ....model.weights.params import Params
from ....sched import Row
from .. import programs, sampler
from ..sampler import SampledTokens, SamplerState
from .draft_model import DraftModel
from .drafter import Drafter, Models, Wanted, only

SPECULATE_FIELDS = programs.DECODE_FIELDS + 2


def pack_speculate(rows: list[Row], wanted: list[int], caught_up: list[int], size: int) -> np.ndarray:
    """A decode call's fields, and the last two of `Wanted`."""
    more = np.pad(np.array([wanted, caught_up], np.int32), ((0, 0), (0, size - len(rows))))
    return np.concatenate([programs.pack_decode(rows, size), more])


def speculate(
    params: Params,
    draft: Any,
    cache: PagedCache,
    state: SamplerState,
    fields: jax.Array,
    banned: jax.Array,
    *,
    backend: Backend,
    drafter: Drafter,
    most_drafts: int,
) -> tuple[PagedCache, SamplerState, tuple[SampledTokens, jax.Array]]:
    """Drafts, and checks the drafts in one step. Returns samples [most_drafts + 1, rows], and each row's drafts."""
    models = Models(params, draft, backend)
    width = most_drafts + 1
    slots = state.live(fields[0])
    wanted, caught_up = fields[programs.DECODE_FIELDS :]
    cache, positions = programs.begin_decode(cache, state, fields)
    cache = cache.with_tokens(slots, positions, state.last_token[slots])
    rows = Wanted(only(wanted > 0, slots), positions, wanted, caught_up)
    cache, drafts = drafter.draft(models, cache, state, rows, most_drafts)

    batch = Batch.of_runs(cache, slots, positions, 1 + drafts, width)
    runs = batch.decoding(len(slots))
    cache, hidden, _ = decoder.step(params, cache, batch, backend)
    logits = decoder.logits(params, hidden, backend, batch.decodes)
    state, sampled = _sample_in_order(state, logits, batch, banned, backend)

    kept = state.position[slots] - positions
    cache = cache.without_last(slots, runs.lengths - kept)
    last = write(jnp.zeros(len(hidden), bool), jnp.where(slots == NO_SLOT, -1, runs.starts + kept - 1), jnp.array(True))
    return drafter.follow(models, cache, batch, hidden, last, batch.tokens), state, (sampled, drafts)


def _sample_in_order(
    state: SamplerState, logits: jax.Array, batch: Batch, banned: jax.Array, backend: Backend
) -> tuple[SamplerState, SampledTokens]:
    """A position at a time, as far as each row's drafts hold. So stops, penalties and logprobs need no undoing."""
    runs = batch.runs
    assert runs is not None
    Carry = tuple[SamplerState, jax.Array, SampledTokens]

    def turn(i: jax.Array, carry: Carry) -> Carry:
        state, slots, results = carry
        rows = runs.starts + i
        state, sampled = sampler.sample(state, logits[rows], slots, batch.positions[rows] + 1, banned, backend)
        goes_on = (i + 1 < runs.lengths) & (sampled.token == batch.tokens[rows + 1])
        results = jax.tree.map(lambda old, new: old.at[i].set(new), results, sampled)
        return state, only(goes_on, state.live(slots)), results

    start = state, runs.slots, SampledTokens.empty(runs.width, len(runs.slots), top=state.most_logprobs)
    state, _, results = backend.repeat(turn, lambda _, carry: live_rows(carry[1]) > 0, start, runs.width)
    return state, results


def catch_up(draft: Params, cache: PagedCache, fields: jax.Array, *, drafter: DraftModel) -> PagedCache:
    """Runs a draft model over chunks, which `pack_prefill` has packed."""
    return drafter.step(draft, cache, programs.unpack_prefill(fields)[0])[0]
