"""A vision tower's operations, over every back end and instruction set that runs here, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.model.weights.tower import Affine, LayerNorm
from oracle import gelu
from seeing import full_attention

LIMITS = {True: 2e-6, False: 1e-3}  # by whether it is exact. The second is half of one rounding to bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def error(got, expected):
    return np.linalg.norm(np.asarray(got, float) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("exact", LIMITS)
def test_affine(any_size, exact):
    """The rows from `live` on hold NaN, which must stay in them."""
    backend, live = any_size.for_tower(exact), 103
    x, weight, bias, onto = normal(110, 150) + 2, normal(70, 150) / 12, normal(70), normal(110, 70)
    x[live:] = np.nan
    norm = LayerNorm(jnp.asarray(normal(150)), jnp.asarray(normal(150, seed=1)), 1e-6)
    product = Affine(backend.lay_out_tower(jnp.asarray(weight), jnp.float32), jnp.asarray(bias))
    got = jax.jit(lambda *a: backend.affine(*a, norm=norm, activation="gelu", onto=onto))(x, product, np.int32(live))
    x = x[:live].astype(float)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6) * norm.weight + norm.bias
    assert error(got[:live], onto[:live] + gelu(np.asarray(normed, float) @ weight.T + bias)) < LIMITS[exact]


def test_the_largest_sums_of_whole_numbers_do_not_overflow(native):
    backend, signs = native.for_tower(exact=False), np.array([[1], [-1]], np.float32) * np.ones(256, np.float32)
    product = Affine(backend.lay_out_tower(jnp.asarray(signs), jnp.float32), None)
    np.testing.assert_allclose(jax.jit(backend.affine)(signs, product, np.int32(2)), signs @ signs.T, rtol=1e-5)


@pytest.mark.parametrize("exact", LIMITS)
def test_full_attention(any_size, exact):
    attend, qkv = jax.jit(any_size.for_tower(exact).full_attention), normal(300, 3, 2, 72)
    qkv[5, 0] = 0  # a query with no preference
    qkv[140, 1] *= 3  # and a key that many prefer
    for live in (300, 257, 128, 1):
        qkv[live:] = np.nan
        expected = full_attention(*qkv[:live].astype(float).swapaxes(0, 1))
        assert error(attend(qkv, np.int32(live))[:live], expected) < LIMITS[exact]
