"""Mixtures and sliding windows in the engine: what they read and hold, and the features beside them."""

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace import model
from headrace.checkpoints import load_params
from headrace.checkpoints.trees import WeightTree
from headrace.engine import SamplingParams
from headrace.model.weights.building import build_params
from headrace.model.weights.formats import WeightFormat
from oracle import Oracle, log_softmax, round_to_int4
from scripted import Pair

FLOAT32 = WeightFormat(jnp.float32)


@pytest.mark.parametrize("family", ["granite", "gemma3"])
def test_prompts_logprobs_have_the_logits_scale(checkpoint, family):
    (prompt,) = tiny.prompts(40)
    (result,) = tiny.engine(checkpoint(family)).generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
    ours = [entries[token].logprob for token, entries in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    np.testing.assert_allclose(ours, Oracle(checkpoint(family))(prompt)[np.arange(39), prompt[1:]], atol=1e-3)


def test_a_window_ends_where_it_should_across_chunks_and_prefixes(tmp_path):
    folder = tiny.write(tmp_path, "mistral", sliding_window=20, num_hidden_layers=1)
    llm, (prompt,) = tiny.engine(folder, max_num_batched_tokens=32), tiny.prompts(70)

    def after(prompt):
        (result,) = parity.check(llm, Oracle(folder), [prompt], parity.params(1))
        return result.outputs[0].logprobs, result.num_cached_tokens

    whole, _ = after(prompt)
    assert after(prompt) == (whole, 64)
    changed = [after([*prompt[:at], prompt[at] ^ 1, *prompt[at + 1 :]])[0] for at in (49, 50)]
    assert changed[0] == whole != changed[1]


def test_the_pages_held_stop_growing_past_a_window(checkpoint):
    llm = tiny.engine(checkpoint("gemma3"))
    scheduler, held = llm._engine.loop.scheduler, []
    for _ in llm.stream(tiny.prompts(10), parity.params(240)):
        held.append((len(scheduler.pages.holders), len(scheduler.window_pages.holders)))
    assert np.max(held, axis=0).tolist() == [16, 4]


@pytest.mark.slow
def test_longrope_keeps_one_set_of_frequencies(tmp_path):
    folder = tiny.write(tmp_path, "phi3", original_max_position_embeddings=32)
    parity.check(
        tiny.engine(folder, max_model_len=48), Oracle(folder, long_rope=True), tiny.prompts(30), parity.params(10)
    )
    parity.check(tiny.engine(folder, max_model_len=32), Oracle(folder), tiny.prompts(20))
    for length in (32, 33):
        (tokens,) = tiny.prompts(length)
        expected = Oracle(folder, long_rope=length > 32).logits(tokens)
        np.testing.assert_allclose(model.forward(load_params(folder), tokens), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_experts_in_int4_and_a_swap_by_their_own_names(checkpoint, kernels):
    folder = checkpoint("granitemoe")
    tensors = {name: weight * 1.1 for name, weight in tiny.load(folder).items()}
    llm = tiny.engine(folder, quantization="int4", rounding="nearest", group_size=32, kernels=kernels)
    llm.update_weights(tensors)
    rounded = {name: round_to_int4(w, 32) for name, w in tensors.items() if "_proj" in name or "_linear" in name}
    parity.check(llm, Oracle(folder, tensors | rounded), tiny.prompts(5, 70))
    llm.update_weights(llm.params)
    parity.check(llm, Oracle(folder, tensors | rounded), tiny.prompts(5, 70))


def test_a_router_that_is_not_finite_fails_the_request(tmp_path):
    tensors = tiny.load(tiny.write(tmp_path, "mixtral"))
    tensors["model.layers.1.block_sparse_moe.gate.weight"][3, 0] = -np.nan
    tiny.save(tmp_path, tensors)
    assert tiny.engine(tmp_path).generate(tiny.prompts(5), parity.params())[0].outputs[0].finish_reason == "error"


@pytest.mark.slow
def test_drafts_change_nothing_beside_windows_and_experts(checkpoint):
    pair, rng = Pair(checkpoint("gemma4_moe"), max_num_seqs=2), np.random.default_rng(0)
    params = parity.params(90, temperature=1, seed=0)
    _, drafted, accepted = pair.check(tiny.prompts(7, 45), params, wrong=rng.random(256) < 0.3)
    assert 0 < accepted < drafted


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), [("qwen3_5_moe", "mtp"), ("gemma4", "draft_model")])
def test_their_own_drafters(tmp_path, family, method):
    folder = tiny.write(tmp_path, family, **{"mtp_num_hidden_layers": 1} if method == "mtp" else {})
    config = {"method": method} if method == "mtp" else {"model": folder}
    llm = tiny.engine(
        folder, max_num_seqs=1, speculative_config=config | {"num_speculative_tokens_per_batch_size": [[1, 1, 2]]}
    )
    parity.check(llm, Oracle(folder), tiny.prompts(50), parity.params(40, temperature=2, seed=0))
    assert llm.stats().accepted_tokens >= (3 if method == "mtp" else llm.stats().draft_tokens)


@pytest.mark.sweep
@pytest.mark.parametrize("family", tiny.NEWER)
def test_forward_and_its_gradient(checkpoint, family):
    """Along one random direction in all of the weights at once, against a difference of the oracle."""
    folder, (tokens,), rng = checkpoint(family), tiny.prompts(45), np.random.default_rng(0)
    tensors = tiny.load(folder)
    direction = {name: rng.normal(size=w.shape).astype("f") * w.std() + 0.01 for name, w in tensors.items()}

    def loss(params):
        logits = model.forward(params, tokens, remat=True)
        return jax.nn.log_softmax(logits)[-1, 7], logits

    params = load_params(folder)
    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    np.testing.assert_allclose(logits, Oracle(folder).logits(tokens), atol=1e-3)
    as_tree = build_params(params.config, FLOAT32, WeightTree(direction, params.config).fetcher(FLOAT32))
    ours = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, as_tree)))
    moved = ({name: w + h * direction[name].astype(float) for name, w in tensors.items()} for h in (1e-7, -1e-7))
    up, down = (Oracle(folder, each)(tokens)[-1, 7] for each in moved)
    assert ours == pytest.approx((up - down) / 2e-7, rel=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gemma4", "mixtral"])
def test_pure_prefill_and_decode(checkpoint, family):
    params, tokens = load_params(checkpoint(family)), np.array(tiny.prompts(50, 50))
    cache, _ = jax.jit(model.prefill)(params, model.make_cache(params, 2, 50), tokens[:, :49], jnp.array([49, 5]))
    _, hidden = jax.jit(model.decode)(params, cache, tokens[[0, 1], [49, 5]])
    expected = [Oracle(checkpoint(family))(row)[at] for row, at in zip(tokens, (49, 5), strict=True)]
    np.testing.assert_allclose(log_softmax(np.asarray(model.logits(params, hidden))), expected, atol=1e-3)
