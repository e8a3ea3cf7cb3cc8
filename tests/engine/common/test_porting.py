"""Calls that were written for vLLM."""

import dataclasses
import inspect
import json
import logging

import numpy as np
import pandas as pd
import parity
import pytest
import tiny
from headrace import engine as vllm
from headrace.checkpoints.overrides import overridden
from headrace.engine import LLM, OptionError, RequestError, SamplingParams, run_batch
from headrace.engine.common import vllm_arguments
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.common.request_options import PoolingParams, StructuredOutputsParams
from headrace.engine.core.opened import open_model
from headrace.engine.core.preparer import Preparer
from headrace.engine.serve.options import ServeOptions
from headrace.engine.text.interface import TokenizerInterface
from headrace.model.config.families import parse_config
from headrace.scripts import flags, serve
from oracle import Oracle

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


@pytest.mark.parametrize("options", [EngineOptions, SamplingParams, StructuredOutputsParams, PoolingParams])
def test_each_argument_has_one_fate(options):
    names = [name for fate in options.ported.fates for name in fate.names] + list(options.model_fields)
    assert len(names) == len(set(names))


def test_what_changes_nothing_is_accepted():
    given = {"trust_remote_code": True, "enforce_eager": True, "swap_space": 4, "load_format": "auto"}
    given |= {
        "pipeline_parallel_size": 1,
        "kv_cache_dtype": "auto",
        "cpu_offload_gb": 0,
        "mm_processor_cache_gb": 0,
    }
    assert EngineOptions(**given).settings() == {}
    assert SamplingParams(best_of=1, use_beam_search=False, logits_processors=None, length_penalty=1.0).settings() == {}
    assert SamplingParams(n=3, best_of=3, prompt_logprobs=True).settings() == {"n": 3, "prompt_logprobs": 1}


def test_all_refusals_come_at_once_and_no_hint_misleads():
    with pytest.raises(OptionError) as raised:
        LLM("any", kv_cache_dtype="fp8", cpu_offload_gb=4, max_num_seqs=0, max_seq_len=8, max_model_le=8, dtype="int8")
    lines = str(raised.value).splitlines()
    assert lines[0] == "6 settings are refused:"
    assert [line for line in lines if "did you mean" in line] == [
        "  'max_model_le' is not a setting that headrace implements; did you mean max_model_len?"
    ]
    for fate in (fate for fate in vllm_arguments.ENGINE.fates if fate.kind == "refused"):
        for name in fate.names:
            with pytest.raises(OptionError, match=f"{name}='other' is not implemented") as raised:
                EngineOptions(**{name: "other"})
            assert "did you mean" not in str(raised.value)
    with pytest.raises(OptionError, match=r"(?s)2 settings.*best_of=4.*raise n.*beam search"):
        SamplingParams(best_of=4, use_beam_search=True)


def test_other_names_for_our_options(caplog):
    form = vllm.GuidedDecodingParams(choice=["a"], backend="outlines")
    params = SamplingParams()
    params.guided_decoding = form
    assert params == SamplingParams(guided_decoding=form) == SamplingParams(structured_outputs={"choice": ["a"]})
    params.guided_decoding = vllm.GuidedDecodingParams(choice=["b"])
    assert params.structured_outputs.choice == ["b"]
    params.guided_decoding = None
    assert params.structured_outputs is None
    arguments = dataclasses.asdict(vllm.EngineArgs("m", swap_space=4, max_num_seqs=2, enable_chunked_prefill=None))
    assert arguments.pop("model") == "m"
    assert dict(EngineOptions(**arguments)) == dict(EngineOptions(max_num_seqs=2))
    with pytest.raises(OptionError, match="give only one"):
        SamplingParams(guided_decoding=form, structured_outputs=form)
    config = EngineOptions(
        speculative_model="[ngram]", num_speculative_tokens=5, ngram_prompt_lookup_max=4
    ).speculative_config
    assert (config.method, config.num_speculative_tokens, config.prompt_lookup_max) == ("ngram", 5, 4)
    assert EngineOptions(load_format="dummy").random_weights
    assert [EngineOptions(max_model_len=text).max_model_len for text in ("8k", "8K")] == [8000, 8192]
    assert EngineOptions(dtype="half").dtype == EngineOptions(dtype=np.float16).dtype == "auto"
    assert "bfloat16 on a GPU, and float32 on a CPU" in caplog.text


