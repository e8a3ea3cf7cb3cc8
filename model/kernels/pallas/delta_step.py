"""The Pallas version of `deltanet.mix` for decoding rows: gates, convolution, rule and gated norm in one kernel.

Each state is read and written once, where it lies in the pool. A block takes one row's key head with all its value
heads, since those share the convolution state of its q and k. With few rows that leaves most of the card idle, so each
value head gets a block of a cluster, and the first moves the shared state on once all have read it.

With records, a block first applies the pending ones to the state in its registers. A run of several tokens is prepared
in shared memory before any state is loaded, as a state leaves few registers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...backend import Context
from ...cache import FOLD, NO_SLOT, RecurrentState, Runs
from ...weights.params import DeltaNet
from . import Card, mosaic
from .mosaic import PER_COLUMN, PER_ROW, WGMMA, load

_LARGEST_CLUSTER = 8


def delta_step(
    p: DeltaNet, pool: RecurrentState, runs: Runs, partials: jax.Array, x: jax.Array, context: Context, card: Card
) -> tuple[RecurrentState, jax.Array]:
    """Returns the pool and [the most rows that the runs may have and spare ones, value width], with 0 for padding."""
    d = context.config.deltanet
    eps = context.config.norm_eps
    assert d is not None
    group = d.value_heads // d.key_heads
    past = d.conv_taps - 1
    key_width = d.key_heads * d.key_dim
    flat = mosaic.flat_layout(d.key_dim)
    wide = mosaic.flat_layout(x.shape[1], widest=4)
    spread = card.tma and len(runs.slots) <= card.tuning.most_spread_delta_rows and 1 < group <= _LARGEST_CLUSTER
    own_heads = 1 if spread else group
    width = runs.width
    replay = context.replay

    def kernel(pool_gmem: RecurrentState, runs_gmem: Any, partials_gmem: Any, x_gmem: Any, *refs: Any) -> None:
        (gates_gmem, adapted_gmem, taps_gmem, a_log_gmem, dt_bias_gmem, norm_gmem), out_gmem, *scratch = refs
        qk_smem, values_smem, rates_smem, window_read = scratch
        records_gmem: Any = pool_gmem.records
        run = lax.axis_index("row")
        key_head = lax.axis_index("head")
        slot = runs_gmem[0, run]
        start, length = (runs_gmem[i, run] for i in (1, 2)) if width > 1 else (run, 1)
        pending, first = (runs_gmem[i, run] for i in (3, 4)) if replay else (0, FOLD)
        member = lax.axis_index("cluster") if spread else 0
        heads = [key_head * group + member + i for i in range(own_heads)]
        parts = [(pl.ds(at + key_head * d.key_dim, d.key_dim), flat) for at in (0, key_width)]  # q, k, and the values
        parts += [(pl.ds(2 * key_width + head * d.value_dim, d.value_dim), PER_ROW) for head in heads]

        def convolved(inputs: list[jax.Array], channels: Any, layout: Any) -> jax.Array:
            terms = [each * load(taps_gmem.at[channels, 0, j], layout) for j, each in enumerate(inputs)]
            return jax.nn.silu(sum(terms[1:], terms[0]))

        def gates(row: jax.Array, head: jax.Array, normed: jax.Array) -> tuple[jax.Array, jax.Array]:
            b, a = ((normed * load(gates_gmem.at[at + head], wide)).sum() for at in (0, d.value_heads))
            if adapted_gmem is not None:
                b += adapted_gmem[row, head]
                a += adapted_gmem[row, d.value_heads + head]
            return jnp.exp(-jnp.exp(a_log_gmem[head]) * _softplus(a + dt_bias_gmem[head])), jax.nn.sigmoid(b)

        def prepare(step: Any, windows: Any) -> tuple[Any, list[Any]]:
            """Puts a token's q and k in shared memory. Returns the next windows, and each head's value and rates."""
            # No load passes a store or a sum, so the small ones come first and wait for memory together.
            news = [mosaic.load_total(partials_gmem, start + step, *part) for part in parts]
            seen = [[*old, new.astype(x.dtype).astype(jnp.float32)] for old, new in zip(windows, news, strict=True)]
            normed = load(x_gmem.at[start + step], wide)
            q, k, *values = (convolved(inputs, *part) for inputs, part in zip(seen, parts, strict=True))

            def move_on(which: slice) -> None:
                for inputs, (channels, _) in zip(seen[which], parts[which], strict=True):
                    for j in range(past):
                        mosaic.store(pool_gmem.conv_state.at[slot, first + step + 1 + j, channels], inputs[j + 1])

            move_on(slice(2 if spread else 0, None))
            for which, (vector, scale) in enumerate(((q, d.key_dim**-0.5), (k, 1))):
                mosaic.store(qk_smem.at[step, which], vector * lax.rsqrt((vector * vector).sum() + 1e-6) * scale)
            if spread:  # only a few threads signal, but the sums above have waited for every thread's loads
                pl.when(step == 0)(lambda: plgpu.barrier_arrive(window_read))
            rates = [gates(start + step, head, normed) for head in heads]
            if spread:  # every block waits, as it must outlive the signals that are sent to it
                pl.when(step == 0)(lambda: plgpu.barrier_wait(window_read))
                pl.when(member == 0)(lambda: move_on(slice(2)))
            return [inputs[1:] for inputs in seen], [(value, *own) for value, own in zip(values, rates, strict=True)]

        def prepare_in_smem(step: jax.Array, windows: Any) -> Any:
            windows, prepared = prepare(step, windows)
            for i, (value, decay, beta) in enumerate(prepared):
                mosaic.store(values_smem.at[step, i], value)
                rates_smem[step, i, 0] = decay
                rates_smem[step, i, 1] = beta
            return windows

        def across_values(vector_ref: Any) -> jax.Array:
            return mosaic.across_rows(load(vector_ref, PER_COLUMN), d.value_dim)

        def replayed(head: jax.Array) -> jax.Array:
            def apply(record: jax.Array, state: jax.Array) -> jax.Array:
                at = slot, record, head
                update = mosaic.across_columns(load(records_gmem.updates.at[at], PER_ROW), d.key_dim)
                return state * records_gmem.decays[at] + update * across_values(records_gmem.keys.at[at])

            state = load(pool_gmem.state.at[slot, head], WGMMA)
            return lax.fori_loop(0, pending, apply, state) if replay else state

        def advance(step: Any, head: jax.Array, state: jax.Array, value: Any, decay: Any, beta: Any) -> jax.Array:
            """The rule, and the token's output."""
            row = start + step
            record = first + step
            own = pl.ds(head * d.value_dim, d.value_dim)
            state *= decay
            key = across_values(qk_smem.at[step, 1])
            z = mosaic.load_total(partials_gmem, row, pl.ds(d.conv_width + own.start, d.value_dim), PER_ROW)
            scale = load(norm_gmem, PER_ROW) * jax.nn.silu(z)
            update = (value - (state * key).sum(1)) * beta
            state += mosaic.across_columns(update, d.key_dim) * key
            pl.when(record == FOLD)(lambda: mosaic.store(pool_gmem.state.at[slot, head], state))

            @pl.when(record != FOLD)
            def _() -> None:
                at = slot, record, head
                mosaic.store(records_gmem.keys.at[at], load(qk_smem.at[step, 1], flat))
                mosaic.store(records_gmem.updates.at[at], update)
                records_gmem.decays[at] = decay

            out = (state * across_values(qk_smem.at[step, 0])).sum(1)
            mosaic.store(out_gmem.at[row, own], out * (mosaic.inverse_rms(out, eps) * scale))
            return state

        def advance_from_smem(i: int, step: jax.Array, state: jax.Array) -> jax.Array:
            value = load(values_smem.at[step, i], PER_ROW)
            return advance(step, heads[i], state, value, rates_smem[step, i, 0], rates_smem[step, i, 1])

        @pl.when(slot != NO_SLOT)
        def _() -> None:
            windows = [
                [load(pool_gmem.conv_state.at[slot, pending + j, channels], layout) for j in range(past)]
                for channels, layout in parts
            ]
            if width == 1:
                for head, prepared in zip(heads, prepare(0, windows)[1], strict=True):
                    advance(0, head, replayed(head), *prepared)
                return
            lax.fori_loop(0, length, prepare_in_smem, windows)
            for i, head in enumerate(heads):
                lax.fori_loop(0, length, functools.partial(advance_from_smem, i), replayed(head))

        def clear(row: jax.Array) -> None:
            size = own_heads * d.value_dim
            mosaic.store(out_gmem.at[row, pl.ds(heads[0] * d.value_dim, size)], mosaic.zeros(size, PER_ROW))

        if width == 1:
            pl.when(slot == NO_SLOT)(lambda: clear(run))
        else:  # the padding follows the last run, and each block takes its share
            last = len(runs.slots) - 1
            pl.loop(jnp.maximum(runs_gmem[1, last] + runs_gmem[2, last], run * width), (run + 1) * width)(clear)

    fields = [runs.slots, runs.starts, runs.lengths, replay.pending, replay.first] if replay else [runs.slots]
    adapted = None
    if p.gates.low_rank is not None:
        adapted = context.with_adapters(jnp.zeros((len(x), 2 * d.value_heads), jnp.float32), x, p.gates)
    pool_ref = jax.tree.map(jax.new_ref, pool)  # with the pool donated, nothing is copied
    out = mosaic.launch(
        kernel,
        card,
        name="delta_step",
        grid={"row": len(runs.slots), "head": d.key_heads},
        out=mosaic.with_spare_rows(len(runs.slots) * width, d.value_width, x.dtype),
        scratch=[
            plgpu.SMEM((width, 2, d.key_dim), jnp.float32),
            plgpu.SMEM((width, own_heads, d.value_dim), jnp.float32) if width > 1 else None,
            plgpu.SMEM((width, own_heads, 2), jnp.float32) if width > 1 else None,
            plgpu.ClusterBarrier(collective_axes=("cluster",)) if spread else None,
        ],
        cluster=group if spread else 1,
    )(pool_ref, jnp.stack(fields), partials, x, (p.gates.weight, adapted, p.conv, p.a_log, p.dt_bias, p.norm))
    return jax.tree.map(jax.freeze, pool_ref), out


def _softplus(x: jax.Array) -> jax.Array:
    """Mosaic has no log1p, so a series stands in where 1 + small would lose digits."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.maximum(x, 0) + jnp.where(small < 1e-2, small * (1 - small * (1 / 2 - small / 3)), jnp.log(1 + small))
