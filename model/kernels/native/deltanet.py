"""DeltaNet between the projections: the convolution, the gates, the rule and the gated norm, a token at a time.

Prompts and decoding rows run the same recurrence on the state where it lies in the pool. The pool has the shape that
`cache.py` gives it, but a head's state is transposed, as [key, value], so that a vector is 16 of its outputs.

A token that gets a record works on a copy of the state. Replaying a record repeats the very operations that updated
that copy, so no bit depends on when the state is written.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from ...backend import Context
from ...cache import FOLD, NO_SLOT, Records, RecurrentState
from ...config import DeltaNetConfig
from ...weights.params import DeltaNet
from . import ffi, maths
from .buffers import Buffer, Lanes, either
from .code import Kernel
from .ffi import Cpu
from .runs import Run, find_chains, runs_of
from .values import F32, LANES, Index, Value, maximum, where

_NEVER = -(2**30)  # as a run's first record: none of its tokens gets one


def mix(
    p: DeltaNet, pool: RecurrentState, projected: jax.Array, gates: jax.Array, context: Context, cpu: Cpu
) -> tuple[RecurrentState, jax.Array]:
    """projected: float32 [rows, q, k, v and z]. gates: float32 [rows, b and a]."""
    d = context.config.deltanet
    assert d is not None and context.batch is not None
    runs, counts = runs_of(context.batch)
    inputs = projected, gates, p.conv, p.a_log, p.dt_bias, p.norm, runs, counts
    chains = ffi.ints(len(runs) + 2)
    outputs = ffi.floats(context.rows, d.value_width), ffi.floats(context.rows, d.conv_width), chains
    constants = {"d": d, "eps": context.config.norm_eps}
    pools = jax.tree.leaves(pool)
    if context.replay is None:
        state, conv_state, out, _, _ = ffi.call(deltanet, cpu, [None] * 5 + [*inputs], outputs, pools, **constants)
        return RecurrentState(state, conv_state), out
    replay = context.replay.pending, context.replay.first
    state, conv_state, *records, out, _, _ = ffi.call(deltanet, cpu, [*replay, *inputs], outputs, pools, **constants)
    return RecurrentState(state, conv_state, Records(*records)), out


class _Region(NamedTuple):
    """A part of each slot: `pool[slot, row, start : start + size]`."""

    pool: Buffer
    row: Index
    start: Index
    size: int


class _Token(NamedTuple):
    """In one value head."""

    query: Buffer
    key: Buffer
    value: Buffer
    decay: Value
    beta: Value


def deltanet(
    k: Kernel,
    states: Buffer,
    conv_states: Buffer,
    # As in `Records` and `Replay`. All five are None for a state with no records.
    keys: Buffer,
    updates: Buffer,
    decays: Buffer,
    pendings: Buffer,
    firsts: Buffer,
    projected: Buffer,
    gates: Buffer,
    taps: Buffer,
    a_log: Buffer,
    dt_bias: Buffer,
    norm: Buffer,
    runs: Buffer,
    counts: Buffer,
    out: Buffer,
    convolved: Buffer,
    chains: Buffer,
    *,
    d: DeltaNetConfig,
    eps: float,
) -> None:
    group = d.value_heads // d.key_heads
    past = d.conv_taps - 1
    key_width = d.key_heads * d.key_dim
    state_size = d.key_dim * d.value_dim
    states = states.view(None, d.value_heads, d.key_dim, d.value_dim)
    conv_states = conv_states.view(None, conv_states.shape[1], d.conv_width)
    convolved = convolved.view(None, d.conv_width)
    has_records = keys is not None
    copy = k.scratch(d.key_dim, d.value_dim)  # of a head's state, after the tokens that have records
    taps = taps.view(None)
    decodes = counts[0]

    def channels_of(key_head: Value) -> list[tuple[Index, int]]:
        """Where its q, its k and its values begin among the convolution's channels, and their sizes."""
        values = group * d.value_dim
        own = key_head * d.key_dim
        return [(own, d.key_dim), (key_width + own, d.key_dim), (2 * key_width + key_head * values, values)]

    def carry(source: Value, target: Value, regions: list[_Region]) -> None:
        """Copies parts of one slot to another. NO_SLOT gives zeros, and takes nothing."""
        with k.when(~source.equals(target) & ~target.equals(NO_SLOT)):
            for pool, index, start, size in regions:
                for lanes in k.vectors(size):
                    found = pool[maximum(source, 0), index, lanes + start]
                    pool[target, index, lanes + start] = where(source.equals(NO_SLOT), 0, found)

    def runs_in(chain: Value, regions: list[_Region]) -> Iterator[tuple[Run, Value, Value]]:
        """Loops over them, with their pending records and their first. Those regions of their slots are carried."""
        for index in k.range(chains[1 + chain], chains[2 + chain]):
            run = Run.read(runs, index)
            pending = k.value(0)
            first = k.value(FOLD)
            if has_records:  # a prompt's tokens get none
                entry = where(index < decodes, index, 0)
                pending = where(index < decodes, pendings[entry], 0)
                first = where(index < decodes, firsts[entry], _NEVER)
            with k.when(run.length > 0):
                carry(run.source, run.slot, regions)
                yield run, pending, first
                carry(run.slot, run.copy, regions)

    def record_of(first: Value, step: Value) -> Value:
        return maximum(first + step, FOLD) if has_records else k.value(FOLD)

    def convolve(row: Value, slot: Value, start: Index, size: int, window: Index, next_window: Index) -> None:
        """Also moves the convolution's state on. The inputs before this token and the next lie at the windows."""
        newest = k.scratch(LANES, dtype=conv_states.dtype)  # it is used as the pool will hold it
        for lanes in k.vectors(size):
            channels = lanes + start
            newest[Lanes(0)] = projected[row, channels]
            seen = [*(conv_states[slot, window + j, channels] for j in range(past)), newest[Lanes(0)]]
            total = k.zeros()
            for j, each in enumerate(seen):
                total = k.fma(each, taps[channels.strided(d.conv_taps, j)], total)
            for j in range(past):
                conv_states[slot, next_window + j, channels] = seen[j + 1]
            convolved[row, channels] = maths.silu(k, total)

    def state_after(record: Value, slot: Value, head: Value) -> Buffer:
        """Where the state lies after the token with that record."""
        return either(record <= FOLD, states.at(slot, head), copy) if has_records else states.at(slot, head)

    def replay(slot: Value, head: Value, pending: Value, first: Value) -> None:
        source = states.at(slot, head)
        target = state_after(first, slot, head)
        for strip in k.strips(d.value_dim, max(k.isa.accumulators // 3, 1)):
            for i in k.range(d.key_dim):
                vectors = [k.variable(source[i, lanes]) for lanes in strip]
                for record in k.range(pending):
                    at = slot, record, head
                    for lanes, vector in zip(strip, vectors, strict=True):
                        vector.set(_updated(k, vector, decays[at], keys[*at, i], updates[*at, lanes]))
                for lanes, vector in zip(strip, vectors, strict=True):
                    target[i, lanes] = vector

    def one_token(row: Value, slot: Value, head: Value, record: Value) -> None:
        query, key = (convolved.at(row, start).view(d.key_dim) for start, _ in channels_of(head // group)[:2])
        value = convolved.at(row, 2 * key_width + head * d.value_dim).view(d.value_dim)
        beta = maths.sigmoid(k, gates[row, head].broadcast())
        rate = k.call("expf", F32, a_log[head]) * _softplus(k, gates[row, d.value_heads + head] + dt_bias[head])
        decay = k.call("expf", F32, -rate)
        result = out.at(row, head * d.value_dim).view(d.value_dim)
        before, after = (state_after(each, slot, head) for each in (record - 1, record))
        update = _delta_rule(k, d, before, after, _Token(query, key, value, decay, beta), result)
        if has_records:
            with k.when(record > FOLD):
                maths.copy(k, key, keys.at(slot, record, head), d.key_dim)
                maths.copy(k, update, updates.at(slot, record, head), d.value_dim)
                decays[slot, record, head] = decay
        maths.rms_norm(k, result, norm, result, d.value_dim, eps, 0.0)
        for lanes in k.vectors(d.value_dim):
            result[lanes] *= maths.silu(k, projected[row, lanes + d.conv_width + head * d.value_dim])

    for row in k.parallel(out.shape[0], grain=32):  # padding belongs to no run
        maths.fill(k, out.at(row), d.value_width, 0)

    for _ in k.parallel(1):
        find_chains(k, runs, counts, chains)

    for turn in k.parallel(d.key_heads * chains[0]):
        channels = channels_of(turn // chains[0])
        inputs = [_Region(conv_states, j, start, size) for j in range(past) for start, size in channels]
        for run, pending, first in runs_in(turn % chains[0], inputs):
            for step in k.range(run.length):
                row = run.start + step
                record = record_of(first, step)
                for start, size in channels:
                    convolve(row, run.slot, start, size, where(step > 0, maximum(record, 0), pending), record + 1)
                for (start, _), length in zip(channels, (d.key_dim**-0.5, 1.0), strict=False):
                    _to_length(k, convolved.at(row, start).view(d.key_dim), d.key_dim, length)

    for turn in k.parallel(d.value_heads * chains[0]):
        head = turn // chains[0]
        own_state = _Region(states.view(None, d.value_heads, state_size), head, 0, state_size)
        for run, pending, first in runs_in(turn % chains[0], [own_state]):
            if has_records:
                with k.when(pending > 0):
                    replay(run.slot, head, pending, first)
            for step in k.range(run.length):
                one_token(run.start + step, run.slot, head, record_of(first, step))
        k.moves(2 * 4 * state_size)


def _delta_rule(k: Kernel, d: DeltaNetConfig, before: Buffer, after: Buffer, token: _Token, out: Buffer) -> Buffer:
    """The states are [key, value]. One pass finds the update, which is returned, and another applies it and answers."""
    query, key, value, decay, beta = token
    update = k.scratch(d.value_dim)
    for strip in k.strips(d.value_dim, max(k.isa.accumulators // 3, 1)):
        recalled = k.sums(1, len(strip))
        for i in k.range(d.key_dim):
            k.add_outer(recalled, [key[i]], [before[i, lanes] for lanes in strip])
        corrections = [(value[lanes] - each * decay) * beta for lanes, each in zip(strip, recalled[0], strict=True)]
        answers = k.sums(1, len(strip))
        for i in k.range(d.key_dim):
            pairs = zip(strip, corrections, strict=True)
            updated = [_updated(k, before[i, lanes], decay, key[i], correction) for lanes, correction in pairs]
            k.add_outer(answers, [query[i]], updated)
            for lanes, vector in zip(strip, updated, strict=True):
                after[i, lanes] = vector
        for lanes, answer, correction in zip(strip, answers[0], corrections, strict=True):
            out[lanes] = answer
            update[lanes] = correction
    return update


def _updated(k: Kernel, state: Value, decay: Value, key: Value, update: Value) -> Value:
    return k.fma(key, update, state * decay)


def _to_length(k: Kernel, x: Buffer, size: int, length: float) -> None:
    scale = maths.inverse_root(k, maths.sum_of_squares(k, x, size) + 1e-6) * length
    for lanes in k.vectors(size):
        x[lanes] *= scale


def _softplus(k: Kernel, x: Value) -> Value:
    magnitude = where(x < 0, -x, x)
    return maximum(x, 0) + k.call("log1pf", F32, k.call("expf", F32, -magnitude))
