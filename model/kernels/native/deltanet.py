"""DeltaNet between the projections: the convolution, the gates, the rule and the gated norm, a token at a time.

Prompts and decoding rows run the same recurrence on the state where it lies in the pool. The pool has the shape that
`cache.py` gives it, but a head's state is transposed, as [key, value], so that a vector is 16 of its outputs.
"""

import jax

from ...cache import NO_SLOT, RecurrentState
from ...config import DeltaNetConfig
from ...context import Context
from ...weights.params import DeltaNet
from . import ffi, maths
from .buffers import Buffer, Lanes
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
    pools = [pool.state, pool.window]
    state, window, out = ffi.call(deltanet, cpu, inputs, outputs, pools, d=d, eps=context.config.norm_eps)
    return RecurrentState(state, window), out


def deltanet(
    k: Kernel,
    states: Buffer,
    windows: Buffer,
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
    windows = windows.view(None, past, d.conv_width)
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
        parts: list[tuple[Buffer, Index, Index, int]] = [
            (states.view(None, d.key_heads, state_size), key_head, 0, state_size)
        ]
        parts += [(windows, j, start, size) for j in range(past) for start, size in channels_of(key_head)]
        with k.when(~source.equals(target) & ~target.equals(NO_SLOT)):
            for pool, index, start, size in parts:
                for lanes in k.vectors(size):
                    found = pool[maximum(source, 0), index, lanes + start]
                    pool[target, index, lanes + start] = where(source.equals(NO_SLOT), 0, found)

    def convolved(row: Value, slot: Value, start: Index, size: int) -> Buffer:
        """Also moves the window on."""
        result = k.scratch(size)
        newest = k.scratch(LANES, dtype=windows.dtype)  # it is used as the window will hold it
        for lanes in k.vectors(size):
            channels = lanes + start
            newest[Lanes(0)] = projected[row, channels]
            seen = [*(windows[slot, j, channels] for j in range(past)), newest[Lanes(0)]]
            total = k.zeros()
            for j, each in enumerate(seen):
                total = k.fma(each, taps[channels.strided(d.conv_taps, j)], total)
            for j in range(past):
                windows[slot, j, channels] = seen[j + 1]
            result[lanes] = maths.silu(k, total)
        return result

    def one_token(row: Value, slot: Value, key_head: Value) -> None:
        query, key, values = (convolved(row, slot, *channels) for channels in channels_of(key_head))
        _to_length(k, query, d.key_dim, d.key_dim**-0.5)
        _to_length(k, key, d.key_dim, 1.0)
        for member in k.range(group):
            head = key_head * group + member
            beta = maths.sigmoid(k, gates[row, head].broadcast())
            rate = k.call("expf", F32, a_log[head]) * _softplus(k, gates[row, d.value_heads + head] + dt_bias[head])
            decay = k.call("expf", F32, -rate)
            value = values.view(group, d.value_dim).at(member)
            result = out.at(row, head * d.value_dim).view(d.value_dim)
            _delta_rule(k, d, states.at(slot, key_head, member), query, key, value, decay, beta, result)
            maths.rms_norm(k, result, norm, result, d.value_dim, eps, 0.0)
            for lanes in k.vectors(d.value_dim):
                result[lanes] *= maths.silu(k, projected[row, lanes + d.conv_width + head * d.value_dim])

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
                for row in k.range(run.start, run.start + run.length):
                    one_token(row, run.slot, key_head)
                carry(run.slot, run.copy, key_head)


def _delta_rule(
    k: Kernel,
    d: DeltaNetConfig,
    state: Buffer,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    decay: Value,
    beta: Value,
    out: Buffer,
) -> None:
    """state: [key, value]. It is read once to find the correction, and once more to apply that and to answer."""
    for strip in k.strips(d.value_dim, max(k.isa.accumulators // 3, 1)):
        recalled = k.sums(1, len(strip))
        for i in k.range(d.key_dim):
            k.add_outer(recalled, [key[i]], [state[i, lanes] for lanes in strip])
        corrections = [(value[lanes] - each * decay) * beta for lanes, each in zip(strip, recalled[0], strict=True)]
        answers = k.sums(1, len(strip))
        for i in k.range(d.key_dim):
            updated = [k.fma(key[i], c, state[i, lanes] * decay) for lanes, c in zip(strip, corrections, strict=True)]
            k.add_outer(answers, [query[i]], updated)
            for lanes, vector in zip(strip, updated, strict=True):
                state[i, lanes] = vector
        for lanes, answer in zip(strip, answers[0], strict=True):
            out[lanes] = answer


def _to_length(k: Kernel, x: Buffer, size: int, length: float) -> None:
    scale = maths.inverse_root(k, maths.sum_of_squares(k, x, size) + 1e-6) * length
    for lanes in k.vectors(size):
        x[lanes] *= scale


def _softplus(k: Kernel, x: Value) -> Value:
    magnitude = where(x < 0, -x, x)
    return maximum(x, 0) + k.call("log1pf", F32, k.call("expf", F32, -magnitude))
