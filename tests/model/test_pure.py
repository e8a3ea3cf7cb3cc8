"""The public pure functions, under a caller's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from headrace import model
from headrace.checkpoints import load_params
from headrace.model import pure
from headrace.model.config.families import parse_config
from headrace.model.weights.building import abstract_params
from headrace.model.weights.formats import WeightFormat
from oracle import Oracle, log_softmax

TOKENS = np.array(tiny.prompts(40, 40))


@pytest.fixture(scope="module")
def hybrid(checkpoint):
    return load_params(checkpoint("qwen3_5")), Oracle(checkpoint("qwen3_5"))


def test_forward_under_jit_and_vmap(hybrid):
    params, oracle = hybrid
    logits = jax.jit(jax.vmap(model.forward, (None, 0)))(params, TOKENS)
    np.testing.assert_allclose(logits, [oracle.logits(row) for row in TOKENS], atol=1e-3)


def test_the_gradient_equals_a_difference_of_the_oracle(hybrid, checkpoint):
    params, _ = hybrid
    gradient = jax.jit(jax.grad(lambda p: model.forward(p, TOKENS[0], remat=True)[-1, 7]))(params)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    for name, ours in (
        ("model.layers.0.linear_attn.A_log", gradient.layers[0].mixer.a_log),
        ("model.layers.1.self_attn.o_proj.weight", gradient.layers[1].mixer.out.weight),
        ("model.embed_tokens.weight", gradient.embedding),
    ):
        direction, tensors = np.random.default_rng(0).normal(size=ours.shape), tiny.load(checkpoint("qwen3_5"))
        moved = (Oracle(checkpoint("qwen3_5"), tensors | {name: tensors[name] + h * direction}) for h in (1e-6, -1e-6))
        up, down = (oracle.logits(TOKENS[0])[-1, 7] for oracle in moved)
        assert (ours * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_token_logprobs_and_their_gradient(checkpoint, family, monkeypatch):
    """Over several runs of queries and of logits, neither of which divides the length."""
    monkeypatch.setattr(pure, "_LOGITS_AT_ONCE", 1)
    params, tokens = load_params(checkpoint(family)), np.array(tiny.prompts(150, 150, 150))
    weights = np.random.default_rng(0).normal(size=(3, 149))

    def from_forward(params):
        logprobs = jax.nn.log_softmax(model.forward(params, tokens)[:, :-1] / 0.7)
        return (jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0] * weights).mean()

    def own(params):
        logprobs = model.token_logprobs(params, tokens, temperature=0.7)
        return (logprobs * weights).mean(), logprobs

    gradient, logprobs = jax.jit(jax.grad(own, has_aux=True))(params)
    for row, got in zip(tokens, logprobs, strict=True):
        expected = log_softmax(Oracle(checkpoint(family)).logits(row) / 0.7)[np.arange(149), row[1:]]
        np.testing.assert_allclose(got, expected, atol=1e-3)
    for ours, theirs in zip(*map(jax.tree.leaves, (gradient, jax.jit(jax.grad(from_forward))(params))), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs) + 1e-7  # 0 for a scale that a norm undoes


def test_token_logprobs_of_an_unknown_id(hybrid):
    logprobs = jax.jit(model.token_logprobs)(hybrid[0], np.array([[1, 2, tiny.VOCAB], [1, 2, 3]]))
    assert np.isnan(logprobs).tolist() == [[True, True], [False, False]]


@pytest.mark.slow
def test_a_gradient_at_real_lengths_fits_in_6_gb():
    """SmolLM2-135M's shape, and 8 sequences of 2,048 tokens. It is only compiled."""
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
    params = abstract_params(
        parse_config(sizes | {"model_type": "llama", "tie_word_embeddings": True}), WeightFormat(jnp.float32)
    )
    gradient = jax.jit(jax.grad(lambda params, tokens: model.token_logprobs(params, tokens).mean()))
    memory = gradient.lower(params, jax.ShapeDtypeStruct((8, 2048), jnp.int32)).compile().memory_analysis()
    print(memory)
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes < 6e9


def test_prefill_and_decode_with_ragged_lengths(hybrid):
    params, oracle = hybrid
    prefill, decode = jax.jit(model.prefill, donate_argnums=1), jax.jit(model.decode, donate_argnums=1)
    cache, _ = prefill(params, model.make_cache(params, 2, max_len=40), TOKENS[:, :20], jnp.array([20, 5]))
    cache, hidden = prefill(params, cache, np.array([TOKENS[0, 20:], TOKENS[1, 5:25]]), jnp.array([19, 20]))
    np.testing.assert_allclose(model.logits(params, hidden[1]), oracle.logits(TOKENS[1, :25])[5:], atol=1e-3)
    cache, hidden = decode(params, cache, np.array([TOKENS[0, 39], TOKENS[1, 25]]))
    expected = [oracle.logits(TOKENS[0])[39], oracle.logits(TOKENS[1])[25]]
    np.testing.assert_allclose(model.logits(params, hidden), expected, atol=1e-3)
    assert cache.lengths.tolist() == [40, 26]

    cache, hidden = decode(params, cache, np.array([1, 1]))  # the first has no room
    assert np.isnan(hidden).all(1).tolist() == [True, False]
    assert np.isnan(decode(params, cache, np.array([1, tiny.VOCAB]))[1]).all()