def test_quantization_may_name_what_a_release_is(checkpoint, tmp_path):
    awq = tiny.write(tmp_path, "llama", quantization_config={"quant_method": "awq", "bits": 4})
    assert open_model(awq, EngineOptions(quantization="AWQ")).options.quantization is None
    for folder, name in ((awq, "gptq"), (checkpoint("llama"), "awq")):
        with pytest.raises(OptionError, match="names a release in that format"):
            open_model(folder, EngineOptions(quantization=name))


def test_the_hub_gets_its_options(checkpoint, monkeypatch):
    calls = []

    def download(name, revision, cache_dir, token, **_):
        calls.append((name, revision, cache_dir, token))
        return checkpoint("llama")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    options = EngineOptions(download_dir="models", hf_token="secret", revision="a", tokenizer_revision="b")
    open_model("some/model", options)
    assert calls == [("some/model", "a", "models", "secret"), ("some/model", "b", "models", "secret")]
    assert "secret" not in f"{options!r} {options.model_dump()}"


def test_options_that_replace_the_models_files(tmp_path):
    folder = tiny.write(tmp_path / "model", "llama")
    tiny.write_json(folder / "generation_config.json", {"temperature": 0.5, "top_k": 3})
    (tmp_path / "own.jinja").write_text("<{{ messages[0].content }}>")

    def opened(**options):
        return open_model(folder, EngineOptions(**options))

    assert opened(generation_config="vllm").default_params == SamplingParams()
    assert opened(override_generation_config={"top_k": 9}).default_params == SamplingParams(temperature=0.5, top_k=9)
    assert opened(hf_overrides={"max_position_embeddings": 99}).checkpoint.config.max_positions == 99
    for template in (tmp_path / "own.jinja", "<{{ messages[0].content }}>"):
        assert (
            Preparer(opened(chat_template=template), 99).tokenize({"messages": [{"role": "user", "content": "a"}]}, 9)[
                0
            ]
            == "<a>"
        )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}},
    ],
    ids=["older", "newer"],
)
def test_ropes_overrides_hold_in_either_spelling(stored, nested):
    def config(settings, overrides):
        text = tiny.CONFIGS["qwen3"] | settings
        return parse_config(overridden({"model_type": "qwen3", "text_config": text} if nested else text, overrides))

    for overrides, theta, scaling in (
        ({"rope_scaling": YARN}, 1e6, YARN),
        ({"text_config": {"rope_parameters": YARN}}, 1e6, YARN),
        ({"rope_theta": 5e6}, 5e6, {"type": "linear", "factor": 2.0}),
        ({"rope_parameters": {"factor": 3.0}}, 1e6, {"type": "linear", "factor": 3.0}),
        ({"rope_scaling": None}, 1e6, None),
    ):
        assert config(stored, overrides) == config({"rope_theta": theta, "rope_scaling": scaling}, {})


def test_older_and_newer_ways_to_give_a_prompt(llm):
    def ids(*arguments, **keywords):
        return [result.prompt_token_ids for result in llm.generate(*arguments, **keywords)]

    assert (
        ids(prompt_token_ids=[[1, 2], [3]], sampling_params=GREEDY)
        == ids(None, GREEDY, [[1, 2], [3]], False)
        == [[1, 2], [3]]
    )
    assert ids(vllm.TokensPrompt(prompt_token_ids=[1, 2]), GREEDY, lora_request=None, priority=None) == [[1, 2]]
    assert ids(vllm.TextPrompt(prompt="abc"), GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 2}) == [[98, 99]]
    assert ids(["a" * 10**6 + "bc", [1, 2, 3]], GREEDY.clone(truncate_prompt_tokens=2)) == [[98, 99], [2, 3]]
    assert len(ids("a" * 300, GREEDY.clone(truncate_prompt_tokens=-1))[0]) == 255
    with pytest.raises(OptionError, match=r"(?s)2 settings.*structured_outputs.*'temperature'"):
        llm.generate("a", guided_options_request={"guided_json": {}}, temperature=0)
    with pytest.raises(RequestError, match="takes no images"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}})


