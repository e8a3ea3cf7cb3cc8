"""The `LLM` class as a program uses it."""

import concurrent.futures
import random
import signal

import jax
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import LLM, NotEnoughMemoryError, OptionError, RequestError, SamplingParams
from headrace.engine.core import request

SEEDED = SamplingParams(seed=0, max_tokens=30, ignore_eos=True)


def ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def test_forms_of_a_prompt(llm):
    forms = ["hi", [104, 105], np.array([104, 105]), {"prompt": "hi"}, {"prompt_token_ids": (104, 105)}]
    expected = ids(llm.generate("hi", SEEDED))
    assert [ids(llm.generate(form, SEEDED)) for form in forms] == [expected] * 5
    assert ids(llm.generate(iter(forms), SEEDED)) == expected * 5
    assert ids(llm.generate(np.array([[104, 105]] * 2), SEEDED)) == expected * 2
    assert llm.generate([]) == llm.chat([]) == []


def test_chat(llm):
    conversation = [{"role": "user", "content": "hi"}]
    (result,) = llm.chat(conversation, SEEDED)
    assert result.prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert result.prompt_token_ids == llm.get_tokenizer().apply_chat_template(conversation, add_generation_prompt=True)
    assert ids(llm.chat([conversation] * 2, SEEDED)) == ids(llm.generate(result.prompt, SEEDED)) * 2
    assert 0 < result.metrics.first_token_latency <= result.metrics.latency


def test_context_edge(llm):
    assert llm.max_model_len == 256
    output = llm.generate([1] * 255, parity.params(10))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (1, "length")
    assert len(ids(llm.generate([1] * 200, SamplingParams(ignore_eos=True)))[0]) == 56
    for length in (256, 257):
        with pytest.raises(RequestError, match=f"{length} tokens.*max_model_len"):
            llm.generate([1] * length)
    with pytest.raises(RequestError, match="min_tokens"):
        llm.generate([1] * 250, SamplingParams(min_tokens=10))


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("x" * 300, {}, "300 tokens"),
        ("x" * 10**7, {}, "characters"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "text or a list"),
        (b"hi", {}, "text or a list"),
        ([1.5], {}, "text or a list"),
        ([1, 320], {}, "id 320"),
        ([-1], {}, "id -1"),
        ("\ud83d", {}, "surrogate"),
        ({"promt": "x"}, {}, "exactly one of"),
        ({"prompt": "x", "tools": []}, {}, "does not go with"),
        ("x", {"logit_bias": {999: 1}}, "logit_bias has the id 999"),
        ("x", {"stop_token_ids": [2**40]}, "stop_token_ids"),
    ],
    ids=lambda value: repr(value)[:20],
)
@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_bad_request_is_refused_before_any_is_queued(llm, method, prompt, settings, message):
    with pytest.raises(RequestError, match=f"prompt 1: .*{message}"):
        getattr(llm, method)(["a", prompt, "c"], [SEEDED, SamplingParams(**settings), SEEDED])


def test_mismatched_params(llm):
    with pytest.raises(RequestError, match="2 prompts and 1 SamplingParams"):
        llm.generate(["a", "b"], [SEEDED])
    with pytest.raises(RequestError, match="must be a SamplingParams"):
        llm.generate("a", {"temperature": 0})


def test_streamed_pieces_join_up(llm):
    prompts, settings = (
        ["a", "bcd"],
        SEEDED.clone(n=2, logprobs=1, stop=["e", "\ufffd\ufffd\ufffd\ufffd!"], max_tokens=80),
    )
    pieces = list(llm.stream(prompts, settings))
    for result in llm.generate(prompts, settings):
        mine = [piece for piece in pieces if piece.request_id == result.request_id]
        assert [piece.finished for piece in mine] == [False] * (len(mine) - 1) + [True]
        for whole in result.outputs:
            parts = [part for piece in mine for part in piece.outputs if part.index == whole.index]
            assert "".join(part.text for part in parts) == whole.text
            assert [token for part in parts for token in part.token_ids] == whole.token_ids
            assert [entry for part in parts for entry in part.logprobs] == whole.logprobs
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [whole.finish_reason]


def test_leaving_a_stream_aborts_it(llm):
    for _ in llm.stream(["a"] * 6, SEEDED):
        assert llm.stats().running == 4
        assert llm.stats().cache_usage > 0
        break
    assert llm.stats().running == 0


def finish(llm):
    last = {}
    while llm.has_unfinished_requests():
        last |= {output.request_id: output for output in llm.step()}
    return last


def test_add_step_abort(llm):
    expected = ids(llm.generate("a", SEEDED))
    for name in "abcdef":
        llm.add_request(name, "a", SEEDED)
    with pytest.raises(RequestError, match="request_id"):
        llm.add_request("a", "x")
    llm.step()
    assert (llm.stats().running, llm.stats().waiting) == (4, 2)
    llm.abort(["b", "f", "never added"])
    assert (llm.stats().running, llm.stats().waiting) == (3, 1)
    assert len(llm.generate("x" * 9, SEEDED)) == 1  # it takes none of the others' outputs
    last = finish(llm)
    assert [last[name].outputs[0].finish_reason for name in "abf"] == ["length", "abort", "abort"]
    assert ids(last[name] for name in "acde") == expected * 4
    assert llm.step() == []


