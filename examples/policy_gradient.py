"""Teaches a model to write digits: rollouts in the engine, gradients through `forward`, and a weight swap each step.

python examples/policy_gradient.py [MODEL]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from headrace.checkpoints import load_params
from headrace.engine import LLM, SamplingParams
from headrace.model import Params, forward

STEPS, SAMPLES, LENGTH = 8, 32, 8


def loss(params: Params, tokens: jax.Array, advantages: jax.Array) -> jax.Array:
    """tokens: [samples, prompt + LENGTH]."""
    logprobs = jax.nn.log_softmax(forward(params, tokens[:, :-1])[:, -LENGTH:])
    taken = jnp.take_along_axis(logprobs, tokens[:, -LENGTH:, None], axis=-1).sum((1, 2))
    return -(advantages * taken).mean()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate: float = 1e-4) -> list[float]:
    params, optimiser = load_params(model), optax.adam(learning_rate)
    state, history = optimiser.init(params), []

    @jax.jit
    def train(params: Params, state: optax.OptState, *batch: jax.Array) -> tuple[Params, optax.OptState]:
        updates, state = optimiser.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    with LLM(model, dtype="float32", max_model_len=256, max_num_seqs=4, max_num_batched_tokens=128) as llm:
        for step in range(STEPS):
            settings = SamplingParams(n=SAMPLES, max_tokens=LENGTH, ignore_eos=True, seed=step)
            (result,) = llm.generate("My favourite", settings, use_tqdm=False)
            rewards = np.array([sum(map(str.isdigit, output.text)) / LENGTH for output in result.outputs])
            tokens = np.array([result.prompt_token_ids + output.token_ids for output in result.outputs])
            params, state = train(params, state, tokens, rewards - rewards.mean())
            llm.update_weights(params)
            history.append(rewards.mean())
            print(f"step {step}: {rewards.mean():.2f} digits a token")
    return history


if __name__ == "__main__":
    main(*sys.argv[1:2])
