"""Puts a LoRA adapter in a place of the table. Calls run in order, so those in flight still see the old one."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ....checkpoints.adapters import Adapter
from ....model.config import ModelConfig
from ....model.weights.adapters import AdapterTable, table_of
from ..layout import Layout
from ..mesh import SAME, SPLIT
from ..state import Models, State
from .program import Program, sent


class AdaptInputs(NamedTuple):
    place: jax.Array
    adapter: AdapterTable  # with one place


@dataclass(frozen=True)
class Adapt(Program[AdaptInputs, None]):
    input_sharding = AdaptInputs(SAME, SPLIT)  # type: ignore[arg-type]

    def pack(self, layout: Layout, place: int, adapter: Adapter, config: ModelConfig) -> AdaptInputs:
        """`config` is that of the whole model."""
        mesh = layout.mesh
        shares = []
        for device, rank in mesh.places:
            share = table_of(
                adapter.factors, config, layout.models.params.dtype, layout.adapter_ranks, mesh.tp_size, rank
            )
            shares.append(jax.device_put(share, device))
        return AdaptInputs(sent(np.int32(place)), mesh.join(shares))

    def example(self, layout: Layout) -> AdaptInputs:
        return AdaptInputs(sent(np.int32(0)), jax.eval_shape(lambda: layout.new_adapters(1).table))

    def run(self, models: Models, state: State, inputs: AdaptInputs) -> tuple[State, None]:
        def put(held: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(held, new, inputs.place * len(new), 0)

        assert state.adapters is not None
        table = jax.tree.map(put, state.adapters.table, inputs.adapter)
        return state.replace(adapters=state.adapters.replace(table=table)), None
