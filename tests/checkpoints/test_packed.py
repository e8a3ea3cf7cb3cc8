"""4- and 8-bit checkpoints that their formats' own libraries wrote: see fixtures/make.py."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.checkpoints.checkpoint import open_checkpoint
from headrace.checkpoints.schemes import parse_scheme
from headrace.engine import CheckpointError
from headrace.model.weights import matrices
from headrace.model.weights.specs import arrays
from headrace.scripts.main import main
from oracle import Oracle

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))


def dense_weights(folder):
    """By Hugging Face's names, from the arrays that the kernels would get. Also the names of the packed ones."""
    weights, packed = {}, set()
    for spec, array in arrays(load_params(folder)):
        names = [f"model.{name}" for name, _ in spec.tensors]
        if isinstance(array, matrices.Packed):
            array, packed = matrices.dequantize(array), packed | set(names)
        weights |= zip(names, np.split(np.asarray(array), np.cumsum([s[0] for _, s in spec.tensors])[:-1]), strict=True)
    return weights, packed


def test_every_format_has_a_fixture():
    assert len(FORMATS) == 12


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMATS)
def test_it_unpacks_to_the_librarys_weights_and_generates_as_they_do(name, checkpoint):
    expected, (weights, packed) = (
        json.loads((FIXTURES / name / "expected.json").read_text()),
        dense_weights(FIXTURES / name),
    )
    for module, digest in expected["sha256"].items():
        tensor = f"{module.replace('language_model.', '')}.weight"
        rounded = weights[tensor].astype(expected["dtype"]).astype(np.float32) + 0
        assert hashlib.sha256(rounded.tobytes()).hexdigest() == digest, module
        assert tensor in packed or module.endswith(("in_proj_a", "in_proj_b"))
    oracle = Oracle(FIXTURES / name, weights)
    (result,) = parity.check(tiny.engine(FIXTURES / name, tokenizer=checkpoint("qwen3_5")), oracle, tiny.prompts(14))
    tokens = result.outputs[0].token_ids
    assert oracle(result.prompt_token_ids + tokens)[13:-1, : tiny.KNOWN].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("name", ["awq", "gptq-v1-desc-act", "auto-round-symmetric", "gptq-8-bit-desc-act"])
def test_converting_changes_no_value(name, checkpoint, tmp_path):
    assert (
        main(["convert", f"--model={FIXTURES / name}", f"--tokenizer={checkpoint('qwen3_5')}", f"--output={tmp_path}"])
        == 0
    )
    np.testing.assert_equal(dense_weights(tmp_path), dense_weights(FIXTURES / name))


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("awq", "scales", None, "lacks its tensor scales"),
        ("awq", "qweight", None, "lacks its tensor qweight"),
        ("gptq-v1-desc-act", "g_idx", None, "lacks its tensor g_idx"),
        ("gptq-v1-desc-act", "g_idx", np.zeros_like, "doesn't give each group its inputs"),
        ("gptq-v2", "qweight", lambda a: a[: len(a) * 3 // 4], "other widths"),
        ("gptq-v2", "scales", lambda a: a * np.inf, "out of range"),
        ("compressed-tensors-asymmetric", "weight_zero_point", None, "lacks its tensor weight_zero_point"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, name, suffix, change, message):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    tensors = tiny.load(tmp_path)
    key = next(key for key in tensors if key.endswith(f"layers.1.mlp.down_proj.{suffix}"))
    old = tensors.pop(key)
    tiny.save(tmp_path, tensors | ({key: change(old)} if change else {}))
    with pytest.raises(CheckpointError, match=message) as caught:
        load_params(tmp_path)
    assert "model.safetensors" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "bits=2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        ({"quant_method": "auto-round", "bits": 4}, "packing_format"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 3}}}}, "num_bits=3"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": 1}}, "misshapen"),
    ],
)
def test_other_formats_are_refused_by_name(settings, message):
    with pytest.raises(CheckpointError, match=message):
        parse_scheme(settings)


def test_an_old_gptq_release_has_its_settings_in_a_file_of_their_own(tmp_path):
    config = json.loads((FIXTURES / "gptq-v1-desc-act" / "config.json").read_text())
    tiny.write_json(
        tmp_path / "quantize_config.json",
        {"bits": 4, "group_size": 32, "desc_act": config.pop("quantization_config")["desc_act"]},
    )
    tiny.write_json(tmp_path / "config.json", config)
    assert open_checkpoint(str(tmp_path)).scheme == open_checkpoint(str(FIXTURES / "gptq-v1-desc-act")).scheme
