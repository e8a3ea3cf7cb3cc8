"""What an engine's programs and its memory plan need to know of speculation."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from ....model.backend import Backend
from ....model.base.errors import OptionError
from ....model.cache import PagedCache, make_cache
from ....model.weights.params import Params
from ....sched import Buckets
from ...common.engine_options import MAX_DRAFTS, SpeculativeConfig
from .drafter import CacheMaker, Drafter

_USUAL_CEILING = 7  # with the token before them, the 8 rows that a GPU's smallest product has anyway
_CHEAP_ROWS = 256  # beyond so many in a step, no device checks drafts for less than it would decode them


@dataclass(frozen=True)
class Drafting:
    drafter: Drafter
    weights: Any  # the shapes of the drafter's, on one device
    config: SpeculativeConfig
    streamed_bytes: int = 0  # that a draft reads

    def pinned(self, rows: int) -> int | None:
        """The length that the options fix for so many sequences, if any."""
        table = self.config.num_speculative_tokens_per_batch_size or ()
        return next((drafts for first, last, drafts in table if first <= rows <= last), None)

    def most_drafts(self, slots: int, token_budget: int) -> dict[int, int]:
        """For each bucket of rows."""
        ceiling = min(self.config.num_speculative_tokens or _USUAL_CEILING, MAX_DRAFTS)
        most = {}
        fewest = 1
        for bucket in Buckets(1, slots).sizes:
            room = token_budget // bucket - 1
            tuned = min(ceiling, room, max(_CHEAP_ROWS // bucket - 1, 1))
            pins = {self.pinned(rows) for rows in range(fewest, bucket + 1)}
            most[bucket] = max(tuned if pin is None else pin for pin in pins)
            if most[bucket] > room:
                raise OptionError(
                    f"num_speculative_tokens_per_batch_size asks for {most[bucket]} drafts in steps of {bucket} rows; "
                    f"lower that or max_num_seqs, or raise max_num_batched_tokens to {bucket * (most[bucket] + 1)}"
                )
            fewest = bucket + 1
        return most


def new_cache(
    params: Params,
    backend: Backend,
    drafter: Drafter | None,
    most_drafts: int,
    records: int,
    window_pages: int | None,
    **sizes: Any,
) -> PagedCache:
    """One device's. `sizes` are those of `make_cache`, and `records` the back end's `lazy_records`.

    A drafter has no `window_pages`: it may have to catch up from any position.
    """
    make: CacheMaker = functools.partial(make_cache, **sizes, on_cpu=not backend.gpu, allocate=backend.allocate)
    cache = make(
        params.config, backend.cache_dtype(params.dtype), records=max(records, most_drafts), window_pages=window_pages
    )
    if drafter is None:
        return cache
    tokens = jnp.zeros((sizes["pages"], sizes["block_size"]), jnp.int32)
    return cache.replace(tokens=tokens, draft=drafter.new_memory(params, backend, make, most_drafts))
