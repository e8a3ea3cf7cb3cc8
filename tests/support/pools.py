"""A layer's pool in the order of `cache.py`, and in a back end's own."""

import jax.numpy as jnp
from headrace.model.backends.native import Native
from headrace.model.cache import RecurrentState
from headrace.model.kernels.native.pages import TILE


def imported(backend, pool):
    if not isinstance(backend, Native):
        return pool
    if not isinstance(pool, RecurrentState):
        return to_tiles(pool)
    return pool.replace(state=pool.state.swapaxes(2, 3).reshape(pool.state.shape))


def exported(backend, pool):
    if not isinstance(backend, Native):
        return pool
    if not isinstance(pool, RecurrentState):
        return from_tiles(pool)
    slots, heads, value_dim, key_dim = pool.state.shape
    return pool.replace(state=pool.state.reshape(slots, heads, key_dim, value_dim).swapaxes(2, 3))


def to_tiles(pool):
    *_, kv_heads, dim = pool.shape
    keys, values = pool.reshape(-1, TILE, 2, kv_heads, dim).transpose(2, 0, 3, 1, 4)
    halves = [each.reshape(-1, kv_heads, TILE * dim) for each in (keys.swapaxes(2, 3), values)]
    return jnp.stack(halves, axis=2).reshape(pool.shape)


def from_tiles(pool):
    *_, kv_heads, dim = pool.shape
    keys, values = pool.reshape(-1, kv_heads, 2, TILE * dim).transpose(2, 0, 1, 3)
    halves = [keys.reshape(-1, kv_heads, dim, TILE).swapaxes(2, 3), values.reshape(-1, kv_heads, TILE, dim)]
    return jnp.stack(halves).transpose(1, 3, 0, 2, 4).reshape(pool.shape)
