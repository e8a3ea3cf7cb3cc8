"""GGUF files give the model that they were made from, with every stored value unchanged."""

import json
import logging
import struct

import ggufs
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.checkpoints.checkpoint import open_checkpoint
from headrace.checkpoints.gguf import blocks
from headrace.checkpoints.tensors import Tensors
from headrace.engine import LLM, CheckpointError, OptionError
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.device import precision
from headrace.engine.device.hardware import Memory
from headrace.model import forward
from headrace.model.weights import matrices
from headrace.model.weights.building import build_params
from headrace.model.weights.coded import Coded
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.int4 import Int4Weight
from headrace.scripts.main import main
from oracle import Oracle
from rounded import dense, represented

WIDE = {"hidden_size": 256, "intermediate_size": 256, "linear_value_head_dim": 128, "head_dim": 64}


def tensors_in(path, **options):
    tensors = Tensors(open_checkpoint(str(path)), **options)
    return {name: dense(tensors.read(name)) for name in tensors.names}


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_an_f32_file_has_its_sources_config_and_weights(tmp_path, family):
    folder = ggufs.source(tmp_path / "source", family)
    path = ggufs.write(tmp_path / "m.gguf", *ggufs.contents(folder))
    found, expected = tensors_in(path), tensors_in(folder)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-6, err_msg=name)
    ours, theirs = (open_checkpoint(str(each)).config for each in (path, folder))
    assert (ours.norm_eps, ours.logit_scale, ours.logit_cap) == (theirs.norm_eps, theirs.logit_scale, theirs.logit_cap)
    for a, b in zip(ours.attentions, theirs.attentions, strict=True):
        assert (a.window, a.score_scale) == (b.window, b.score_scale)
        np.testing.assert_allclose([*a.frequencies, a.rope_scale], [*b.frequencies, b.rope_scale], rtol=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("family", dict.fromkeys(["qwen3_5", *tiny.CONFIGS]))
def test_an_f32_file_gives_its_sources_logprobs(tmp_path, family):
    folder = ggufs.source(tmp_path / "source", family)
    params = load_params(ggufs.write(tmp_path / "m.gguf", *ggufs.contents(folder)))
    (prompt,) = tiny.prompts(40, seed=1)
    found = jax.nn.log_softmax(jax.jit(forward)(params, np.array(prompt)))
    np.testing.assert_allclose(found, Oracle(folder)(prompt), atol=parity.TOLERANCE)


def test_tensors_that_a_converter_has_joined(tmp_path):
    folder = ggufs.source(tmp_path / "source", "qwen3_5", mtp_num_hidden_layers=1)
    keys, tensors = ggufs.contents(folder)
    for block, joined, names in (
        (0, "attn_qkv_gate", ("attn_qkv", "attn_gate")),
        (0, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        (1, "attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ):
        tensors[f"blk.{block}.{joined}.weight"] = np.concatenate(
            [tensors.pop(f"blk.{block}.{n}.weight") for n in names]
        )
    tensors["blk.2.ssm_dt"] = tensors.pop("blk.2.ssm_dt.bias")  # as Ollama has these two
    keys["qwen35.attention.head_count_kv"] = [0, 2, 0, 2]
    found = tensors_in(ggufs.write(tmp_path / "m.gguf", keys, tensors), draft_head=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, tensors_in(folder, draft_head=True))


def test_gemma_4_with_its_queries_keys_and_values_joined(tmp_path):
    folder = ggufs.source(tmp_path / "source", "gemma4")
    keys, tensors = ggufs.contents(folder)
    for block in range(4):  # the last two read the others' keys and values, and may still have projections for them
        shared = [tensors[f"blk.{block % 2}.attn_{name}.weight"] for name in "kv"]
        tensors[f"blk.{block}.attn_qkv.weight"] = np.concatenate([tensors[f"blk.{block}.attn_q.weight"], *shared])
    joined = {
        name: value for name, value in tensors.items() if name.split(".")[-2] not in ("attn_q", "attn_k", "attn_v")
    }
    found = tensors_in(ggufs.write(tmp_path / "m.gguf", keys, joined))
    jax.tree.map(np.testing.assert_array_equal, found, tensors_in(folder))


@pytest.mark.parametrize("kind", blocks.CODINGS)
def test_a_block_keeps_every_value(kind):
    tensor = ggufs.random_blocks(kind, (5, 512))
    weight = blocks.as_coded(tensor[1], kind)
    for found in (dense(weight), matrices.to_dense(weight), jax.jit(matrices.dequantize)(weight)):
        np.testing.assert_array_equal(np.asarray(found, np.float32), ggufs.decoded(tensor))


def mixed(tmp_path, family, kinds, **changes):
    """A file whose matrices take these types in turn, and an F32 file of the values that the package decodes."""
    folder = ggufs.source(tmp_path / "source", family, **WIDE | changes)
    keys, tensors = ggufs.contents(folder)
    names = [name for name, value in tensors.items() if value.ndim > 1 and value.shape[-1] % 256 == 0]
    for index, name in enumerate(name for name in sorted(names) if "gate_inp" not in name):
        tensors[name] = ggufs.random_blocks(kinds[index % len(kinds)], tensors[name].shape, index)
    wide = ggufs.write(tmp_path / "wide.gguf", keys, {name: ggufs.decoded(value) for name, value in tensors.items()})
    return folder, ggufs.write(tmp_path / "m.gguf", keys, tensors), wide


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_5", {}), ("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 256})]
)
def test_any_mix_of_types_is_read_as_the_package_decodes_it(tmp_path, family, changes):
    """Heads are moved within packed matrices, and an expert's gate and up projection differ in type."""
    _, path, wide = mixed(tmp_path, family, ["Q4_K", "Q6_K", "IQ4_XS", "Q5_0", "Q5_K", "Q8_0", "IQ3_S"], **changes)
    found = {name: np.asarray(value, np.float32) for name, value in tensors_in(path).items()}
    jax.tree.map(np.testing.assert_array_equal, found, tensors_in(wide))


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"kernels": "xla"}, {"tensor_parallel_size": 2}], ids=str)
def test_a_rounded_file_generates_and_is_saved_whole(tmp_path, options):
    folder, path, wide = mixed(tmp_path, "qwen3_5", ["Q4_K", "Q6_K"], tie_word_embeddings=True)
    llm = tiny.engine(path, **options)
    parity.check(llm, Oracle(folder, represented(load_params(wide))), tiny.prompts(20))
    llm.save(tmp_path / "saved")
    assert isinstance(load_params(tmp_path / "saved").embedding, Coded)
    jax.tree.map(np.testing.assert_array_equal, tensors_in(tmp_path / "saved"), tensors_in(path))


