"""Prefix caching changes no result."""

import parity
import pytest
import tiny
from headrace.engine import SamplingParams
from oracle import Oracle


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_on_and_off_agree_under_eviction_and_preemption(checkpoint, family):
    probe = tiny.engine(checkpoint(family), max_num_seqs=1)._engine.layout
    size = 384 // probe.limits.block_size * probe.page_bytes + 6 * probe.slot_bytes
    on, off = (
        tiny.engine(checkpoint(family), kv_cache_memory_bytes=size, enable_prefix_caching=c) for c in (True, False)
    )
    stems, ends, oracle = tiny.prompts(128, 70, 130, 64), tiny.prompts(1, 9, 30, seed=1), Oracle(checkpoint(family))
    cached = []
    for stem, length in zip([*stems, stems[0]], (4, 110, 4, 4, 4), strict=True):
        prompts = [stem + end for end in ends] + [stem]
        ours, plain = (parity.check(llm, oracle, prompts, parity.params(length)) for llm in (on, off))
        assert [r.outputs[0].token_ids for r in ours] == [r.outputs[0].token_ids for r in plain]
        assert not any(result.num_cached_tokens for result in plain)
        cached.append([result.num_cached_tokens for result in ours])
    assert cached[0][:3] == [0, 128, 128]
    assert cached[-1][0] < 128  # it was evicted
    assert on.stats().preemptions > 0


def test_samples_share_one_prefill(llm, checkpoint, monkeypatch):
    computed, launch = [], llm._engine.runner.launch
    monkeypatch.setattr(llm._engine.runner, "launch", lambda call: computed.extend(call.plan.chunks) or launch(call))
    llm.reset_prefix_cache()
    parity.check(llm, Oracle(checkpoint("qwen3_5")), tiny.prompts(131), parity.params(3, n=6, temperature=1))
    assert sum(row.count for row in computed) == 131 + 5 * 3


def test_a_conversations_next_turn_starts_from_its_last(llm):
    llm.reset_prefix_cache()
    first, settings = [{"role": "user", "content": "x" * 122}], SamplingParams(max_tokens=2)
    llm.chat(first, settings, enable_thinking=True)
    second = [*first, {"role": "assistant", "content": "y"}, {"role": "user", "content": "z"}]
    assert llm.chat(second, settings, enable_thinking=True)[0].num_cached_tokens == 128
    llm.reset_prefix_cache()
    assert llm.chat(second, settings)[0].num_cached_tokens == 0
