"""Sampling, against sorting and arithmetic in NumPy."""

import collections
import dataclasses

import numpy as np
import parity
import pytest
import tiny
from headrace.engine import OptionError, RequestError, SamplingParams
from headrace.engine.device import hardware
from oracle import Oracle, kept_by_sorting


@pytest.fixture
def oracle(checkpoint):
    return Oracle(checkpoint("qwen3_5"))


def tokens_of(llm, prompt=(1, 2, 3), **settings):
    (result,) = llm.generate([list(prompt)], SamplingParams(**{"max_tokens": 12, "ignore_eos": True} | settings))
    return [output.token_ids for output in result.outputs]


@pytest.mark.parametrize("settings", [{}, {"top_k": 100, "top_p": 0.9}, {"min_p": 0.2}])
def test_draws_follow_the_distribution(llm, oracle, settings):
    scores = oracle([1, 2, 3])[-1, : tiny.KNOWN] / 0.7
    kept = kept_by_sorting(scores, settings.get("top_k", 0), settings.get("top_p", 1), settings.get("min_p", 0))
    expected = np.exp(scores) * kept / np.exp(scores[kept]).sum() * 2000
    draws = [token for (token,) in tokens_of(llm, n=2000, max_tokens=1, temperature=0.7, seed=0, **settings)]
    counts = np.bincount(draws, minlength=tiny.KNOWN)
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < kept.sum() + 5 * np.sqrt(2 * kept.sum())


def test_seeds(llm):
    eight = tokens_of(llm, n=8, seed=3)
    assert eight == tokens_of(llm, n=8, seed=3)
    everything = eight + tokens_of(llm, n=8, seed=4) + tokens_of(llm, n=8) + tokens_of(llm, n=8, seed=-1)
    assert len(set(map(tuple, everything + tokens_of(llm, n=8, seed=-1)))) == 40


def test_a_seeded_request_ignores_its_neighbours(llm):
    others = [SamplingParams(max_tokens=20, top_p=0.5, presence_penalty=2, logit_bias={5: 9}, logprobs=2)] * 5
    mine = SamplingParams(max_tokens=12, ignore_eos=True, seed=3)
    results = llm.generate([*tiny.prompts(9, 40, 3, 70, 2), [1, 2, 3]], [*others, mine])
    assert [results[-1].outputs[0].token_ids] == tokens_of(llm, seed=3)


def test_noise_is_fresh_at_each_position(llm):
    assert len(set(tokens_of(llm, seed=0, temperature=2, max_tokens=100)[0])) > 60


def test_the_engines_seed_fixes_unseeded_requests(checkpoint):
    first, again, other = (tokens_of(tiny.engine(checkpoint("qwen3_5"), seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("settings", [{"top_k": 20, "top_p": 0.8}, {"min_p": 0.3}, {"top_p": 0.1}, {"top_k": 64}])
def test_a_draw_among_the_candidates_is_the_draw_among_all(llm, settings):
    """The neighbour truncates nothing, so beside it the whole vocabulary gets noise."""
    mine = SamplingParams(max_tokens=40, ignore_eos=True, seed=3, **settings)
    results = llm.generate([[9], [1, 2, 3]], [SamplingParams(max_tokens=40, ignore_eos=True), mine])
    assert [results[1].outputs[0].token_ids] == tokens_of(llm, max_tokens=40, seed=3, **settings)


@pytest.mark.slow
def test_a_fixed_number_of_turns_gives_what_a_loop_that_data_decides_gives(llm, checkpoint, monkeypatch):
    """As on a GPU. Rows end at different steps of a call, by length and by a stop, and one needs the bisection."""
    backend = dataclasses.replace(llm._engine.backend, loops="fixed")
    monkeypatch.setattr(hardware, "choose_backend", lambda *_: backend)
    (greedy,) = tokens_of(llm, temperature=0)
    settings = [
        SamplingParams(temperature=0, stop_token_ids=[greedy[6]], max_tokens=12),
        SamplingParams(top_k=100, top_p=0.95, seed=1, max_tokens=3, logprobs=1, prompt_logprobs=0),
    ]
    prompts = [[1, 2, 3], *tiny.prompts(50)]
    fixed, usual = (each.generate(prompts, settings) for each in (tiny.engine(checkpoint("qwen3_5")), llm))
    assert [(r.outputs, r.prompt_logprobs) for r in fixed] == [(r.outputs, r.prompt_logprobs) for r in usual]
    assert fixed[0].outputs[0].finish_reason == "stop"


def test_top_k_edges(llm):
    settings = [SamplingParams(top_k=k, seed=5, max_tokens=12, ignore_eos=True) for k in (0, -1, 1_000_000, 1)]
    *free, one = (result.outputs[0].token_ids for result in llm.generate([[1, 2, 3]] * 4, settings))
    assert free[0] == free[1] == free[2] != one
    assert [one] == tokens_of(llm, temperature=0) == tokens_of(llm, top_p=1e-300) == tokens_of(llm, min_p=1)


def greedy_by_hand(oracle, prompt, steps, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=()):
    output = []
    for _ in range(steps):
        logits = oracle.logits(prompt + output)[-1, : tiny.KNOWN]
        for token, bias in dict(logit_bias).items():
            logits[token] += bias
        for token in set(prompt + output):
            logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
        for token, count in collections.Counter(output).items():
            logits[token] -= presence_penalty + count * frequency_penalty
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 2, "logit_bias": dict.fromkeys(range(tiny.KNOWN), -5)},  # every logit is negative
        {"presence_penalty": -1.5},
        {"frequency_penalty": 1, "presence_penalty": 0.5, "logit_bias": {9: 8, 10: 6}},
    ],
)
def test_penalties_and_bias(llm, oracle, settings):
    prompt = list(range(100, 200))
    expected = greedy_by_hand(oracle, prompt, 16, **settings)
    assert tokens_of(llm, prompt, temperature=0, max_tokens=16, **settings) == [expected]
    assert expected != greedy_by_hand(oracle, prompt, 16)


