"""Adapters, steering and hidden states in the pure functions, against the oracle."""

import json

import jax
import jax.numpy as jnp
import lora
import numpy as np
import pytest
import tiny
from headrace import model
from headrace.checkpoints import load_lora, load_params, merge_lora, save_lora, save_params
from headrace.engine import CheckpointError, OptionError, RequestError, Steering
from headrace.model.config.families import parse_config
from headrace.model.weights.building import abstract_params
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import size_in_bytes
from oracle import Oracle, round_to_int4

(TOKENS,) = np.array(tiny.prompts(20))
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def llama(checkpoint):
    return load_params(checkpoint("llama"))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "saved"),
    [("mixtral", {}), ("qwen3_5_moe", {}), ("gemma4_moe", {"peft_version": "0.18.1"}), ("phi3", {})],
    ids=["experts apart", "stacked experts", "a tied head, and an old PEFT's experts", "fused modules"],
)
def test_an_adapter_is_applied_merged_and_saved(checkpoint, tmp_path, family, saved):
    base = checkpoint(family)
    expected = Oracle(base, lora.write(tmp_path / "given", base, whole=True, **saved)).logits(TOKENS)
    params = load_params(base)
    tree = load_lora(tmp_path / "given", params)
    np.testing.assert_allclose(jax.jit(model.forward)(params, TOKENS, lora=tree), expected, atol=1e-3)

    save_params(merge_lora(params, tree), tmp_path / "merged", base)
    np.testing.assert_allclose(Oracle(tmp_path / "merged").logits(TOKENS), expected, atol=1e-3)

    save_lora(tree, tmp_path / "again")
    jax.tree.map(np.testing.assert_array_equal, load_lora(tmp_path / "again"), tree)


@pytest.mark.slow
def test_the_gradient_over_int4_equals_a_difference_of_the_oracle(checkpoint):
    base = checkpoint("mixtral")
    params = load_params(base, quantization="int4")
    tree = model.init_lora(params, KEY, rank=2, alpha=6, target_modules=["v_proj", "w2", "lm_head"])
    gradient = jax.jit(jax.grad(lambda tree, params: model.token_logprobs(params, TOKENS, lora=tree)[-1]))(tree, params)
    tensors = tiny.load(base)
    for name, weight in tensors.items():
        if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            tensors[name] = round_to_int4(weight, min(weight.shape[1], 128))
    for module, name, index in (
        ("model.layers.1.self_attn.v_proj", "model.layers.1.self_attn.v_proj.weight", ...),
        ("model.layers.0.mlp.experts.down_proj", "model.layers.0.block_sparse_moe.experts.2.w2.weight", 2),
        ("lm_head", "lm_head.weight", ...),
    ):
        direction = np.random.default_rng(0).normal(size=gradient[module].b[index].shape)
        change = 3 * direction @ np.asarray(tree[module].a[index], np.float64)
        moved = (Oracle(base, tensors | {name: tensors[name] + h * change}) for h in (1e-6, -1e-6))
        up, down = (oracle(TOKENS)[-2, TOKENS[-1]] for oracle in moved)
        assert abs(up - down) > 1e-9
        assert (gradient[module].b[index] * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"int4": True}, {"int8": True}], ids=str)
