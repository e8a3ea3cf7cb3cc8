"""The programs that the runner compiles and calls, and the layout of their inputs.

The host's part of each call is one int32 array, since every array that goes to the device costs the host time.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...model import decoder
from ...model.backend import Backend
from ...model.cache import NO_SLOT, Batch, Blocks, PagedCache, read, write
from ...model.context import live_rows
from ...model.decoder import Probe
from ...model.weights.params import Params
from ...sched import Plan, Row
from . import sampler
from .sampler import NOT_FINITE, SampledTokens, SamplerState
from .speculation.drafter import Drafter, Models

# The rows of the array that each program takes from the host. Its `pack_` function names them.
PREFILL_FIELDS = 11
DECODE_FIELDS = 7
SAMPLE_FIELDS = 3
SCORE_FIELDS = 3


def sampled_rows(plan: Plan) -> list[Row]:
    """The rows that get tokens, in the order of the results."""
    return plan.decodes + [row for row in plan.chunks if row.new_tokens]


def offsets(plan: Plan) -> list[tuple[Row, int]]:
    """Each row, with where it begins in the batch."""
    listed = [(row, offset) for offset, row in enumerate(plan.decodes)]
    offset = len(plan.decodes)
    for row in plan.chunks:
        listed.append((row, offset))
        offset += row.count
    return listed


def pack_prefill(plan: Plan, size: int, block_size: int) -> np.ndarray:
    """The first six fields have an entry for each token, and the next four one for each block of a prompt."""
    fields = np.zeros((PREFILL_FIELDS, size), np.int32)
    tokens, nexts, positions, slots, pages, window_pages, starts, lengths, sources, copies, counts = fields
    slots[:] = NO_SLOT
    decodes = len(plan.decodes)  # their tokens and true positions are on the device
    positions[:decodes] = [row.start for row in plan.decodes]
    slots[:decodes] = [row.slot for row in plan.decodes]
    pages[:decodes] = [row.pages[0] for row in plan.decodes]
    window_pages[:decodes] = [_window_ends(row)[0] for row in plan.decodes]

    block = 0
    for row, offset in offsets(plan)[decodes:]:
        own = slice(offset, offset + row.count)
        tokens[own] = row.sequence.tokens[row.start : row.end]
        following = row.sequence.tokens[row.start + 1 : row.end + 1]
        nexts[offset : offset + len(following)] = following
        positions[own] = np.arange(row.start, row.end)
        slots[own] = row.slot
        if row.window_pages:
            window_pages[own] = np.repeat(row.window_pages, block_size)[: row.count]
        source = NO_SLOT if row.source is None else row.source
        snapshots = dict(row.snapshots)
        for page, done in zip(row.pages, range(0, row.count, block_size), strict=True):
            start = offset + done
            length = min(block_size, row.count - done)
            pages[start : start + length] = page
            starts[block] = start
            lengths[block] = length
            sources[block] = source
            copies[block] = snapshots.get(row.start + done + length, NO_SLOT)
            source = row.slot  # the next block goes on from this one
            block += 1
    counts[:2] = decodes, block
    return fields


def _window_ends(row: Row) -> tuple[int, int]:
    return (row.window_pages[0], row.window_pages[-1]) if row.window_pages else (0, 0)


def unpack_prefill(fields: jax.Array) -> tuple[Batch, jax.Array, jax.Array]:
    """The batch as the host knows it, the token that follows each of a prompt's, and each row's window page."""
    tokens, nexts, positions, slots, pages, window_pages, starts, lengths, sources, copies, counts = fields
    blocks = Blocks(counts[1], starts, lengths, sources, copies)
    return Batch(tokens, positions, slots, pages, counts[0], blocks), nexts, window_pages


def prefill(
    params: Params,
    draft: Any,
    cache: PagedCache,
    state: SamplerState,
    fields: jax.Array,
    probe: Probe | None,
    *,
    backend: Backend,
    drafter: Drafter | None,
    most_rows: int,
) -> tuple[PagedCache, jax.Array, list[jax.Array]]:
    """Returns the final states, padded to `most_rows` so that one `sample` and one `score` serve every bucket."""
    batch, nexts, window_pages = unpack_prefill(fields)
    cache = cache.with_pages(batch.slots, batch.positions, batch.pages)
    cache = cache.with_window_pages(batch.slots, batch.positions, window_pages)
    decoding = jnp.arange(len(nexts)) < batch.decodes
    positions = jnp.where(decoding, state.position[batch.slots], batch.positions)
    batch = batch.replace(
        tokens=jnp.where(decoding, state.last_token[batch.slots], batch.tokens),
        positions=positions,
        slots=state.live(batch.slots),
        pages=cache.pages_of(batch.slots, positions),
    )
    cache, hidden, recorded = decoder.step(params, cache, batch, backend, probe)
    if drafter:
        last = batch.slots != jnp.append(batch.slots[1:], NO_SLOT)
        cache = drafter.follow(Models(params, draft, backend), cache, batch, hidden, last, nexts)
    return cache, jnp.pad(hidden, ((0, most_rows - len(hidden)), (0, 0))), recorded


def pack_sample(plan: Plan, size: int) -> np.ndarray:
    """Each row's slot, its new token's position, and the place in the batch of the state that predicts it.

    A decoding row gets the position 0, and goes on from the device's own.
    """
    rows = [
        (row.slot, 0 if offset < len(plan.decodes) else row.end, offset + row.count - 1)
        for row, offset in offsets(plan)
        if row.new_tokens
    ]
    return _columns(rows, SAMPLE_FIELDS, size)


def _in_groups(
    n: int, fields: jax.Array, state: Any, run: Callable[..., tuple[Any, SampledTokens]], backend: Backend, top: int
) -> tuple[Any, SampledTokens]:
    """Calls `run(state, indices, *fields)` on n columns at a time, as far as the first field is in use.

    So one program serves any number of rows, and holds the logits of only n.
    """
    size = fields.shape[1]
    n = min(n, size)
    padded = jnp.pad(fields, ((0, 0), (0, -size % n)), constant_values=NO_SLOT)

    def group(i: jax.Array, carry: tuple[Any, SampledTokens]) -> tuple[Any, SampledTokens]:
        state, results = carry
        indices = i * n + jnp.arange(n)
        columns = lax.dynamic_slice_in_dim(padded, i * n, n, axis=1)
        state, sampled = run(state, indices, *columns)
        return state, jax.tree.map(lambda all_rows, new: write(all_rows, (0, indices), new), results, sampled)

    used = (fields[0] != NO_SLOT).sum()
    start = state, SampledTokens.empty(1, size, top=top)
    return backend.repeat(group, lambda i, _: i * n < used, start, most=padded.shape[1] // n)


def sample(
    params: Params, state: SamplerState, hidden: jax.Array, fields: jax.Array, banned: jax.Array, *, backend: Backend
) -> tuple[SamplerState, SampledTokens]:
    """Samples after a prefill."""

    def run(state: SamplerState, indices: jax.Array, slots: jax.Array, positions: jax.Array, rows: jax.Array) -> Any:
        logits = decoder.logits(params, hidden[rows], backend, live_rows(slots))
        positions = jnp.where(positions == 0, state.position[slots] + 1, positions)
        return sampler.sample(state, logits, slots, positions, read(banned, indices, jnp.uint8), backend)

    return _in_groups(backend.head_rows.sampled, fields, state, run, backend, state.most_logprobs)


class Scored(NamedTuple):
    """A prompt's token whose logprob is wanted."""

    row: int  # of the batch: that of the token before it
    token: int
    temperature: float


