"""What every program is given: the models, which it reads, and the state, which it updates in place."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from ...model import decoder
from ...model.backend import Backend
from ...model.cache import NO_SLOT, Batch, PagedCache, Pool, Rotary, read, write
from ...model.config import ModelConfig
from ...model.decoder import Probe
from ...model.layers.inputs import embed
from ...model.weights.adapters import Adapters
from ...model.weights.params import DraftHead, Params
from .mesh import SAME, SPLIT
from .sampler import SamplerState

DraftWeights = Params | DraftHead | None
CacheMaker = Callable[
    [ModelConfig, DTypeLike, int], PagedCache
]  # with the model's pages and slots, and so many records


class Models(struct.PyTreeNode):
    """The weights on the device, and the code that runs them."""

    params: Params
    backend: Backend = struct.field(pytree_node=False)
    draft: DraftWeights = None
    drafter: "Follower | None" = struct.field(pytree_node=False, default=None)

    def without_layers(self) -> "Models":
        return Models(self.params.replace(layers=()), self.backend)


class DrafterState(struct.PyTreeNode):
    """A drafter's own pools, which share the model's page table. A subclass adds what else it keeps."""

    layers: tuple[Pool, ...]
    pending: jax.Array | None


class ImageInputs(struct.PyTreeNode):
    """What images change in a step's batch."""

    rows: jax.Array  # [rows, hidden]: from the tower
    replaced: jax.Array  # bool [rows]: the embeddings that those stand in for
    offsets: jax.Array | None  # int32 [3, rows]: of a row's position on each axis, beyond its slot's shift
    axes: tuple[int, ...] = struct.field(pytree_node=False)  # as in `Rotary`


class State(struct.PyTreeNode):
    """All of it can be made again from the host. `Layout.new_state` makes it."""

    cache: PagedCache
    sampler: SamplerState
    tokens: jax.Array | None = None  # int32 [pages, block]: the ids in the cache's pages, if there is a drafter
    drafter: DrafterState | None = None
    adapters: Adapters | None = None
    # int32 [slots], if an image takes fewer positions than tokens: a later token's position for RoPE, less its index.
    shifts: jax.Array | None = None

    def step(
        self, models: Models, batch: Batch, probe: Probe | None = None, images: ImageInputs | None = None
    ) -> tuple["State", jax.Array, list[jax.Array]]:
        """Runs the model, for every program that does. Returns its final states too, and those of probed layers."""
        params = models.params
        places = None
        if self.adapters:
            params = self.adapters.table.attached_to(params)
            places = self.adapters.places_of(batch.slots)
        x = None
        if images:
            x = jnp.where(images.replaced[:, None], images.rows, embed(params, batch.tokens, models.backend))
        if self.shifts is not None:
            batch = batch.replace(rotary=_rotary(batch.positions + self.shifts[batch.slots], images))
        cache, hidden, probed = decoder.step(
            params, self.cache, batch, models.backend, probe, x=x, adapter_places=places
        )
        return self.replace(cache=cache).with_tokens(batch.slots, batch.positions, batch.tokens), hidden, probed

    def logits(self, models: Models, hidden: jax.Array, slots: jax.Array, live: jax.Array | None) -> jax.Array:
        """Runs the head, with any adapter of each row's slot."""
        adapters = None
        if self.adapters and self.adapters.table.head:
            adapters = self.adapters.table.head, self.adapters.places_of(slots)
        return decoder.logits(models.params, hidden, models.backend, live, adapters)

    def with_tokens(self, slots: jax.Array, positions: jax.Array, tokens: jax.Array) -> "State":
        if self.tokens is None:
            return self
        pages = jnp.where(slots == NO_SLOT, -1, self.cache.pages_of(slots, positions))
        return self.replace(tokens=write(self.tokens, (pages, positions % self.cache.block_size), tokens))

    def tokens_at(self, slots: jax.Array, positions: jax.Array) -> jax.Array:
        assert self.tokens is not None
        return read(self.tokens, (self.cache.pages_of(slots, positions), positions % self.cache.block_size), jnp.int32)

    def without_layers(self) -> "State":
        """What is left is a few small arrays, which cost the host less to pass."""
        adapters = self.adapters and self.adapters.with_layers(())
        return self.replace(cache=self.cache.replace(layers=()), tokens=None, drafter=None, adapters=adapters)

    def with_layers_of(self, whole: "State") -> "State":
        adapters = self.adapters and whole.adapters and self.adapters.with_layers(whole.adapters.table.layers)
        cache = self.cache.replace(layers=whole.cache.layers)
        return self.replace(cache=cache, tokens=whole.tokens, drafter=whole.drafter, adapters=adapters)


def _rotary(positions: jax.Array, images: ImageInputs | None) -> Rotary:
    if images is None or images.offsets is None:
        return Rotary((positions,))
    return Rotary(tuple(positions + images.offsets), images.axes)


# How each field lies on a mesh. Those that aren't named here are the same on every device.
_SPLIT_FIELDS = "cache", "tokens", "drafter", "adapters"
STATE_SHARDING = State(*(SPLIT if field.name in _SPLIT_FIELDS else SAME for field in dataclasses.fields(State)))  # type: ignore[arg-type]


class Stepped(NamedTuple):
    """A step that the model has run."""

    batch: Batch
    hidden: jax.Array  # [rows, hidden]: its final states
    last: jax.Array  # bool [rows]: the last row of each sequence that is kept
    nexts: jax.Array  # int32 [rows]: the token after a prompt's row


class Follower:
    """All that the plain programs know of a drafter. `speculation/drafter.py` has the rest."""

    def new_state(self, models: Models, make_cache: CacheMaker, most: int) -> DrafterState | None:
        """`State.drafter`, for up to `most` drafts. Each array leads with the pages or the slots."""
        return None

    def follow(self, models: Models, state: State, step: Stepped) -> State:
        return state