def test_a_cut_prompt_keeps_its_start_and_end_tokens(tmp_path):
    folder = tiny.write(tmp_path, "llama")
    framed = {"type": "BertProcessing", "cls": ["<|im_start|>", tiny.IM_START], "sep": ["<|im_end|>", tiny.IM_END]}
    tiny.write_json(folder / "tokenizer.json", tiny.tokenizer_spec() | {"post_processor": framed})
    opened = open_model(folder, EngineOptions())
    assert Preparer(opened, 99).prepare("abcd", SamplingParams(truncate_prompt_tokens=4)).tokens == [
        tiny.IM_START,
        99,
        100,
        tiny.IM_END,
    ]
    assert TokenizerInterface(opened.tokenizer, "model", 99).encode("abcd", truncation=True, max_length=3) == [
        tiny.IM_START,
        97,
        tiny.IM_END,
    ]


def test_bad_words(llm):
    """With a byte for each token, a word of several letters is banned at its last."""
    params = SamplingParams(seed=0, max_tokens=60, allowed_token_ids=list(b"abc"), temperature=2)
    free, bound = (
        llm.generate("a", params.clone(bad_words=words))[0].outputs[0].text for words in (None, ["c", " aab"])
    )
    assert "c" in free
    assert set(bound) == {"a", "b"}
    assert "aab" not in bound
    assert "aab" in llm.generate("a", params.clone(bad_words="c"))[0].outputs[0].text
    forced = SamplingParams(temperature=0, max_tokens=1, logit_bias={98: 100}, bad_words=["ab"])
    assert llm.generate("a", forced)[0].outputs[0].text == "b"  # the prompt is no part of a word
    with pytest.raises(RequestError, match="leaves nothing to sample"):
        llm.generate("a", params.clone(bad_words=["a", "b", "ac"]))


def test_more_logprobs_and_an_engines_own_mode(llm, checkpoint):
    with pytest.raises(OptionError, match="max_logprobs=20"):
        llm.generate("a", SamplingParams(logprobs=21))
    wide = tiny.engine(checkpoint("llama"), max_logprobs=-1, logprobs_mode="processed_logprobs")
    raw = parity.params(2, logprobs=100, prompt_logprobs=-1, logprobs_mode="raw_logprobs")
    result, processed = wide.generate([[1, 2]] * 2, [raw, SamplingParams(max_tokens=1, logprobs=30, top_k=2)])
    oracle = Oracle(checkpoint("llama"))
    assert parity.worst_gap(result, oracle) < parity.TOLERANCE
    assert {*np.argsort(-oracle([1, 2])[-1])[:100].tolist()} <= result.outputs[0].logprobs[0].keys()
    assert len(result.prompt_logprobs[1]) == tiny.VOCAB
    assert sum(np.exp(entry.logprob) for entry in processed.outputs[0].logprobs[0].values()) == pytest.approx(1)


def test_the_tokenizer(checkpoint):
    """tests/live holds it against transformers'."""
    opened = open_model(checkpoint("llama"), EngineOptions())
    tokenizer = TokenizerInterface(opened.tokenizer, "model", 256)
    assert (len(tokenizer), tokenizer.vocab_size, tokenizer.eos_token, tokenizer.pad_token_id) == (
        261,
        256,
        "<|im_end|>",
        None,
    )
    assert tokenizer("ab").input_ids == [97, 98]
    with pytest.raises(RequestError, match="pad_token"):
        tokenizer(["ab", "c"], padding=True)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "left"
    padded = tokenizer(["ab", "c"], padding=True, return_tensors="np")
    assert (padded["input_ids"].tolist(), padded["attention_mask"].tolist()) == (
        [[97, 98], [258, 99]],
        [[1, 1], [0, 1]],
    )
    assert tokenizer.batch_decode(padded.input_ids, skip_special_tokens=True) == ["ab", "c"]
    assert tokenizer.convert_tokens_to_ids(["a", "<think>", "no such"]) == [97, tiny.THINK, None]
    tokenizer.chat_template = "{{ messages[0].content }}!"
    conversations = [[{"role": "user", "content": text}] for text in "ab"]
    assert tokenizer.apply_chat_template(conversations, tokenize=False) == ["a!", "b!"]
    assert Preparer(opened, 99).tokenize({"messages": conversations[0]}, 9)[0] == "a!"
    for refused in (
        lambda: tokenizer("a", return_offsets_mapping=True),
        lambda: tokenizer.decode([1], clean_up_tokenization_spaces=True),
        lambda: tokenizer.apply_chat_template(conversations[0], return_tensors="tf"),
        lambda: setattr(tokenizer, "eos_token", "a"),
    ):
        with pytest.raises(RequestError):
            refused()


