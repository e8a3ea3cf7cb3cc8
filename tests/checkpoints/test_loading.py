"""Reading checkpoints: the ways that they are saved, and the ways that they break."""

import dataclasses
import json
import math
import struct
import subprocess
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwen
import tiny
from headrace.checkpoints import load_params as load
from headrace.checkpoints.checkpoint import open_checkpoint, reference_shape
from headrace.checkpoints.tensors import Tensors
from headrace.checkpoints.vision import check_tower
from headrace.engine import LLM, CheckpointError
from headrace.model.config.families import parse_config
from headrace.model.config.vision import REFERENCE_TOWER, parse_vision
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.specs import specs
from headrace.model.weights.tower import tensor_shapes
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.numpy import save_file


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def shard(folder, tensors):
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model.safetensors-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})


def nest(folder, inner, outer):
    config = {"model_type": "qwen3_5", "text_config": tiny.CONFIGS["qwen3_5"] | inner}
    tiny.write_json(folder / "config.json", config | outer)


def test_a_multimodal_save_equals_a_text_only_one(tmp_path, checkpoint):
    folder = tiny.write(tmp_path, "qwen3_5")
    tensors = {name.replace("model.", "model.language_model."): w for name, w in tiny.load(folder).items()}
    shard(folder, tensors | {"model.visual.pos_embed.weight": np.ones(3, "f"), "mtp.fc.weight": np.ones(3, "f")})
    save_file({"stray": np.ones(3, "f")}, folder / "consolidated.safetensors")
    nest(folder, {}, {})
    assert_same(load(folder), load(checkpoint("qwen3_5")))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_16_bit_files(tmp_path, dtype):
    folder = tiny.write(tmp_path, "llama")
    narrow = {name: w.astype(dtype) for name, w in tiny.load(folder).items()}
    tiny.save(folder, narrow)
    got = load(folder)
    tiny.save(folder, {name: w.astype(np.float32) for name, w in narrow.items()})
    assert_same(got, load(folder))