@pytest.mark.slow
def test_new_weights_take_the_files_types(tmp_path):
    folder, path, _ = mixed(tmp_path, "llama", ["Q4_K", "Q6_K", "IQ4_XS", "Q4_0", "Q5_1"])
    llm, new = tiny.engine(path), tiny.load(folder)
    llm.update_weights(new)
    llm.update_weights({"model.layers.0.mlp.up_proj.weight": new["model.layers.0.mlp.up_proj.weight"]}, partial=True)
    for name, value in represented(llm.params).items():
        assert np.linalg.norm(value - new[name]) < 0.12 * np.linalg.norm(new[name]), name


def test_a_type_with_no_kernel_is_widened_and_not_rounded_again(tmp_path, caplog):
    _, path, _ = mixed(tmp_path, "llama", ["IQ3_S"])
    with pytest.raises(OptionError, match="would round this model again"):
        tiny.engine(path, quantization="int4")
    tiny.engine(path)
    assert "16 IQ3_S tensors have no kernel, and are held as floats: 4 MB in place of 0 MB" in caplog.text


@pytest.mark.parametrize(
    ("kinds", "refused", "accepted"),
    [(["Q8_0"], "int4", "int8"), (["Q4_0"], "int8", "int4"), (["Q4_K", "Q6_K"], "int4", None)],
)
def test_other_bits_than_a_rounded_model_has_are_refused(tmp_path, kinds, refused, accepted):
    _, path, _ = mixed(tmp_path, "llama", kinds)
    for load in (tiny.engine, load_params):
        with pytest.raises(OptionError, match=f"'{refused}' would round this model again"):
            load(path, quantization=refused)
    jax.tree.map(np.testing.assert_array_equal, load_params(path, quantization=accepted), load_params(path))


