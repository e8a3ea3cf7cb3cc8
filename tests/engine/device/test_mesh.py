"""Tensor parallelism, on the virtual CPU devices that conftest.py asks for."""

import re

import jax
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import OptionError
from headrace.engine.device import lowering
from headrace.engine.device.programs.decode import Decode
from headrace.engine.device.programs.prefill import Prefill
from headrace.model.weights.params import size_in_bytes
from oracle import Oracle, round_to_int4

pytestmark = [pytest.mark.slow, pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")]

WIDER = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 16, "head_dim": 32}


@pytest.mark.parametrize(
    ("family", "size", "int4"),
    [(family, size, int4) for family in ("qwen3_5", "llama") for size in (2, 4) for int4 in (False, True)],
)
def test_the_split_model(tmp_path, family, size, int4):
    folder = tiny.write(tmp_path, family, **WIDER, tie_word_embeddings=family == "qwen3_5")
    tensors, options = (
        tiny.load(folder),
        {"quantization": "int4", "rounding": "nearest", "group_size": 32} if int4 else {},
    )
    for name, weight in tensors.items() if int4 else ():
        if "proj" in name and weight.ndim == 2 and not name.endswith(("_a.weight", "_b.weight")):
            tensors[name] = round_to_int4(weight, 32)
    llm = tiny.engine(folder, tensor_parallel_size=size, kernels="xla" if size == 2 and int4 else "auto", **options)
    parity.check(llm, Oracle(folder, tensors), tiny.prompts(70, 50))

    runner, layers = llm._engine.runner, len(llm._engine.layout.models.params.layers)
    for shape, compiled in runner.compiler.compiled.items():
        text = compiled.as_text()
        gathered = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather(?:-start)?\(", text)
        assert all(np.prod(list(map(int, dims.split(",")))) <= 4 * tiny.VOCAB for _, dims in gathered)  # the logits
        assert not re.search("all-to-all|collective-permute", text)
        if isinstance(shape, Prefill | Decode):
            assert len(re.findall(r" all-reduce(?:-start)?\(", text)) == 2 * layers + 1  # one is the embedding's


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_moe"])
def test_split_experts_windows_and_layer_inputs(checkpoint, family):
    llm = tiny.engine(checkpoint(family), tensor_parallel_size=2, max_num_seqs=1)
    parity.check(llm, Oracle(checkpoint(family)), tiny.prompts(70))


@pytest.mark.parametrize("drafter", ["head", "whole model", "split model"])
def test_drafts_on_a_mesh(tmp_path, drafter):
    folder = tiny.write(tmp_path, "qwen3_5", **WIDER, mtp_num_hidden_layers=1)
    config = {"model": folder, "draft_tensor_parallel_size": 2 if drafter == "split model" else 1}
    config = {"method": "mtp", "draft_vocab_size": 256} if drafter == "head" else config
    config["num_speculative_tokens_per_batch_size"] = [[1, 1, 2]]
    accepted = []
    for size in (2, 1) if drafter == "head" else (2,):
        llm = tiny.engine(folder, tensor_parallel_size=size, speculative_config=config, max_num_seqs=1)
        parity.check(llm, Oracle(folder), tiny.prompts(20), parity.params(40, temperature=2, seed=0))
        accepted.append(llm.stats().accepted_tokens_per_position)
    assert accepted[0] == (accepted[1] if drafter == "head" else (13, 13))
    assert sum(accepted[0]) > 3


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(("kernels", "width", "vocab"), [("xla", 1024, tiny.VOCAB), ("auto", 8192, 2048)])
def test_each_device_holds_its_share(tmp_path, quantization, kernels, width, vocab):
    """Native kernels pad each matrix to 64 outputs, so their model is larger: that padding must not hide the shares."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny.write(
        tmp_path, "qwen3_5", **WIDER | heads, hidden_size=256, intermediate_size=width, vocab_size=vocab
    )

    def held(size):
        runner = tiny.engine(
            folder, tensor_parallel_size=size, quantization=quantization, kernels=kernels
        )._engine.runner
        for tree in (runner.weights.models.params, runner._state.cache.layers):
            yield [size_in_bytes([a.addressable_shards[i].data for a in jax.tree.leaves(tree)]) for i in range(size)]

    for size in (2, 4):
        for (whole,), parts in zip(held(1), held(size), strict=True):
            assert parts == pytest.approx([whole / size] * size, rel=0.05)


def test_a_callers_mesh_with_new_weights_and_sleep(checkpoint):
    mesh, folder = jax.make_mesh((2, 2), ("data", "tensor")), checkpoint("qwen3_5")
    tensors = {name: weight * 1.1 for name, weight in tiny.load(folder).items()}
    with jax.set_mesh(mesh):
        llm = tiny.engine(folder, mesh=mesh, mesh_axis="tensor")
        llm.update_weights({n: jax.device_put(w, jax.P("data")) for n, w in tensors.items()})
        llm.sleep()
        llm.wake_up()
        parity.check(llm, Oracle(folder, tensors), tiny.prompts(9))


def test_one_device_has_no_collectives(checkpoint, llm):
    one = tiny.engine(checkpoint("qwen3_5"), tensor_parallel_size=1)
    ours, plain = (lowering.lower(Decode(1), e._engine.layout).as_text() for e in (one, llm))
    assert ours == plain
    assert not re.search("all_reduce|all_gather|manual", ours)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "sizes that work are 1, 2$"),
        ({"tensor_parallel_size": 64}, "needs as many devices"),
        ({"tensor_parallel_size": 2, "quantization": "int4"}, "would cut a group"),
        ({"mesh_axis": "x"}, "pass that too"),
    ],
)
def test_what_does_not_divide_is_refused(checkpoint, options, message):
    with pytest.raises(OptionError, match=message):
        tiny.engine(checkpoint("qwen3_5"), **options)
