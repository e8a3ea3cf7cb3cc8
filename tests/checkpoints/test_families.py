"""The files of mixtures, Gemma, Phi-3 and FP8 releases."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params, saving
from headrace.checkpoints.files import locate
from headrace.checkpoints.stores import OrbaxStore
from headrace.engine import CheckpointError, OptionError
from headrace.model.config.families import parse_config
from headrace.model.weights.int4 import Int4Weight
from headrace.model.weights.matrices import to_dense
from headrace.scripts.main import main
from oracle import Oracle, round_to_int4


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def per_expert(tensors, scope):
    tensors = dict(tensors)
    gates, ups = np.split(tensors.pop(f"{scope}.gate_up_proj"), 2, axis=1)
    for name, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{scope}.down_proj")}.items():
        tensors |= {f"{scope}.{i}.{name}_proj.weight": matrix.copy() for i, matrix in enumerate(stack)}
    return tensors


def test_fused_and_per_expert_layers_side_by_side(tmp_path, checkpoint):
    folder = tiny.write(tmp_path, "qwen3_5_moe")
    tensors = per_expert(tiny.load(folder), "model.layers.1.mlp.experts")
    tiny.save(folder, tensors)
    assert_same(load_params(folder), load_params(checkpoint("qwen3_5_moe")))
    for name in ("layers.0.mlp.shared_expert.up_proj.weight", "layers.1.mlp.experts.5.up_proj.weight"):
        tiny.save(folder, {key: value for key, value in tensors.items() if key != f"model.{name}"})
        with pytest.raises(CheckpointError, match=f"lacks the tensor {name}"):
            load_params(folder)
    tiny.save(folder, tensors | tiny.load(checkpoint("qwen3_5_moe")))
    with pytest.raises(CheckpointError, match=r"unknown tensor 'model.layers.1.mlp.experts.0"):
        load_params(folder)


@pytest.mark.parametrize(
    ("family", "prefix"), [("gemma3", "language_model.model."), ("gemma4", "model.language_model.")]
)
def test_a_multimodal_gemma_and_its_conversion(tmp_path, checkpoint, family, prefix):
    folder = tiny.write(tmp_path / "both", family)
    tensors = {name.replace("model.", prefix, 1): w for name, w in tiny.load(folder).items()}
    towers = {"vision_tower.x.weight": np.ones(3, "f"), "audio_tower.x.input_max": np.array(2, "f")}
    unused = {f"{prefix}layers.3.self_attn.k_proj.weight": np.ones((64, 64), "f")} if family == "gemma4" else {}
    tiny.save(folder, tensors | unused | {f"model.{name}": w for name, w in towers.items()})
    text = {key: value for key, value in tiny.CONFIGS[family].items() if key != "tie_word_embeddings"}
    tiny.write_json(folder / "config.json", {"model_type": family, "text_config": text})
    assert main(["convert", f"--model={folder}", f"--output={tmp_path / 'native'}"]) == 0
    for each in (folder, tmp_path / "native"):
        assert_same(load_params(each), load_params(checkpoint(family)))
    assert towers.keys() <= {entry.name for entry in OrbaxStore(locate(str(tmp_path / "native"))).entries}


def test_both_forms_of_gemmas_rope_settings():
    old = tiny.CONFIGS["gemma3"]
    ropes = {"sliding_attention": {"rope_theta": 50.0}, "full_attention": old["rope_scaling"] | {"rope_theta": 500.0}}
    new = {key: value for key, value in old.items() if "rope" not in key} | {"rope_parameters": ropes}
    assert parse_config(new) == parse_config(old)
    sliding, full, _ = (layer.mixer.frequencies[1] for layer in parse_config(new).layers)
    assert (sliding, full) == pytest.approx((50 ** (-1 / 8), 500 ** (-1 / 8) / 8))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 1e4}}, "one entry for each layer type"),
        ("gemma4", {"num_kv_shared_layers": 3}, "leaves layer 1 no keys"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window"),
        ("gemma4_moe", {"top_k_experts": None}, "top_k_experts is required"),
        ("mixtral", {"num_experts_per_tok": 5}, "more than the 4 experts"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts"),
        ("phi3", {"partial_rotary_factor": 1.0}, "short_factor has 4 entries for 8"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1"),
    ],
)
def test_settings_that_are_refused(family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config(tiny.CONFIGS[family] | changes)


def as_gptq(folder, wanted, shuffled=False):
    """Packs random 4-bit values in groups of 32 in place of some matrices. Returns all the tensors that it means."""
    rng, stored, meant = np.random.default_rng(0), {}, tiny.load(folder)
    words = lambda q: (q.reshape(len(q), -1, 8) << np.arange(0, 32, 4)).sum(-1).astype(np.uint32).view(np.int32)  # noqa: E731
    for name, weight in meant.items():
        if wanted not in name:
            stored[name] = weight
            continue
        groups = (rng.permutation if shuffled else np.arange)(weight.shape[1]) // 32
        q, zeros = rng.integers(0, 16, weight.shape), rng.integers(6, 10, (len(weight), weight.shape[1] // 32))
        scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        meant[name] = (q - zeros[:, groups]) * scales[:, groups].astype(float)
        packed = {"qweight": words(q).T, "qzeros": words(zeros.T), "scales": scales.T, "g_idx": groups.astype("i4")}
        stored |= {name.removesuffix("weight") + key: np.ascontiguousarray(value) for key, value in packed.items()}
    tiny.save(folder, stored)
    set_quantization(folder, {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"})
    return meant


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    tiny.write_json(folder / "config.json", config | {"quantization_config": settings})


@pytest.mark.slow
@pytest.mark.parametrize(("family", "wanted"), [("mixtral", ".experts."), ("phi3", "_proj")])
def test_a_4_bit_release_runs_and_is_saved_unchanged(tmp_path, family, wanted):
    folder = tiny.write(tmp_path / "gptq", family)
    oracle = Oracle(folder, as_gptq(folder, wanted))
    llm = tiny.engine(folder)
    parity.check(llm, oracle, tiny.prompts(40))
    assert isinstance((llm.params.layers[0].experts or llm.params.layers[0]).gate_up.weight, Int4Weight)
    llm.save(tmp_path / "native")
    assert_same(load_params(tmp_path / "native"), load_params(folder))


def test_experts_that_are_packed_in_several_ways_are_refused(tmp_path, checkpoint):
    as_gptq(tiny.write(tmp_path, "mixtral"), ".experts.", shuffled=True)
    with pytest.raises(CheckpointError, match="desc_act"):
        tiny.engine(tmp_path)
    with pytest.raises((CheckpointError, OptionError), match="keep_dense"):
        tiny.engine(checkpoint("mixtral"), quantization="int4", keep_dense=["experts.1"])


def as_fp8(folder, block, suffix="_scale_inv", exponents=False):
    """A block's side of None is the whole side. Returns the tensors that the files mean."""
    rng, stored, meant = np.random.default_rng(0), {}, tiny.load(folder)
    for name, weight in meant.items():
        if "_proj" not in name or name.endswith(("_a.weight", "_b.weight")):
            stored[name] = weight
            continue
        rows, columns = (np.arange(size) // (side or size) for size, side in zip(weight.shape[-2:], block, strict=True))
        powers = rng.integers(-9, -4, (*weight.shape[:-2], rows[-1] + 1, columns[-1] + 1))
        scales = (2.0**powers * (1 if exponents else 1.37)).astype(np.float32)
        spread = scales[..., rows[:, None], columns]
        stored[name] = (weight / spread).clip(-448, 448).astype(jnp.float8_e4m3fn)
        stored[name + suffix] = (powers + 127).astype(np.uint8) if exponents else scales
        meant[name] = stored[name].astype(np.float32) * spread
    tiny.save(folder, stored | {"model.layers.1.self_attn.q_proj.input_scale": np.ones(1, "f")})
    return meant


def by_channel(**weights):
    group = {
        "weights": {"num_bits": 8, "type": "float", "strategy": "channel"} | weights,
        "input_activations": {"dynamic": True},
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}


IN_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("family", "settings", "arguments"),
    [
        ("qwen3", IN_BLOCKS, [(128, 128)]),
        ("qwen3_5_moe", IN_BLOCKS | {"weight_block_size": [48, 32]}, [(48, 32), "_scale_inv", True]),
        ("phi3", by_channel(), [(1, None), "_scale"]),
        ("qwen3_moe", by_channel(strategy="block", block_structure=[128, 128]), [(128, 128), "_scale"]),
        ("qwen3", {"quant_method": "fp8"}, [(None, None), "_scale"]),
    ],
)
def test_fp8_scales_land_on_their_blocks(tmp_path, family, settings, arguments):
    """The MLP's matrices are [200, 256], so that in blocks of 128 each has four scales and two are cut short."""
    sizes = {"hidden_size": 256, "intermediate_size": 200, "head_dim": 16 if family == "phi3" else 32}
    folder, plain = (tiny.write(tmp_path / name, family, **sizes) for name in ("fp8", "plain"))
    tiny.save(plain, as_fp8(folder, *arguments))
    set_quantization(folder, settings)
    assert_same(load_params(folder), load_params(plain))