def test_on_a_gpu_q4_0_is_int4_and_the_rest_floats_if_they_fit(tmp_path, caplog):
    _, path, wide = mixed(tmp_path, "llama", ["Q4_0", "Q6_K"])
    tensors = Tensors(open_checkpoint(str(path)))
    stored = WeightFormat(jnp.float32, stored=tensors.packings)
    with caplog.at_level(logging.INFO, "headrace"):
        assert precision._for_a_gpu(tensors.config, stored, Memory(10**6, 10**6), 1) == stored
        form = precision._for_a_gpu(tensors.config, stored, Memory(10**9, 10**9), 1)
    assert ("XLA unpacks" in caplog.messages[0], "held as floats" in caplog.messages[1]) == (True, True)
    params = build_params(tensors.config, form, tensors.fetcher(form))
    kinds = {type(each) for each in jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, matrices.Packed))}
    assert (Int4Weight in kinds, Coded in kinds) == (True, False)
    jax.tree.map(np.testing.assert_array_equal, represented(params), represented(load_params(wide)))


@pytest.fixture
def contents(checkpoint):
    return ggufs.contents(checkpoint("qwen3"))


def test_a_bfloat16_mixture_stays_narrow_beside_its_float32_router(tmp_path):
    keys, tensors = ggufs.contents(ggufs.source(tmp_path / "source", "mixtral"))
    for name, value in tensors.items():
        narrow = np.ascontiguousarray(value.astype(jnp.bfloat16))
        is_wide = value.ndim == 1 or "gate_inp" in name
        tensors[name] = narrow.astype(np.float32) if is_wide else ("BF16", narrow.view(np.uint8))
    assert Tensors(open_checkpoint(str(ggufs.write(tmp_path / "m.gguf", keys, tensors)))).all_bfloat16


def test_sampling_defaults_and_end_tokens(tmp_path, contents):
    keys, tensors = contents
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    opened = open_model(ggufs.write(tmp_path / "m.gguf", keys, tensors), EngineOptions(quantization="gguf"))
    assert opened.default_params.settings() == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert opened.end_ids == {tiny.END_OF_TEXT, tiny.IM_END}
    assert opened.tokens_with_text().sum() == tiny.KNOWN


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gpt-oss"}, {}, "architecture 'gpt-oss' is not implemented"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "pre-tokenizer 'falcon' is not implemented; set tokenizer"),
        ({"tokenizer.ggml.pre": None}, {}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "none"}, {}, "has no tokenizer; set tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "differ in number"),
        ({"prism.hadamard.size": 64}, {}, "prism.hadamard.size"),
        ({"qwen3.attention.clamp_kqv": 8.0}, {}, "qwen3.attention.clamp_kqv"),
        ({"qwen3.attention.causal": False}, {}, "qwen3.attention.causal"),
        ({"qwen3.block_count": "two"}, {}, "qwen3.block_count"),
        ({"qwen3.block_count": 10**9}, {}, "qwen3.block_count"),
        ({"qwen3.block_count": 1}, {}, "tensor 'blk.1"),
        ({"qwen3.embedding_length": None}, {}, "lacks the key qwen3.embedding_length"),
        ({"qwen3.feed_forward_length": 96}, {}, r"blk.0.ffn_gate.weight.* has the shape \[128, 64\]"),
        ({}, {"blk.1.ffn_down.weight": None}, "lacks the tensor blk.1.ffn_down.weight"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f")}, "blk.0.attn_sinks.weight.* is not implemented"),
        ({}, {"output_norm.weight": np.ones(64, np.int32)}, "output_norm.weight.* is I32"),
        ({}, {"rope_freqs.weight": np.ones(3, "f")}, "has 3 entries for 16"),
    ],
)
def test_what_is_refused_is_named_with_its_file(tmp_path, contents, keys, tensors, message):
    path = ggufs.write(tmp_path / "m.gguf", contents[0] | keys, contents[1] | tensors)
    with pytest.raises(CheckpointError, match=message) as caught:
        LLM(path)
    assert "m.gguf" in str(caught.value)


def test_another_tokenizer_stands_in_for_one_that_is_refused(tmp_path, contents, checkpoint):
    path = ggufs.write(tmp_path / "m.gguf", contents[0] | {"tokenizer.ggml.pre": "falcon"}, contents[1])
    assert open_model(path, EngineOptions(tokenizer=checkpoint("qwen3"))).tokenizer.encode("ab") == [97, 98]


