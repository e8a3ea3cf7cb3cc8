"""DeltaNet between the projections: the convolution, the gates, the rule and the gated norm, a token at a time.

Prompts and decoding rows run the same recurrence on the state where it lies in the pool. The pool has the shape that
`cache.py` gives it, but a head's state is transposed, as [key, value], so that a vector is 16 of its outputs.

A token that gets a record works on a copy of the state. Replaying a record repeats the very operations that updated
that copy, so no bit depends on when the state is written.
"""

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
from .runs import Run, runs_of
from .values import F32, LANES, Index, Value, maximum, where


def mix(
    p: DeltaNet, pool: RecurrentState, projected: jax.Array, gates: jax.Array, context: Context, cpu: Cpu
) -> tuple[RecurrentState, jax.Array]:
    """projected: float32 [rows, q, k, v and z]. gates: float32 [rows, b and a]."""
    d = context.config.deltanet
    assert d is not None and context.batch is not None
    inputs = projected, gates, p.conv, p.a_log, p.dt_bias, p.norm, *runs_of(context.batch)
    outputs = [ffi.floats(context.rows, d.value_width)]
    constants = {"d": d, "eps": context.config.norm_eps}
    pools = jax.tree.leaves(pool)
    if context.replay is None:
        state, conv_state, out = ffi.call(deltanet, cpu, [None] * 5 + [*inputs], outputs, pools, **constants)
        return RecurrentState(state, conv_state), out
    replay = context.replay.pending, context.replay.first
    state, conv_state, *records, out = ffi.call(deltanet, cpu, [*replay, *inputs], outputs, pools, **constants)
    return RecurrentState(state, conv_state, Records(*records)), out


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
    *,
    d: DeltaNetConfig,
    eps: float,
) -> None:
    group = d.value_heads // d.key_heads
    past = d.conv_taps - 1
    key_width = d.key_heads * d.key_dim
    state_size = group * d.key_dim * d.value_dim  # of one key head
    states = states.view(None, d.key_heads, group, d.key_dim, d.value_dim)
    conv_states = conv_states.view(None, conv_states.shape[1], d.conv_width)
    has_records = keys is not None
    copies = k.scratch(group, d.key_dim, d.value_dim)  # of a key head's states, after the tokens that have records
    taps = taps.view(None)
    decodes = counts[0]
    run_count = counts[1]

    def channels_of(key_head: Value) -> list[tuple[Index, int]]:
        """Where its q, its k and its values begin among the convolution's channels, and their sizes."""
        values = group * d.value_dim
        own = key_head * d.key_dim
        return [(own, d.key_dim), (key_width + own, d.key_dim), (2 * key_width + key_head * values, values)]

    def carry(source: Value, target: Value, key_head: Value) -> None:
        """Copies a key head's share of one slot to another. NO_SLOT gives zeros, and takes nothing."""
        regions: list[tuple[Buffer, Index, Index, int]] = [
            (states.view(None, d.key_heads, state_size), key_head, 0, state_size)
        ]
        regions += [(conv_states, j, start, size) for j in range(past) for start, size in channels_of(key_head)]
        with k.when(~source.equals(target) & ~target.equals(NO_SLOT)):
            for pool, index, start, size in regions:
                for lanes in k.vectors(size):
                    found = pool[maximum(source, 0), index, lanes + start]
                    pool[target, index, lanes + start] = where(source.equals(NO_SLOT), 0, found)

    def convolved(row: Value, slot: Value, start: Index, size: int, window: Index, next_window: Index) -> Buffer:
        """Also moves the convolution's state on. The inputs before this token and the next lie at the windows."""
        result = k.scratch(size)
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
            result[lanes] = maths.silu(k, total)
        return result

    def state_after(record: Index, slot: Value, key_head: Value, member: Value) -> Buffer:
        """Where the state lies after the token with that record."""
        own = states.at(slot, key_head, member)
        return either(k.value(record) <= FOLD, own, copies.at(member)) if has_records else own

    def replay(slot: Value, key_head: Value, pending: Value, first: Value) -> None:
        for member in k.range(group):
            head = key_head * group + member
            source = states.at(slot, key_head, member)
            target = state_after(first, slot, key_head, member)
            for strip in k.strips(d.value_dim, max(k.isa.accumulators // 3, 1)):
                for i in k.range(d.key_dim):
                    vectors = [k.variable(source[i, lanes]) for lanes in strip]
                    for record in k.range(pending):
                        at = slot, record, head
                        for lanes, vector in zip(strip, vectors, strict=True):
                            vector.set(_updated(k, vector, decays[at], keys[*at, i], updates[*at, lanes]))
                    for lanes, vector in zip(strip, vectors, strict=True):
                        target[i, lanes] = vector

    def one_token(row: Value, slot: Value, key_head: Value, window: Index, record: Index) -> None:
        windows = window, record + 1
        query, key, values = (convolved(row, slot, *channels, *windows) for channels in channels_of(key_head))
        _to_length(k, query, d.key_dim, d.key_dim**-0.5)
        _to_length(k, key, d.key_dim, 1.0)
        for member in k.range(group):
            head = key_head * group + member
            beta = maths.sigmoid(k, gates[row, head].broadcast())
            rate = k.call("expf", F32, a_log[head]) * _softplus(k, gates[row, d.value_heads + head] + dt_bias[head])
            decay = k.call("expf", F32, -rate)
            token = _Token(query, key, values.view(group, d.value_dim).at(member), decay, beta)
            result = out.at(row, head * d.value_dim).view(d.value_dim)
            before, after = (state_after(each, slot, key_head, member) for each in (record - 1, record))
            update = _delta_rule(k, d, before, after, token, result)
            if has_records:
                with k.when(k.value(record) > FOLD):
                    maths.copy(k, key, keys.at(slot, record, head), d.key_dim)
                    maths.copy(k, update, updates.at(slot, record, head), d.value_dim)
                    decays[slot, record, head] = decay
            maths.rms_norm(k, result, norm, result, d.value_dim, eps, 0.0)
            for lanes in k.vectors(d.value_dim):
                result[lanes] *= maths.silu(k, projected[row, lanes + d.conv_width + head * d.value_dim])

    def with_records(run: Run, index: Value, key_head: Value) -> None:
        """A prompt's tokens get none."""
        decoding = index < decodes
        entry = where(decoding, index, 0)
        pending = where(decoding, pendings[entry], 0)
        first = where(decoding, firsts[entry], FOLD)
        with k.when(pending > 0):
            replay(run.slot, key_head, pending, first)
        for step in k.range(run.length):
            record = where(decoding, first + step, FOLD)
            one_token(run.start + step, run.slot, key_head, where(step > 0, maximum(record, 0), pending), record)

    for row in k.parallel(out.shape[0], grain=32):  # padding belongs to no run
        maths.fill(k, out.at(row), d.value_width, 0)

    # A turn is one key head, of one decoding row or of all prompts. A block may start from an earlier one's snapshot.
    sequences = decodes + where(run_count > decodes, k.value(1), 0)
    for turn in k.parallel(d.key_heads * sequences):
        key_head = turn // sequences
        first = turn % sequences
        for index in k.range(first, where(first < decodes, first + 1, run_count)):
            run = Run.read(runs, index)
            with k.when(run.length > 0):
                carry(run.source, run.slot, key_head)
                if has_records:
                    with_records(run, index, key_head)
                else:
                    for row in k.range(run.start, run.start + run.length):
                        one_token(row, run.slot, key_head, 0, FOLD)
                carry(run.slot, run.copy, key_head)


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
