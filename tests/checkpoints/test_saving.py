"""Some weights in, and all of them out. tests/live opens the folders in transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.checkpoints import export, load_params, save_params, saving
from headrace.engine import CheckpointError, HeadraceError, OptionError
from headrace.model.weights.int4 import Rounded
from headrace.scripts.main import main
from oracle import Oracle

CHANGED = ("layers.1.self_attn.k_proj.weight", "layers.0.mlp.down_proj.weight", "norm.weight", "embed_tokens.weight")


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, dict(first), dict(second))


@pytest.mark.parametrize("family", [family for family in tiny.CONFIGS if family not in ("llama3", "linear", "yarn")])
def test_converting_gives_each_familys_own_names_back(checkpoint, tmp_path, family):
    assert main(["convert", f"--model={checkpoint(family)}", f"--output={tmp_path}", "--format=safetensors"]) == 0
    assert_same(tiny.load(tmp_path), tiny.load(checkpoint(family)))
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("family", ["qwen3_5", "phi3"])
def test_int4_goes_out_in_shards_and_comes_back_bit_for_bit(checkpoint, tmp_path, family, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)
    params = load_params(checkpoint(family), quantization="int4")
    save_params(params, tmp_path, checkpoint(family))
    assert len(list(tmp_path.glob("model-0*-of-0*.safetensors"))) > 2
    jax.tree.map(np.testing.assert_array_equal, load_params(tmp_path), params)


def test_what_may_be_replaced(checkpoint, tmp_path):
    origin, params = checkpoint("llama"), load_params(checkpoint("llama"))
    for form in ("safetensors", "native", "safetensors"):
        save_params(params, tmp_path / "out", origin, format=form, overwrite=True)
    assert_same(tiny.load(tmp_path / "out"), tiny.load(origin))
    (tmp_path / "out" / "optimizer.pt").touch()
    for folder, message in ((tmp_path / "out", "optimizer.pt"), (origin, "no headrace checkpoint")):
        with pytest.raises(CheckpointError, match=message):
            save_params(params, folder, origin, overwrite=True)
    with pytest.raises(CheckpointError, match="another model's"):
        save_params(params, tmp_path / "other", checkpoint("qwen3"))
    with pytest.raises(OptionError, match="'gguf'"):
        save_params(params, tmp_path / "other", origin, format="gguf")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantization": "int4", "rounding": "nearest", "group_size": 32, "quantize_head": True},
        {"quantization": "int4", "rounding": "nearest", "group_size": 32, "tensor_parallel_size": 2},
    ],
    ids=str,
)
def test_a_partial_update_equals_a_whole_one(checkpoint, tmp_path, options):
    """qwen2 has biases and a tied head."""
    folder = checkpoint("qwen2")
    new = {f"model.{name}": tiny.load(folder)[f"model.{name}"][::-1].copy() for name in CHANGED}
    llm = tiny.engine(folder, **options)

    def held(name):
        llm.save(tmp_path / name, format="safetensors")
        return tiny.load(tmp_path / name)

    def through_one_buffer():
        buffer = np.empty(10**5, np.float32)
        for name, value in new.items():
            buffer[: value.size] = value.ravel()
            yield f"module.{name}", buffer[: value.size].reshape(value.shape)

    llm.sleep()
    llm.update_weights(through_one_buffer(), partial=True)
    llm.wake_up()
    patched = held("patched")
    llm.update_weights(list((tiny.load(folder) | new).items()))
    assert_same(patched, held("whole"))
    if not options:
        assert_same(patched, tiny.load(folder) | new)


def test_a_partial_update_leaves_the_other_rounded_rows_alone(checkpoint):
    llm = tiny.engine(checkpoint("llama"), quantization="int4")
    before, name = dict(saving.tensors_of(llm.params)), "layers.0.self_attn.k_proj.weight"
    with pytest.raises(CheckpointError, match=f"{name} holds NaN"):
        llm.update_weights({name: np.full((32, 64), np.nan)}, partial=True)
    llm.update_weights({name: np.zeros((32, 64))}, partial=True)
    after = dict(saving.tensors_of(llm.params))
    assert isinstance(after[name], Rounded)
    assert not after.pop(name).scales.any()
    assert_same(after, {key: value for key, value in before.items() if key != name})


def test_a_partial_update_that_bfloat16_cannot_hold_widens_the_rest(tmp_path):
    folder = tiny.write(tmp_path, "llama")
    name, exact = "model.layers.1.mlp.up_proj.weight", tiny.load(folder)
    narrow = {key: value.astype(jnp.bfloat16) for key, value in exact.items()}
    tiny.save(folder, narrow)
    llm = tiny.engine(folder, dtype="auto")
    llm.update_weights({name: exact[name]}, partial=True)
    np.testing.assert_array_equal(llm.params.layers[1].gate_up.weight[128:], exact[name])
    parity.check(llm, Oracle(folder, narrow | {name: exact[name]}), tiny.prompts(5), parity.params(1))
    for tree, message in ((iter(()), "used up"), ([1], "pairs"), ({"a.lora_A.weight": 1}, "merge the adapter")):
        with pytest.raises(CheckpointError, match=message):
            llm.update_weights(tree, partial=True)
    llm.sleep(level=2)
    with pytest.raises(HeadraceError, match="without partial"):
        llm.update_weights({name: exact[name]}, partial=True)


def test_saving_again_and_again_over_the_engines_own_folder(tmp_path):
    origin = tiny.write(tmp_path / "origin", "qwen3_5", mtp_num_hidden_layers=1)
    save_params(load_params(origin), tmp_path / "own", origin)
    llm = tiny.engine(tmp_path / "own", chat_template="{{ messages[0].content }}!")
    llm.update_weights([("model.visual.any.weight", np.zeros(1))], partial=True)  # as a loop over all tensors does
    for form in ("safetensors", "native", "safetensors"):
        llm.save(tmp_path / "own", format=form, overwrite=True)
    assert_same(tiny.load(tmp_path / "own"), tiny.load(origin))
    assert tiny.engine(tmp_path / "own").get_tokenizer().chat_template == "{{ messages[0].content }}!"
