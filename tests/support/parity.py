"""Holds an engine's logprobs against a reference's, in each of the ways that a request can be scheduled."""

import numpy as np
import tiny
from headrace.engine import SamplingParams

TOLERANCE = 1e-3


def params(max_tokens=9, **settings):
    return SamplingParams(**{"temperature": 0, "logprobs": 5, "ignore_eos": True, "max_tokens": max_tokens} | settings)


def worst_gap(result, reference):
    """`reference(tokens)` gives the logprobs [tokens, vocab] of one unpadded pass."""
    gaps = []
    for output in result.outputs:
        expected = reference(result.prompt_token_ids + output.token_ids)[len(result.prompt_token_ids) - 1 : -1]
        for token, entries, row in zip(output.token_ids, output.logprobs, expected, strict=True):
            assert next(iter(entries)) == token
            gaps += [abs(entry.logprob - row[i]) for i, entry in entries.items()]
    return np.max(gaps)


def check(llm, reference, prompts, settings=None):
    settings = settings or params()
    results = llm.generate(prompts, settings)
    for result in results:
        assert len(result.outputs[0].token_ids) == settings.max_tokens
        assert worst_gap(result, reference) < TOLERANCE
    return results


def check_every_schedule(folder, reference, vocab=256, **options):
    """Alone, batched, chunked, after preemption, in a reused slot and from a cached prefix, in a pool of 384 tokens."""
    probe = tiny.engine(folder, max_num_seqs=1, **options)._engine.layout
    tokens = 128 if probe.limits.window else 384  # of sliding layers, which need fewer
    size = (384 * probe.page_bytes + tokens * probe.window_page_bytes) // probe.limits.block_size + 6 * probe.slot_bytes
    llm = tiny.engine(folder, kv_cache_memory_bytes=size, **options)
    # Where two experts tie, rounding picks one, and references differ too. This seed's closest tie is 5e-5.
    prompts = lambda *lengths: tiny.prompts(*lengths, seed=1, vocab=vocab)  # noqa: E731

    check(llm, reference, prompts(100))
    check(llm, reference, prompts(1))  # in the slot and pages that the last one filled
    check(llm, reference, prompts(2, 3, 5, 17, 64, 65))  # more than there are slots
    check(llm, reference, prompts(30, 230), params(20))  # over the budget of 128, beside a row that is decoding
    assert llm.stats().preemptions == 0 or probe.limits.window
    # Where every layer slides, only sequences that begin shorter than the window ever need more pages.
    check(llm, reference, prompts(40, 41, 42, 43) if probe.page_bytes else prompts(5, 6, 7, 8), params(100))
    assert llm.stats().preemptions > 0
    assert llm.stats().recomputed_tokens > 0
    (shared,) = prompts(90)
    cached = [check(llm, reference, [shared + [i] * 3])[0].num_cached_tokens for i in range(3)]
    assert cached[-1] == 80
