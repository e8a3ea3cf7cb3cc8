"""A drafter guesses each sequence's next few tokens. The model checks them all, so a poor guess costs only time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, PagedCache, Runs
from ....model.weights.formats import WeightFormat
from .. import sampler
from ..layout import Layout
from ..programs.program import AnyProgram
from ..sampler import SamplerState
from ..state import Follower, Models, State
from .backlog import Backlog

_NEVER = -1e30  # the logit of an id that a drafter lacks. An infinity would count as damage


class Wanted(NamedTuple):
    """Each is int32 [rows], with one entry for each sequence of a call."""

    slots: jax.Array  # NO_SLOT for one that is to draft nothing
    positions: jax.Array  # of its last token
    counts: jax.Array  # the most drafts
    caught_up: jax.Array  # the positions that the drafter has just been brought to, or -1


@dataclass(frozen=True, kw_only=True)
class Drafter(Follower, ABC):
    """It supplies its own state, programs and sizes. Programs are compiled for one drafter, under its fields."""

    greedy: bool = False  # it takes its likeliest token, and doesn't draw with the model's noise

    @abstractmethod
    def draft(self, models: Models, state: State, wanted: Wanted, most: int) -> tuple[State, jax.Array]:
        """Writes drafts into `state.tokens`, after each row's last token. Returns how many each has."""

    def promises(self, tokens: list[int]) -> bool:
        """Whether its drafts after these are likely to be accepted."""
        return True

    def programs(self, layout: Layout) -> list[AnyProgram]:
        """Any that it needs beside the one that checks drafts."""
        return []

    def new_backlog(self, layout: Layout) -> Backlog | None:
        """For a drafter that falls behind in calls that don't draft."""
        return None

    def scratch_bytes(self, form: WeightFormat, tokens: int) -> int:
        """What it works in, beside a model of that form with steps of so many tokens."""
        return 0

    def streamed_bytes(self, models: Models) -> int:
        """Of the weights that one draft reads."""
        return 0

    def pick(
        self, state: SamplerState, logits: jax.Array, slots: jax.Array, positions: jax.Array, backend: Backend
    ) -> jax.Array:
        """logits: [rows, the drafter's own vocabulary]."""
        vocab = len(state.allowed)
        logits = logits[:, :vocab]
        logits = jnp.pad(logits, ((0, 0), (0, vocab - logits.shape[1])), constant_values=_NEVER)
        if self.greedy:
            return backend.greedy(logits, state.allowed)[0]
        return sampler.guess(state, logits, slots, positions, backend)


def drafter_of(models: Models) -> Drafter:
    assert isinstance(models.drafter, Drafter)
    return models.drafter


def only(rows: jax.Array, slots: jax.Array) -> jax.Array:
    """`slots`, with NO_SLOT outside those rows."""
    return jnp.where(rows, slots, NO_SLOT)


def batch_of_runs(state: State, slots: jax.Array, positions: jax.Array, lengths: jax.Array, width: int) -> Batch:
    """For each slot, so many of the state's own `tokens` from a position on."""
    lengths = jnp.where(slots == NO_SLOT, 0, lengths)
    ends = jnp.cumsum(lengths)
    runs = Runs(only(lengths > 0, slots), ends - lengths, lengths, width)
    rows = jnp.arange(len(slots) * width)
    run = jnp.minimum((rows[:, None] >= ends).sum(1), len(slots) - 1)
    live = rows < ends[-1]
    slots = only(live, slots[run])
    positions = jnp.where(live, positions[run] + rows - runs.starts[run], 0)
    tokens = jnp.where(live, state.tokens_at(slots, positions), 0)
    return Batch(tokens, positions, slots, state.cache.pages_of(slots, positions), ends[-1], runs=runs)


def own_cache(state: State) -> PagedCache:
    assert state.drafter is not None
    return state.cache.replace(layers=state.drafter.layers, pending=state.drafter.pending, window_table=None)


def with_own_cache(state: State, cache: PagedCache) -> State:
    assert state.drafter is not None
    own = state.drafter.replace(layers=cache.layers, pending=cache.pending)
    return state.replace(cache=state.cache.replace(page_table=cache.page_table), drafter=own)
