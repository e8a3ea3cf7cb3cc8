"""Scoring, logprob modes, hidden states and steering, against the oracle."""

import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import RequestError, SamplingParams, Steering
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.device import lowering
from headrace.engine.device.hardware import Memory
from headrace.engine.device.planner import Planner
from headrace.engine.device.programs.score import ScorePrompt
from headrace.model.backends.xla import Xla
from headrace.model.config.families import REFERENCE_SETTINGS, parse_config
from headrace.model.weights.formats import WeightFormat
from oracle import Oracle, log_softmax

CLOSE = {"abs": parity.TOLERANCE}


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint("qwen3_5"))


def test_scores(llm, oracle):
    llm.reset_prefix_cache()
    context, *continuations = tiny.prompts(150, 1, 7, 100)
    continuations.append([int(oracle(context)[-1].argmax())])
    scores = llm.score(context, continuations)
    for continuation, score in zip(continuations, scores, strict=True):
        rows = oracle(context + continuation)[149:-1]
        expected = rows[np.arange(len(rows)), continuation]
        assert score.token_logprobs == pytest.approx(expected, **CLOSE)
        assert (score.logprob, score.token_ids) == (pytest.approx(expected.sum(), **CLOSE), continuation)
    assert [score.is_greedy for score in scores] == [False, False, False, True]
    assert [score.num_cached_tokens >= 128 for score in scores] == [False, True, True, True]


def test_text_scores_as_its_ids_do(llm):
    (first, second), (third,) = llm.score_batch([("ab", ["c", "é!"]), ([97, 98], [list("é!".encode())])])
    assert (first.token_ids, second.logprob) == ([99], pytest.approx(third.logprob, **CLOSE))


@pytest.mark.parametrize(
    ("context", "continuations", "message"),
    [
        ("", ["a"], "context is empty"),
        ("a", ["b", ""], "continuation 1 is empty"),
        ("a" * 250, ["b" * 7], "257 tokens"),
    ],
)
def test_what_can_not_be_scored(llm, context, continuations, message):
    with pytest.raises(RequestError, match=message):
        llm.score(context, continuations)


def test_prompt_logprobs_are_whole_even_when_the_prompt_is_cached(llm, oracle):
    (prompt,) = tiny.prompts(200)
    llm.generate([prompt] * 2, SamplingParams(max_tokens=1))
    first, *rest = llm.generate(prompt, SamplingParams(max_tokens=2, prompt_logprobs=2))[0].prompt_logprobs
    assert first is None
    for token, entries, row in zip(prompt[1:], rest, oracle(prompt)[:-1], strict=True):
        assert set(entries) == {token, *np.argsort(-row)[:2]}
        assert {i: e.logprob for i, e in entries.items()} == pytest.approx({i: row[i] for i in entries}, **CLOSE)


def test_scoring_8192_positions_of_the_reference_model_takes_under_1_gb():
    config, form, kernels = parse_config(REFERENCE_SETTINGS), WeightFormat(jnp.float32), Xla(gpu=True)
    layout = Planner(config, form, kernels, EngineOptions(), Memory(64 * 10**9, 64 * 10**9)).plan()
    assert layout.most_rows == 8192
    assert lowering.lower(ScorePrompt(), layout).compile().memory_analysis().temp_size_in_bytes < 1e9


def test_each_request_has_its_own_meaning_of_logprob(llm, oracle):
    logits = oracle.logits([5, 6])[-1]
    biased = np.where(np.arange(tiny.VOCAB) < tiny.KNOWN, logits + 2 * (np.arange(tiny.VOCAB) == 9), -np.inf) / 0.5
    expected = {
        "raw_logprobs": log_softmax(logits),
        "temperature_logprobs": log_softmax(logits / 0.5),
        "processed_logprobs": log_softmax(np.where(biased >= np.sort(biased)[-3], biased, -np.inf)),
    }
    settings = [parity.params(1, temperature=0.5, top_k=3, logit_bias={9: 2}, logprobs_mode=mode) for mode in expected]
    for result, (mode, row) in zip(llm.generate([[5, 6]] * 3, settings), expected.items(), strict=True):
        (entries,) = result.outputs[0].logprobs
        assert len(entries) == 3 if mode == "processed_logprobs" else len(entries) >= 5
        assert {i: e.logprob for i, e in entries.items()} == pytest.approx({i: row[i] for i in entries}, **CLOSE)


def test_hidden_states(llm, oracle):
    for result in llm.generate(tiny.prompts(3, 140), parity.params(6), hidden_states=[0, -1]):
        (output,), expected = result.outputs, []
        oracle.logits(result.prompt_token_ids + output.token_ids[:-1], lambda x, _, seen=expected: seen.append(x) or x)
        assert list(output.hidden_states) == [0, -1]
        for layer, states in output.hidden_states.items():
            np.testing.assert_allclose(states, expected[layer], atol=1e-3)
    with pytest.raises(RequestError, match="from -3 to 2"):
        llm.generate([1], hidden_states=[3])


def push(x, layer, vector):
    return x + vector if layer == 1 else x


def test_steering_touches_its_own_request_and_a_new_vector_compiles_nothing(llm, oracle):
    (prompt,), compiles = tiny.prompts(70), []
    for seed in range(2):
        vector = np.random.default_rng(seed).normal(size=64).astype("f")
        llm.reset_prefix_cache()
        llm.add_request("plain", prompt, parity.params())
        llm.add_request("steered", prompt, parity.params(), steering=Steering(push, vector))
        results = {}
        while llm.has_unfinished_requests():
            results |= {result.request_id: result for result in llm.step()}
        steered = lambda tokens, v=vector: log_softmax(oracle.logits(tokens, lambda x, i: push(x, i, v)))  # noqa: E731
        assert parity.worst_gap(results["plain"], oracle) < parity.TOLERANCE
        assert parity.worst_gap(results["steered"], steered) < parity.TOLERANCE
        compiles.append(llm.stats().compiles)
    assert compiles[0] == compiles[1]


@pytest.mark.parametrize(("function", "message"), [(lambda x, *_: x[:3], "shape"), (lambda *_: 1 / 0, "ZeroDivision")])
def test_a_bad_steering_function_is_refused(llm, function, message):
    with pytest.raises(RequestError, match=message):
        llm.generate([1], steering=Steering(function))


def test_a_continuation_in_the_forms_of_a_prompt(llm):
    by_text, *others = llm.score("a", ["bc", {"prompt": "bc"}, {"prompt_token_ids": [98, 99]}])
    for score in (*others, *llm.score("a", {"prompt_token_ids": [98, 99]})):
        assert (score.token_ids, score.logprob) == ([98, 99], pytest.approx(by_text.logprob, abs=1e-4))
