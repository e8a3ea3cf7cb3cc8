"""LoRA adapters against the oracle on merged weights."""

import json
import shutil

import jax
import lora
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_lora, load_params
from headrace.engine import CheckpointError, LoRARequest, RequestError, SamplingParams, check_batch, run_batch
from headrace.engine.device import hardware
from headrace.engine.device.hardware import Memory
from headrace.model import init_lora
from headrace.scripts.main import main
from oracle import Oracle, round_to_int4
from safetensors.numpy import load_file, save_file

LORA = {"enable_lora": True, "max_loras": 2}


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint("qwen3_5")


@pytest.fixture(scope="module")
def engine(base):
    return tiny.engine(base, **LORA)


def request(folder, name="any"):
    return LoRARequest(name, 1, folder)


def check_a_mixed_batch(llm, base, tmp_path, changes=None):
    """Three adapters and none, in two places. `changes` are what the engine has done to the base weights."""
    settings = [{"whole": True}, {"only": "self_attn"}, {"r": 16, "lora_alpha": 32, "whole": True}]
    merged = [lora.write(tmp_path / str(i), base, seed=i, **own) for i, own in enumerate(settings)]
    requests = [request(tmp_path / str(i)) for i in range(3)] + [None]
    order = [0, 3, 1, 0, 2, 1]
    prompts = tiny.prompts(5, 20, 7, 9, 3, 150)
    results = llm.generate(prompts, parity.params(6), lora_request=[requests[i] for i in order])
    for i, result in zip(order, results, strict=True):
        tensors = [*merged, tiny.load(base)][i]
        tensors = {name: value + (changes or {}).get(name, 0) for name, value in tensors.items()}
        assert parity.worst_gap(result, Oracle(base, tensors)) < parity.TOLERANCE
    assert parity.worst_gap(results[0], Oracle(base)) > 0.1
    return results, prompts, [requests[i] for i in order]


def test_a_row_gets_its_own_adapter_and_the_same_bits_as_alone(engine, base, tmp_path):
    results, prompts, requests = check_a_mixed_batch(engine, base, tmp_path)
    for result, prompt, own in zip(results, prompts, requests, strict=True):
        engine.reset_prefix_cache()
        (alone,) = engine.generate(prompt, parity.params(6), lora_request=own)
        assert alone.outputs[0].logprobs == result.outputs[0].logprobs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {"kernels": "xla"}),
        ("phi3", {"max_model_len": 192}),
        ("gemma4", {}),
        ("mixtral", {}),
        ("qwen3_5_moe", {"tensor_parallel_size": 2}),
        (
            "llama",
            {
                "speculative_config": {
                    "method": "ngram",
                    "prompt_lookup_min": 1,
                    "num_speculative_tokens_per_batch_size": [[1, 4, 2]],
                }
            },
        ),
    ],
    ids=str,
)
def test_other_engines(checkpoint, tmp_path, family, options):
    check_a_mixed_batch(tiny.engine(checkpoint(family), **LORA, **options), checkpoint(family), tmp_path)


@pytest.mark.slow
def test_on_int4_weights(checkpoint, tmp_path):
    base = checkpoint("llama")
    tensors = tiny.load(base)
    changes = {name: round_to_int4(w, 32) - w for name, w in tensors.items() if name.endswith("proj.weight")}
    check_a_mixed_batch(
        tiny.engine(base, quantization="int4", rounding="nearest", group_size=32, **LORA), base, tmp_path, changes
    )


def test_a_prefix_never_outlives_its_adapter_and_replacing_one_compiles_nothing(engine, base, tmp_path):
    (prompt,) = tiny.prompts(70, seed=5)

    def run(adapter, tensors):
        results = [engine.generate(prompt, parity.params(2), lora_request=adapter)[0] for _ in range(3)]
        assert parity.worst_gap(results[-1], Oracle(base, tensors)) < parity.TOLERANCE
        assert (results[0].num_cached_tokens, results[-1].num_cached_tokens) == (0, 64)
        return engine.stats().compiles

    compiles = run(None, None)
    for seed in (7, 8):
        assert run(request(tmp_path), lora.write(tmp_path, base, seed)) == compiles


