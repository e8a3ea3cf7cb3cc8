"""Whatever is drafted, the output is plain decoding's, bit for bit. The drafts here are scripted."""

import dataclasses
import functools
import itertools
import json

import jax
import numpy as np
import parity
import pools
import pytest
import tiny
from headrace.engine import SamplingParams, Steering
from headrace.engine.device import hardware
from headrace.model.backends.native import Native
from oracle import Oracle
from scripted import LENGTH, MOST, SCRIPTS, Pair, bits

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only native kernels give the same bits")

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "logprobs_mode": "processed_logprobs", "prompt_logprobs": 1},
    {"frequency_penalty": 0.3, "presence_penalty": 0.7, "repetition_penalty": 1.1, "top_k": 20},
    {"logit_bias": {7: 1.5}, "n": 2},
    {"stop_token_ids": list(range(0, 256, 16)), "min_tokens": 9},
    {"stop": list("aeiouxyz")},
]


@pytest.fixture(scope="module")
def pairs(checkpoint):
    """With 17 pages, so that four long sequences don't fit."""

    @functools.cache
    def get(family):
        config = {"method": "ngram", "num_speculative_tokens": MOST}
        sizes = tiny.engine(checkpoint(family), max_num_seqs=1, speculative_config=config)._engine.layout
        return Pair(checkpoint(family), kv_cache_memory_bytes=17 * sizes.page_bytes + 6 * sizes.slot_bytes)

    return get


@pytest.fixture(params=["qwen3_5", "llama"])
def pair(pairs, request):
    pair = pairs(request.param)
    pair.llm.reset_prefix_cache()
    return pair


def last_state(llm, length):
    """Of the sequence that ended last, with records applied: its keys and values, states and convolution inputs."""
    engine = llm._engine
    cache, slot = jax.device_get(engine.runner._state.cache), engine.loop.scheduler.slots.empty[-1]
    exact, states = [], []
    for pool in (pools.exported(engine.backend, pool) for pool in cache.layers):
        if not hasattr(pool, "state"):
            exact.append(np.concatenate(pool[cache.page_table[slot]])[:length])
            continue
        state, pending = np.asarray(pool.state[slot], float), 0 if cache.pending is None else cache.pending[slot]
        for i in range(pending):
            key, update, decay = (field[slot, i] for field in jax.tree.leaves(pool.records))
            state = state * decay[:, None, None] + update[:, :, None] * key[:, None]
        states.append(state)
        exact.append(pool.conv_state[slot, pending : pending + 3])
    return exact, states


