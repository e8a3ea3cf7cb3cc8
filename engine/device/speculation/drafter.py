"""A drafter guesses each sequence's next few tokens. The model checks them all, so a poor guess costs only time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ....model.backend import Backend
from ....model.cache import NO_SLOT, Batch, PagedCache
from ....model.weights.params import Params
from .. import sampler
from ..sampler import SamplerState

_NEVER = -1e30  # the logit of an id that a drafter lacks. An infinity would count as damage

CacheMaker = Callable[..., PagedCache]  # `make_cache`, with the sizes of the model's own cache filled in


class Models(NamedTuple):
    params: Params
    draft: Any  # the drafter's weights
    backend: Backend


class Wanted(NamedTuple):
    """Each is int32 [rows], and one entry for each sequence of a call."""

    slots: jax.Array  # NO_SLOT for one that is to draft nothing
    positions: jax.Array  # of its last token
    wanted: jax.Array  # the most drafts
    caught_up: jax.Array  # the positions that a draft model has just been brought to, or -1


@dataclass(frozen=True, kw_only=True)
class Drafter(ABC):
    """Programs are compiled for one drafter, and are cached under its fields."""

    greedy: bool = False  # it takes its likeliest token, and doesn't draw with the model's noise

    def new_memory(self, params: Params, backend: Backend, make_cache: CacheMaker, most: int) -> Any:
        """`PagedCache.draft`, for up to `most` drafts. Each array leads with the pages or the slots."""
        return None

    @abstractmethod
    def draft(
        self, models: Models, cache: PagedCache, state: SamplerState, rows: Wanted, most: int
    ) -> tuple[PagedCache, jax.Array]:
        """Writes drafts into `cache.tokens`, after each row's last token. Returns how many each has."""

    def follow(
        self, models: Models, cache: PagedCache, batch: Batch, hidden: jax.Array, last: jax.Array, nexts: jax.Array
    ) -> PagedCache:
        """Is shown each step that the model has run, with its final states.

        last: bool [rows], the last row of each sequence that is kept. nexts: [rows], the token after a prompt's row.
        """
        return cache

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


def only(rows: jax.Array, slots: jax.Array) -> jax.Array:
    """`slots`, with NO_SLOT outside those rows."""
    return jnp.where(rows, slots, NO_SLOT)
