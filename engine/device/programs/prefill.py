"""One step over chunks of prompts, with any decoding rows beside them. The head runs in `sample` and `score`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ....model.cache import NO_SLOT, Batch, Blocks
from ....model.decoder import Probe
from ....sched import Plan
from ..layout import Layout
from ..state import ImageInputs, Models, State, Stepped
from .call import Call, Field, ImageChunk, ProbeShape
from .program import Program, sent


class PrefillFields(NamedTuple, Generic[Field]):
    # For each token. The device has a decoding row's token and true position.
    tokens: Field
    nexts: Field  # the token that follows it in its prompt
    positions: Field
    slots: Field
    pages: Field
    window_pages: Field
    # For each block of a prompt, as in `Blocks`.
    starts: Field
    lengths: Field
    sources: Field
    copies: Field
    counts: Field  # of decoding rows, and then of blocks


def pack_plan(plan: Plan, size: int, block_size: int) -> jax.Array:
    packed = np.zeros((len(PrefillFields._fields), size), np.int32)
    fields = PrefillFields(*packed)
    fields.slots[:] = NO_SLOT
    decodes = len(plan.decodes)
    fields.positions[:decodes] = [row.start for row in plan.decodes]
    fields.slots[:decodes] = [row.slot for row in plan.decodes]
    fields.pages[:decodes] = [row.pages[0] for row in plan.decodes]
    fields.window_pages[:decodes] = [row.window_pages[0] if row.window_pages else 0 for row in plan.decodes]

    block = 0
    for row, offset in plan.offsets()[decodes:]:
        own = slice(offset, offset + row.count)
        fields.tokens[own] = row.sequence.tokens[row.start : row.end]
        following = row.sequence.tokens[row.start + 1 : row.end + 1]
        fields.nexts[offset : offset + len(following)] = following
        fields.positions[own] = np.arange(row.start, row.end)
        fields.slots[own] = row.slot
        fields.pages[own] = np.repeat(row.pages, block_size)[: row.count]
        if row.window_pages:
            fields.window_pages[own] = np.repeat(row.window_pages, block_size)[: row.count]
        source = NO_SLOT if row.source is None else row.source
        snapshots = dict(row.snapshots)
        for done in range(0, row.count, block_size):
            length = min(block_size, row.count - done)
            fields.starts[block] = offset + done
            fields.lengths[block] = length
            fields.sources[block] = source
            fields.copies[block] = snapshots.get(row.start + done + length, NO_SLOT)
            source = row.slot  # the next block goes on from this one
            block += 1
    fields.counts[:2] = decodes, block
    return sent(packed)


def planned_batch(fields: PrefillFields[jax.Array]) -> Batch:
    """As the host knows it."""
    blocks = Blocks(fields.counts[1], fields.starts, fields.lengths, fields.sources, fields.copies)
    return Batch(fields.tokens, fields.positions, fields.slots, fields.pages, fields.counts[0], blocks)


def _pack_images(layout: Layout, chunks: Sequence[ImageChunk], size: int, axes: tuple[int, ...]) -> ImageInputs:
    params = layout.models.params
    rows = np.zeros((size, params.config.hidden_size), layout.backend.activation_dtype(params.dtype))
    replaced = np.zeros(size, bool)
    offsets = np.zeros((3, size), np.int32)
    for chunk in chunks:
        rows[chunk.start + chunk.at] = chunk.rows
        replaced[chunk.start + chunk.at] = True
        if chunk.offsets is not None:
            offsets[:, chunk.start : chunk.start + chunk.offsets.shape[1]] = chunk.offsets
    return ImageInputs(sent(rows), sent(replaced), sent(offsets) if axes else None, axes)


class PrefillInputs(struct.PyTreeNode):
    fields: jax.Array
    probe: Probe | None
    images: ImageInputs | None
    most_rows: int = struct.field(pytree_node=False)


@dataclass(frozen=True)
class Prefill(Program[PrefillInputs, tuple[jax.Array, list[jax.Array]]]):
    size: int  # a bucket of tokens
    probe: ProbeShape | None = None
    image_axes: tuple[int, ...] | None = None  # for a step with images: `VisionConfig.position_axes`

    def pack(self, layout: Layout, call: Call) -> PrefillInputs:
        fields = pack_plan(call.plan, self.size, layout.limits.block_size)
        images = None if self.image_axes is None else _pack_images(layout, call.images, self.size, self.image_axes)
        return PrefillInputs(fields, call.probe, images, layout.most_rows)

    def example(self, layout: Layout) -> PrefillInputs:
        return self.pack(layout, Call(probe=self.probe.example() if self.probe else None))

    def run(
        self, models: Models, state: State, inputs: PrefillInputs
    ) -> tuple[State, tuple[jax.Array, list[jax.Array]]]:
        """The final states are padded to `most_rows`, so that one `Sample` and one `ScorePrompt` serve every bucket."""
        fields = PrefillFields(*inputs.fields)
        batch = planned_batch(fields)
        cache = state.cache.with_pages(batch.slots, batch.positions, fields.pages, fields.window_pages)
        decoding = jnp.arange(self.size) < batch.decodes
        positions = jnp.where(decoding, state.sampler.position[batch.slots], batch.positions)
        batch = batch.replace(
            tokens=jnp.where(decoding, state.sampler.last_token[batch.slots], batch.tokens),
            positions=positions,
            slots=state.sampler.live(batch.slots),
            pages=cache.pages_of(batch.slots, positions),
        )
        state, hidden, probed = state.replace(cache=cache).step(models, batch, inputs.probe, inputs.images)
        if models.drafter:
            last = batch.slots != jnp.append(batch.slots[1:], NO_SLOT)
            state = models.drafter.follow(models, state, Stepped(batch, hidden, last, fields.nexts))
        return state, (jnp.pad(hidden, ((0, inputs.most_rows - len(hidden)), (0, 0))), probed)