@pytest.mark.slow
def test_fp8_runs_in_16_bits_or_goes_straight_to_int4(tmp_path):
    folder = tiny.write(tmp_path / "fp8", "qwen3_5_moe", mtp_num_hidden_layers=1)
    tiny.save(folder, {name: w.astype(jnp.bfloat16) for name, w in tiny.load(folder).items()})
    meant = as_fp8(folder, (128, 128))
    set_quantization(folder, IN_BLOCKS)
    llm = tiny.engine(folder, dtype="auto")
    assert llm._engine.weights.form.narrow
    parity.check(llm, Oracle(folder, {name: w.astype(jnp.bfloat16) for name, w in meant.items()}), tiny.prompts(30))
    rounded = dict(saving.tensors_of(load_params(folder, quantization="int4")))[
        "layers.2.mlp.experts.4.down_proj.weight"
    ]
    exact = meant["model.layers.2.mlp.experts.down_proj"][4]
    errors = (np.abs(each - exact) for each in (to_dense(rounded), round_to_int4(exact, 64)))
    np.testing.assert_allclose(*errors, atol=1e-6)  # FP8's few values often lie halfway, and may go either way
    llm.save(tmp_path / "native")
    tiny.engine(tmp_path / "native", speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    ("settings", "lost", "message"),
    [
        (
            IN_BLOCKS | {"weight_block_size": [32, 32]},
            "",
            r"where an 8-bit matrix of \[64, 128\] has floats of \[2, 4\]",
        ),
        (IN_BLOCKS | {"weight_block_size": [0, 32]}, "", "block's size"),
        (IN_BLOCKS, "model.layers.0.mlp.up_proj.weight_scale_inv", "up_proj.weight .* lacks its scales"),
        (by_channel(type="int"), "", "type='int'"),
        (None, "", "unknown tensor"),
    ],
)
def test_damaged_fp8_is_named(tmp_path, settings, lost, message):
    folder = tiny.write(tmp_path, "qwen3")
    as_fp8(folder, (128, 128))
    set_quantization(folder, settings)
    if lost:
        file = folder / "model.safetensors"
        file.write_bytes(file.read_bytes().replace(lost.encode(), lost.replace("scale", "other").encode()))
    with pytest.raises(CheckpointError, match=message):
        load_params(folder)