def test_a_request_keeps_the_settings_that_it_was_added_with(llm):
    settings = SEEDED.clone(logit_bias={65: 100})
    llm.add_request("a", "a", settings)
    settings.logit_bias[65], settings.max_tokens = -100, 1
    assert finish(llm)["a"].outputs[0].text == "A" * 30


def fail_on_call(monkeypatch, owner, name, count, failure):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*args):
        result = original(*args)
        if next(calls) == count:
            failure()
        return result

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize("where", ["schedule", "admit", "launch", "accept", "update"])
def test_ctrl_c_leaves_the_engine_whole(llm, monkeypatch, where):
    expected, runner = ids(llm.generate("kept", SEEDED)), llm._engine.runner
    llm.add_request("kept", "kept", SEEDED)
    owner = {"admit": runner, "launch": runner, "accept": request.Completion}.get(where, llm._engine.loop.scheduler)
    fail_on_call(monkeypatch, owner, where, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b", "c", "d", "e"], SEEDED)
    assert ids(llm.generate("kept", SEEDED)) == ids(finish(llm).values()) == expected


def test_running_out_of_memory_in_a_step(llm, monkeypatch):
    def lose_the_cache():
        jax.tree.map(lambda array: array.delete(), jax.block_until_ready(llm._engine.runner._state))
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    expected = ids(llm.generate("a", SEEDED))
    fail_on_call(monkeypatch, llm._engine.runner, "launch", 2, lose_the_cache)
    with pytest.raises(NotEnoughMemoryError, match="lower gpu_memory_utilization"):
        llm.generate("a", SEEDED)
    assert ids(llm.generate("a", SEEDED)) == expected


def test_threads_share_an_engine(llm):
    prompts = list("abcdef")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, SEEDED)[0], prompts))
    assert ids(results) == ids(llm.generate(prompts, SEEDED))


def test_nothing_compiles_after_warmup(llm, caplog):
    llm.warmup()
    before, rng = llm.stats().compiles, random.Random(0)
    options = {
        "top_k": 70,
        "top_p": 0.9,
        "logprobs": 3,
        "presence_penalty": 1,
        "logit_bias": {3: 1},
        "n": 2,
        "prompt_logprobs": 1,
        "logprobs_mode": "processed_logprobs",
        "stop": "a",
    }
    with jax.log_compiles():
        for count in (1, 2, 3, 9, 30):
            prompts = tiny.prompts(*(rng.randint(1, 200) for _ in range(count)))
            chosen = [dict(rng.sample(sorted(options.items()), 3), max_tokens=rng.randint(1, 20)) for _ in prompts]
            llm.generate(prompts, [SamplingParams(**settings) for settings in chosen])
    assert llm.stats().compiles == before
    assert not [record for record in caplog.records if record.name.startswith("jax")]


def test_the_checkpoints_defaults_apply_only_with_no_params(tmp_path):
    folder = tiny.write(tmp_path, "qwen3_5")
    tiny.write_json(folder / "generation_config.json", {"top_k": 1, "max_new_tokens": 3, "eos_token_id": [7, 8]})
    llm = tiny.engine(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
    assert ids(llm.generate("a")) == ids(llm.generate("a", parity.params(3)))
    assert ids(llm.generate("a", SamplingParams(logit_bias={8: 100}))) == [[8]]


def test_random_weights_need_only_a_config(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.CONFIGS["qwen3_5"])
    output = tiny.engine(tmp_path, random_weights=True).chat([{"role": "user", "content": "hi"}], SEEDED)[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (30, "length")
    assert len(set(output.token_ids)) > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "bfloat16"),
        ({"quantization": "awq"}, "int4"),
        ({"group_size": 64}, "set quantization"),
        ({"quantization": "int4", "group_size": 128}, "does not divide"),
        ({"tensor_parallel_size": 64}, "needs as many devices"),
        ({"quantize_head": True}, "set quantization"),
        ({"quantization": "int4", "keep_dense": "dwon_proj"}, "names no module"),
        ({"max_model_len": 5000}, "4096"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization=1.5"),
        ({"max_num_seqs": 8, "max_num_batched_tokens": 16}, "raise it to"),
        ({"enable_chunked_prefill": False, "max_model_len": 512, "max_num_batched_tokens": 256}, "must fit"),
        ({"max_num_seq": 2}, "did you mean max_num_seqs"),
    ],
)
def test_bad_options(checkpoint, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(checkpoint("llama"), **options)


def test_real_weights_answer_a_question():
    llm = LLM(tiny.SMOLLM2, max_model_len=256, max_num_seqs=1)
    (result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0))
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"
