"""The Pallas kernel for `deltanet.delta_step`: it reads and writes each state once, where it lies in the pool."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..cache import NO_SLOT
from .mosaic import PER_COLUMN, PER_ROW, TILE, WGMMA, across_columns, launch


def delta_step(
    pool: jax.Array,
    slots: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    decay: jax.Array,
    beta: jax.Array,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """The value rows of a state don't interact, so each warpgroup takes 64 of them and holds them in registers."""
    _, heads, value_dim, key_dim = pool.shape

    def kernel(pool_gmem: Any, slots_gmem: Any, *refs: Any) -> None:
        q_gmem, k_gmem, v_gmem, decay_gmem, beta_gmem, out_gmem = refs
        row, head, values = lax.axis_index("row"), lax.axis_index("head"), pl.ds(lax.axis_index("tile") * TILE, TILE)
        slot = slots_gmem[row]

        def across_values(vectors_gmem: Any) -> jax.Array:
            vector = plgpu.load(vectors_gmem.at[row, head], layout=PER_COLUMN, optimized=False)
            return lax.broadcast_in_dim(vector, (TILE, key_dim), [1])

        @pl.when(slot != NO_SLOT)
        def _() -> None:
            state_gmem, key = pool_gmem.at[slot, head, values], across_values(k_gmem)
            state = plgpu.load(state_gmem, layout=WGMMA, optimized=False) * decay_gmem[row, head]
            value = plgpu.load(v_gmem.at[row, head, values], layout=PER_ROW, optimized=False)
            correction = (value - (state * key).sum(1)) * beta_gmem[row, head]
            state += across_columns(correction, key_dim) * key
            state_gmem[...] = state
            out_gmem[row, head, values] = (state * across_values(q_gmem)).sum(1)

        @pl.when(slot == NO_SLOT)
        def _() -> None:
            out_gmem[row, head, values] = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), PER_ROW)

    pool_ref = jax.new_ref(pool)  # with the pool donated, nothing is copied
    out = launch(
        kernel,
        name="delta_step",
        grid={"row": len(slots), "head": heads, "tile": value_dim // TILE},
        out=jax.ShapeDtypeStruct(v.shape, jnp.float32),
        interpret=interpret,
    )(pool_ref, slots, q, k, v, decay, beta)
    return jax.freeze(pool_ref), out