def test_a_tree_is_copied_and_served_with_no_compile(engine, base, tmp_path):
    oracle = Oracle(base, lora.write(tmp_path, base, whole=True))
    tree = load_lora(tmp_path, load_params(base))
    parity.check(engine, Oracle(base), [[1, 2, 3]], parity.params(2))
    compiles = engine.stats().compiles
    served = LoRARequest("any", 1, tree)
    for leaf in jax.tree.leaves(tree):
        leaf.delete()  # as an update that donates it would
    shutil.rmtree(tmp_path)
    (result,) = engine.generate([1, 2, 3], parity.params(2), lora_request=served)
    assert parity.worst_gap(result, oracle) < parity.TOLERANCE
    assert engine.stats().compiles == compiles
    with pytest.raises(CheckpointError, match="diverged"):
        LoRARequest("any", 1, jax.tree.map(lambda array: array * np.nan, served.lora))
    with pytest.raises(CheckpointError, match="rank 17, above max_lora_rank=16"):
        engine.generate("a", lora_request=LoRARequest("any", 1, init_lora(engine.params, jax.random.key(0), rank=17)))


def test_the_digest_that_stored_jobs_hold_is_unchanged(engine, base, tmp_path):
    lora.write(tmp_path, base, use_rslora=True)
    assert engine._opened.adapters.find(request(tmp_path)).digest.hex()[:32] == "43adce89c919085ff46b2371c0e8d9ff"


def test_the_experts_have_room_only_if_it_may_be_used(checkpoint, tmp_path):
    base = checkpoint("mixtral")
    lora.write(tmp_path / "plain", base)
    lora.write(tmp_path / "routed", base, whole=True)

    def ranks(**options):
        return tiny.engine(base, **options)._engine.layout.adapter_ranks

    assert ranks(enable_lora=True) == (16, 16)
    assert ranks(lora_modules={"a": tmp_path / "routed"}) == (16, 3)
    llm = tiny.engine(base, lora_modules={"a": tmp_path / "plain"})
    with pytest.raises(RequestError, match="rank 3 on the routed experts, above max_expert_lora_rank=0"):
        llm.generate("a", lora_request=request(tmp_path / "routed"))
    with pytest.raises(CheckpointError, match="max_expert_lora_rank=2"):
        ranks(lora_modules={"a": tmp_path / "routed"}, max_expert_lora_rank=2)


def test_a_mixture_starts_without_room_for_its_experts_adapters(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "measure_memory", lambda *_: Memory(10**9, 10**9))
    llm = tiny.engine(checkpoint("mixtral"), enable_lora=True, max_lora_rank=512, max_loras=64)
    assert llm._engine.layout.adapter_ranks == (512, 0)
    assert "Adapters of the routed experts will be refused" in caplog.text


def test_scoring_a_swap_and_a_sleep_keep_the_adapter(engine, base, tmp_path):
    oracle = Oracle(base, lora.write(tmp_path, base, whole=True))
    engine.add_request("a", [1, 2, 3], parity.params(30), lora_request=request(tmp_path))
    engine.step()
    engine.update_weights(tiny.load(base))
    engine.sleep()
    engine.wake_up()
    while engine.has_unfinished_requests():
        outputs = engine.step()
    assert parity.worst_gap(outputs[0], oracle) < parity.TOLERANCE
    (score,) = engine.score([1, 2], [[3]], lora_request=request(tmp_path))
    assert score.logprob == pytest.approx(oracle([1, 2, 3])[1, 3], abs=1e-3)