def parsed(line):
    values = flags.new_flags()
    serve.define(values)
    flags.parse(values, line.split(), vllm=True)
    return (
        values.model,
        EngineOptions(**flags.given(values, EngineOptions)).settings(),
        flags.given(values, ServeOptions),
    )


def test_a_line_for_vllm_serve():
    line = """Qwen/Qwen3.5-4B --port 9 -tp 2 --max-model-len 8k --dtype half --trust-remote-code
    --enable-auto-tool-choice
    --tool-call-parser hermes --reasoning-parser=qwen3 --no-enable-prefix-caching --limit-mm-per-prompt.image 0
    --lora-modules a=x {"name":"b","path":"y"} --chat-template t.jinja --load-format dummy --api-key --odd-key"""
    own = {"tensor_parallel_size": 2, "max_model_len": 8000, "dtype": "auto", "enable_prefix_caching": False}
    own |= {"lora_modules": {"a": "x", "b": "y"}, "chat_template": "t.jinja", "random_weights": True}
    own["limit_mm_per_prompt"] = {"image": 0}
    assert parsed(line) == ("Qwen/Qwen3.5-4B", own, {"port": 9, "api_key": "--odd-key"})
    assert parsed("--enforce-eager some/model")[0] == "some/model"
    with pytest.raises(OptionError, match=r"(?s)3 settings.*kv_cache_dtype.*proxy.*--prot is not a flag"):
        parsed("m --kv-cache-dtype fp8 --ssl-keyfile k --prot 1")
    with pytest.raises(OptionError, match="give the model first"):
        parsed("--swap-space 4 some/model")
    for line in ("one two", "--api-key a b --model m", "m --served-model-name a b"):
        with pytest.raises(OptionError, match="stray word"):
            parsed(line)
    assert parsed("m --kv-cache-memory-bytes 1G")[1] == {"kv_cache_memory_bytes": 2**30}


def test_manners_in_a_notebook(llm):
    assert repr(llm).endswith("float32, max_model_len=256)")
    assert repr(llm.params) == "Params(3 layers, hidden_size=64, vocab=320, 0.7 MB in 33 arrays)"
    assert inspect.signature(LLM).parameters["max_loras"].default == 4
    assert EngineOptions.model_fields.keys() <= inspect.signature(vllm.AsyncLLM).parameters.keys()
    assert vllm.__version__.count(".") == 2


def test_a_job_on_a_list_or_a_dataframe(llm, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "headrace")
    rows = [
        {"id": 7, "prompt": "ab", "max_tokens": 2, "note": "x"},
        {"id": 3, "prompt": "c", "max_tokens": None, "note": None},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_batch(llm, tmp_path / "in.jsonl", tmp_path / "out.jsonl", GREEDY, ordered=True)
    expected = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert run_batch(llm, rows, sampling_params=GREEDY).results == expected
    for frame in (pd.DataFrame(rows), pd.DataFrame(rows).convert_dtypes()):
        results = run_batch(llm, frame, sampling_params=GREEDY, setting_columns="max_tokens").results
        assert [result.pop("max_tokens") for result in results] == [2, None]
        assert [result | {"input_digest": 0} for result in results] == [each | {"input_digest": 0} for each in expected]
    assert run_batch(llm, rows, tmp_path / "out.jsonl", GREEDY).resumed == 2
    text, conversation, wrong = run_batch(llm, ["c", [{"role": "user", "content": "a"}], 5], None, GREEDY).results
    assert (text["text"], conversation["finish_reason"]) == (expected[1]["text"], "length")
    assert "a row is a mapping" in wrong["error"]["message"]
    with pytest.raises(OptionError, match="sheet is for a file"):
        run_batch(llm, rows, sheet="a")
