"""Sets a slot up for the sequence that has just been given it. What a request keeps on the device arrives here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ....model.weights.adapters import NO_ADAPTER
from .. import sampler
from ..layout import Layout
from ..state import Models, State
from .program import Program, sent, zeros


class Admission(NamedTuple):
    """What a sequence starts with, when it is admitted and after a preemption. With no arguments, nothing."""

    slot: int = 0
    shared_pages: Sequence[int] = ()
    shared_window_pages: Sequence[int] = ()
    settings: np.ndarray = np.zeros(sampler.SETTINGS_WORDS, np.int32)  # from `SamplerSettings.pack`
    seen: np.ndarray | None = None  # [vocab], as in `SamplerState`
    bias: np.ndarray | None = None
    adapter_place: int = NO_ADAPTER


class AdmitInputs(NamedTuple):
    slot: jax.Array
    pages: jax.Array
    window_pages: jax.Array
    settings: jax.Array
    seen: jax.Array
    bias: jax.Array
    adapter_place: jax.Array


@dataclass(frozen=True)
class Admit(Program[AdmitInputs, None]):
    runs_layers = False

    def pack(self, layout: Layout, admission: Admission) -> AdmitInputs:
        def table_row(pages: Sequence[int]) -> jax.Array:
            if not pages:
                return zeros((layout.table_width,), np.int32)
            return sent(np.pad(np.array(pages, np.int32), (0, layout.table_width - len(pages))))

        return AdmitInputs(
            slot=sent(np.int32(admission.slot)),
            pages=table_row(admission.shared_pages),
            window_pages=table_row(admission.shared_window_pages),
            settings=sent(admission.settings),
            seen=zeros((layout.vocab_size,), np.int32) if admission.seen is None else sent(admission.seen),
            bias=zeros((layout.vocab_size,), np.float32) if admission.bias is None else sent(admission.bias),
            adapter_place=sent(np.int32(admission.adapter_place)),
        )

    def example(self, layout: Layout) -> AdmitInputs:
        return self.pack(layout, Admission())

    def run(self, models: Models, state: State, inputs: AdmitInputs) -> tuple[State, None]:
        slot = inputs.slot
        cache = state.cache.replace(page_table=state.cache.page_table.at[slot].set(inputs.pages))
        if cache.window_table is not None:
            cache = cache.replace(window_table=cache.window_table.at[slot].set(inputs.window_pages))
        if adapters := state.adapters:
            state = state.replace(adapters=adapters.replace(places=adapters.places.at[slot].set(inputs.adapter_place)))
        admitted = sampler.admit(state.sampler, slot, inputs.settings, inputs.seen, inputs.bias)
        return state.replace(cache=cache, sampler=admitted), None