def test_a_gradient_never_holds_the_dense_model(form):
    """SmolLM2-1.7B's shape, whose layers are 6.4 GB in float32. It is only compiled."""
    sizes = {"vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 32, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    params = abstract_params(parse_config(sizes | {"model_type": "llama"}), WeightFormat(jnp.float32, **form))
    tree = jax.eval_shape(model.init_lora, params, KEY)
    gradient = jax.jit(jax.grad(lambda tree, params, tokens: model.token_logprobs(params, tokens, lora=tree).mean()))
    memory = gradient.lower(tree, params, jax.ShapeDtypeStruct((2, 128), jnp.int32)).compile().memory_analysis()
    print(memory, size_in_bytes(params))
    assert memory.temp_size_in_bytes < 1e9


def add(x, layer, vector):
    return x + vector * (layer == 0)


def test_steering_hidden_states_and_an_adapter_with_a_cache_and_without(checkpoint, llama, tmp_path):
    oracle = Oracle(checkpoint("llama"), lora.write(tmp_path, checkpoint("llama"), whole=True))
    vector = np.random.default_rng(0).normal(size=64).astype(np.float32)
    states = {}

    def steered(vector):
        def after_layer(x, layer):
            states[layer] = add(x, layer, vector)
            return states[layer]

        return oracle.logits(TOKENS, after_layer)

    up, down = (steered(vector.astype(np.float64) * (1 + h))[-1, 7] for h in (1e-6, -1e-6))
    expected = steered(vector)
    tree = load_lora(tmp_path, llama)

    @jax.jit
    def run(steering):
        keywords = {"lora": tree, "steering": steering, "hidden_states": [-1, 0]}
        cache, _, early = model.prefill(llama, model.make_cache(llama, 1, 32), TOKENS[None, :-1], **keywords)
        _, hidden, late = model.decode(llama, cache, TOKENS[-1:], **keywords)
        cached = {layer: jnp.concatenate([early[layer][0], late[layer]]) for layer in early}
        logits, whole = model.forward(llama, TOKENS, **keywords)
        return logits[-1, 7], (logits, model.logits(llama, hidden[0], lora=tree), whole, cached)

    _, (logits, last, *found) = run(Steering(add, vector))
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    np.testing.assert_allclose(last, expected[-1], atol=1e-3)
    for each in found:
        np.testing.assert_allclose([each[0], each[-1]], [states[0], states[1]], atol=1e-3)
    gradient = jax.jit(jax.grad(lambda steering: model.forward(llama, TOKENS, lora=tree, steering=steering)[-1, 7]))
    assert gradient(Steering(add, vector)).data @ vector == pytest.approx((up - down) / 2e-6, rel=1e-2)


def test_a_new_adapter_changes_nothing_and_has_only_its_targets(llama):
    tree = model.init_lora(llama, KEY, rank=2, target_modules=r".*\.1\.self_attn\.[qv]_proj")
    assert list(tree) == [f"model.layers.1.self_attn.{name}_proj" for name in "qv"]
    first, second = tree.values()
    assert not np.array_equal(first.a, second.a)
    jax.tree.map(np.testing.assert_array_equal, merge_lora(llama, tree), llama)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_porj", "v_proj"]}, "q_porj.*give a list from down_proj"),
        ({"target_modules": "q_proj"}, "names nothing"),
        ({"target_modules": ["embed_tokens"]}, "can't be adapted"),
        ({"target_parameters": ["experts.down_proj"]}, "no router or experts"),
        ({"rank": 0}, "rank must"),
        ({"alpha": 0}, "alpha must"),
    ],
    ids=str,
)
def test_bad_targets_are_refused(llama, options, message):
    with pytest.raises(OptionError, match=message):
        model.init_lora(llama, KEY, **options)


def test_mistakes_of_use(llama, checkpoint):
    other = model.init_lora(load_params(checkpoint("qwen3_5")), KEY, target_modules=["in_proj_z"])
    with pytest.raises(CheckpointError, match="no projection of this model"):
        model.forward(llama, TOKENS, lora=other)
    with pytest.raises(CheckpointError, match="an adapter is a dict"):
        model.forward(llama, TOKENS, lora="a folder")
    with pytest.raises(RequestError, match="layers from -2 to 1"):
        model.token_logprobs(llama, TOKENS, hidden_states=[2])
    with pytest.raises(RequestError, match="an adapter goes in lora="):
        model.token_logprobs(other, TOKENS)
    with pytest.raises(OptionError, match="takes a key second"):
        model.init_lora(llama, 0)
    with pytest.raises(OptionError, match="names nothing; give a list"):
        model.init_lora(llama, KEY, target_modules=None)
    with pytest.raises(CheckpointError, match="the base model's name"):
        save_lora(other, "unused", llama)
    of_numpy = model.init_lora(llama, KEY, rank=np.int64(4), alpha=np.float32(2))
    assert {(each.rank, each.scale) for each in of_numpy.values()} == {(4, 0.5)}


def test_saving_replaces_only_an_adapter_and_only_when_told(llama, tmp_path):
    tree = model.init_lora(llama, KEY, rank=3, alpha=7, target_modules=["q_proj"])
    save_lora(tree, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 7
    with pytest.raises(CheckpointError, match="set overwrite"):
        save_lora(tree, tmp_path)
    save_lora(tree, tmp_path, overwrite=True)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(CheckpointError, match=r"would delete notes\.txt"):
        save_lora(tree, tmp_path, overwrite=True)
