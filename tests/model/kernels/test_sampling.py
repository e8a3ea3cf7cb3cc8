"""Draws, against sorting in NumPy and JAX's own noise."""

import jax
import numpy as np
import pytest
from headrace.model.backend import Drawing
from headrace.model.kernels.xla.sampling import top_tokens
from oracle import kept_by_sorting

ROWS = 96


def draw(backend, scores, temperature, top_k, top_p, min_p):
    """The tokens, which ids are kept, and the noise that every release has used."""
    rng = np.random.default_rng(0)
    keys, positions = rng.integers(0, 2**32, (len(scores), 2), np.uint32), rng.integers(0, 10**6, len(scores), np.int32)
    drawing = Drawing(np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p), keys, positions)
    tokens, floors = jax.device_get(jax.jit(backend.draw)(scores, np.int32(scores.argmax(1)), drawing))

    def noise(key, position):
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, scores.shape[1:], mode="low")

    kept = (scores - scores.max(1, keepdims=True) >= floors[:, None]) & np.isfinite(scores)
    return tokens, kept, np.asarray(jax.jit(jax.vmap(noise))(keys, positions))


@pytest.mark.parametrize(("vocab", "ties"), [(9003, False), (9003, True), (5, False)])
def test_a_draw_is_the_best_noisy_score_of_those_that_sorting_keeps(any_size, vocab, ties):
    rng = np.random.default_rng(vocab)
    top_k = rng.choice([0, 0, 0, 1, 2, 63, 64, 65, 700, 7000], ROWS) % vocab
    top_p = rng.choice([1e-30, 0.31, 0.9, 0.99, 1, 1], ROWS)
    min_p = rng.choice([0, 0, 0, 0, 0.011, 0.52, 1], ROWS)
    temperature = rng.choice([0.01, 0.7, 1, 1, 2], ROWS)
    scores = (rng.normal(size=(ROWS, vocab)) * rng.choice([0.1, 1, 5], (ROWS, 1)) + 7).astype(np.float32)
    scores = np.round(scores, 1) if ties else scores
    scores[:, ::7] = -np.inf
    tokens, kept, noise = draw(any_size, scores, temperature, top_k, top_p, min_p)
    scaled = (scores.astype(float) - scores.max(1, keepdims=True)) / temperature[:, None]
    for i in range(ROWS):
        # A float32 sum may put the nucleus's edge on either side of a token that lies right on it.
        wobble = 1e-5 if top_p[i] < 1 else 0
        least, most = (kept_by_sorting(scaled[i], top_k[i], top_p[i] * (1 + d), min_p[i]) for d in (-wobble, wobble))
        assert (least & np.isfinite(scores[i]) <= kept[i]).all()
        assert (kept[i] <= most).all()
    np.testing.assert_array_equal(tokens, np.where(kept, scaled + noise, -np.inf).argmax(1))


def test_greedy_rows_and_damaged_rows_beside_one_that_draws(any_size):
    scores = np.random.default_rng(0).normal(size=(4, 9003)).astype(np.float32)
    scores[1], scores[2] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        tokens, _, noise = draw(any_size, scores, [0, 1, 1, 1], [3, 3, 3, 0], [0.5, 0.5, 0.5, 1], [0] * 4)
    assert tokens[[0, 3]].tolist() == [scores[0].argmax(), (scores[3] + noise[3]).argmax()]
    assert 0 <= tokens.min() <= tokens.max() < 9003


@pytest.mark.parametrize("vocab", [20, 1000, 248_320])
def test_top_tokens(vocab):
    scores = np.random.default_rng(0).permutation(2 * vocab).reshape(2, vocab).astype(np.float32)
    scores[1].sort()  # all the best in one run
    values, ids = top_tokens(scores, 20)
    np.testing.assert_array_equal(ids, np.argsort(-scores)[:, :20])
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :20])