def test_a_file_that_is_cut_or_altered_anywhere_in_its_header(tmp_path, contents):
    """An alteration may be harmless, but nothing else than a CheckpointError comes of it."""
    path = ggufs.write(tmp_path / "m.gguf", *contents)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    header = len(whole) - sum(value.nbytes for value in contents[1].values())
    for size in (0, 3, 20, *rng.integers(0, header, 20), header + 5, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=r"m\.gguf"):
            Tensors(open_checkpoint(str(path)))
    refused = 0
    for place in (*range(24), *rng.integers(24, 700, 60), *rng.integers(header - 1500, header, 60)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        try:
            Tensors(open_checkpoint(str(path)))
        except CheckpointError:
            refused += 1
    assert refused > 100


def test_a_type_that_the_package_lacks_is_named_with_its_tensor(tmp_path, contents):
    path = ggufs.write(tmp_path / "m.gguf", *contents)
    known = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    path.write_bytes(path.read_bytes().replace(known + bytes(1), known + bytes([142])))
    with pytest.raises(CheckpointError, match=r"'output_norm\.weight'.* has type 142"):
        open_checkpoint(str(path))


def test_a_split_file_by_any_part_or_its_folder(tmp_path, contents):
    expected = tensors_in(ggufs.write(tmp_path / "whole", *contents))  # with no suffix, as in Ollama's store
    (tmp_path / "repo" / "Q8_0").mkdir(parents=True)
    ggufs.write(tmp_path / "repo" / "Q8_0" / "m-Q8_0.gguf", *contents, split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("repo/*/*.gguf"))
    for name in (first, second, tmp_path / "repo", f"{tmp_path / 'repo'}:q8_0"):
        jax.tree.map(np.testing.assert_array_equal, tensors_in(name), expected)
    third.replace(second)
    with pytest.raises(CheckpointError, match=r"can't read .*00003-of-00003"):
        open_checkpoint(str(first))
    third.write_bytes(second.read_bytes())
    with pytest.raises(CheckpointError, match="is part 3 of 3, and its name says 2"):
        open_checkpoint(str(first))


def test_names_that_could_mislead(tmp_path, contents, capsys):
    path = ggufs.write(tmp_path / "M-Q8_0.GGUF", *contents)
    assert open_checkpoint(f"{tmp_path}:Q8_0").source.weights == (path,)
    with pytest.raises(CheckpointError, match="leave out :Q8_0"):
        open_checkpoint(f"{path}:Q8_0")
    assert main(["convert", str(path), f"--output={tmp_path / 'new.gguf'}"]) == 2
    assert "writes no GGUF files" in capsys.readouterr().err


FILES = ["README.md", "m-BF16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf"]


@pytest.fixture
def hub(tmp_path, contents, monkeypatch):
    """A Hub with one repository. Returns the names of the files that have been fetched."""
    fetched = []

    def download(repository, allow_patterns, **_):
        for name in set(allow_patterns) & set(FILES):
            ggufs.write(tmp_path / name, *contents)
            fetched.append(name)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: FILES)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return fetched


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a/b:Q4_K_M", "m-Q4_K_M.gguf"),
        ("hf.co/a/b:ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("a/b-GGUF", "m-Q4_K_M.gguf"),
        ("a/b", "m-Q4_K_M.gguf"),
        ("a/b:m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_only_the_tags_file_is_fetched(hub, name, file):
    assert open_checkpoint(name).source.weights[0].name == file
    assert hub == [file]


@pytest.mark.parametrize("tag", ["F16", "Q8_0", "Q4"])
def test_a_tag_that_is_not_there_lists_those_that_are(hub, tag):
    with pytest.raises(CheckpointError, match=f"no GGUF file for '{tag}'; it has m-BF16.gguf, m-Q4_K_M.gguf, m-UD"):
        open_checkpoint(f"a/b:{tag}")
    assert not hub


def test_a_batch_job_knows_its_file(tmp_path, checkpoint, capsys):
    keys, tensors = ggufs.contents(checkpoint("qwen3_5"))
    path, source = ggufs.write(tmp_path / "m.gguf", keys, tensors), tmp_path / "in.jsonl"
    source.write_text('{"prompt": "one"}\n')
    flags = [f"--{name}={value}" for name, value in tiny.OPTIONS.items()]
    command = ["batch", str(path), f"--input={source}", f"--output={tmp_path / 'out.jsonl'}", "--max_tokens=2", *flags]
    assert main(command) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["finish_reason"] == "length"
    ggufs.write(path, keys, tensors | {"output_norm.weight": np.ones(64, "f")})
    assert main(command) == 2
    assert "model was" in capsys.readouterr().err
