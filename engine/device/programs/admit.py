"""Sets a slot up for the sequence that has just been given it. What a request keeps on the device arrives here."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ....sched import Row
from .. import sampler
from ..layout import Layout
from ..state import Models, State
from .program import Program, sent, zeros


class Admission(NamedTuple):
    """What a sequence starts with, when it is admitted and after a preemption. An array that is None is zeros."""

    settings: np.ndarray | None = None  # from `SamplerSettings.pack`
    seen: np.ndarray | None = None  # [vocab], as in `SamplerState`
    bias: np.ndarray | None = None
    shift: int = 0  # as in `State`


class AdmitInputs(NamedTuple):
    slot: jax.Array
    adapter_place: jax.Array
    pages: jax.Array  # its row of the page table, with the pages that it shares
    window_pages: jax.Array
    settings: jax.Array
    seen: jax.Array
    bias: jax.Array
    shift: jax.Array | None


@dataclass(frozen=True)
class Admit(Program[AdmitInputs, None]):
    runs_layers = False

    def pack(self, layout: Layout, row: Row | None, adapter_place: int, admission: Admission) -> AdmitInputs:
        def vector(values: np.ndarray | list[int] | None, size: int, dtype: type[np.generic] = np.int32) -> jax.Array:
            if values is None or not len(values):
                return zeros((size,), dtype)
            return sent(np.pad(np.asarray(values, dtype), (0, size - len(values))))

        return AdmitInputs(
            slot=sent(np.int32(row.slot if row else 0)),
            adapter_place=sent(np.int32(adapter_place)),
            pages=vector(row.shared if row else None, layout.table_width),
            window_pages=vector(row.shared_window if row else None, layout.table_width),
            settings=vector(admission.settings, sampler.SETTINGS_WORDS),
            seen=vector(admission.seen, layout.vocab_size),
            bias=vector(admission.bias, layout.vocab_size, np.float32),
            shift=sent(np.int32(admission.shift)) if layout.shifts_positions else None,
        )

    def example(self, layout: Layout) -> AdmitInputs:
        return self.pack(layout, None, 0, Admission())

    def run(self, models: Models, state: State, inputs: AdmitInputs) -> tuple[State, None]:
        slot = inputs.slot
        cache = state.cache.replace(page_table=state.cache.page_table.at[slot].set(inputs.pages))
        if cache.window_table is not None:
            cache = cache.replace(window_table=cache.window_table.at[slot].set(inputs.window_pages))
        if adapters := state.adapters:
            state = state.replace(adapters=adapters.replace(places=adapters.places.at[slot].set(inputs.adapter_place)))
        if state.shifts is not None:
            state = state.replace(shifts=state.shifts.at[slot].set(inputs.shift))
        admitted = sampler.admit(state.sampler, slot, inputs.settings, inputs.seen, inputs.bias)
        return state.replace(cache=cache, sampler=admitted), None
