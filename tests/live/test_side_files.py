"""The files and keys beside a checkpoint's weights, against what transformers makes of them."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from headrace import model as pure
from headrace.checkpoints import load_params
from headrace.checkpoints.files import Source
from headrace.engine.harness import HeadraceLM
from headrace.engine.text.tokenizer import load_tokenizer
from headrace.scripts.main import main

FIXTURES = Path(__file__).parents[1] / "checkpoints" / "fixtures"
TEXTS = ["a", " a a", "a<s>a</s> a", "a <new> a<more>a <|im_end|>a"]
ADDED = [*tiny.tokenizer_spec()["added_tokens"], tiny.added_token(261, "<new>") | {"lstrip": True}]
DECODER = {token["id"]: {key: value for key, value in token.items() if key != "id"} for token in ADDED}


def llama_spec():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "▁a"]
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    return {
        "version": "1.0",
        "added_tokens": [tiny.added_token(i, pieces[i]) for i in range(3)],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": ["▁ a"]},
    }


def check_tokenizer(folder, family, spec, settings, files=None):
    tiny.write_json(folder / "config.json", tiny.CONFIGS[family])
    for name, content in ({"tokenizer.json": spec, "tokenizer_config.json": settings} | (files or {})).items():
        tiny.write_json(folder / name, content)
    ours, theirs = load_tokenizer(Source(folder), family), transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS], settings
    return ours, theirs


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
def test_the_space_before_a_text(tmp_path, family):
    for legacy, spaced in itertools.product((None, True, False), repeat=2):
        settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_prefix_space": spaced}
        given = {key: value for key, value in settings.items() if value is not None}
        check_tokenizer(tmp_path, family, llama_spec(), given)


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"add_prefix_space": True}, {}),
        ({"additional_special_tokens": ["<new>", "<more>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<new>"}}, {}),
        ({"pad_token": "<more>"}, {}),
        ({"added_tokens_decoder": DECODER}, {}),
        ({}, {"added_tokens.json": {"<new>": 261}}),
        ({}, {"special_tokens_map.json": {"eos_token": "<|endoftext|>"}}),
        ({"added_tokens_decoder": DECODER}, {"special_tokens_map.json": {"eos_token": "<|endoftext|>"}}),
    ],
)
def test_the_tokens_that_side_files_add(tmp_path, settings, files):
    usual = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}
    ours, theirs = check_tokenizer(tmp_path, "llama", tiny.tokenizer_spec(), usual | settings, files)
    assert ours.eos_token_id == theirs.eos_token_id


def test_lm_evals_start_token(checkpoint, tmp_path):
    tiny.write_json(tmp_path / "tokenizer.json", tiny.tokenizer_spec())
    tiny.write_json(tmp_path / "tokenizer_config.json", {"bos_token": "<|im_start|>"})
    for family, usual in (("gemma4", [tiny.IM_START]), ("qwen3", [])):
        llm = tiny.engine(checkpoint(family), tokenizer=tmp_path)
        found = [HeadraceLM(llm, add_bos_token=add).tok_encode("a") for add in (None, True, False)]
        assert found == [[*usual, 97], [tiny.IM_START, 97], [97]]


def check_logits(folder, model):
    (tokens,) = tiny.prompts(20)
    with torch.no_grad():
        expected = model.eval()(torch.tensor([tokens]), use_cache=False).logits[0]
    np.testing.assert_allclose(pure.forward(load_params(folder, dtype="float32"), tokens), expected, atol=1e-3)


def test_a_desc_act_export_opens(checkpoint, tmp_path):
    flags = [f"--model={FIXTURES / 'gptq-v1-desc-act'}", f"--tokenizer={checkpoint('qwen3')}", f"--output={tmp_path}"]
    assert main(["convert", *flags, "--format=safetensors"]) == 0
    kind = transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    check_logits(tmp_path, model)


def test_scaling_that_was_added_by_hand_is_saved_with_its_base(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    numbers = {"rope_type": "default", "rope_theta": 5e6}
    folder = tiny.write(tmp_path / "model", "qwen3", rope_theta=None, rope_parameters=numbers, rope_scaling=yarn)
    assert main(["convert", f"--model={folder}", f"--output={tmp_path / 'out'}", "--format=safetensors"]) == 0
    saved = transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters
    assert (saved["rope_type"], saved["rope_theta"]) == ("yarn", 5e6)


def test_gemma4_unified(tmp_path):
    dense = ("model_type", "architectures", "hidden_size_per_layer_input")
    text = {key: value for key, value in tiny.CONFIGS["gemma4"].items() if key not in dense}
    torch.manual_seed(0)
    config = transformers.Gemma4UnifiedConfig(text_config=text | {"initializer_range": 0.2})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    check_logits(tmp_path, model)