def check_last_state(pair, result):
    length = len(result.prompt_token_ids + result.outputs[0].token_ids) - 1
    (exact, states), (expected, expected_states) = (last_state(llm, length) for llm in (pair.llm, pair.plain))
    np.testing.assert_equal(exact, expected)
    np.testing.assert_allclose(states, expected_states, atol=1e-6)  # NumPy has applied the last records


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(4))
def test_any_drafts_give_plain_decodings_bits(pair, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(
        pair.llm._engine.loop.scheduler, "_draft_lengths", lambda rows: rng.integers(MOST + 1, size=len(rows)).tolist()
    )
    (prefix,) = tiny.prompts(35, seed=seed)
    prompts = [prefix[: rng.choice([0, 35])] + rng.integers(0, 256, rng.integers(1, 40)).tolist() for _ in range(9)]
    params = [
        SamplingParams(seed=i, max_tokens=int(rng.integers(30, 90)), logprobs=2, ignore_eos=True, **OPTIONS[i % 6])
        for i in range(len(prompts))
    ]
    script = {"wrong": rng.random((SCRIPTS, LENGTH)) < 0.25, "lengths": rng.integers(0, MOST + 2, (SCRIPTS, LENGTH))}
    preemptions = pair.llm.stats().preemptions
    _, drafted, accepted = pair.check(prompts, params, **script)
    assert drafted > accepted > 40
    assert pair.llm.stats().preemptions > preemptions
    (result,), _, _ = pair.check(prompts[:1], params[0], **script)
    check_last_state(pair, result)


# The faults that other engines have shipped


@pytest.mark.parametrize("tokens", range(5, 9))
def test_a_step_with_no_draft_after_one_with_several(pair, tokens):
    lengths = np.where(np.arange(LENGTH) == 10, 3, 0)
    (result,), drafted, accepted = pair.check(tiny.prompts(10), parity.params(tokens), lengths=lengths)
    assert (drafted, accepted) == (3, 3) or tokens == 5
    check_last_state(pair, result)


def test_a_new_prompt_beside_a_row_with_records(pair):
    prompts, params = tiny.prompts(10, 20), parity.params(30)
    expected = pair.plain.generate(prompts, params)
    pair.script(expected)
    pair.llm.add_request("first", prompts[0], params)
    results = pair.llm.step() + pair.llm.step()
    assert pair.llm.stats().accepted_tokens > 0
    pair.llm.add_request("second", prompts[1], params)
    while pair.llm.has_unfinished_requests():
        results += pair.llm.step()
    assert [bits(result) for result in results if result.finished] == list(map(bits, expected))


def test_only_accepted_tokens_are_shared(pair):
    (start,), (a, b) = tiny.prompts(32), tiny.prompts(13, 12, seed=1)
    prompts = [start + a, start + b, start + a]
    for prompt in prompts:
        (result,), drafted, accepted = pair.check([prompt], parity.params(24), wrong=(47, 48, 63))  # at pages' edges
        assert drafted > accepted
    assert result.num_cached_tokens == 32
    (longer,), _, _ = pair.check([result.prompt_token_ids + result.outputs[0].token_ids], parity.params())
    assert longer.num_cached_tokens == (32 if pair.llm._engine.limits.recurrent else 64)


def test_a_reused_slot_forgets_its_records(pair):
    (long,), params = tiny.prompts(10), parity.params(40)
    (expected,) = pair.plain.generate([long], params)
    pair.script([expected], wrong=tuple(range(13, 60, 3)), lengths=3)  # 2 of each 3 are accepted
    pair.llm.add_request("long", long, params)
    pair.llm.step(), pair.llm.step()
    loop = pair.llm._engine.loop
    loop._drain()
    (sequence,) = loop.scheduler.running
    slot = sequence.slot
    loop.scheduler._requeue(sequence)
    pair.llm.add_request("short", [5], params)
    loop.scheduler.waiting.move_to_end(sequence)
    results = pair.llm.step()
    assert [each.slot for each in loop.scheduler.running if each is not sequence] == [slot]
    while pair.llm.has_unfinished_requests():
        results += pair.llm.step()
    finished = {result.request_id: bits(result) for result in results if result.finished}
    assert finished == {"long": bits(expected), "short": bits(pair.plain.generate([[5]], params)[0])}


@pytest.mark.parametrize("ending", ["id", "string", "max_tokens"])
def test_no_token_follows_a_stop(pair, ending):
    prompts, letters = tiny.prompts(10), {"allowed_token_ids": list(range(97, 123)), "frequency_penalty": 2}
    (whole,) = pair.plain.generate(prompts, parity.params(6, **letters))
    tokens = whole.outputs[0].token_ids
    stop = {"id": {"stop_token_ids": [tokens[2]]}, "string": {"stop": chr(tokens[2])}, "max_tokens": {"max_tokens": 3}}
    params = parity.params(**letters | stop[ending])
    (result,), drafted, accepted = pair.check(prompts, params, after=tokens[3:])
    assert (result.outputs[0].token_ids, accepted) == (tokens[:3], 1)
    assert drafted == (1 if ending == "max_tokens" else MOST)


def test_penalties_count_each_draft_once(pair):
    params = parity.params(12, logit_bias={7: 14}, frequency_penalty=2, logprobs_mode="processed_logprobs")
    (result,), drafted, accepted = pair.check(tiny.prompts(10), params)
    tokens = result.outputs[0].token_ids
    assert tokens[:3] == [7, 7, 7] != tokens[-3:]
    assert drafted == accepted > 0


@pytest.mark.parametrize("min_tokens", [2, 3])
def test_an_end_token_drafted_at_min_tokens_and_before(pair, min_tokens):
    prompts, eager = tiny.prompts(10), {"logit_bias": {tiny.END_OF_TEXT: 99}, "ignore_eos": False}
    pair.script(pair.plain.generate(prompts, parity.params(min_tokens=2, **eager)))  # it drafts an end as the third
    params, before = parity.params(min_tokens=min_tokens, **eager), pair.llm.stats()
    (result,) = pair.llm.generate(prompts, params)
    assert result.outputs[0].token_ids.index(tiny.END_OF_TEXT) == min_tokens
    assert bits(result) == bits(pair.plain.generate(prompts, params)[0])
    assert pair.llm.stats().accepted_tokens > before.accepted_tokens


def test_accepted_tokens_have_the_models_logprobs(pair):
    (result,), drafted, accepted = pair.check(tiny.prompts(10), parity.params(16, logprobs=2))
    assert drafted == accepted == 12
    assert parity.worst_gap(result, Oracle(pair.llm._opened.checkpoint.source.folder)) < parity.TOLERANCE


def test_thinking_ends_inside_a_draft(pair):
    """A row with a grammar has the host's drafts, and a row with a budget drafts up to it. A third drafts freely."""
    thinking = [*tiny.prompts(9)[0], tiny.THINK]
    schema = {"json": {"type": "object", "properties": {"a": {"enum": [1]}}, "additionalProperties": False}}
    params = [
        SamplingParams(seed=1, max_tokens=30, structured_outputs=schema, logit_bias={tiny.END_THINK: 6}),
        SamplingParams(seed=1, max_tokens=30, thinking_token_budget=7, ignore_eos=True),
        parity.params(30),
    ]
    results, _, accepted = pair.check([thinking, thinking[1:], [3, 4]], params)
    assert results[0].outputs[0].text.startswith("{")
    assert results[1].outputs[0].token_ids[7] == tiny.END_THINK
    assert accepted > 20


def test_the_tokens_that_a_grammar_forces_are_checked_in_one_step(pair):
    fields = {"first_field": {"type": "boolean"}, "another_field": {"enum": ["left side", "right side"]}}
    schema = {"json": {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}}
    params = SamplingParams(seed=1, max_tokens=80, structured_outputs=schema, logprobs=2, presence_penalty=1)
    (result,), drafted, accepted = pair.check([[3, 4]], params)
    assert json.loads(result.outputs[0].text).keys() == fields.keys()
    assert drafted == accepted > len(result.outputs[0].token_ids) / 2
    for most in (2, 3, 9):  # the limit falls among forced tokens
        pair.check([[3, 4], [5]], [params.clone(max_tokens=most), parity.params(20)])


@pytest.mark.parametrize(
    "settings",
    [
        {"structured_outputs": {"regex": "[ab]{30}c[ab]{9}"}},
        {"structured_outputs": {"regex": "(ab|ba)+"}, "stop": "abbabababa"},
        {"bad_words": ["aab", "bbb"], "allowed_token_ids": [97, 98]},
    ],
    ids=str,
)
def test_a_masked_row_has_drafts_by_lookup(pair, settings):
    """Of two letters, many a guess is wrong, and many a repeat would break the rule."""
    params = [SamplingParams(seed=seed, max_tokens=50, logprobs=1, **settings) for seed in range(3)]
    _, drafted, accepted = pair.check([list(b"abab")] * 3, params)
    assert drafted > accepted > 0


@pytest.mark.parametrize("prompt", [254, 253, 251])
def test_drafts_stop_at_the_context_limit(pair, prompt):
    (result,), drafted, _ = pair.check(tiny.prompts(prompt), parity.params(None))
    output = result.outputs[0]
    assert (len(output.token_ids), output.finish_reason, drafted) == (256 - prompt, "length", 254 - prompt)


# The rest of the engine


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lazy(Native):
    """As on a GPU. Only a step with a prompt has 3 rows here, and it asks for more records than the cache has."""

    def lazy_records(self, rows):
        return 5 if rows > 2 else 2


@pytest.mark.slow
def test_putting_the_write_off_changes_no_bit(checkpoint, monkeypatch):
    choose = hardware.choose_backend

    def lazily(options, *more):
        backend = choose(options, *more)
        return Lazy(**vars(backend)) if options.speculative_config else backend

    monkeypatch.setattr(hardware, "choose_backend", lazily)
    pair = Pair(checkpoint("qwen3_5"), most=2, max_num_seqs=2, max_num_batched_tokens=32)
    lengths = itertools.cycle([2, 0, 0, 1, 2])
    monkeypatch.setattr(pair.llm._engine.loop.scheduler, "_draft_lengths", lambda rows: [next(lengths)] * len(rows))
    params = [parity.params(tokens) for tokens in (60, 9, 14, 5)]
    assert pair.check(tiny.prompts(5, 120, 90, 100), params, wrong=tuple(range(0, 256, 5)))[2] > 5
    assert pair.llm._engine.runner._state.cache.most_records == 2


@pytest.mark.parametrize("event", ["abort", "failure"])
def test_an_abort_or_a_failure_with_drafts_in_flight(pair, event, monkeypatch):
    prompts, params = tiny.prompts(10, 20), parity.params(40)
    expected = pair.plain.generate(prompts, params)
    pair.script(expected, wrong=tuple(range(0, 60, 3)))
    for name, prompt in zip("ab", prompts, strict=True):
        pair.llm.add_request(name, prompt, params)
    for _ in range(5):
        pair.llm.step()
    assert pair.llm._engine.loop._in_flight[0].call.plan.drafts
    if event == "abort":
        pair.llm.abort("a")
        pair.llm.add_request("again", prompts[0], params)
    else:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(pair.llm._engine.runner, "launch", lambda _: 1 / 0)
            pair.llm.step()
    results = {}
    while pair.llm.has_unfinished_requests():
        results |= {result.request_id: bits(result) for result in pair.llm.step()}
    assert [results.get("again", results["a"]), results["b"]] == list(map(bits, expected))


def test_streaming(pair):
    prompts, params = tiny.prompts(10), parity.params(20)
    (expected,) = pair.plain.generate(prompts, params)
    pair.script([expected], wrong=(14,))
    pieces = [result.outputs[0] for result in pair.llm.stream(prompts, params)]
    assert [len(piece.token_ids) for piece in pieces][:3] == [1, 4, 5]
    assert "".join(piece.text for piece in pieces) == expected.outputs[0].text
    assert [entry for piece in pieces for entry in piece.logprobs] == expected.outputs[0].logprobs


@pytest.mark.slow
def test_a_probed_row_joins_one_with_drafts_in_flight(pair):
    prompts, params = tiny.prompts(10, 20), parity.params(30)
    probe = {"hidden_states": [0], "steering": Steering(lambda x, layer, data: x + data, np.ones(64))}
    expected = pair.plain.generate(prompts[:1], params) + pair.plain.generate(prompts[1:], params, **probe)
    pair.script(expected, wrong=tuple(range(0, 60, 3)))
    pair.llm.add_request("first", prompts[0], params)
    results = pair.llm.step() + pair.llm.step()
    (probed,) = pair.llm.generate(prompts[1:], params, **probe)
    while pair.llm.has_unfinished_requests():
        results += pair.llm.step()
    assert [bits(results[-1]), bits(probed)] == list(map(bits, expected))
    np.testing.assert_equal(probed.outputs[0].hidden_states, expected[1].outputs[0].hidden_states)
