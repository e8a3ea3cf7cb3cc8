"""Live comparisons with transformers: `make test-live`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
import torch
import transformers
from headrace.checkpoints import load_params
from headrace.checkpoints.files import Source, locate
from headrace.checkpoints.trees import WeightTree
from headrace.engine import LLM, SamplingParams
from headrace.engine.text.chat_template import ChatTemplate
from headrace.engine.text.tokenizer import load_tokenizer
from headrace.model.config.families import parse_config
from headrace.model.weights import int4, matrices
from headrace.model.weights.building import build_params
from headrace.model.weights.formats import WeightFormat
from headrace.scripts.bench import quality
from huggingface_hub import hf_hub_download
from oracle import Oracle


def reference(model):
    @torch.no_grad()
    def logprobs(tokens):
        return model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1).numpy()

    return logprobs


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return reference(model)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_the_numpy_oracle(checkpoint, family):
    (tokens,) = tiny.prompts(200)
    np.testing.assert_allclose(Oracle(checkpoint(family))(tokens), load(checkpoint(family))(tokens), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_5", *tiny.NEWER])
def test_every_schedule_of_a_family(checkpoint, family):
    parity.check_every_schedule(checkpoint(family), load(checkpoint(family)))


@pytest.mark.parametrize("family", ["llama3", "linear", "yarn"])
def test_rope_scaling(checkpoint, family):
    parity.check(tiny.engine(checkpoint(family)), load(checkpoint(family)), tiny.prompts(250), parity.params(1))


def test_every_schedule_of_real_weights():
    parity.check_every_schedule(tiny.SMOLLM2, load(tiny.SMOLLM2), vocab=49152)


def test_a_real_mixture():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with LLM(name, **tiny.OPTIONS) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        results = llm.chat([question, [{"role": "user", "content": "Count to ten."}]], parity.params(12))
    assert "Paris" in results[0].outputs[0].text
    reference = load(name)
    gaps = [parity.worst_gap(result, reference) for result in results]
    print(gaps)
    assert max(gaps) < parity.TOLERANCE


@pytest.mark.parametrize("family", tiny.NEWER)
def test_what_transformers_saves_and_holds(checkpoint, tmp_path, family):
    """It writes configs in its newest form, and has names of its own in memory."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family), dtype=torch.float32)
    model.save_pretrained(tmp_path)
    expected = load_params(checkpoint(family))
    form = WeightFormat(jnp.float32)
    held = WeightTree({name: w.numpy() for name, w in model.state_dict().items()}, expected.config)
    for params in (load_params(tmp_path), build_params(expected.config, form, held.fetcher(form))):
        jax.tree.map(np.testing.assert_array_equal, params, expected)


def test_longrope_beyond_its_original_context(tmp_path):
    folder, (tokens,) = tiny.write(tmp_path, "phi3", original_max_position_embeddings=32), tiny.prompts(40)
    np.testing.assert_allclose(Oracle(folder, long_rope=True)(tokens), load(folder)(tokens), atol=1e-4)


