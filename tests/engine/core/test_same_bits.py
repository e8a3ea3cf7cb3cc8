"""With native kernels, a seeded request's tokens and logprobs don't depend on how it is scheduled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from headrace.engine import SamplingParams

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU as JAX's default device")

WIDE = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "vocab_size": 1003,
    "linear_value_head_dim": 32,
    "vocab_size_per_layer_input": 1003,
}  # many panels
OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.9, "logprobs_mode": "processed_logprobs"},
    {"temperature": 2, "top_p": 0.97, "top_k": 150, "logprobs_mode": "processed_logprobs", "prompt_logprobs": 2},
    {"temperature": 0.7, "min_p": 0.01, "logprobs_mode": "temperature_logprobs", "prompt_logprobs": 0},
    {
        "frequency_penalty": 0.3,
        "presence_penalty": 0.7,
        "repetition_penalty": 1.1,
        "logprobs_mode": "processed_logprobs",
    },
    {"logit_bias": {7: 1.5}, "n": 2},
]


@pytest.fixture(autouse=True)
def _optimiser_on(monkeypatch):
    """It is the optimiser that would give each bucket its own order of sums."""
    compile = jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, _=None: compile(self, {"xla_backend_optimization_level": 3})
    )


def bits(result):
    """Python's floats hold a float32 exactly."""
    return result.prompt_logprobs, [(output.token_ids, output.logprobs) for output in result.outputs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {"dtype": "auto", "quantization": "int4"}),
        ("qwen3_5", {"dtype": "bfloat16"}),
        ("llama", {"dtype": "auto"}),
        ("llama", {"dtype": "auto", "quantization": "int8"}),
        ("gemma4", {"dtype": "auto"}),
        ("qwen3_5_moe", {"dtype": "auto", "quantization": "int4"}),
    ],
    ids=str,
)
def test_any_schedule_gives_the_same_bits(tmp_path, family, options):
    folder = tiny.write(tmp_path, family, **WIDE)
    tiny.save(folder, {name: weight.astype(jnp.bfloat16) for name, weight in tiny.load(folder).items()})
    rng = np.random.default_rng(0)
    (prefix,) = tiny.prompts(70)
    prompts = [prefix[: rng.choice([0, 70])] + rng.integers(0, 256, rng.integers(1, 60)).tolist() for _ in range(12)]
    shared = {"logprobs": 3, "ignore_eos": True}
    params = [
        SamplingParams(seed=i, max_tokens=int(rng.integers(30, 70)), **shared, **OPTIONS[i % len(OPTIONS)])
        for i in range(len(prompts))
    ]

    single = tiny.engine(folder, max_num_seqs=1, num_threads=1, enable_prefix_caching=False, **options)
    alone = [bits(result) for result in single.generate(prompts, params)]

    sizes = single._engine.layout
    memory = 30 * sizes.page_bytes + 20 * sizes.window_page_bytes + 12 * sizes.slot_bytes
    crowded = {"max_num_seqs": 7, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": memory, "num_threads": 3}
    llm, cached = tiny.engine(folder, **crowded, **options), 0
    for _ in range(4):
        chosen = rng.permutation(len(prompts))[: rng.integers(6, 13)]
        results = llm.generate([prompts[i] for i in chosen], [params[i] for i in chosen])
        assert [bits(result) for result in results] == [alone[i] for i in chosen]
        cached += sum(result.num_cached_tokens for result in results)
    assert cached > 0
    assert llm.stats().recomputed_tokens > 0
