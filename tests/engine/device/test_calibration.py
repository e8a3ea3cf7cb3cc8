"""int4 and int8 calibrate themselves while they load, and nothing else in the engine can tell."""

import datetime

import jax
import lora
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.checkpoints.quantize import strengths
from headrace.engine import LoRARequest, OptionError
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.model import forward
from headrace.model.weights.folding import folded
from headrace.model.weights.int4 import Int4Weight
from oracle import Oracle
from rounded import represented

INT4 = {"quantization": "int4", "group_size": 32}
(TOKENS,) = tiny.prompts(40, seed=1)


def with_strong_inputs(folder, family, **changes):
    """As in real models, a few of each projection's inputs are far larger than the rest."""
    tensors = tiny.load(tiny.write(folder, family, **changes))
    for name, value in tensors.items():
        if name.endswith("layernorm.weight"):
            value[3::29] += 12
        if name.endswith(("q_proj.weight", "k_proj.weight", "up_proj.weight")):
            value /= 3
    tiny.save(folder, tensors)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_strong_inputs(tmp_path_factory.mktemp("strong"), "llama")


def kl(folder, params):
    p, q = Oracle(folder)(TOKENS), Oracle(folder, represented(params))(TOKENS)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def turns(params):
    weights = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Int4Weight))
    return [weight.turn for weight in weights if isinstance(weight, Int4Weight) and weight.turn]


def test_calibration_loses_less_and_int8_almost_nothing(folder):
    losses = {way: kl(folder, tiny.engine(folder, **INT4, rounding=way).params) for way in (None, "scaled", "nearest")}
    assert losses[None] < losses["scaled"] < 0.75 * losses["nearest"]
    assert kl(folder, tiny.engine(folder, quantization="int8").params) < 0.01 * losses["nearest"]


def test_the_scales_follow_each_inputs_strength(folder):
    ids, oracle = open_model(folder, EngineOptions()).sample(), Oracle(folder)
    embedded = oracle.w["model.embed_tokens.weight"][ids.ravel()]
    normed = embedded / np.sqrt((embedded**2).mean(1, keepdims=True) + 1e-5)
    squares = ((normed * oracle.w["model.layers.0.input_layernorm.weight"]) ** 2).mean(0)
    expected = (squares + 0.05 * np.median(squares)) ** -0.25
    found = tiny.engine(folder, **INT4).params.layers[0].mixer.qkv.weight.turn.scales
    np.testing.assert_allclose(found, expected / np.median(expected), rtol=2**-8)


def test_only_the_first_start_calibrates(tmp_path, monkeypatch):
    folder = tiny.write(tmp_path, "llama")
    first = tiny.engine(folder, **INT4).params
    monkeypatch.setattr(strengths, "_run_layer", None)
    assert_same(tiny.engine(folder, **INT4).params, first)


def test_the_text_does_not_depend_on_the_date(folder):
    opened = open_model(folder, EngineOptions(chat_template="{{ strftime_now('%Y') }}"))
    assert bytes(opened.sample()[0, :4].tolist()) == b"2025" != str(datetime.date.today().year).encode()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", INT4),
        ("qwen3_5", INT4 | {"quantize_head": True}),
        ("qwen3_5", INT4 | {"kernels": "xla", "rounding": "scaled", "keep_dense": "k_proj"}),
        ("qwen3_moe", INT4),
        ("qwen3_moe", {"quantization": "int8", "kernels": "xla"}),
        ("gemma4", {"quantization": "int8"}),
    ],
    ids=str,
)
def test_the_engine_runs_the_weights_that_it_shows(checkpoint, family, options):
    llm = tiny.engine(checkpoint(family), **options)
    parity.check(llm, Oracle(checkpoint(family), represented(llm.params)), [TOKENS])


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama", "gemma3", "gemma4", "gemma4_moe", "granitemoe"])
def test_scales_fold_away_and_change_nothing(checkpoint, family):
    params = tiny.engine(checkpoint(family), **INT4, kernels="xla", rounding="scaled").params
    assert (len(turns(params)) > 2, turns(folded(params))) == (True, [])
    np.testing.assert_allclose(forward(folded(params), np.array(TOKENS)), forward(params, np.array(TOKENS)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kernels": "xla", "rounding": "scaled"}], ids=str)
def test_an_adapter_for_the_original_weights_and_hidden_states(folder, tmp_path, options):
    llm, original = tiny.engine(folder, **INT4, **options, enable_lora=True), tiny.load(folder)
    merged = lora.write(tmp_path, folder)
    oracle = Oracle(folder, {name: w + merged[name] - original[name] for name, w in represented(llm.params).items()})
    adapter = LoRARequest("adapter", 1, str(tmp_path))
    (result,) = llm.generate([TOKENS], parity.params(), lora_request=adapter, hidden_states=[0])
    assert parity.worst_gap(result, oracle) < parity.TOLERANCE
    states = []
    oracle.hidden(TOKENS, lambda x, layer: states.append(x) or x)
    np.testing.assert_allclose(result.outputs[0].hidden_states[0][: len(TOKENS)], states[0], rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kernels": "xla", "rounding": "scaled"}], ids=str)
def test_split_devices_hold_the_same_weights(folder, tmp_path, options):
    whole, split = (tiny.engine(folder, **INT4, **options, tensor_parallel_size=size) for size in (1, 2))
    parity.check(split, Oracle(folder, represented(whole.params)), [TOKENS])
    split.save(tmp_path / "saved")
    assert_same(load_params(tmp_path / "saved"), whole.params)
    parity.check(
        tiny.engine(tmp_path / "saved", tensor_parallel_size=2), Oracle(folder, represented(whole.params)), [TOKENS]
    )


def test_a_whole_update_calibrates_anew_and_a_partial_one_keeps_the_scales(folder, checkpoint):
    llm, expected = tiny.engine(checkpoint("llama"), **INT4), tiny.engine(folder, **INT4).params
    llm.update_weights(tiny.load(folder))
    assert_same(llm.params, expected)
    names = "model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.down_proj.weight"
    for factor in (2, 1):
        llm.update_weights({name: tiny.load(folder)[name] * factor for name in names}, partial=True)
        assert_same(turns(llm.params), turns(expected))
        assert_same(
            represented(llm.params), {n: w * (factor if n in names else 1) for n, w in represented(expected).items()}
        )


def test_an_export_has_scales_alone_or_after_a_swap_floats(folder, tmp_path):
    llm, scaled = tiny.engine(folder, **INT4), tiny.engine(folder, **INT4, rounding="scaled").params
    for name, expected, packed in (("loaded", scaled, True), ("swapped", llm.params, False)):
        llm.save(tmp_path / name, format="safetensors")
        exported = load_params(tmp_path / name)
        assert isinstance(exported.layers[0].down.weight, Int4Weight) == packed
        found, wanted = (Oracle(folder, represented(each))(TOKENS) for each in (exported, expected))
        np.testing.assert_allclose(found, wanted, atol=1e-4)
        llm.update_weights(llm.params)


def test_rounding_needs_something_to_round(folder):
    with pytest.raises(OptionError, match="rounding applies to rounding weights"):
        tiny.engine(folder, rounding="scaled")
