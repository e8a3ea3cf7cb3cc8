"""Gives the logprobs of a prefill's own tokens."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....model import decoder
from ....model.cache import live_rows
from .. import sampler
from ..layout import Layout
from ..sampler import NOT_FINITE, SampledTokens, SamplerState
from ..state import Models, State
from .call import Call
from .head import Group, example_states, in_groups
from .program import Field, Program, columns


class ScoreFields(NamedTuple, Generic[Field]):
    """As in `Scored`."""

    row: Field
    token: Field
    temperature: Field  # the bits of a float32


class ScoreInputs(NamedTuple):
    hidden: jax.Array
    fields: jax.Array


@dataclass(frozen=True)
class ScorePrompt(Program[ScoreInputs, SampledTokens]):
    runs_layers = False

    def pack(self, layout: Layout, call: Call, hidden: jax.Array) -> ScoreInputs:
        temperatures = np.array([each.temperature for each in call.scored], np.float32).view(np.int32).tolist()
        rows = [ScoreFields(each.row, each.token, bits) for each, bits in zip(call.scored, temperatures, strict=True)]
        return ScoreInputs(hidden, columns(ScoreFields, rows, layout.most_rows))

    def example(self, layout: Layout) -> ScoreInputs:
        return self.pack(layout, Call(), example_states(layout))

    def run(self, models: Models, state: State, inputs: ScoreInputs) -> tuple[State, SampledTokens]:
        backend = models.backend

        def group(unchanged: SamplerState, _: jax.Array, packed: jax.Array) -> Group:
            fields = ScoreFields(*packed)
            logits = decoder.logits(models.params, inputs.hidden[fields.row], backend, live_rows(fields.row))
            scaled = logits / lax.bitcast_convert_type(fields.temperature, jnp.float32)[:, None]
            found = sampler.logprobs(scaled, fields.token, backend, unchanged.most_logprobs)
            return unchanged, found.replace(token=jnp.where(backend.all_finite(logits), fields.token, NOT_FINITE))

        return state, in_groups(backend.head_rows.scored, inputs.fields, state.sampler, group, backend)[1]