def test_preemption_keeps_counts_and_random_stream(llm, checkpoint):
    size = (
        256 // llm._engine.layout.limits.block_size * llm._engine.layout.page_bytes + 2 * llm._engine.layout.slot_bytes
    )
    tight = tiny.engine(checkpoint("qwen3_5"), kv_cache_memory_bytes=size, max_num_seqs=2, max_model_len=192)
    settings = {"n": 2, "seed": 1, "max_tokens": 180, "frequency_penalty": 1, "repetition_penalty": 1.5}
    assert tokens_of(tight, **settings) == tokens_of(llm, **settings)
    assert tight.stats().preemptions > 0


def test_ids_with_no_text_are_never_sampled_but_are_accepted(llm):
    (tokens,) = tokens_of(llm, [300, 319], logit_bias={300: 100}, temperature=2, max_tokens=100)
    assert max(tokens) < tiny.KNOWN
    assert llm.get_tokenizer().decode([104, 300, 105]) == "hi"


def test_allowed_token_ids(llm):
    assert set(tokens_of(llm, allowed_token_ids=[4, 9, 300], max_tokens=50)[0]) == {4, 9}
    with pytest.raises(RequestError, match="nothing to sample"):
        tokens_of(llm, allowed_token_ids=[4, 300], stop_token_ids=[4], min_tokens=1)


def finish(llm, token, **settings):
    settings = SamplingParams(**{"temperature": 0, "logit_bias": {token: 100}, "max_tokens": 6} | settings)
    output = llm.generate("hi", settings)[0].outputs[0]
    return output.token_ids, output.text, output.finish_reason, output.stop_reason


def test_end_tokens(llm):
    assert finish(llm, tiny.IM_END) == ([tiny.IM_END], "", "stop", None)  # named by the tokenizer
    assert finish(llm, tiny.END_OF_TEXT) == ([tiny.END_OF_TEXT], "", "stop", tiny.END_OF_TEXT)  # by the config
    assert finish(llm, tiny.IM_END, ignore_eos=True) == ([tiny.IM_END] * 6, "", "length", None)
    assert finish(llm, tiny.IM_END, ignore_eos=True, skip_special_tokens=False)[1] == "<|im_end|>" * 6
    assert finish(llm, 65, stop_token_ids=[65], ignore_eos=True) == ([65], "", "stop", 65)
    assert finish(llm, 65, stop_token_ids=[65], include_stop_str_in_output=True) == ([65], "A", "stop", 65)
    assert finish(llm, 65, stop="AAA") == ([65] * 3, "", "stop", "AAA")
    assert finish(llm, 65, detokenize=False) == ([65] * 6, "", "length", None)


def test_min_tokens(llm):
    tokens, _, reason, _ = finish(llm, tiny.IM_END, min_tokens=3)
    assert (tokens.index(tiny.IM_END), len(tokens), reason) == (3, 4, "stop")
    assert finish(llm, 65, stop="A", min_tokens=3) == ([65] * 4, "AAA", "stop", "A")


def test_logprobs_are_raw_and_ranked(llm, oracle):
    (result,) = llm.generate([1, 2, 3], parity.params(temperature=2, seed=0, logit_bias={7: 4}, logprobs=20))
    assert parity.worst_gap(result, oracle) < parity.TOLERANCE
    output = result.outputs[0]
    for i, (token, entries) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
        order = np.argsort(-oracle([1, 2, 3, *output.token_ids[:i]])[-1]).tolist()
        assert {t: e.rank for t, e in entries.items()} == {t: order.index(t) + 1 for t in [token, *order[:20]]}
    assert output.cumulative_logprob == pytest.approx(sum(next(iter(e.values())).logprob for e in output.logprobs))
    (only,) = llm.generate("x", parity.params(1, logprobs=0, logit_bias={65: 100}))[0].outputs[0].logprobs
    assert [(token, entry.decoded_token) for token, entry in only.items()] == [(65, "A")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"temperature": "1"}, "must be a number"),
        ({"top_p": 0}, "top_p=0"),
        ({"top_k": 1.5}, "top_k=1.5"),
        ({"max_tokens": -1}, "max_tokens=-1"),
        ({"logprobs": -2}, "logprobs=-2"),
        ({"max_tokens": True}, "must be a number"),
        ({"min_tokens": 5, "max_tokens": 4}, "above max_tokens"),
        ({"n": 2, "temperature": 0}, "equal samples"),
        ({"stop": ""}, "stop"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop": "x", "detokenize": False}, "need detokenize"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"max_token": 5}, "did you mean max_tokens"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(OptionError, match=message):
        SamplingParams(**settings)


def test_settings_take_numpy_values_and_check_assignment():
    params = SamplingParams(max_tokens=np.int64(4), top_p=np.float32(0.5), stop="a,b", logit_bias={"7": 1})
    assert (params.max_tokens, params.top_p, params.stop, params.logit_bias) == (4, 0.5, ["a,b"], {7: 1.0})
    with pytest.raises(OptionError, match="above max_tokens"):
        params.min_tokens = 5
    params.min_tokens += 2
    assert params.clone().min_tokens == 2
