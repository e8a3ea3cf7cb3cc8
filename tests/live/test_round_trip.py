"""Weights, adapters, embeddings and the tokenizer, against torch, transformers and PEFT."""

import json
import shutil

import jax
import numpy as np
import parity
import peft
import pytest
import tiny
import torch
import transformers
from headrace.checkpoints import load_params, save_lora, save_params, saving
from headrace.engine import LLM, CheckpointError, LoRARequest, PoolingParams
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.text.interface import TokenizerInterface
from headrace.model import forward, init_lora, token_logprobs
from headrace.model.weights.int4 import Rounded
from headrace.model.weights.matrices import to_dense
from headrace.scripts.main import main
from oracle import Oracle
from safetensors.numpy import load_file

(TOKENS,) = tiny.prompts(30)
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ROUTED = ["experts.gate_up_proj", "experts.down_proj"]


def opened(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logprobs_of(model):
    @torch.no_grad()
    def logprobs(tokens):
        return model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1).numpy()

    return logprobs


def train(model):
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    for _ in range(3):
        model(torch.tensor([TOKENS]), labels=torch.tensor([TOKENS]), use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe", "mixtral"])
def test_from_a_trainer_through_the_engine_and_back(checkpoint, tmp_path, family):
    model, llm = train(opened(checkpoint(family))), tiny.engine(checkpoint(family))
    assert np.abs(logprobs_of(model)(TOKENS) - Oracle(checkpoint(family))(TOKENS)).max() > 1
    for tree in (model.named_parameters(), model.state_dict()):
        llm.update_weights(tree)
        parity.check(llm, logprobs_of(model), [TOKENS], parity.params(1))
    llm.save(tmp_path, format="safetensors")
    np.testing.assert_allclose(logprobs_of(opened(tmp_path))(TOKENS), logprobs_of(model)(TOKENS), atol=1e-3)

    llm.update_weights({"model.norm.weight": model.model.norm.weight.bfloat16()}, partial=True)
    np.testing.assert_array_equal(llm.params.norm, model.model.norm.weight.detach().bfloat16().float())
    with pytest.raises(CheckpointError, match="can't be read"):
        llm.update_weights({"model.norm.weight": torch.empty(64, device="meta")}, partial=True)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_5", "phi3", "gemma4", "qwen3_moe", "qwen3_5_moe", "mixtral", "granitemoe"]
)
def test_int4_opens_in_transformers(checkpoint, tmp_path, family):
    params = load_params(checkpoint(family), quantization="int4")
    save_params(params, tmp_path / "int4", checkpoint(family))
    dense = ((name, to_dense(w) if isinstance(w, Rounded) else w) for name, w in saving.tensors_of(params))
    saving.save(
        dense,
        params.config,
        open_model(checkpoint(family), EngineOptions()).checkpoint,
        None,
        tmp_path / "dense",
        False,
        "safetensors",
    )
    np.testing.assert_allclose(
        logprobs_of(opened(tmp_path / "int4"))(TOKENS), Oracle(tmp_path / "dense")(TOKENS), atol=1e-3
    )


def test_int4_with_a_rounded_head_and_a_dense_layer(checkpoint, tmp_path):
    llm = tiny.engine(
        checkpoint("qwen2"), quantization="int4", rounding="scaled", quantize_head=True, keep_dense=["layers.0.mlp"]
    )
    llm.save(tmp_path, format="safetensors")
    parity.check(llm, logprobs_of(opened(tmp_path)), [TOKENS], parity.params(1))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_multimodal_model_keeps_its_tower(checkpoint, tmp_path, family):
    text = json.loads(json.dumps(tiny.CONFIGS[family]))
    if family == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    else:
        vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config)
    model.save_pretrained(tmp_path / "first")
    shutil.copy(checkpoint(family) / "tokenizer.json", tmp_path / "first")
    for source, target, form in (("first", "native", "native"), ("native", "last", "safetensors")):
        assert (
            main(["convert", f"--model={tmp_path / source}", f"--output={tmp_path / target}", f"--format={form}"]) == 0
        )
    torch.testing.assert_close(opened(tmp_path / "last", kind).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "qwen3_5",
            {
                "target_modules": "all-linear",
                "r": 4,
                "lora_alpha": 8,
                "use_rslora": True,
                "rank_pattern": {"v_proj": 16},
            },
        ),
        ("phi3", {"target_modules": "all-linear", "alpha_pattern": {"layers.1.self_attn.qkv_proj": 30}}),
        ("qwen3_moe", {"target_modules": [*SEVEN, "lm_head"], "r": 16}),
        (tiny.SMOLLM2, {"r": 16, "target_modules": ["q_proj", "v_proj", "lm_head"]}),
    ],
    ids=["qwen3_5", "phi3", "qwen3_moe", "SmolLM2"],
)
def test_an_adapter_that_peft_has_trained(checkpoint, tmp_path, family, settings):
    folder = family if family == tiny.SMOLLM2 else checkpoint(family)
    base = logprobs_of(opened(folder))
    model = train(peft.get_peft_model(opened(folder), peft.LoraConfig(**settings)))
    model.save_pretrained(tmp_path)
    llm = tiny.engine(folder, enable_lora=True)
    tuned, plain = llm.generate([TOKENS[:9]] * 2, parity.params(3), lora_request=[LoRARequest("a", 1, tmp_path), None])
    assert parity.worst_gap(tuned, logprobs_of(model)) < parity.TOLERANCE
    assert parity.worst_gap(plain, base) < parity.TOLERANCE < 0.1 < parity.worst_gap(tuned, base)


