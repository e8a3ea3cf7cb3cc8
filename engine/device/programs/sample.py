"""Samples a token for each row of a prefill that gets one."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp

from ....model.cache import live_rows, read
from .. import sampler
from ..layout import Layout
from ..sampler import SampledTokens, SamplerState
from ..state import Models, State
from .call import Call, Field
from .head import Group, example_states, in_groups
from .program import Program, banned_tokens, columns


class SampleFields(NamedTuple, Generic[Field]):
    slot: Field
    position: Field  # of the new token. A decoding row has 0, and goes on from the device's own
    row: Field  # of the batch, whose state predicts it


class SampleInputs(NamedTuple):
    hidden: jax.Array
    fields: jax.Array
    banned: jax.Array


@dataclass(frozen=True)
class Sample(Program[SampleInputs, SampledTokens]):
    runs_layers = False

    def pack(self, layout: Layout, call: Call, hidden: jax.Array) -> SampleInputs:
        rows = [
            SampleFields(row.slot, 0 if offset < len(call.plan.decodes) else row.end, offset + row.count - 1)
            for row, offset in call.plan.offsets()
            if row.new_tokens
        ]
        size = layout.limits.slots
        return SampleInputs(hidden, columns(SampleFields, rows, size), banned_tokens(layout, call.masks, size))

    def example(self, layout: Layout) -> SampleInputs:
        return self.pack(layout, Call(), example_states(layout))

    def run(self, models: Models, state: State, inputs: SampleInputs) -> tuple[State, SampledTokens]:
        backend = models.backend

        def group(before: SamplerState, indices: jax.Array, packed: jax.Array) -> Group:
            fields = SampleFields(*packed)
            logits = state.logits(models, inputs.hidden[fields.row], fields.slot, live_rows(fields.slot))
            positions = jnp.where(fields.position == 0, before.position[fields.slot] + 1, fields.position)
            banned = read(inputs.banned, indices, jnp.uint8)
            return sampler.sample(before, logits, fields.slot, positions, banned, backend)

        after, sampled = in_groups(backend.head_rows.sampled, inputs.fields, state.sampler, group, backend)
        return state.replace(sampler=after), sampled
