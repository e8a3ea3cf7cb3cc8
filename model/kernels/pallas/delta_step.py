"""The Pallas version of `deltanet.mix` for decoding rows: gates, convolution, rule and gated norm in one kernel.

Each state is read and written once, where it lies in the pool. A warpgroup takes one row's key head with all its value
heads, so that no other touches the same channels of the convolution's window.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...cache import NO_SLOT, RecurrentState
from ...context import Context
from ...weights.params import DeltaNet
from . import Card, mosaic
from .mosaic import PER_COLUMN, PER_ROW, WGMMA, load


def delta_step(
    p: DeltaNet, pool: RecurrentState, slots: jax.Array, parts: jax.Array, x: jax.Array, context: Context, card: Card
) -> tuple[RecurrentState, jax.Array]:
    """slots: [decoding rows]. Returns the pool and [decoding rows and spare ones, value width], with 0 for NO_SLOT."""
    d, eps = context.config.deltanet, context.config.norm_eps
    assert d is not None
    group, past, key_width = d.value_heads // d.key_heads, d.conv_taps - 1, d.key_heads * d.key_dim
    flat, wide = mosaic.flat_layout(d.key_dim), mosaic.flat_layout(x.shape[1], widest=4)

    def kernel(pool_gmem: RecurrentState, slots_gmem: Any, parts_gmem: Any, x_gmem: Any, *refs: Any) -> None:
        (gates_gmem, taps_gmem, a_log_gmem, dt_bias_gmem, norm_gmem), out_gmem, qk_smem = refs
        row, key_head = lax.axis_index("row"), lax.axis_index("head")
        slot, heads = slots_gmem[row], [key_head * group + i for i in range(group)]

        def recent(channels: Any, layout: Any) -> list[jax.Array]:
            new = mosaic.load_total(parts_gmem, row, channels, layout).astype(x.dtype).astype(jnp.float32)
            return [*(load(pool_gmem.window.at[slot, j, channels], layout) for j in range(past)), new]

        def convolved(inputs: list[jax.Array], channels: Any, layout: Any) -> jax.Array:
            terms = [each * load(taps_gmem.at[channels, 0, j], layout) for j, each in enumerate(inputs)]
            return jax.nn.silu(sum(terms[1:], terms[0]))

        def gates(head: jax.Array, normed: jax.Array) -> tuple[jax.Array, jax.Array]:
            b, a = ((normed * load(gates_gmem.at[at + head], wide)).sum() for at in (0, d.value_heads))
            return jnp.exp(-jnp.exp(a_log_gmem[head]) * _softplus(a + dt_bias_gmem[head])), jax.nn.sigmoid(b)

        def across_values(which: int) -> jax.Array:
            return mosaic.across_rows(load(qk_smem.at[which], PER_COLUMN), d.value_dim)

        @pl.when(slot != NO_SLOT)
        def _() -> None:
            # No load passes a store or a sum, so the small ones come first and wait for memory together.
            runs = [(pl.ds(at + key_head * d.key_dim, d.key_dim), flat) for at in (0, key_width)]
            runs += [(pl.ds(2 * key_width + head * d.value_dim, d.value_dim), PER_ROW) for head in heads]
            windows, normed = [recent(*run) for run in runs], load(x_gmem.at[row], wide)
            q, k, *values = (convolved(inputs, *run) for inputs, run in zip(windows, runs, strict=True))
            for inputs, (channels, _) in zip(windows, runs, strict=True):
                for j in range(past):
                    mosaic.store(pool_gmem.window.at[slot, j, channels], inputs[j + 1])
            for which, (vector, scale) in enumerate(((q, d.key_dim**-0.5), (k, 1))):
                mosaic.store(qk_smem.at[which], vector * lax.rsqrt((vector * vector).sum() + 1e-6) * scale)
            rates = [gates(head, normed) for head in heads]
            for head, value, (decay, beta) in zip(heads, values, rates, strict=True):
                state, key = load(pool_gmem.state.at[slot, head], WGMMA) * decay, across_values(1)
                z = mosaic.load_total(parts_gmem, row, pl.ds(d.conv_width + head * d.value_dim, d.value_dim), PER_ROW)
                scale = load(norm_gmem, PER_ROW) * jax.nn.silu(z)
                state += mosaic.across_columns((value - (state * key).sum(1)) * beta, d.key_dim) * key
                mosaic.store(pool_gmem.state.at[slot, head], state)
                out = (state * across_values(0)).sum(1)
                out *= mosaic.inverse_rms(out, eps) * scale
                mosaic.store(out_gmem.at[row, pl.ds(head * d.value_dim, d.value_dim)], out)

        @pl.when(slot == NO_SLOT)
        def _() -> None:
            width = group * d.value_dim
            mosaic.store(out_gmem.at[row, pl.ds(key_head * width, width)], mosaic.zeros(width, PER_ROW))

    pool_ref = jax.tree.map(jax.new_ref, pool)  # with the pool donated, nothing is copied
    out = mosaic.launch(
        kernel,
        card,
        name="delta_step",
        grid={"row": len(slots), "head": d.key_heads},
        out=mosaic.with_spare_rows(len(slots), d.value_width, x.dtype),
        scratch=[plgpu.SMEM((2, d.key_dim), jnp.float32)],
    )(pool_ref, slots, parts, x, (p.gates.weight, p.conv, p.a_log, p.dt_bias, p.norm))
    return jax.tree.map(jax.freeze, pool_ref), out


def _softplus(x: jax.Array) -> jax.Array:
    """Mosaic has no log1p, so a series stands in where 1 + small would lose digits."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.maximum(x, 0) + jnp.where(small < 1e-2, small * (1 - small * (1 / 2 - small / 3)), jnp.log(1 + small))
