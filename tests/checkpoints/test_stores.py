"""The native checkpoint: saving, damage, and the first format version."""

import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params, saving
from headrace.checkpoints.checkpoint import open_checkpoint
from headrace.checkpoints.files import Source
from headrace.checkpoints.stores import OrbaxStore
from headrace.checkpoints.tensors import Tensors
from headrace.engine import LLM, CheckpointError
from headrace.engine.text.tokenizer import load_tokenizer
from headrace.scripts.main import main
from oracle import Oracle, round_to_int4

VERSION_1 = Path(__file__).parent / "fixtures" / "native-v1"


def test_a_version_1_checkpoint_opens_for_good(tmp_path):
    """It is `llm.save` of this model in float32, with quantization="int4", group_size=32 and quantize_head."""
    folder = tiny.write(tmp_path, "qwen3_5", tie_word_embeddings=True)
    tensors = tiny.load(folder)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for name, weight in tensors.items():
        if weight.ndim == 2 and not name.endswith(("_a.weight", "_b.weight", "embed_tokens.weight")):
            tensors[name] = round_to_int4(weight, 32)
    llm = tiny.engine(VERSION_1)
    parity.check(llm, Oracle(folder, tensors), tiny.prompts(14))
    assert llm.get_tokenizer().apply_chat_template([{"role": "user", "content": ""}])[0] == tiny.IM_START


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "int4", "quantize_head": True, "keep_dense": "k_proj"}, {"quantization": "int8"}]
)
def test_what_is_saved_comes_back_bit_for_bit(checkpoint, tmp_path, options):
    llm = tiny.engine(checkpoint("qwen2"), **options)
    llm.save(tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, tiny.engine(tmp_path / "saved").params, llm.params)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def largest(folder):
    return max((path for path in (folder / "orbax").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip(folder):
    data = bytearray(largest(folder).read_bytes())
    data[len(data) // 2] ^= 1
    largest(folder).write_bytes(data)


def newer(folder):
    tiny.write_json(
        folder / "headrace.json", json.loads((folder / "headrace.json").read_text()) | {"format_version": 3}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip, "orbax is damaged"),
        (lambda folder: largest(folder).write_bytes(largest(folder).read_bytes()[:9999]), "orbax is damaged"),
        (lambda folder: shutil.rmtree(folder / "orbax"), "orbax is missing"),
        (lambda folder: (folder / "headrace.json").unlink(), "headrace.json is missing.*cut short"),
        (newer, "headrace.json has format version 3.*upgrade"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    damage(shutil.copytree(VERSION_1, tmp_path / "copy"))
    with pytest.raises(CheckpointError, match=message):
        load_params(tmp_path / "copy")


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_checkpoint(llm, tmp_path, monkeypatch, failure):
    target, write = shutil.copytree(VERSION_1, tmp_path / "model"), OrbaxStore.write

    def failing(*arguments):
        write(*arguments)
        raise failure

    monkeypatch.setattr(OrbaxStore, "write", failing)
    with pytest.raises((CheckpointError, KeyboardInterrupt)):
        llm.save(target, overwrite=True)
    jax.tree.map(np.testing.assert_array_equal, load_params(target), load_params(VERSION_1))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("swaps", [True, False])
def test_only_a_checkpoint_is_replaced_and_only_when_asked(llm, tmp_path, monkeypatch, swaps):
    if not swaps:
        monkeypatch.setattr(saving, "_exchange", lambda *_: False)
    target = shutil.copytree(VERSION_1, tmp_path / "model")
    with pytest.raises(CheckpointError, match="set overwrite"):
        llm.save(target)
    with pytest.raises(CheckpointError, match="no headrace checkpoint"):
        llm.save(tmp_path, overwrite=True)
    llm.save(target, overwrite=True)
    jax.tree.map(np.testing.assert_array_equal, load_params(target), llm.params)
    (target / "notes.txt").touch()
    with pytest.raises(CheckpointError, match=r"would delete notes\.txt"):
        llm.save(target, overwrite=True)


def test_a_save_that_was_killed_between_its_two_renames(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / ".model.saving" / "earlier")
    with pytest.raises(CheckpointError, match="interrupted; the earlier checkpoint is whole"):
        LLM(tmp_path / "model")


def test_loading_leaves_the_root_logger_alone(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    load_params(VERSION_1)
    assert not logging.root.handlers


@pytest.mark.parametrize("way", ["save", "convert", "quantize"])
def test_what_the_engine_does_not_use_is_kept(tmp_path, way):
    folder = tiny.write(tmp_path / "model", "qwen3")
    spare = {"mtp.fc.weight": np.full((2, 3), 0.1, "f"), "visual.ids": np.arange(3)}
    tiny.save(folder, tiny.load(folder) | spare)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].name }}")
    (tmp_path / "text").write_text("some words " * 9)
    saved = tmp_path / "saved"
    if way == "save":
        for _ in range(2):
            tiny.engine(saved if saved.exists() else folder).save(saved, overwrite=True)
    else:
        rounding = ["--method=rtn", f"--evaluation={tmp_path / 'text'}", "--sequence_length=8"] * (way == "quantize")
        assert main([way, f"--model={folder}", f"--output={saved}", *rounding]) == 0
    store = OrbaxStore(Source(saved))
    np.testing.assert_equal({entry.name: store.read(entry) for entry in store.entries if entry.name in spare}, spare)
    render = load_tokenizer(Source(saved)).chat_template.render
    assert render([{"role": "user", "content": "a"}], tools=[{"name": "f"}]) == "f"


def test_weights_in_memory_are_saved_though_their_files_are_gone(tmp_path):
    folder = tiny.write(tmp_path / "model", "qwen3")
    tiny.save(folder, tiny.load(folder) | {"mtp.fc.weight": np.ones(3, "f")})
    llm = tiny.engine(folder)
    shutil.rmtree(folder)
    llm.save(tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, load_params(tmp_path / "saved"), llm.params)
    assert [name for name, _ in Tensors(open_checkpoint(str(tmp_path / "saved"))).spare()] == ["mtp.fc.weight"]

    llm = tiny.engine(tmp_path / "saved")
    llm.save(tmp_path / "step-100")
    shutil.rmtree(tmp_path / "saved")
    llm.save(tmp_path / "step-200", format="safetensors")
    assert "mtp.fc.weight" in tiny.load(tmp_path / "step-200")
    shutil.rmtree(tmp_path / "step-200")
    with pytest.raises(CheckpointError, match="text_only=True"):
        llm.save(tmp_path / "step-100", overwrite=True)
    llm.save(tmp_path / "last", text_only=True)
    jax.tree.map(np.testing.assert_array_equal, load_params(tmp_path / "last"), llm.params)


def test_a_save_has_the_small_files_that_were_loaded(tmp_path, monkeypatch):
    folder = tiny.write(tmp_path / "step-100", "qwen3")
    for name in ("generation_config.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
        tiny.write_json(folder / name, {})
    small = {path.name: path.read_bytes() for path in folder.glob("*.json") if path.name != "config.json"}
    monkeypatch.chdir(tmp_path)
    llm = tiny.engine("step-100")
    monkeypatch.chdir(tmp_path.parent)
    for _ in range(2):
        llm.save(tmp_path / "step-200", overwrite=True)
        assert {name: (tmp_path / "step-200" / name).read_bytes() for name in small} == small
        shutil.rmtree(folder, ignore_errors=True)