def gaps_in_bfloat16(folder, prompts, tokens, **options):
    """The mean errors of the engine's logprobs and of transformers', against float32 with the same weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if options.get("quantization") and "proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            packed = int4.quantize(jnp.asarray(weight.data.float().numpy(), jnp.bfloat16), options["group_size"])
            weight.data = torch.from_numpy(np.asarray(matrices.dequantize(packed), np.float32)).bfloat16()
    results = tiny.engine(folder, dtype="bfloat16", **options).generate(prompts, parity.params(tokens))
    ours = np.array([[entry.logprob for entry in row.values()] for r in results for row in r.outputs[0].logprobs])

    def run(model):
        rows = []
        for result in results:
            (output,) = result.outputs
            logprobs = reference(model)(result.prompt_token_ids + output.token_ids)[-tokens - 1 : -1]
            rows += [row[list(entries)] for row, entries in zip(logprobs, output.logprobs, strict=True)]
        return np.array(rows)

    theirs, exact = run(model), run(model.float())
    return np.abs(ours - exact).mean(), np.abs(theirs - exact).mean()


INT4_ALONE = {
    "quantization": "int4",
    "rounding": "nearest",
    "group_size": 32,
    "int8_activations": False,
    "int8_head": False,
}


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("options", [{}, INT4_ALONE], ids=["dense", "int4"])
def test_bfloat16_is_as_close_to_float32_as_transformers_is(tmp_path, options, kernels):
    """Rounding to 8 bits costs more than bfloat16 does, and has its own limits in the next test."""
    folder = tiny.write(tmp_path, "qwen3_5")
    tiny.save(folder, {name: w.astype(jnp.bfloat16).astype(np.float32) for name, w in tiny.load(folder).items()})
    ours, theirs = gaps_in_bfloat16(folder, tiny.prompts(100), 60, kernels=kernels, **options)
    assert 0 < ours <= theirs


def test_what_each_rounding_loses():
    """On real weights, and text that the model writes."""
    small = {"max_num_seqs": 4, "max_model_len": 256}
    settings = SamplingParams(seed=0, n=4, max_tokens=255, ignore_eos=True)
    original = LLM(tiny.SMOLLM2, **small)
    sequences = [np.array([504, *output.token_ids]) for output in original.generate([504], settings)[0].outputs]
    expected = np.array([quality.logprobs(original._engine, ids) for ids in sequences])

    def kl(quantization, **options):
        engine = LLM(tiny.SMOLLM2, quantization=quantization, **small, **options)._engine
        return (np.exp(expected) * (expected - [quality.logprobs(engine, ids) for ids in sequences])).sum(-1).mean()

    nearest, usual = kl("int4", rounding="nearest"), kl("int4")
    assert usual < kl("int4", rounding="scaled") < 0.7 * nearest
    assert usual < 0.5 * nearest
    assert usual < kl("int4", int8_activations=False, int8_head=False) + 0.005
    assert 0 < kl("int8") < 0.003


def test_a_multimodal_model_saved_by_transformers(tmp_path, checkpoint):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(
        text_config=json.loads(json.dumps(tiny.CONFIGS["qwen3_5"])), vision_config=vision, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    shutil.copy(checkpoint("qwen3_5") / "tokenizer.json", tmp_path)
    parity.check(tiny.engine(tmp_path), reference(model), tiny.prompts(100))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
    ],
)
def test_rope_frequencies_at_real_sizes(scaling):
    raw = tiny.CONFIGS["llama"] | {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 32768}
    raw["rope_scaling"] = scaling | {"original_max_position_embeddings": 8192}
    ours = parse_config(raw).attentions[0]
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(transformers.LlamaConfig(**raw))
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-5)
    assert ours.rope_scale == pytest.approx(theirs.attention_scaling)


TEXTS = ["Hello, world!", " two  spaces\n\tand a tab", "Swift 社区 🦒 닭갈비", "<|im_start|>user\nhi<|im_end|> 3.14"]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": ["é", {"c": None}]}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<a> + b", "parameters": {"type": "object"}}}]
CONVERSATION = [
    {"role": "system", "content": "Be brief. {{ x }}"},
    {"role": "user", "content": " Hi \n"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello. "},
    {"role": "user", "content": [{"type": "text", "text": "Add "}, {"type": "text", "text": "these"}]},
    {"role": "assistant", "content": "", "reasoning_content": "A tool.", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
]


def test_smollm2s_tokenizer():
    ours, theirs = load_tokenizer(locate(tiny.SMOLLM2)), transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
    expected = theirs.apply_chat_template(CONVERSATION[1:3], add_generation_prompt=True, return_dict=False)
    assert ours.encode(ours.chat_template.render(CONVERSATION[1:3]), add_special_tokens=False) == expected


def test_a_real_sentencepiece_model(tmp_path):
    shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path / "tokenizer.model")
    tiny.write_json(tmp_path / "tokenizer_config.json", {"add_eos_token": True})
    ours, theirs = load_tokenizer(Source(tmp_path)), transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    for text in ("The sky is very blue.", "Grüße,  naïve café</s> again"):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("size", ["4B", "0.8B"])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_qwens_chat_template(qwen_files, size, variables):
    template = (qwen_files / f"Qwen3.5-{size}.chat_template.jinja").read_text()
    ours, theirs = ChatTemplate({"default": template}, {}), transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    cases = [(n, {"add_generation_prompt": True, "tools": tools}) for n in range(2, 7) for tools in (None, TOOLS)]
    for length, options in [*cases, (3, {"add_generation_prompt": False, "continue_final_message": True})]:
        messages = CONVERSATION[:length]
        expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False, **options, **variables)
        assert ours.render(messages, chat_template_kwargs=variables, **options) == expected