@pytest.mark.parametrize(
    "saved",
    [
        {"prefix": "model.language_model."},
        {
            "r": 4,
            "lora_alpha": 8,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 16},
            "ranks": {"v_proj": 16},
            "scales": {"": 4, "v_proj": 2},
        },
        {"alpha_pattern": {"proj": 99, r"layers\.\d+\.mlp\.up_proj": 9, "up_proj": 99}, "scales": {"up_proj": 3}},
    ],
    ids=["a multimodal model's names", "rslora and ranks", "the first pattern that matches after a dot"],
)
def test_names_and_scales(engine, base, tmp_path, saved):
    merged = lora.write(tmp_path, base, **saved)
    (result,) = engine.generate([1, 2, 3], parity.params(2), lora_request=request(tmp_path))
    assert parity.worst_gap(result, Oracle(base, merged)) < parity.TOLERANCE


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"use_dora": True}, "use_dora"),
        ({"use_something_new": True}, "use_something_new"),
        ({"arrow_config": {"top_k": 2}}, "arrow_config"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 17}, "rank 17, above max_lora_rank=16"),
        ({"ranks": {"q_proj": 2}}, "q_proj.lora_A.* implies floats of rank 3"),
        ({"alpha_pattern": {"(a+)+b": 1}}, "too intricate"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"only": "nothing"}, "adapts nothing"),
    ],
    ids=str,
)
def test_what_is_more_than_lora_is_refused_by_name(engine, base, tmp_path, config, message):
    lora.write(tmp_path, base, **config)
    with pytest.raises(CheckpointError, match=message):
        engine.generate("a", lora_request=request(tmp_path))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lm_head.base_layer.weight", np.ones((320, 64)), "a head that differs"),
        ("lm_head.base_layer.weight", np.ones((321, 64)), "a head that differs"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", np.ones((3, 65)), r"as a matrix of \[\d+, 65\]"),
        ("model.embed_tokens.lora_embedding_A", np.ones((3, 320)), "lora_embedding_A"),
        ("model.layers.9.mlp.up_proj.lora_A.weight", np.ones((3, 64)), "layers.9"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", np.full((3, 64), np.nan), "NaN"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", None, "no lora_A"),
    ],
)
def test_every_tensor_is_used_or_named(engine, base, tmp_path, name, value, message):
    lora.write(tmp_path, base)
    tensors = load_file(tmp_path / "adapter_model.safetensors") | {f"base_model.model.{name}": value}
    save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        engine.generate("a", lora_request=request(tmp_path))


def test_mistakes_of_use(llm, engine, base, tmp_path):
    lora.write(tmp_path, base)
    with pytest.raises(RequestError, match="enable_lora"):
        llm.generate("a", lora_request=request(tmp_path))
    with pytest.raises(RequestError, match="a name among lora_modules"):
        engine.generate("a", lora_request=str(tmp_path))
    with pytest.raises(CheckpointError, match="has no adapter_config"):
        engine.generate("a", lora_request=request(base))
    with pytest.raises(CheckpointError, match="is a LoRA adapter"):
        tiny.engine(tmp_path)


def test_a_batch_line_names_an_adapter(base, tmp_path):
    merged = lora.write(tmp_path / "a", base)
    options = LORA | {"lora_modules": {"tuned": tmp_path / "a"}}
    body = {"model": "tuned", "prompt": [1, 2], "return_token_ids": True}
    lines = [{"prompt_token_ids": [1, 2], "model": name, "return_token_ids": True} for name in ("tuned", None, "typo")]
    lines.append({"custom_id": "x", "method": "POST", "url": "/v1/completions", "body": body})
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    run_batch(tiny.engine(base, **options), lines, tmp_path / "out.jsonl", params, ordered=True)
    tuned, plain, typo, openai = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for result, tensors in ((tuned, merged), (plain, None)):
        expected = Oracle(base, tensors)([1, 2])[-1, result["token_ids"][0]]
        assert result["logprobs"][0]["logprob"] == pytest.approx(expected, abs=1e-3)
    assert "no model 'typo'" in typo["error"]["message"]
    assert [failed["line"] for failed in check_batch(base, lines, **options)] == [3]
    reply = openai["response"]["body"]
    assert (reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"]) == (
        "tuned",
        [tuned["logprobs"][0]["logprob"]],
    )

    lora.write(tmp_path / "a", base, seed=1)
    with pytest.raises(ValueError, match="adapter tuned"):
        run_batch(tiny.engine(base, **options), lines, tmp_path / "out.jsonl", params)


def test_a_command_applies_its_one_adapter(base, tmp_path, capsys):
    merged = lora.write(tmp_path, base)
    command = ["generate", f"--model={base}", "--prompt=ab", "--max_tokens=1", "--prompt_logprobs=0"]
    command += ["--output_format=json", f"--lora_modules=a={tmp_path}", "--max_loras=2"]
    command += [f"--{name}={value}" for name, value in tiny.OPTIONS.items()]
    assert main(command) == 0
    logprob = json.loads(capsys.readouterr().out)["prompt_logprobs"][1]["98"]["logprob"]
    assert logprob == pytest.approx(Oracle(base, merged)([97, 98])[0, 98], abs=1e-3)
    assert main([*command, f"--lora_modules=b={tmp_path}"]) == main(["bench", "latency", "--lora_modules=a=b"]) == 2
