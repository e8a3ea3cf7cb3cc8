"""The Pallas version of `attention.mix` for a decode step: norms, RoPE and the cache's update in one kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...cache import NO_SLOT
from ...context import Context
from ...weights.params import Attention
from . import Card, mosaic, paged_attention
from .mosaic import TILE, load


def attention_step(
    p: Attention, pool: jax.Array, parts: jax.Array, context: Context, card: Card
) -> tuple[jax.Array, jax.Array]:
    """One warpgroup finishes one head of a row's q, k or v. Then `paged_attention` does the rest."""
    config, batch, dtype = context.config, context.batch, pool.dtype
    assert batch is not None and context.table is not None
    a, layout = config.attention, mosaic.flat_layout(config.attention.head_dim)
    dim, pairs = a.head_dim, len(a.frequencies)

    def kernel(pool_gmem: Any, places_gmem: Any, parts_gmem: Any, factors_gmem: Any, *refs: Any) -> None:
        q_norm_gmem, k_norm_gmem, q_gmem, twice_smem = refs
        row, head = lax.axis_index("row"), lax.axis_index("head")
        slot, page, offset = (places_gmem[i, row] for i in range(3))

        def projected(first: jax.Array) -> jax.Array:
            return mosaic.load_total(parts_gmem, row, pl.ds(first, dim), layout)

        def rotated(vector: jax.Array, norm_gmem: Any) -> jax.Array:
            if norm_gmem is not None:
                vector *= mosaic.inverse_rms(vector, config.norm_eps) * (load(norm_gmem, layout) + config.norm_offset)
            for at in (0, dim):  # so that a load from within rolls it
                mosaic.store(twice_smem.at[pl.ds(at, dim)], vector)
            own, later, earlier = (
                load(twice_smem.at[pl.ds(shift, dim)], layout) * load(factors_gmem.at[i, row], layout)
                for i, shift in enumerate((0, pairs, dim - pairs))
            )
            return own + later + earlier

        @pl.when(head < a.heads)
        def _() -> None:
            mosaic.store(
                q_gmem.at[row * a.heads + head], rotated(projected(head * (a.query_width // a.heads)), q_norm_gmem)
            )

        @pl.when((head >= a.heads) & (slot != NO_SLOT))
        def _() -> None:
            kv_head = head - a.heads
            key, value = (projected(a.query_width + at + kv_head * dim) for at in (0, a.kv_width))
            mosaic.store(pool_gmem.at[page, offset, 0, kv_head], rotated(key, k_norm_gmem))
            mosaic.store(pool_gmem.at[page, offset, 1, kv_head], value)

    pool_ref, places = jax.new_ref(pool), jnp.stack([batch.slots, batch.pages, batch.positions % TILE])
    q = mosaic.launch(
        kernel,
        card,
        name="attention_inputs",
        grid={"row": context.rows, "head": a.heads + a.kv_heads},
        out=jax.ShapeDtypeStruct((context.rows * a.heads + TILE, dim), dtype),
        scratch=[plgpu.SMEM((2 * dim,), jnp.float32)],
    )(pool_ref, places, parts, _rotation_factors(*context.rotation, dim), p.q_norm, p.k_norm)
    pool, gates = jax.freeze(pool_ref), parts if a.gated else None
    return pool, paged_attention.decode(q, pool, context.table, batch, a.heads, gates, dtype, card)


def _rotation_factors(cos: jax.Array, sin: jax.Array, dim: int) -> jax.Array:
    """[3, rows, dim]: what `rope.rotate` takes of a dimension itself, of a later partner and of an earlier one."""
    cos, sin = cos[:, 0], sin[:, 0]
    none, rest = jnp.zeros_like(sin), jnp.zeros((len(sin), dim - 2 * sin.shape[1]), sin.dtype)
    factors = (cos, cos, rest + 1), (-sin, none, rest), (none, sin, rest)
    return jnp.stack([jnp.concatenate(each, axis=1) for each in factors])
