"""Trains a LoRA adapter by GRPO to answer a sum with the right number and nothing more.

The engine samples with the adapter as it is in memory. At the end it is saved for PEFT.

python examples/grpo.py [MODEL [FOLDER]]
"""

import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from headrace.checkpoints import load_params, save_lora
from headrace.engine import LLM, LoRARequest, SamplingParams
from headrace.model import Lora, Params, init_lora, token_logprobs

PROMPTS = 4  # in a step
GROUP = 8  # samples of each
LENGTH = 8  # the most tokens in a reply
CLIP = 0.2
KL_WEIGHT = 0.01


class Rollouts(NamedTuple):
    """Each leads with [samples], and all but `tokens` have a column for each token after the first."""

    tokens: np.ndarray  # padded on the right
    sampled: np.ndarray  # 1 for the reply's tokens
    logprobs: np.ndarray  # that they were sampled with
    advantages: np.ndarray


def reward(reply: str, answer: int) -> float:
    """Half for ending with the right number, and the rest for how little else it says."""
    numbers = re.findall(r"\d+", reply)
    if not numbers or int(numbers[-1]) != answer:
        return 0.0
    return 0.5 + 0.5 * len(numbers[-1]) / len(reply.strip())


def roll_out(llm: LLM, lora: Lora, step: int) -> tuple[Rollouts, float]:
    """Returns the mean reward too."""
    sums = np.random.default_rng(step).integers(1, 6, (PROMPTS, 2))
    prompts = [f"Question: What is {a} + {b}?\nAnswer:" for a, b in sums]
    settings = SamplingParams(n=GROUP, max_tokens=LENGTH, stop="\n", logprobs=0, seed=step)
    results = llm.generate(prompts, settings, lora_request=LoRARequest("policy", 1, lora), use_tqdm=False)

    width = max(len(result.prompt_token_ids) for result in results) + LENGTH
    tokens = np.zeros((PROMPTS, GROUP, width), np.int32)
    sampled = np.zeros(tokens.shape, np.float32)
    logprobs = np.zeros(tokens.shape, np.float32)
    rewards = np.zeros((PROMPTS, GROUP, 1), np.float32)
    for i, result in enumerate(results):
        start = len(result.prompt_token_ids)
        for j, output in enumerate(result.outputs):
            end = start + len(output.token_ids)
            tokens[i, j, :end] = result.prompt_token_ids + output.token_ids
            sampled[i, j, start:end] = 1
            chosen = zip(output.token_ids, output.logprobs, strict=True)
            logprobs[i, j, start:end] = [top[token].logprob for token, top in chosen]
            rewards[i, j] = reward(output.text, sums[i].sum())
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    arrays = tokens, sampled[..., 1:], logprobs[..., 1:], advantages
    return Rollouts(*(array.reshape(PROMPTS * GROUP, -1) for array in arrays)), float(rewards.mean())


def loss(lora: Lora, params: Params, rollouts: Rollouts) -> jax.Array:
    logprobs = token_logprobs(params, rollouts.tokens, lora=lora)
    ratios = jnp.exp((logprobs - rollouts.logprobs) * rollouts.sampled)
    gains = jnp.minimum(ratios * rollouts.advantages, ratios.clip(1 - CLIP, 1 + CLIP) * rollouts.advantages)
    drift = (token_logprobs(params, rollouts.tokens) - logprobs) * rollouts.sampled  # the reference has no adapter
    divergence = jnp.exp(drift) - drift - 1
    return ((KL_WEIGHT * divergence - gains) * rollouts.sampled).sum() / rollouts.sampled.sum()


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", folder: str = "sums-adapter", steps: int = 16
) -> list[float]:
    params = load_params(model)
    lora = init_lora(params, jax.random.key(0), rank=8, alpha=16, target_modules=["q_proj", "v_proj", "down_proj"])
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    state = optimiser.init(lora)
    history = []

    @jax.jit
    def train(lora: Lora, state: optax.OptState, params: Params, rollouts: Rollouts) -> tuple[Lora, optax.OptState]:
        updates, state = optimiser.update(jax.grad(loss)(lora, params, rollouts), state)
        return optax.apply_updates(lora, updates), state

    with LLM(model, dtype="float32", enable_lora=True, max_model_len=256) as llm:
        for step in range(steps):
            rollouts, mean = roll_out(llm, lora, step)
            lora, state = train(lora, state, params, rollouts)
            history.append(mean)
            print(f"step {step}: reward {mean:.2f}", flush=True)
    save_lora(lora, folder, model, overwrite=True)
    print(f"saved {folder}")
    return history


if __name__ == "__main__":
    main(*sys.argv[1:3])
