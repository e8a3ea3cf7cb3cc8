"""The Pallas version of `attention.mix` for a decode step: norms, RoPE and the cache's update in one kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...backend import Context
from ...cache import NO_SLOT
from ...weights.params import Attention
from . import Card, mosaic, paged_attention
from .mosaic import TILE, load


def attention_step(
    p: Attention, pool: jax.Array, partials: jax.Array, context: Context, card: Card
) -> tuple[jax.Array, jax.Array]:
    """One warpgroup finishes one head of a row's q, k or v. Then `paged_attention` does the rest."""
    config = context.config
    batch = context.batch
    dtype = pool.dtype
    assert batch is not None and context.table is not None
    a = context.attention
    layout = mosaic.flat_layout(a.head_dim)
    dim = a.head_dim
    pairs = len(a.frequencies)
    written_heads = a.kv_heads if a.kv_layer is None else 0

    def kernel(pool_gmem: Any, places_gmem: Any, partials_gmem: Any, factors_gmem: Any, *refs: Any) -> None:
        q_norm_gmem, k_norm_gmem, q_gmem, twice_smem = refs
        row = lax.axis_index("row")
        head = lax.axis_index("head")
        slot, page, offset = (places_gmem[i, row] for i in range(3))

        def projected(first: jax.Array) -> jax.Array:
            return mosaic.load_total(partials_gmem, row, pl.ds(first, dim), layout)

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

        def store_key_and_value() -> None:
            kv_head = head - a.heads
            key, value = (projected(a.query_width + at + kv_head * dim) for at in (0, a.kv_width))
            if a.v_norm:
                value *= mosaic.inverse_rms(value, config.norm_eps)
            mosaic.store(pool_gmem.at[page, offset, 0, kv_head], rotated(key, k_norm_gmem))
            mosaic.store(pool_gmem.at[page, offset, 1, kv_head], value)

        if written_heads:
            pl.when((head >= a.heads) & (slot != NO_SLOT))(store_key_and_value)

    pool_ref = jax.new_ref(pool)
    places = jnp.stack([batch.slots, batch.pages, batch.positions % TILE])
    q = mosaic.launch(
        kernel,
        card,
        name="attention_inputs",
        grid={"row": context.rows, "head": a.heads + written_heads},
        out=jax.ShapeDtypeStruct((context.rows * a.heads + TILE, dim), dtype),
        scratch=[plgpu.SMEM((2 * dim,), jnp.float32)],
    )(pool_ref, places, partials, _rotation_factors(context.rotation, dim), p.q_norm, p.k_norm)
    pool = jax.freeze(pool_ref)
    gates = partials if a.gated else None
    return pool, paged_attention.decode(q, pool, context.table, batch, a, gates, dtype, card)


def _rotation_factors(rotation: tuple[jax.Array, ...], dim: int) -> jax.Array:
    """[3, rows, dim]: what `rope.rotate` takes of a dimension itself, of a later partner and of an earlier one."""
    cos, sin = (each[:, 0] for each in rotation)
    none = jnp.zeros_like(sin)
    rest = jnp.zeros((len(sin), dim - 2 * sin.shape[1]), sin.dtype)
    factors = (cos, cos, rest + 1), (-sin, none, rest), (none, sin, rest)
    return jnp.stack([jnp.concatenate(each, axis=1) for each in factors])