def test_tied_heads(tmp_path):
    folder = tiny.write(tmp_path, "qwen3_5")
    tensors, tied, untied = tiny.load(folder), {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
    nest(folder, tied, tied)
    np.testing.assert_array_equal(load(folder).head, tensors["lm_head.weight"])  # it differs, so it is used
    tiny.save(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert load(folder).head is None

    del tensors["lm_head.weight"]
    tiny.save(folder, tensors)
    for inner, outer in ((untied, tied), ({}, tied), (tied, {})):
        nest(folder, inner, outer)
        assert load(folder).head is None
    nest(folder, tied, untied)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight, and tie_word_embeddings is false"):
        load(folder)


def edit_tensors(changes):
    return lambda folder: tiny.save(folder, {n: w for n, w in (tiny.load(folder) | changes).items() if w is not None})


def overwrite(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def point_outside(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x.safetensors"}}')


def lose_a_shard(folder):
    shard(folder, tiny.load(folder))
    (folder / "model.safetensors-00002-of-00002.safetensors").unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is damaged"),
        (lose_a_shard, "00002-of-00002.safetensors is missing"),
        (overwrite("model.safetensors", b"version https://git-lfs.github.com/spec/v1"), "model.safetensors is damaged"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Only safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (overwrite("config.json", b'{"model_type": '), "config.json is not valid JSON"),
        (overwrite("config.json", b"[" * 100_000), "config.json is not valid JSON"),
        (overwrite("config.json", b"[]"), "JSON object"),
        (overwrite("generation_config.json", b"\xff\xff"), "generation_config.json"),
        (overwrite("generation_config.json", b'{"top_p": 7}'), "generation_config.json has top_p=7"),
        (overwrite("generation_config.json", b'{"eos_token_id": "x"}'), "eos_token_id"),
        (overwrite("tokenizer_config.json", b'{"chat_template": 3}'), "chat_template"),
        (point_outside, "beside it"),
        (edit_tensors({"model.norm.weight": None}), "lacks the tensor norm.weight"),
        (edit_tensors({"model.norm.bias": np.ones(64, "f")}), "unknown tensor 'model.norm.bias'"),
        (edit_tensors({"model.norm.weight": np.ones(65, "f")}), r"model.norm.weight .* \[65\] .* \[64\]"),
        (edit_tensors({"model.norm.weight": np.ones(64, "b")}), "is I8"),
        (edit_tensors({"model.language_model.norm.weight": np.ones(64, "f")}), "is also in"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    damage(tiny.write(tmp_path, "qwen3"))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


def test_names_that_are_no_model(tmp_path):
    (tmp_path / "m.gguf").touch()
    for name, message in ((tmp_path / "x", "no folder"), (tmp_path / "m.gguf", "GGUF"), ("a b", "no folder or Hub")):
        with pytest.raises(CheckpointError, match=message):
            LLM(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"], indent=1), encoding, newline="\r\n")
    assert open_checkpoint(str(tmp_path)).config == parse_config(tiny.CONFIGS["llama"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["mamba", "mamba"]}, "mamba"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config(tiny.CONFIGS["llama"] | changes)


def write_zeros(path, tensors):
    """A safetensors file that takes no disk space. `tensors` maps names to their dtype and shape."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor["shape"]) * {"BF16": 2, "F32": 4}[tensor["dtype"]]
        header[name] = tensor | {"data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(8 + len(encoded) + end)
    return end


def test_all_738_tensors_of_the_reference_model(tmp_path):
    tensors = qwen.tensors_of_the_4b()
    tiny.write_json(tmp_path / "config.json", qwen.CONFIGS["Qwen3.5-4B"])
    assert (len(tensors), write_zeros(tmp_path / "model.safetensors", tensors)) == (738, 9_319_737_856)
    files = Tensors(open_checkpoint(str(tmp_path)))
    assert files.config == reference_shape().config
    assert sum(len(spec.tensors) for spec in specs(files.config)) == 426
    assert sum(math.prod(spec.shape) for spec in specs(files.config)) == 4_205_751_296
    for spec in specs(files.config)[-40:]:  # the last four layers have every kind of tensor
        assert files.fetcher(WeightFormat(jnp.bfloat16))(spec).shape == spec.shape
    assert open_checkpoint(str(tmp_path)).end_ids == {248_044}
    tower = parse_vision("qwen3_5", {"vision_config": REFERENCE_TOWER}, files.config)
    check_tower(tower, files.spare_shapes, "the 4B")
    assert len(tensor_shapes(tower)) == 297


def test_other_qwen_configs():
    read = lambda name: parse_config(qwen.CONFIGS[name])  # noqa: E731
    count = lambda name: round(sum(math.prod(spec.shape) for spec in specs(read(name))) / 1e9, 1)  # noqa: E731
    sizes = {"Qwen2.5-0.5B-Instruct": 0.5, "Qwen3-0.6B": 0.6, "Qwen3-4B": 4.0, "Qwen3.5-0.8B": 0.8, "Qwen3.5-9B": 9.0}
    assert {name: count(name) for name in sizes} == sizes
    assert read("Qwen2.5-0.5B-Instruct").sliding_window is None
    assert dataclasses.astuple(read("Qwen3.5-2B").deltanet) == (16, 16, 128, 128, 4)
    assert count("Qwen3.5-35B-A3B") == 34.7


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_no_second_copy(tmp_path):
    config = tiny.CONFIGS["qwen3"] | {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 48}
    tiny.write_json(tmp_path / "config.json", config)
    tensors = {name: {"dtype": "BF16", "shape": shape} for name, shape in tiny.shapes(config).items()}
    size = write_zeros(tmp_path / "model.safetensors", tensors)
    script = """
import re, sys, jax.numpy as jnp
from headrace.checkpoints import load_params
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
_, before = jnp.zeros(1), peak()
load_params(sys.argv[1], dtype=jnp.bfloat16)
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path])) < 1.25 * size


def test_one_whole_file_comes_before_old_shards(tmp_path, checkpoint):
    folder = tiny.write(tmp_path, "qwen3")
    tensors = tiny.load(folder)
    shard(folder, {name: -weight for name, weight in tensors.items()})
    tiny.save(folder, tensors)
    assert_same(load(folder), load(checkpoint("qwen3")))


def test_a_prefix_that_a_trainer_repeated(tmp_path, checkpoint):
    folder = tiny.write(tmp_path, "qwen3_5")
    tensors = {name.replace("model.", "model." + "language_model." * 3): w for name, w in tiny.load(folder).items()}
    tiny.save(folder, tensors | {"model.language_model.visual.pos_embed.weight": np.ones(3, "f")})
    assert_same(load(folder), load(checkpoint("qwen3_5")))


@pytest.mark.parametrize(("name", "value"), [("layers.1.mlp.up_proj.weight", np.nan), ("norm.weight", np.inf)])
def test_rounding_hides_no_bad_weight(tmp_path, name, value):
    folder = tiny.write(tmp_path, "qwen3")
    llm = tiny.engine(folder, quantization="int4")
    tensors = tiny.load(folder)
    tensors[f"model.{name}"].flat[0] = value
    tiny.save(folder, tensors)
    for attempt in (lambda: tiny.engine(folder, quantization="int4"), lambda: llm.update_weights(tensors)):
        with pytest.raises(CheckpointError, match=f"tensor {name} holds NaN"):
            attempt()


def test_config_that_could_change_the_maths(tmp_path, caplog):
    qwen3_5 = tiny.CONFIGS["qwen3_5"]
    assert parse_config(qwen3_5 | {"output_gate_type": "swish"}) == parse_config(qwen3_5)
    with pytest.raises(CheckpointError, match="output_gate_type='sigmoid'"):
        parse_config(qwen3_5 | {"output_gate_type": "sigmoid"})
    yarn = tiny.CONFIGS["yarn"]
    assert not caplog.records
    assert parse_config(yarn | {"rope_scaling": yarn["rope_scaling"] | {"attn_factor": 0.9}}) == parse_config(yarn)
    assert "rope_scaling.attn_factor=0.9" in caplog.text
    folder = tiny.write(tmp_path, "qwen2", dual_chunk_attention_config={"chunk_size": 160, "local_size": 32})
    with pytest.raises(CheckpointError, match=r"dual_chunk_attention_config .* max_model_len=128"):
        tiny.engine(folder)
    assert (tiny.engine(folder, max_model_len=None).max_model_len, "dual_chunk" in caplog.text) == (128, True)


def test_a_hub_cache_that_lacks_small_files(tmp_path, monkeypatch):
    commit = "a" * 40
    repository = tmp_path / "models--some--model"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    folder = tiny.write(repository / "snapshots" / commit, "qwen3_5")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (folder / "tokenizer_config.json").rename(tmp_path / "aside")
    with pytest.raises(CheckpointError, match=r"lacks tokenizer_config\.json"):
        tiny.engine("some/model", download_dir=tmp_path)
    (tmp_path / "aside").rename(folder / "tokenizer_config.json")

    def list_on_the_hub(name):
        names = [name, *(path.name for path in folder.iterdir())]
        write_tree_cache(str(repository), commit, dict.fromkeys(names, TreeCacheEntry(size=1, blob_id="b")))

    list_on_the_hub("generation_config.json")
    with pytest.raises(CheckpointError, match=r"the cache lacks.*generation_config\.json"):
        tiny.engine("some/model", download_dir=tmp_path)
    list_on_the_hub("preprocessor_config.json")
    llm = tiny.engine("some/model", download_dir=tmp_path)
    with pytest.raises(CheckpointError, match="lacks the model's files for images"):
        llm.save(tmp_path / "saved")
