"""Several steps in which each row samples one token."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ....model.cache import NO_SLOT, Batch, live_rows
from ....model.decoder import Probe
from ....sched import Row
from .. import sampler
from ..layout import Layout
from ..sampler import SampledTokens
from ..state import Models, State, Stepped
from .call import Call, Field, ProbeShape
from .program import Program, banned_tokens, columns

Decoded = tuple[SampledTokens, list[jax.Array]]  # and the probed layers' states. All lead with [most steps, rows]


class DecodeFields(NamedTuple, Generic[Field]):
    """For each row. A call has at most a block of steps, so a row writes to one page or two."""

    slot: Field
    start: Field  # the host's bound for its position
    steps: Field
    first_page: Field
    last_page: Field
    first_window_page: Field
    last_window_page: Field


def pack_rows(rows: list[Row], size: int) -> jax.Array:
    def fields(row: Row) -> DecodeFields[int]:
        window = row.window_pages or [0]
        return DecodeFields(row.slot, row.start, row.count, row.pages[0], row.pages[-1], window[0], window[-1])

    return columns(DecodeFields, list(map(fields, rows)), size)


def with_planned_pages(state: State, fields: DecodeFields[jax.Array]) -> State:
    ends = jnp.stack([fields.start, fields.start + fields.steps - 1])
    pages = jnp.stack([fields.first_page, fields.last_page])
    window_pages = jnp.stack([fields.first_window_page, fields.last_window_page])
    return state.replace(cache=state.cache.with_pages(fields.slot, ends, pages, window_pages))


class DecodeInputs(struct.PyTreeNode):
    fields: jax.Array
    banned: jax.Array
    probe: Probe | None
    most_steps: int = struct.field(pytree_node=False)


@dataclass(frozen=True)
class Decode(Program[DecodeInputs, Decoded]):
    size: int  # a bucket of rows
    probe: ProbeShape | None = None

    def pack(self, layout: Layout, call: Call) -> DecodeInputs:
        banned = banned_tokens(layout, call.masks, self.size)
        return DecodeInputs(pack_rows(call.plan.decodes, self.size), banned, call.probe, layout.limits.decode_steps)

    def example(self, layout: Layout) -> DecodeInputs:
        return self.pack(layout, Call(probe=self.probe.example() if self.probe else None))

    def run(self, models: Models, state: State, inputs: DecodeInputs) -> tuple[State, Decoded]:
        """Runs each row for its number of steps, or until it stops."""
        fields = DecodeFields(*inputs.fields)
        slots = fields.slot
        starts = state.sampler.position[slots]
        backend = models.backend

        def live(step: jax.Array, state: State) -> jax.Array:
            return jnp.where(step < fields.steps, state.sampler.live(slots), NO_SLOT)

        def any_live(step: jax.Array, carry: tuple[State, Decoded]) -> jax.Array:
            return (live(step, carry[0]) != NO_SLOT).any()

        def advance(step: jax.Array, carry: tuple[State, Decoded]) -> tuple[State, Decoded]:
            state, results = carry
            positions = starts + step
            running = live(step, state)
            batch = Batch(
                tokens=state.sampler.last_token[slots],
                positions=positions,
                slots=running,
                pages=state.cache.pages_of(slots, positions),
                decodes=(slots != NO_SLOT).sum(dtype=jnp.int32),
            )
            state, hidden, probed = state.step(models, batch, inputs.probe)
            if models.drafter:
                state = models.drafter.follow(models, state, Stepped(batch, hidden, running != NO_SLOT, batch.tokens))
            logits = state.logits(models, hidden, running, live_rows(running))
            after, sampled = sampler.sample(state.sampler, logits, running, positions + 1, inputs.banned, backend)
            results = jax.tree.map(lambda old, new: old.at[step].set(new), results, (sampled, probed))
            return state.replace(sampler=after), results

        shape = inputs.most_steps, self.size
        layers = inputs.probe.layers if inputs.probe else ()
        probed = [jnp.zeros((*shape, models.params.config.hidden_size), jnp.float32) for _ in layers]
        results = SampledTokens.empty(*shape, top=state.sampler.most_logprobs), probed
        return backend.repeat(advance, any_live, (with_planned_pages(state, fields), results), inputs.most_steps)
