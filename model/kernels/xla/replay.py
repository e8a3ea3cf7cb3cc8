"""DeltaNet's decode step on a state with records: it applies those that are pending, and then runs each new token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...cache import FOLD, NO_SLOT, Records, RecurrentState, Replay, Runs, live_rows, read, write


class RunTokens(NamedTuple):
    """Each leads with [runs, width, heads], and is float32."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    decay: jax.Array
    beta: jax.Array


def convolve(
    conv_states: jax.Array, runs: Runs, replay: Replay, qkv: jax.Array, taps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """qkv: [runs, width, channels]. Returns the pool of convolution states, and float32 of qkv's shape."""
    past = len(taps) - 1
    slots = runs.slots[:, None]
    window = read(conv_states, (slots, replay.pending[:, None] + jnp.arange(past)), qkv.dtype)
    seen = jnp.concatenate([window, qkv], axis=1)
    order = jnp.arange(past + runs.width)
    entries = jnp.where(order < past + runs.lengths[:, None], replay.first[:, None] + order, -1)
    convolved = (jnp.stack([seen[:, j : j + runs.width] for j in range(len(taps))], axis=2) * taps).sum(axis=2)
    return write(conv_states, (slots, entries), seen), convolved


def groups(slots: jax.Array, n: int, gpu: bool) -> jax.Array | int:
    """The groups of n rows to go through. A GPU takes all, as a count that data decides makes it wait for the host."""
    rows = len(slots) if gpu else live_rows(slots)
    return -(-rows // n)


def recur(
    pool: RecurrentState, runs: Runs, replay: Replay, tokens: RunTokens, n: int, gpu: bool
) -> tuple[RecurrentState, jax.Array]:
    """n runs at a time. Returns the pool and [runs, width, heads, value]."""
    assert pool.records is not None
    n = min(n, len(runs.slots))
    held = jax.tree.map(lambda array: read(array, runs.slots, jnp.float32), pool.records)

    def slots_of(i: jax.Array | int) -> jax.Array:
        own = i * n + jnp.arange(n)
        return jnp.where(own < len(runs.slots), read(runs.slots, own, jnp.int32), NO_SLOT)

    def group(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        states, state, updates, out = carry
        own = i * n + jnp.arange(n)
        slots = slots_of(i)
        records, plan, new = jax.tree.map(lambda array: read(array, own, array.dtype), (held, replay, tokens))
        new = jax.tree.map(lambda array: array.swapaxes(0, 1), new)
        state = _replayed(state, records, plan.pending, gpu)
        state, first = _one_token(state, jax.tree.map(lambda a: a[0], new))
        states = write(states, jnp.where(plan.first == FOLD, slots, NO_SLOT), state)
        _, rest = lax.scan(_one_token, state, jax.tree.map(lambda array: array[1:], new))
        update, answer = (jnp.concatenate([a[None], b]).swapaxes(0, 1) for a, b in zip(first, rest, strict=True))
        own = jnp.where(slots == NO_SLOT, -1, own)
        return states, read(states, slots_of(i + 1), jnp.float32), write(updates, own, update), write(out, own, answer)

    zeros = jnp.zeros_like(tokens.v)
    start = pool.state, read(pool.state, slots_of(0), jnp.float32), zeros, zeros
    states, _, updates, out = lax.fori_loop(0, groups(runs.slots, n, gpu), group, start)

    # Adding a zero that depends on the loop puts the records' write after their read. JAX 0.10 would else copy them.
    order = jnp.arange(runs.width) + (jnp.isnan(updates[0, 0, 0, 0]) & jnp.isinf(updates[0, 0, 0, 0]))
    places = runs.slots[:, None], jnp.where(order < runs.lengths[:, None], replay.first[:, None] + order, -1)
    made = Records(tokens.k, updates, tokens.decay)
    records = jax.tree.map(lambda array, new: write(array, places, new), pool.records, made)
    return pool.replace(state=states, records=records), out


def _replayed(state: jax.Array, records: Records, pending: jax.Array, gpu: bool) -> jax.Array:
    """The records beyond those that are pending may hold anything."""

    def apply(i: jax.Array, state: jax.Array) -> jax.Array:
        change = records.updates[:, i, :, :, None] * records.keys[:, i, :, None]
        after = state * records.decays[:, i, :, None, None] + change
        return jnp.where(i < pending[:, None, None, None], after, state)

    if gpu:
        return lax.fori_loop(0, records.decays.shape[1], apply, state, unroll=True)
    return lax.fori_loop(0, pending.max(), apply, state)


def _one_token(state: jax.Array, token: RunTokens) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """state: [runs, heads, value, key]. Returns it, with the token's update and its output."""
    state *= token.decay[..., None, None]
    update = (token.v - (state * token.k[:, :, None]).sum(-1)) * token.beta[..., None]
    state += update[..., None] * token.k[:, :, None]
    return state, (update, (state * token.q[:, :, None]).sum(-1))
