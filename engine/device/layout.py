"""The sizes of all that an engine keeps on a device. Its bytes, its shapes and its arrays follow from these."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ...model.backend import Backend
from ...model.cache import PagedCache, make_cache
from ...model.config import ModelConfig
from ...model.weights.adapters import Adapters, Ranks, make_adapters
from ...model.weights.params import size_in_bytes
from ...sched import Buckets, Limits
from ..common.progress import human
from ..common.request_options import MAX_LOGPROBS
from . import costs, sampler
from .mesh import Mesh
from .state import DrafterState, Models, State

_FEWEST_IMAGE_ROWS = 256


@dataclass(frozen=True)
class Layout:
    """It has no arrays, so programs can be lowered from it for any device."""

    models: Models  # their shapes on one device
    limits: Limits
    max_len: int
    mesh: Mesh = field(default_factory=Mesh)
    most_logprobs: int = MAX_LOGPROBS
    adapter_ranks: Ranks = Ranks()  # noqa: RUF009
    most_drafts: Mapping[int, int] = field(default_factory=dict)  # for each bucket of rows
    shifts_positions: bool = False  # see `State.shifts`

    @property
    def backend(self) -> Backend:
        return self.models.backend

    @property
    def vocab_size(self) -> int:
        return self.models.params.config.vocab_size * self.mesh.tp_size

    @functools.cached_property
    def token_buckets(self) -> Buckets:
        return Buckets(self.limits.block_size, max(self.limits.token_budget, self.limits.block_size))

    @property
    def image_buckets(self) -> list[int]:
        """Of tokens, for a step that has an image's. They are few, as they compile while other requests run."""
        largest, *others = self.token_buckets.sizes[::-2]
        return sorted([largest, *(size for size in others if size >= _FEWEST_IMAGE_ROWS)])

    @functools.cached_property
    def row_buckets(self) -> Buckets:
        return Buckets(1, self.limits.slots)

    @property
    def most_rows(self) -> int:
        return self.token_buckets.sizes[-1]

    @property
    def table_width(self) -> int:
        return -(-self.max_len // self.limits.block_size)

    # Arrays and shapes

    def new_state(self, allowed: np.ndarray) -> State:
        """One device's. allowed: bool [vocab], the ids that may be sampled."""
        limits = self.limits
        cache, tokens, drafter = self._new_pools(limits.pages, limits.all_slots, limits.window_pages)
        adapters = self.new_adapters(limits.adapters) if limits.adapters else None
        sampling = sampler.make_state(limits.all_slots, allowed, self.most_logprobs)
        shifts = jnp.zeros(limits.all_slots, jnp.int32) if self.shifts_positions else None
        return State(cache, sampling, tokens, drafter, adapters, shifts)

    @functools.cached_property
    def state_shapes(self) -> State:
        return jax.eval_shape(lambda: self.new_state(np.ones(self.vocab_size, bool)))

    def new_adapters(self, places: int) -> Adapters:
        params = self.models.params
        return make_adapters(params.config, params.dtype, places, self.adapter_ranks, self.limits.all_slots)

    def _new_pools(
        self, pages: int, slots: int, window_pages: int
    ) -> tuple[PagedCache, jax.Array | None, DrafterState | None]:
        """The cache, and any drafter's share. That has no window pages, as it may have to catch up from anywhere."""
        models = self.models
        backend = models.backend
        block_size = self.limits.block_size

        sizes = {"pages": pages, "slots": slots, "block_size": block_size, "max_len": self.max_len}

        def make(config: ModelConfig, dtype: DTypeLike, records: int, window_pages: int | None = None) -> PagedCache:
            return make_cache(
                config, dtype, records, window_pages, **sizes, on_cpu=not backend.gpu, allocate=backend.allocate
            )

        most_drafts = max(self.most_drafts.values(), default=0)
        records = max(backend.lazy_records(self.limits.slots), most_drafts)
        dtype = backend.cache_dtype(models.params.dtype)
        cache = make(models.params.config, dtype, records, window_pages if self.limits.window else None)
        if models.drafter is None:
            return cache, None, None
        return cache, jnp.zeros((pages, block_size), jnp.int32), models.drafter.new_state(models, make, most_drafts)

    # Bytes

    @functools.cached_property
    def page_bytes(self) -> int:
        return size_in_bytes(jax.eval_shape(lambda: self._new_pools(1, 0, 0)))

    @functools.cached_property
    def window_page_bytes(self) -> int:
        """Of sliding layers that have pages of their own."""
        return size_in_bytes(jax.eval_shape(lambda: self._new_pools(0, 0, 1))) if self.limits.window else 0

    @functools.cached_property
    def slot_bytes(self) -> int:
        """Of recurrent state. A slot's counters and vectors are left to the scratch memory."""
        arrays = jax.tree.leaves(jax.eval_shape(lambda: self._new_pools(0, 1, 0)))
        return size_in_bytes([array for array in arrays if array.ndim > 2])

    @property
    def weight_bytes(self) -> int:
        """With the table of adapters, and one more on its way there."""
        places = self.limits.adapters
        adapters = jax.eval_shape(lambda: self.new_adapters(places + 1).table) if places else None
        return size_in_bytes((self.models, adapters))

    @property
    def kv_bytes(self) -> int:
        return self.limits.pages * self.page_bytes + self.limits.window_pages * self.window_page_bytes

    @property
    def pool_bytes(self) -> int:
        return self.kv_bytes + self.limits.all_slots * self.slot_bytes

    # What a plain step moves, which leaves out records and a drafter's share

    @functools.cached_property
    def _plain(self) -> "Layout":
        models = Models(self.models.params, self.backend)
        return Layout(models, replace(self.limits, slots=0), self.max_len)

    def cache_bytes(self, contexts: list[int]) -> int:
        """The keys, values and recurrent state of sequences with these context lengths."""
        plain = self._plain
        in_window = sum(min(length, self.limits.window or 0) for length in contexts)
        pages = sum(contexts) * plain.page_bytes + in_window * plain.window_page_bytes
        return pages // self.limits.block_size + len(contexts) * plain.slot_bytes

    def cache_traffic(self, contexts: list[int]) -> int:
        """A decode step of such sequences reads all that, and writes the state too."""
        return self.cache_bytes(contexts) + len(contexts) * self._plain.slot_bytes

    @functools.cached_property
    def weights_read(self) -> Callable[[int], int]:
        """By a step of so many tokens."""
        return functools.cache(functools.partial(costs.streamed_bytes, self.models.params, self.backend))

    def decode_bytes(self, contexts: list[int]) -> int:
        """The least that one decode step of such sequences moves."""
        return self.weights_read(len(contexts)) + self.cache_traffic(contexts)

    def __str__(self) -> str:
        limits = self.limits
        state = f" + {human(limits.all_slots * self.slot_bytes)} recurrent state" if self.slot_bytes else ""
        tokens = f"{limits.pages * limits.block_size:,} cached tokens"
        if limits.window:
            tokens += f" ({limits.window_pages * limits.block_size:,} in sliding layers)"
        return (
            f"{human(self.weight_bytes)} weights + {human(self.kv_bytes)} KV cache{state}; "
            f"{tokens}, max_model_len={self.max_len}, "
            f"max_num_seqs={limits.slots}, max_num_batched_tokens={limits.token_budget}"
        )