def pack_score(scored: list[Scored], size: int) -> np.ndarray:
    fields = _columns(((row, token, 0) for row, token, _ in scored), SCORE_FIELDS, size)
    fields[2, : len(scored)] = np.array([each.temperature for each in scored], np.float32).view(np.int32)
    return fields


def score(params: Params, hidden: jax.Array, fields: jax.Array, *, backend: Backend, top: int) -> SampledTokens:
    def run(_: None, indices: jax.Array, rows: jax.Array, tokens: jax.Array, temperatures: jax.Array) -> Any:
        logits = decoder.logits(params, hidden[rows], backend, live_rows(rows))
        scaled = logits / lax.bitcast_convert_type(temperatures, jnp.float32)[:, None]
        found = sampler.logprobs(scaled, tokens, backend, top)
        return None, found.replace(token=jnp.where(backend.all_finite(logits), tokens, NOT_FINITE))

    return _in_groups(backend.head_rows.scored, fields, None, run, backend, top)[1]


def pack_decode(rows: list[Row], size: int) -> np.ndarray:
    """A call has at most a block of steps, so a row writes to one page or two."""
    columns = [(row.slot, row.start, row.count, row.pages[0], row.pages[-1], *_window_ends(row)) for row in rows]
    return _columns(columns, DECODE_FIELDS, size)


