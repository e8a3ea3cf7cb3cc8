"""Checkpoints as they are published, and the files beside their weights."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.checkpoints.checkpoint import open_checkpoint
from headrace.checkpoints.tensors import Tensors
from headrace.engine import CheckpointError, SamplingParams
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.core.preparer import Preparer
from headrace.model.config.families import parse_config
from headrace.model.weights.matrices import to_dense
from headrace.scripts.main import main

FIXTURES = Path(__file__).parent / "fixtures"
LLAMA = tiny.CONFIGS["llama"]


def test_every_published_config_parses_or_is_refused_by_name(release_files, tmp_path):
    refused = {}
    for path in (release_files / "configs").iterdir():
        shutil.copyfile(path, tmp_path / "config.json")
        try:
            open_checkpoint(str(tmp_path))
        except CheckpointError as error:
            refused[path.name] = str(error)
    for name, message in refused.items():
        kind = json.loads((release_files / "configs" / name).read_text())["model_type"]
        assert any(cause in message for cause in (f"model_type {kind!r}", "quant_algo=", "is_causal")), message
    assert not [name for name in refused if "Coder" in name or "gemma-4" in name or "FP8" in name]


def test_a_key_counts_only_in_the_family_that_reads_it():
    coder = tiny.CONFIGS["qwen3_moe"]
    assert parse_config(coder | {"shared_expert_intermediate_size": 0, "global_head_dim": "?"}) == parse_config(coder)
    with pytest.raises(CheckpointError, match="shared_expert_intermediate_size=0"):
        parse_config(tiny.CONFIGS["qwen3_5_moe"] | {"shared_expert_intermediate_size": 0})


def test_gemma4_unified_is_dense_gemma4(tmp_path):
    plain = tiny.write(tmp_path / "plain", "gemma4", hidden_size_per_layer_input=0)
    unified = shutil.copytree(plain, tmp_path / "unified")
    text = tiny.CONFIGS["gemma4"] | {"model_type": "gemma4_unified_text"}
    del text["hidden_size_per_layer_input"]
    tiny.write_json(unified / "config.json", {"model_type": "gemma4_unified", "text_config": text})
    tensors = {name.replace("model.", "model.language_model."): w for name, w in tiny.load(plain).items()}
    tiny.save(unified, tensors | {"model.vision_embedder.pos_embedding": np.ones(2, "f")})
    jax.tree.map(np.testing.assert_array_equal, load_params(unified), load_params(plain))
    assert main(["convert", f"--model={unified}", f"--output={tmp_path / 'out'}", "--format=safetensors"]) == 0
    assert tiny.load(tmp_path / "out").keys() == tiny.load(unified).keys()


def test_longropes_default_context_is_the_original_one(checkpoint, caplog):
    assert tiny.engine(checkpoint("phi3"), max_model_len=None).max_model_len == 512
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_scaling_that_is_added_by_hand_keeps_the_base():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    numbers = {"rope_theta": 5e6, "partial_rotary_factor": 0.5}
    config = tiny.CONFIGS["qwen3_5"]
    by_hand = config | {"rope_parameters": {"rope_type": "default", **numbers}, "rope_scaling": yarn}
    assert parse_config(by_hand) == parse_config(config | {"rope_parameters": yarn | numbers})


def packed(shape, group, seed):
    """compressed-tensors' symmetric words and scales, and the weights that they stand for."""
    rng = np.random.default_rng(seed)
    q = rng.integers(0, 16, shape, np.uint32)
    scales = rng.uniform(0.01, 0.02, (*shape[:-1], -(-shape[-1] // group))).astype(np.float32)
    words = sum(q[..., place::8] << np.uint32(4 * place) for place in range(8)).astype(np.uint32).view(np.int32)
    return words, scales, (q.astype(np.float32) - 8) * scales[..., np.arange(shape[-1]) // group]


def compressed(group):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize("width", [704, 192])  # two groups over 192 inputs look like groups of 96
def test_packed_stacks_of_experts_with_a_short_last_group(tmp_path, width):
    tiny.write(tmp_path, "gemma4_moe", moe_intermediate_size=width, quantization_config=compressed(128))
    tensors = tiny.load(tmp_path)
    dense = {}
    for seed, name in enumerate([name for name in tensors if ".experts." in name]):
        tensors[f"{name}_packed"], tensors[f"{name}_scale"], dense[name] = packed(tensors.pop(name).shape, 128, seed)
    tiny.save(tmp_path, tensors)
    read = Tensors(open_checkpoint(str(tmp_path))).read
    gate_up, down = (dense[f"model.layers.1.experts.{name}"][4] for name in ("gate_up_proj", "down_proj"))
    for name, expected in (("gate", gate_up[:width]), ("up", gate_up[width:]), ("down", down)):
        np.testing.assert_array_equal(to_dense(read(f"layers.1.mlp.experts.4.{name}_proj.weight")), expected)
    assert type(load_params(tmp_path).layers[1].experts.down.weight).__name__ == "Int4Weight"


def test_modelopts_own_file(tmp_path):
    tensors = tiny.load(tiny.write(tmp_path, "qwen3"))
    module = "model.layers.0.mlp.up_proj"
    stored = (tensors[f"{module}.weight"] * 100).astype(jnp.float8_e4m3fn)
    scales = {f"{module}.{name}_scale": np.array(0.25, "f") for name in ("weight", "input")}
    tiny.save(tmp_path, tensors | scales | {f"{module}.weight": stored})
    tiny.write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    np.testing.assert_array_equal(load_params(tmp_path).layers[0].gate_up.weight[128:], stored.astype("f") / 4)
    tiny.write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    with pytest.raises(CheckpointError, match="NVFP4"):
        open_checkpoint(str(tmp_path))


def test_an_index_that_names_the_whole_file_and_another(tmp_path):
    tensors = tiny.load(tiny.write(tmp_path, "qwen3_5", mtp_num_hidden_layers=1))
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        tiny.save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    tiny.write_json(tmp_path / "model.safetensors.index.json", {"weight_map": files})
    read = Tensors(open_checkpoint(str(tmp_path)), draft_head=True).read
    np.testing.assert_array_equal(read("mtp.fc.weight"), tensors["mtp.fc.weight"])


def test_desc_act_goes_out_as_floats(checkpoint, tmp_path):
    source = FIXTURES / "gptq-v1-desc-act"
    flags = [f"--model={source}", f"--tokenizer={checkpoint('qwen3')}", f"--output={tmp_path}", "--format=safetensors"]
    assert main(["convert", *flags]) == 0
    assert "actorder" not in (tmp_path / "config.json").read_text()
    name = "layers.1.mlp.down_proj.weight"
    before, after = (Tensors(open_checkpoint(str(folder))).read(name) for folder in (source, tmp_path))
    np.testing.assert_array_equal(after, to_dense(before).astype(before.scales.dtype))


def test_gemmas_raw_prompts_get_one_start_token(tmp_path):
    spec = tiny.tokenizer_spec()
    spec["added_tokens"].append(tiny.added_token(261, "<bos>"))
    for family, start in (("gemma4", [261]), ("qwen3", [])):
        folder = tiny.write(tmp_path / family, family)
        tiny.write_json(folder / "tokenizer.json", spec)
        tiny.write_json(folder / "tokenizer_config.json", {"bos_token": "<bos>"})
        tokenize = Preparer(open_model(folder, EngineOptions()), 99).tokenize
        assert (tokenize("a", 9)[1], tokenize("<bos>a", 9)[1]) == ([*start, 97], [261, 97])
        assert tokenize({"prompt": "a", "add_special_tokens": False}, 9)[1] == [97]


def test_generation_config(tmp_path):
    folder = tiny.write(tmp_path, "llama", top_k=7)
    assert open_model(folder, EngineOptions()).default_params == SamplingParams(top_k=7)
    given = {"do_sample": False, "suppress_tokens": [5], "bad_words_ids": [[6]], "stop_strings": ["x"], "num_beams": 1}
    tiny.write_json(folder / "generation_config.json", given)
    expected = SamplingParams(temperature=0, logit_bias={5: -1e9, 6: -1e9}, stop=["x"])
    assert open_model(folder, EngineOptions()).default_params == expected
    own = Preparer(open_model(folder, EngineOptions()), 9).prepare("a", SamplingParams(logit_bias={6: 1, 7: 2})).params
    assert own.logit_bias == {5: -1e9, 6: 1, 7: 2}
    tiny.write_json(folder / "generation_config.json", {"no_repeat_ngram_size": 3})
    opened = open_model(folder, EngineOptions())
    assert Preparer(opened, 9).prepare("a", SamplingParams()).tokens == [97]
    with pytest.raises(CheckpointError, match="no_repeat_ngram_size=3"):
        Preparer(opened, 9).prepare("a", None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("adapter_config.json", {}, "enable_lora=False"),
        ("config.json", LLAMA | {"transformers_weights": "other.safetensors"}, "transformers_weights"),
    ],
)
def test_side_files_that_would_change_results_are_refused(tmp_path, name, content, message):
    tiny.write_json(tiny.write(tmp_path, "llama") / name, content)
    with pytest.raises(CheckpointError, match=message):
        open_model(tmp_path, EngineOptions())