def factors_of(model, value=lambda parameter: parameter):
    """By their names in a saved file."""
    named = ((name, parameter) for name, parameter in model.named_parameters() if ".lora_" in name)
    return {name.replace(".default", ""): value(parameter).detach().numpy() for name, parameter in named}


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", {"target_modules": [*SEVEN, "lm_head"]}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3_5_moe", {"target_modules": "all-linear", "target_parameters": ROUTED}),
        ("granitemoe", {"target_modules": ["k_proj"], "target_parameters": [ROUTED[0], "router.weight"]}),
        ("gemma4_moe", {"target_modules": "all-linear", "target_parameters": ROUTED[1:]}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_our_adapter_has_pefts_modules_logprobs_and_gradients(checkpoint, tmp_path, family, targets):
    params, rng = load_params(checkpoint(family)), np.random.default_rng(0)
    lora = init_lora(params, jax.random.key(0), rank=3, alpha=5, **targets)
    lora = {name: each.replace(b=rng.normal(size=each.b.shape).astype("f") / 10) for name, each in lora.items()}
    save_lora(lora, tmp_path / "lora")
    ours = load_file(tmp_path / "lora" / "adapter_model.safetensors")
    theirs = peft.get_peft_model(opened(checkpoint(family)), peft.LoraConfig(r=3, lora_alpha=5, **targets))
    assert jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, factors_of(theirs))

    def total(lora):
        logprobs = token_logprobs(params, np.array(TOKENS), lora=lora)
        return logprobs.sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(total, has_aux=True))(lora)
    model = peft.PeftModel.from_pretrained(opened(checkpoint(family)), tmp_path / "lora", is_trainable=True)
    expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0].log_softmax(-1)[range(29), TOKENS[1:]]
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-3)
    expected.sum().backward()
    save_lora(gradient, tmp_path / "gradient")
    ours = load_file(tmp_path / "gradient" / "adapter_model.safetensors")
    theirs = factors_of(model, lambda parameter: parameter.grad)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert np.linalg.norm(ours[name] - values) < 1e-3 * np.linalg.norm(values), name


def test_an_adapter_of_a_multimodal_checkpoint_names_the_modules_of_one_class(sighted, tmp_path):
    folder = sighted("qwen3_5")
    params = load_params(folder)
    lora = jax.tree.map(lambda array: array + 0.05, init_lora(params, jax.random.key(0), target_modules=["up_proj"]))
    expected = jax.nn.log_softmax(jax.jit(forward)(params, np.array(TOKENS), lora=lora))
    save_lora(lora, tmp_path / "whole")
    save_lora({name.replace(".language_model.", "."): each for name, each in lora.items()}, tmp_path / "text")
    kinds = {"whole": transformers.AutoModelForImageTextToText, "text": transformers.AutoModelForCausalLM}
    for name, kind in kinds.items():
        model = peft.PeftModel.from_pretrained(kind.from_pretrained(folder), tmp_path / name)
        np.testing.assert_allclose(logprobs_of(model)(TOKENS), expected, atol=1e-3)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(kinds["text"].from_pretrained(folder), tmp_path / "whole")


def test_embeddings_of_a_model_that_transformers_saved_with_no_head(checkpoint, tmp_path):
    model = transformers.AutoModel.from_pretrained(checkpoint("qwen3"))
    model.save_pretrained(tmp_path)
    shutil.copy(checkpoint("qwen3") / "tokenizer.json", tmp_path)
    states = model(torch.tensor([TOKENS])).last_hidden_state[0].detach()
    llm = LLM(tmp_path, task="embed", **tiny.OPTIONS | {"dtype": torch.float32})
    last, mean = llm.embed(
        [TOKENS] * 2, pooling_params=[PoolingParams(), PoolingParams(pooling_type="mean", normalize=False)]
    )
    np.testing.assert_allclose(last.outputs.embedding, torch.nn.functional.normalize(states[-1], dim=0), atol=1e-4)
    np.testing.assert_allclose(mean.outputs.embedding, states.mean(0), atol=1e-4)


def test_the_tokenizer_answers_as_transformers_does():
    ours = TokenizerInterface(
        open_model(tiny.SMOLLM2, EngineOptions(allow_special_tokens=True)).tokenizer, "model", 8192
    )
    texts = ["Hello, world!", "Swift 社区 <|im_end|> and some more words"]
    conversations = [[{"role": "user", "content": text}] for text in texts]

    def answers(tokenizer):
        yield len(tokenizer), tokenizer.vocab_size, tokenizer.get_vocab(), tokenizer.chat_template
        yield tokenizer.special_tokens_map, sorted(tokenizer.all_special_ids), tokenizer.pad_token_id
        yield tokenizer.tokenize(texts[1]), tokenizer.convert_tokens_to_ids(["<|im_end|>", "no such"])
        yield tokenizer.decode(5), tokenizer.convert_ids_to_tokens([2, 500], skip_special_tokens=True)
        for side in ("left", "right"):
            tokenizer.padding_side = tokenizer.truncation_side = side
            yield dict(tokenizer(texts[0])), dict(tokenizer(texts, padding="max_length", truncation=True, max_length=6))
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        yield ids.dtype, ids.tolist(), tokenizer.batch_decode(ids, skip_special_tokens=True)
        yield dict(tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=True))
        yield tokenizer.apply_chat_template(conversations[0], return_tensors="np", return_dict=False).tolist()

    for own, theirs in zip(
        answers(ours), answers(transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM2)), strict=True
    ):
        assert own == theirs
