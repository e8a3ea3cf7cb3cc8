"""Products with coded and turned weights, and the lookup of an embedding in coded ones."""

import dataclasses

import ggufs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from headrace.checkpoints.gguf import blocks
from headrace.model.layers.linear import matmul
from headrace.model.weights import coded, int4
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.turns import Turn
from rounded import dense, hadamard

FORM = WeightFormat(jnp.float32)
# Between them, every width, a table, offsets, units, and groups of 16.
KINDS = ["Q4_K", "Q6_K", "Q5_1", "Q8_0", "IQ4_XS"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def in_8_bits(x):
    runs = np.asarray(x, float).reshape(len(x), -1, 32)
    steps = np.abs(runs).max(-1, keepdims=True) / 127
    return (np.round(runs / steps) * steps).reshape(x.shape)


def product(x, weight, backend):
    return np.asarray(jax.jit(matmul, static_argnums=2)(x, backend.lay_out(weight, FORM, False), backend))


def stored(kind):
    """Its first two outputs have the largest and the smallest codes throughout."""
    weight = blocks.as_coded(ggufs.random_blocks(kind, (70, 512))[1], kind)
    weight.fields["words"][0], weight.fields["words"][1] = 0xFFFFFFFF, 0
    return jax.device_put(weight), dense(weight)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_exact_products_and_lookups(any_size, kind):
    weight, expected = stored(kind)
    x, tokens = normal(13, 512), np.array([69, 0, 17], np.int32)
    assert_close(product(x, weight, any_size), x @ expected.T)
    laid_out = any_size.lay_out(weight, FORM, False)
    np.testing.assert_array_equal(jax.jit(any_size.embed)(laid_out, tokens), expected[tokens].astype(np.float32))


@pytest.mark.parametrize("kind", KINDS)
def test_whole_number_products_neither_overflow_nor_depend_on_the_batch(native, kind):
    backend, x = dataclasses.replace(native, int8_activations=True), normal(13, 512)
    x[0], x[1] = 5, -5
    weight, expected = stored(kind)
    together = product(x, weight, backend)
    assert_close(together, in_8_bits(x) @ expected.T)
    np.testing.assert_array_equal(product(x[3:4], weight, backend), together[3:4])
    jax.tree.map(np.testing.assert_array_equal, backend.lay_out(weight, FORM, False).plain(), weight)
    x[2, 100] = np.nan
    assert np.isfinite(product(x, weight, backend)).all(1).tolist() == [True] * 2 + [False] + [True] * 10


@pytest.mark.sweep
@pytest.mark.parametrize("rotation", [128, 32, 1])
def test_a_turn_leaves_the_product_unchanged(any_size, rotation):
    weight, x = jnp.asarray(normal(70, 256)), normal(5, 256)
    turn = Turn(jnp.exp(normal(256) / 4), rotation)
    group = max(rotation, 32)
    four, eight = int4.quantize_turned(weight, group, turn), coded.quantize(weight, coded.symmetric(8, group), turn)
    for packed, on_host, loss in ((four, int4.unpack(four), 0.13), (eight, eight, 0.01)):
        expected = dense(jax.device_get(on_host))
        assert np.linalg.norm(expected - weight) < loss * np.linalg.norm(weight)
        assert_close(product(x, packed, any_size), x @ expected.T)


def test_activations_are_rounded_after_the_turn(native):
    backend, x, turn = (
        dataclasses.replace(native, int8_activations=True),
        normal(5, 256),
        Turn(jnp.exp(normal(256)), 64),
    )
    packed = int4.quantize_turned(jnp.asarray(normal(70, 256)), 64, turn)
    turned = ((x * np.asarray(turn.scales, float)).reshape(-1, 64) @ hadamard(64)).reshape(x.shape)
    expected = in_8_bits(turned) @ dense(jax.device_get(int4.unpack(packed.replace(turn=None)))).T
    assert_close(product(x, packed, backend), expected)
