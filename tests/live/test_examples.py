"""The examples do what they say."""

import runpy
import string
from pathlib import Path

import jax
import numpy as np
import peft
import torch
import transformers
from headrace.checkpoints import load_lora, load_params
from headrace.model import token_logprobs


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


def test_policy_gradient(checkpoint, tmp_path):
    rewards = example("policy_gradient")(checkpoint("qwen3_5"), tmp_path, learning_rate=1e-2)
    assert rewards[-1] > 3 * rewards[0]
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    likeliest = trained(torch.tensor([list(b"My favourite")])).logits[0, -1].argmax()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).decode(likeliest).isdigit()


def test_grpo(checkpoint, tmp_path):
    """A tiny model can't add, so it is rewarded for letters."""
    main = example("grpo")
    assert [main.__globals__["reward"](reply, 5) for reply in (" 5", " is 5", " 5 or 6")] == [1, 0.625, 0]
    main.__globals__["reward"] = lambda reply, _: sum(map(string.ascii_letters.count, reply))
    rewards = main(str(checkpoint("llama")), tmp_path, steps=80)
    assert np.mean(rewards[-10:]) > 2 * np.mean(rewards[:10])
    tokens = list(b"Question: What is 2 + 3?")
    logits = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype="float32")(torch.tensor([tokens])).logits
    expected = logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].detach()
    ours = jax.jit(token_logprobs)(load_params(checkpoint("llama")), np.array(tokens), lora=load_lora(tmp_path))
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_multiple_choice():
    assert example("multiple_choice")() == [" Paris", " honey"]


def test_steering():
    plain, *_, steered = example("steering")()
    words = ("sea", "ocean", "water", "wave")
    assert [any(word in text for word in words) for text in (plain, steered)] == [False, True]
