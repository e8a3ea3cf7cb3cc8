"""DeltaNet: a token at a time for decoding rows, and a block at a time, as matrix products, for prompts.

In the loops here, a turn reads the next turn's state after it has written its own. With the read first, XLA fuses it
into work that follows the write, and then keeps a copy of the whole pool for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...backend import Context, total
from ...cache import NO_SLOT, Batch, Blocks, RecurrentState, Replay, Runs, read, write
from ...config import DeltaNetConfig
from ...weights.params import DeltaNet
from . import replay
from .linear import contract
from .norm import unit_rms


class Inputs(NamedTuple):
    qkv: jax.Array  # [rows, channels]
    log_decay: jax.Array  # [rows, heads]
    beta: jax.Array  # [rows, heads]
    taps: jax.Array  # [taps, channels]


def rows_at_once(gpu: bool) -> int:
    """The states that the plain version of a decode step holds in scratch memory."""
    return 32 if gpu else 1


def mix(
    p: DeltaNet,
    pool: RecurrentState | None,
    partials: jax.Array,
    x: jax.Array,
    context: Context,
    decode: Callable[..., tuple[RecurrentState, jax.Array]] | None = None,
    prefill: Callable[..., tuple[RecurrentState, jax.Array]] | None = None,
) -> tuple[RecurrentState | None, jax.Array]:
    """`Backend.deltanet`. `decode` and `prefill` are kernels to use for the decoding rows and for the prompts."""
    d = context.config.deltanet
    backend = context.backend
    batch = context.batch
    rows = context.rows
    assert d is not None
    qkv, z = jnp.split(total(partials, rows), [d.conv_width], axis=-1)
    gates = backend.partial_sums(x[:rows], p.gates.weight, jnp.float32)
    b, a = jnp.split(context.with_adapters(total(gates, rows), x[:rows], p.gates), 2, axis=-1)
    log_decay = -jnp.exp(p.a_log) * jax.nn.softplus(a + p.dt_bias)
    inputs = Inputs(qkv.astype(x.dtype), log_decay, jax.nn.sigmoid(b), p.conv[:, 0].T)

    def gated(out: jax.Array) -> jax.Array:
        return (unit_rms(out, context.config.norm_eps) * p.norm).reshape(len(out), -1) * jax.nn.silu(z[: len(out)])

    if pool is None or batch is None:
        return None, gated(_mix_sequence(inputs, d, context.block_size))
    runs = batch.decoding(len(pool.state))
    most = len(runs.slots) * runs.width
    if decode:
        pool, decoded = decode(p, pool, runs, partials, x, context)
    else:
        if context.replay is None:
            pool, out = _decode(pool, runs.slots, inputs, d, backend.gpu)
        else:
            pool, out = _decode_with_records(pool, runs, context.replay, inputs, d, backend.gpu)
        live = (jnp.arange(most) < batch.decodes) & (batch.slots[:most] != NO_SLOT)
        decoded = jnp.where(live[:, None], gated(out), 0)
    if batch.blocks is None and most == rows:
        return pool, decoded
    decoded = jnp.pad(decoded[:most], ((0, rows - most), (0, 0)))
    if batch.blocks is None:
        return pool, decoded
    blocks = batch.blocks.at_most(rows // context.block_size + len(pool.state))
    pool, out = (prefill or _prefill)(pool, batch, blocks, inputs, d, context.block_size)
    return pool, jnp.where(blocks.places(rows)[2][:, None], gated(out), decoded)


def _decode(
    pool: RecurrentState, slots: jax.Array, inputs: Inputs, config: DeltaNetConfig, gpu: bool
) -> tuple[RecurrentState, jax.Array]:
    qkv, log_decay, beta = (a[: len(slots)] for a in inputs[:3])
    seen = jnp.concatenate([read(pool.conv_state, slots, qkv.dtype), qkv[:, None]], axis=1)
    q, k, v = split_heads((seen * inputs.taps).sum(axis=1), config)
    state, out = _one_token(pool.state, slots, q, k, v, jnp.exp(log_decay), beta, gpu)
    return RecurrentState(state, write(pool.conv_state, slots, seen[:, 1:])), out


def _decode_with_records(
    pool: RecurrentState, runs: Runs, plan: Replay, inputs: Inputs, config: DeltaNetConfig, gpu: bool
) -> tuple[RecurrentState, jax.Array]:
    order = jnp.arange(runs.width)
    rows = runs.starts[:, None] + order
    qkv, log_decay, beta = (read(a, rows, a.dtype) for a in inputs[:3])
    conv_state, convolved = replay.convolve(pool.conv_state, runs, plan, qkv, inputs.taps)
    q, k, v = (a.reshape(*rows.shape, *a.shape[1:]) for a in split_heads(convolved.reshape(rows.size, -1), config))
    tokens = replay.RunTokens(q, k, v, jnp.exp(log_decay), beta)
    pool, out = replay.recur(pool.replace(conv_state=conv_state), runs, plan, tokens, rows_at_once(gpu), gpu)
    packed = jnp.zeros((rows.size, *out.shape[2:]), jnp.float32)
    return pool, write(packed, jnp.where(order < runs.lengths[:, None], rows, -1), out)


def _prefill(
    pool: RecurrentState, batch: Batch, blocks: Blocks, inputs: Inputs, config: DeltaNetConfig, block_size: int
) -> tuple[RecurrentState, jax.Array]:
    qkv, log_decay, beta, taps = inputs
    past = len(taps) - 1

    def fetch(pool: RecurrentState, i: jax.Array | int) -> RecurrentState:
        source = read(blocks.sources, jnp.int32(i), jnp.int32)
        state = read(pool.state, source, jnp.float32)
        conv_state = read(pool.conv_state, source, qkv.dtype)[:past]
        return RecurrentState(jnp.where(source == NO_SLOT, 0, state), jnp.where(source == NO_SLOT, 0, conv_state))

    Carry = tuple[RecurrentState, RecurrentState, jax.Array]

    def block(i: jax.Array, carry: Carry) -> Carry:
        pool, before, out = carry
        start = blocks.starts[i]
        length = blocks.lengths[i]
        live = jnp.arange(block_size) < length
        index = start + jnp.arange(block_size)
        # The rows past the block's end are another sequence's. With g and beta at 0 they leave the state alone.
        x, g, b = (jnp.where(live[:, None], read(a, index, a.dtype), 0) for a in (qkv, log_decay, beta))
        seen = jnp.concatenate([before.conv_state, x])
        state, result = delta_chunk(before.state, *split_heads(_convolve(seen, taps), config), g, b)
        conv_state = lax.dynamic_slice_in_dim(seen, length, past)
        for slot in (batch.slots[start], blocks.copies[i]):
            pool = pool.replace(
                state=write(pool.state, slot, state), conv_state=write(pool.conv_state, jnp.s_[slot, :past], conv_state)
            )
        return pool, fetch(pool, i + 1), write(out, jnp.where(live, index, -1), result)

    out = jnp.zeros((len(qkv), config.value_heads, config.value_dim), jnp.float32)
    pool, _, out = lax.fori_loop(0, blocks.count, block, (pool, fetch(pool, 0), out))
    return pool, out


def _mix_sequence(inputs: Inputs, config: DeltaNetConfig, block_size: int) -> jax.Array:
    """For the rows of one whole sequence, with no pool and with a gradient."""
    qkv, log_decay, beta, taps = inputs
    q, k, v = split_heads(_convolve(jnp.pad(qkv, ((len(taps) - 1, 0), (0, 0))), taps), config)

    def in_blocks(a: jax.Array) -> jax.Array:
        return jnp.pad(a, [(0, -len(a) % block_size)] + [(0, 0)] * (a.ndim - 1)).reshape(-1, block_size, *a.shape[1:])

    state = jnp.zeros((config.value_heads, config.value_dim, config.key_dim), jnp.float32)
    _, out = lax.scan(
        lambda s, block: delta_chunk(s, *block), state, [in_blocks(a) for a in (q, k, v, log_decay, beta)]
    )
    return out.reshape(-1, *out.shape[2:])[: len(qkv)]


def _convolve(inputs: jax.Array, taps: jax.Array) -> jax.Array:
    """inputs: [taps - 1 + rows, channels]. Returns float32 [rows, channels]."""
    rows = len(inputs) - len(taps) + 1
    return (jnp.stack([inputs[j : j + rows] for j in range(len(taps))], axis=1) * taps).sum(axis=1)


def split_heads(convolved: jax.Array, config: DeltaNetConfig) -> tuple[jax.Array, jax.Array, jax.Array]:
    """convolved: float32 [rows, channels]. Returns q, k and v, each [rows, value heads, dim]."""
    key_width = config.key_heads * config.key_dim
    q, k, v = jnp.split(jax.nn.silu(convolved), [key_width, 2 * key_width], axis=-1)

    def unit(x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), config.key_heads, -1)
        x *= lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, config.value_heads // config.key_heads, axis=1)

    return unit(q) * config.key_dim**-0.5, unit(k), v.reshape(len(v), config.value_heads, -1)


def _one_token(
    pool: jax.Array,
    slots: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    decay: jax.Array,
    beta: jax.Array,
    gpu: bool,
) -> tuple[jax.Array, jax.Array]:
    """One token for each row, in place. A row with NO_SLOT changes nothing and gives zeros.

    pool: [slots, heads, value, key]. slots: [rows]. q, k: [rows, heads, key]. v: [rows, heads, value].
    decay, beta: [rows, heads]. All are float32 but `slots`. Returns the pool and [rows, heads, value].
    """
    n = min(rows_at_once(gpu), len(slots))

    def slots_of(i: jax.Array | int) -> jax.Array:
        rows = i * n + jnp.arange(n)
        return jnp.where(rows < len(slots), read(slots, rows, jnp.int32), NO_SLOT)

    def group(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        pool, state, out = carry
        rows = i * n + jnp.arange(n)
        slot = slots_of(i)
        query, key, value, fade, rate = (read(a, rows, jnp.float32) for a in (q, k, v, decay, beta))
        state *= fade[..., None, None]
        state += ((value - (state * key[:, :, None]).sum(-1)) * rate[..., None])[..., None] * key[:, :, None]
        pool = write(pool, slot, state)
        out = write(out, jnp.where(slot == NO_SLOT, -1, rows), (state * query[:, :, None]).sum(-1))
        return pool, read(pool, slots_of(i + 1), jnp.float32), out

    start = pool, read(pool, slots_of(0), jnp.float32), jnp.zeros_like(v)
    pool, _, out = lax.fori_loop(0, replay.groups(slots, n, gpu), group, start)
    return pool, out


def delta_chunk(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rule over consecutive tokens at once, as matrix products.

    state: [heads, value, key]. q, k, v: [tokens, heads, dim]. log_decay, beta: [tokens, heads].
    Each token's correction depends on those before it, so together they solve a triangular system.
    """
    q, k, v, beta = (a.swapaxes(0, 1) for a in (q, k, v, beta[..., None]))
    totals = jnp.cumsum(log_decay, axis=0).T[..., None]  # [heads, tokens, 1]
    # The decay from token s to a later token t. Masked before the exp, which would overflow for s > t.
    between = jnp.exp(jnp.where(np.tri(len(log_decay), dtype=bool), totals - totals.mT, -jnp.inf))
    coupling = beta * between * contract("htk,hsk->hts", k, k)
    surprise = beta * (v - jnp.exp(totals) * contract("htk,hvk->htv", k, state))
    corrections = contract("hts,hsv->htv", _invert_unit_lower(coupling), surprise)

    out = jnp.exp(totals) * contract("htk,hvk->htv", q, state)
    out += contract("hts,hsv->htv", between * contract("htk,hsk->hts", q, k), corrections)
    state = state * jnp.exp(totals[:, -1:]) + contract("htv,htk->hvk", corrections * between[:, -1, :, None], k)
    return state, out.swapaxes(0, 1)


def _invert_unit_lower(matrix: jax.Array) -> jax.Array:
    """Inverts I + the strict lower triangle of matrix: [heads, n, n], by merging diagonal blocks that double in size.

    The shorter product (I - A)(I + A^2)(I + A^4)... cancels catastrophically when a prompt repeats a token.
    """
    n = matrix.shape[-1]
    row, column = np.indices((n, n))

    def corner(size: int) -> jax.Array:
        """The lower left quarter of each diagonal block of twice this size."""
        return jnp.where((row // size == column // size + 1) & (row // size % 2 == 1), matrix, 0)

    inverse = jnp.eye(n, dtype=jnp.float32) - corner(1)
    size = 2
    while size < n:
        inverse -= contract("hab,hbc->hac", inverse, contract("hab,hbc->hac", corner(size), inverse))
        size *= 2
    return inverse
