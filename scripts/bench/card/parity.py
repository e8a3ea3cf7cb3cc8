"""Holds an engine with Pallas kernels against one with XLA's, and times the ways of looping that agree with it."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....engine import LLM, RequestOutput, SamplingParams
from ....engine.llm import engine_of
from ....model.base import child
from .. import work
from . import turns
from .loads import Loads

# Of a logprob, where the logits' own spread is 1. Rounding to bfloat16 makes about 0.02 on average.
MEAN_LIMIT = 0.05
WORST_LIMIT = 0.25


def agrees(result: dict[str, Any] | None) -> bool:
    return result is not None and result["mean_gap"] <= MEAN_LIMIT and result["worst_gap"] <= WORST_LIMIT


def compare(model: str, options: dict[str, Any], loads: Loads) -> dict[str, Any]:
    return _compare(_engine(model, options, loads), model, options, loads)


def time_loops(model: str, options: dict[str, Any], loads: Loads, lock: Path) -> dict[str, Any]:
    with turns.preparing(lock), child.at_most(240 * loads.patience):
        llm = _engine(model, options, loads)
        result = _compare(llm, model, options, loads)
    greedy = work.greedy(loads.timed_reply)
    with turns.timing(lock), child.at_most(20 * loads.patience):
        for name, params in {"greedy": greedy, "sampled": greedy.clone(**work.SAMPLING)}.items():
            result[f"{name}_ms"], result[f"{name}_in_launch"] = _time_steps(llm, _prompts(llm, loads), params)
    return result


def _engine(model: str, options: dict[str, Any], loads: Loads) -> LLM:
    """With room for all the prompts in one step, so that few programs compile."""
    longest = max(loads.prompts) + max(loads.reply, loads.timed_reply)
    sizes: dict[str, Any] = {
        "max_num_seqs": len(loads.prompts),
        "max_model_len": longest,
        "kv_cache_memory_bytes": 1 << 29,
    }
    budget = 1 << sum(length + loads.reply for length in loads.prompts).bit_length()
    llm = LLM(model, random_weights=True, dtype="bfloat16", max_num_batched_tokens=budget, **sizes, **options)
    engine_of(llm).stop_compiling_ahead()
    return llm


def _prompts(llm: LLM, loads: Loads) -> list[list[int]]:
    vocab = engine_of(llm).config.vocab_size
    prompts = work.random_prompts(vocab, len(loads.prompts), max(loads.prompts), 0, loads.shared)
    return [prompt[:length] for prompt, length in zip(prompts, loads.prompts, strict=True)]


def _compare(llm: LLM, model: str, options: dict[str, Any], loads: Loads) -> dict[str, Any]:
    """The engine writes replies, through prefill, a shared prefix and decoding. XLA then scores the same tokens."""
    prompts = _prompts(llm, loads)
    greedy = work.greedy(loads.reply)
    sampled = greedy.clone(temperature=1, top_k=20, logprobs=0, seed=0)
    first_scored = [sampled.clone(prompt_logprobs=0), *[sampled] * (len(prompts) - 1)]
    reference = _engine(model, {"kernels": "xla", "quantization": options.get("quantization")}, loads)
    gaps: list[float] = []
    shortfalls: list[float] = []
    for params, kept in ((first_scored, sampled.top_k), (greedy, 1)):
        llm.reset_prefix_cache()
        results = llm.generate(prompts, params, use_tqdm=False)
        if failed := [r.outputs[0].stop_reason for r in results if r.outputs[0].finish_reason != "length"]:
            raise RuntimeError(failed[0])
        for result, expected in zip(results, _scored(reference, results, kept), strict=True):
            gaps += _gaps(result, expected)
            shortfalls += _shortfalls(result, expected, kept)
    reference.close()
    backend = engine_of(llm).backend
    return {
        "backend": str(backend),
        "loops": backend.loops,
        "mean_gap": float(np.mean(gaps)),
        "worst_gap": float(np.max([*gaps, *shortfalls])),
    }


def _scored(reference: LLM, results: Sequence[RequestOutput], top: int) -> list[Any]:
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    scored = reference.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=top), use_tqdm=False)
    return [each.prompt_logprobs for each in scored]


def _gaps(result: RequestOutput, expected: Sequence[Any]) -> list[float]:
    """Between each logprob that the engine reported and the reference's."""
    (output,) = result.outputs
    reported = [*(result.prompt_logprobs or [None] * len(result.prompt_token_ids)), *(output.logprobs or [])]
    tokens = result.prompt_token_ids + output.token_ids
    return [
        abs(ours[token].logprob - theirs[token].logprob)
        for token, ours, theirs in zip(tokens, reported, expected, strict=False)
        if ours
    ]


def _shortfalls(result: RequestOutput, expected: Sequence[Any], kept: int) -> list[float]:
    """How far each token of the reply is below the `kept` best, by the reference's logprobs."""
    shortfalls = []
    for token, entries in zip(result.outputs[0].token_ids, expected[len(result.prompt_token_ids) :], strict=True):
        lowest_kept = sorted(entry.logprob for entry in entries.values())[-kept]
        shortfalls.append(max(lowest_kept - entries[token].logprob, 0))
    return shortfalls


def _time_steps(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> tuple[float, float]:
    """The best of three: milliseconds a step, and the share of the time that the host spent launching calls."""
    runner: Any = engine_of(llm).runner
    launch = runner.launch
    launches: list[float] = []

    def timed_launch(call: Any) -> Any:
        start = time.perf_counter()
        outcome = launch(call)
        launches.append(time.perf_counter() - start)
        return outcome

    def once() -> tuple[float, float]:
        llm.reset_prefix_cache()
        launches.clear()
        start = engine_of(llm).loop.now()
        llm.generate(prompts, params, use_tqdm=False)
        seconds = engine_of(llm).loop.now() - start
        return 1e3 * seconds / (params.max_tokens or 1), sum(launches) / seconds

    runner.launch = timed_launch
    try:
        return min(once() for _ in range(3))
    finally:
        del runner.launch
