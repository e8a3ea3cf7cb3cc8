"""Gives the logprobs of a prefill's own tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ....model.cache import live_rows
from .. import sampler
from ..layout import Layout
from ..sampler import NOT_FINITE, SampledTokens, SamplerState
from ..state import Models, State
from .call import Call, Scored
from .head import Group, example_states, in_groups
from .program import Program, columns


class ScoreInputs(NamedTuple):
    hidden: jax.Array
    fields: jax.Array


@dataclass(frozen=True)
class ScorePrompt(Program[ScoreInputs, SampledTokens]):
    runs_layers = False

    def pack(self, layout: Layout, call: Call, hidden: jax.Array) -> ScoreInputs:
        return ScoreInputs(hidden, columns(Scored, call.scored, layout.most_rows))

    def example(self, layout: Layout) -> ScoreInputs:
        return self.pack(layout, Call(), example_states(layout))

    def run(self, models: Models, state: State, inputs: ScoreInputs) -> tuple[State, SampledTokens]:
        backend = models.backend

        def group(unchanged: SamplerState, _: jax.Array, packed: jax.Array) -> Group:
            fields = Scored(*packed)
            logits = state.logits(models, inputs.hidden[fields.row], fields.slot, live_rows(fields.row))
            scaled = logits / lax.bitcast_convert_type(fields.temperature, jnp.float32)[:, None]
            found = sampler.logprobs(scaled, fields.token, backend, unchanged.most_logprobs)
            return unchanged, found.replace(token=jnp.where(backend.all_finite(logits), fields.token, NOT_FINITE))

        return state, in_groups(backend.head_rows.scored, inputs.fields, state.sampler, group, backend)[1]
