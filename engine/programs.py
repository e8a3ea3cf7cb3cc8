"""The jitted programs that the runner calls, and the layout of their inputs.

The host's part of each call is one int32 array, since every array that goes to the device costs the host time.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..model import decoder
from ..model.cache import NO_SLOT, Batch, Blocks, Cache, read, write
from ..model.kernels import Kernels
from ..model.params import Params
from ..sched import Plan, Row
from . import sampler
from .sampler import SamplerState, Samples

PREFILL_FIELDS, DECODE_FIELDS, SAMPLE_FIELDS = 9, 5, 2


def sampled_rows(plan: Plan) -> list[Row]:
    """The rows that get tokens, in the order of the results."""
    return plan.decodes + [row for row in plan.chunks if row.samples]


def pack_prefill(plan: Plan, size: int, block_size: int) -> np.ndarray:
    fields = np.zeros((PREFILL_FIELDS, size), np.int32)
    tokens, positions, slots, pages, starts, lengths, sources, sampled, counts = fields
    slots[:] = NO_SLOT
    at = len(plan.decodes)
    if at:
        positions[:at], slots[:at], pages[:at] = np.array([(r.start, r.slot, r.pages[0]) for r in plan.decodes]).T
    last_rows, blocks = list(range(at)), 0
    for row in plan.chunks:
        tokens[at : at + row.count] = row.sequence.tokens[row.start : row.start + row.count]
        positions[at : at + row.count] = np.arange(row.start, row.start + row.count)
        for page, offset in zip(row.pages, range(0, row.count, block_size), strict=True):
            length = min(block_size, row.count - offset)
            slots[at : at + length], pages[at : at + length] = row.slot, page
            starts[blocks], lengths[blocks], sources[blocks] = at, length, row.slot if row.start + offset else NO_SLOT
            at, blocks = at + length, blocks + 1
        last_rows += [at - 1] * row.samples
    sampled[: len(last_rows)] = last_rows
    counts[:2] = len(plan.decodes), blocks
    return fields


@functools.partial(jax.jit, static_argnames="kernels", donate_argnames="cache")
def prefill(
    params: Params, cache: Cache, state: SamplerState, fields: jax.Array, *, kernels: Kernels
) -> tuple[Cache, jax.Array]:
    """Returns the final states [slots, hidden] of the rows that need a token. `sample` turns them into tokens."""
    tokens, positions, slots, pages, starts, lengths, sources, sampled, counts = fields
    decoding = jnp.arange(len(tokens)) < counts[0]
    batch = Batch(
        tokens=jnp.where(decoding, state.last_token[slots], tokens),
        positions=positions,
        slots=state.live(slots),
        pages=pages,
        decodes=counts[0],
        blocks=Blocks(counts[1], starts, lengths, sources),
    )
    cache, hidden = decoder.prefill(params, cache, batch, kernels)
    return cache, hidden[read(sampled, jnp.arange(len(state.stopped)), jnp.int32)]


def pack_sample(rows: list[Row], size: int) -> np.ndarray:
    return _columns(((row.slot, row.start + row.count) for row in rows), SAMPLE_FIELDS, size)


def rows_sampled_at_once(kernels: Kernels) -> int:
    return 64 if kernels.gpu else 4


@functools.partial(jax.jit, static_argnames="kernels", donate_argnames="state")
def sample(
    params: Params, state: SamplerState, hidden: jax.Array, fields: jax.Array, banned: jax.Array, *, kernels: Kernels
) -> tuple[SamplerState, Samples]:
    """Samples after a prefill, a group of rows at a time, so that one program serves any number of rows."""
    slots, positions = fields
    n = min(rows_sampled_at_once(kernels), len(slots))

    def group(i: jax.Array, carry: tuple[SamplerState, Samples]) -> tuple[SamplerState, Samples]:
        state, results = carry
        rows = i * n + jnp.arange(n)
        logits = decoder.logits(params, read(hidden, rows, hidden.dtype), kernels)
        slot = jnp.where(rows < len(slots), read(slots, rows, jnp.int32), NO_SLOT)
        state, samples = sampler.sample(
            state, logits, slot, read(positions, rows, jnp.int32), read(banned, rows, jnp.uint8)
        )
        return state, jax.tree.map(lambda all_rows, new: write(all_rows, (0, rows), new), results, samples)

    return lax.fori_loop(0, -(-(slots != NO_SLOT).sum() // n), group, (state, Samples.empty(1, len(slots))))


def pack_decode(rows: list[Row], size: int) -> np.ndarray:
    return _columns(((r.slot, r.start, r.count, r.pages[0], r.pages[-1]) for r in rows), DECODE_FIELDS, size)


@functools.partial(jax.jit, static_argnames=("kernels", "most_steps"), donate_argnames=("cache", "state"))
def decode(
    params: Params,
    cache: Cache,
    state: SamplerState,
    fields: jax.Array,
    banned: jax.Array,
    *,
    kernels: Kernels,
    most_steps: int,
) -> tuple[Cache, SamplerState, Samples]:
    """Runs each row for its number of steps, or until it stops. The samples are [most_steps, rows]."""
    slots, starts, steps, first_pages, last_pages = fields
    Carry = tuple[jax.Array, Cache, SamplerState, Samples]

    def live(step: jax.Array, state: SamplerState) -> jax.Array:
        return jnp.where(step < steps, state.live(slots), NO_SLOT)

    def advance(carry: Carry) -> Carry:
        step, cache, state, results = carry
        positions, running = starts + step, live(step, state)
        pages = jnp.where(positions // cache.block_size == starts // cache.block_size, first_pages, last_pages)
        batch = Batch(state.last_token[slots], positions, running, pages, (slots != NO_SLOT).sum(dtype=jnp.int32))
        cache, hidden = decoder.decode(params, cache, batch, kernels)
        state, samples = sampler.sample(state, decoder.logits(params, hidden, kernels), running, positions + 1, banned)
        return step + 1, cache, state, jax.tree.map(lambda old, new: old.at[step].set(new), results, samples)

    start = (jnp.int32(0), cache, state, Samples.empty(most_steps, len(slots)))
    return lax.while_loop(lambda carry: (live(carry[0], carry[2]) != NO_SLOT).any(), advance, start)[1:]


admit = jax.jit(sampler.admit, donate_argnames="state")


def _columns(rows: Iterator[tuple[int, ...]], fields: int, size: int) -> np.ndarray:
    """[fields, size], the first field being the slot."""
    packed, given = np.zeros((fields, size), np.int32), np.array(list(rows)).T
    packed[0] = NO_SLOT
    packed[:, : given.shape[1]] = given
    return packed
