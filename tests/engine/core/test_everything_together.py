"""LoRA, drafts, DeltaNet's records, preemption and int4 in one batch."""

import jax
import lora
import numpy as np
import pytest
import tiny
from headrace.engine import LoRARequest, SamplingParams
from scripted import bits

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only native kernels promise the same bits")

SHARED = {"dtype": "auto", "quantization": "int4", "enable_lora": True, "max_loras": 2}
DRAFTS = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens_per_batch_size": [[1, 4, 3]]}
FEW = {"allowed_token_ids": [7, 8, 9]}  # so that the text repeats, and some drafts are right
OPTIONS = [
    FEW,
    FEW | {"temperature": 0},
    {"top_p": 0.9, "prompt_logprobs": 1},
    FEW | {"frequency_penalty": 0.1, "n": 2},
]


def test_each_request_has_the_bits_that_it_has_alone(checkpoint, tmp_path):
    folder, rng = checkpoint("qwen3_5"), np.random.default_rng(0)
    for index in range(3):
        lora.write(tmp_path / str(index), folder, seed=index, whole=index == 1)
    adapters = [*(LoRARequest("any", 1, tmp_path / str(index)) for index in range(3)), None]
    (prefix,) = tiny.prompts(40)
    prompts = [prefix + rng.integers(7, 10, rng.integers(1, 30)).tolist() for _ in range(10)]
    params = [SamplingParams(seed=i, max_tokens=70, logprobs=2, ignore_eos=True, **OPTIONS[i % 4]) for i in range(10)]
    chosen = [adapters[index] for index in (0, 1, 0, 3, 2, 2, 3, 1, 1, 0)]

    single = tiny.engine(folder, max_num_seqs=1, enable_prefix_caching=False, **SHARED)
    alone = single.generate(prompts, params, lora_request=chosen)
    sizes = single._engine.layout
    memory = 17 * sizes.page_bytes + 16 * sizes.slot_bytes
    llm = tiny.engine(folder, speculative_config=DRAFTS, kv_cache_memory_bytes=memory, **SHARED)
    results = llm.generate(prompts, params, lora_request=chosen)

    assert list(map(bits, results)) == list(map(bits, alone))
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.preemptions > 0
    assert llm._engine.layout.state_shapes.cache.most_records == 3
    assert bits(alone[0]) != bits(single.generate(prompts[0], params[0])[0])  # its adapter counts