def begin_decode(cache: PagedCache, state: SamplerState, fields: jax.Array) -> tuple[PagedCache, jax.Array]:
    """Notes the pages that the host has planned for. Returns the rows' true positions, which may be earlier."""
    slots, starts, counts = fields[:3]
    pages, window_pages = jnp.split(fields[3:DECODE_FIELDS], 2)
    ends = jnp.stack([starts, starts + counts - 1])
    cache = cache.with_pages(slots, ends, pages)
    return cache.with_window_pages(slots, ends, window_pages), state.position[slots]


def decode(
    params: Params,
    draft: Any,
    cache: PagedCache,
    state: SamplerState,
    fields: jax.Array,
    banned: jax.Array,
    probe: Probe | None,
    *,
    backend: Backend,
    drafter: Drafter | None,
    most_steps: int,
) -> tuple[PagedCache, SamplerState, tuple[SampledTokens, list[jax.Array]]]:
    """Runs each row for its number of steps, or until it stops. The results lead with [most_steps, rows]."""
    slots, _, steps = fields[:3]
    cache, starts = begin_decode(cache, state, fields)
    Carry = tuple[PagedCache, SamplerState, Any]

    def live(step: jax.Array, state: SamplerState) -> jax.Array:
        return jnp.where(step < steps, state.live(slots), NO_SLOT)

    def any_live(step: jax.Array, carry: Carry) -> jax.Array:
        return (live(step, carry[1]) != NO_SLOT).any()

    def advance(step: jax.Array, carry: Carry) -> Carry:
        cache, state, results = carry
        positions = starts + step
        running = live(step, state)
        batch = Batch(
            tokens=state.last_token[slots],
            positions=positions,
            slots=running,
            pages=cache.pages_of(slots, positions),
            decodes=(slots != NO_SLOT).sum(dtype=jnp.int32),
        )
        cache, hidden, recorded = decoder.step(params, cache, batch, backend, probe)
        if drafter:
            cache = drafter.follow(
                Models(params, draft, backend), cache, batch, hidden, running != NO_SLOT, batch.tokens
            )
        logits = decoder.logits(params, hidden, backend, live_rows(running))
        state, sampled = sampler.sample(state, logits, running, positions + 1, banned, backend)
        results = jax.tree.map(lambda old, new: old.at[step].set(new), results, (sampled, recorded))
        return cache, state, results

    shape = most_steps, len(slots)
    probed_layers = probe.layers if probe else ()
    records = [jnp.zeros((*shape, params.config.hidden_size), jnp.float32) for _ in probed_layers]
    start = (cache, state, (SampledTokens.empty(*shape, top=state.most_logprobs), records))
    return backend.repeat(advance, any_live, start, most_steps)


def slot_tables(cache: PagedCache) -> tuple[Any, Any, Any]:
    """The cache's arrays that `admit` writes a row of. An engine may lack the last two."""
    return cache.page_table, cache.window_table, cache.adapters.places if cache.adapters else None


def with_slot_tables(cache: PagedCache, tables: tuple[Any, Any, Any]) -> PagedCache:
    page_table, window_table, places = tables
    adapters = cache.adapters.replace(places=places) if cache.adapters else None
    return cache.replace(page_table=page_table, window_table=window_table, adapters=adapters)


def admit(tables: Any, state: SamplerState, slot: jax.Array, rows: Any, *inputs: jax.Array) -> tuple[Any, SamplerState]:
    """`rows` are the slot's own in `slot_tables`: the pages that it shares, and its adapter's place."""
    tables = jax.tree.map(lambda table, row: table.at[slot].set(row), tables, rows)
    return tables, sampler.admit(state, slot, *inputs)


def _columns(rows: Iterable[tuple[int, ...]], fields: int, size: int) -> np.ndarray:
    """[fields, size]. The first field is NO_SLOT in the columns that are not in use."""
    given = np.array(list(rows)).T
    packed = np.zeros((fields, size), np.int32)
    packed[0] = NO_SLOT
    packed[:, : given.shape[1]] = given
    return packed
