"""Times many requests that are sent at once."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from absl import flags as absl_flags

from ...engine import OptionError, run_batch
from .. import flags
from . import work
from .report import Figure


def define(values: flags.Values) -> None:
    work.define_count(values, "num_prompts", 1024, "Requests in a run.")
    work.define_count(values, "input_len", 256, "Tokens of its own in each prompt.")
    work.define_count(values, "prefix_len", 0, "Tokens before those that all prompts share.", least=0)
    absl_flags.DEFINE_bool(
        "sampling",
        False,
        "Also run with top-k, top-p and a penalty, and on a CPU with top-p alone and with no cut.",
        flag_values=values,
    )
    absl_flags.DEFINE_bool("file_job", False, "Also run the prompts as a batch job on files.", flag_values=values)
    absl_flags.DEFINE_bool("uncached", False, "Also run with no prefix shared.", flag_values=values)
    work.define(values)


def run(values: flags.Values) -> int:
    if values.uncached and values.enable_prefix_caching is False:
        raise OptionError("--uncached compares with prefix caching on; leave out --noenable_prefix_caching")
    count = values.num_prompts
    length = values.input_len
    shared = values.prefix_len
    bench = work.Bench(values, [(count, length)], shared)
    config = bench.config
    params = work.greedy(values.output_len)
    tokens = count * values.output_len

    def prompts(seed: int) -> list[list[int]]:
        return work.random_prompts(config.vocab_size, count, length, seed, shared)

    def file_job(seed: int) -> float:
        with tempfile.TemporaryDirectory() as name:
            source = Path(name, "in.jsonl")
            output = Path(name, "out.jsonl")
            source.write_text("".join(json.dumps({"prompt_token_ids": ids}) + "\n" for ids in prompts(seed)))
            bench.llm.reset_prefix_cache()
            start = bench.now()
            run_batch(bench.llm, source, output, params)
            return bench.now() - start

    def sampled(settings: Mapping[str, float], seed: int) -> float:
        return bench.generate(prompts(seed), params.clone(**settings))[1]

    def uncached(seed: int) -> float:
        salted = [{"prompt_token_ids": ids, "cache_salt": os.urandom(8).hex()} for ids in prompts(seed)]
        return bench.generate(salted, params)[1]

    variants: dict[str, Callable[[int], float]] = {}
    if values.sampling:
        variants["sampled"] = functools.partial(sampled, work.SAMPLING)
    if values.sampling and not bench.engine.backend.gpu:
        variants["temperature 1"] = functools.partial(sampled, {"temperature": 1})
        variants["top-p"] = functools.partial(sampled, {"temperature": 1, "top_p": 0.95})
    if values.file_job:
        variants["file job"] = file_job
    if values.uncached:
        variants["uncached"] = uncached

    def turn(seed: int) -> tuple[float, ...]:
        """The variants take turns, in an order that rotates, so that a machine's drift touches them alike."""
        runs = [lambda seed: bench.generate(prompts(seed), params)[1], *variants.values()]
        times = {i: runs[i](seed) for i in ((seed + step) % len(runs) for step in range(len(runs)))}
        return tuple(times[i] for i in range(len(runs)))

    bench.generate(prompts(0), params)
    seconds, *others = bench.repeat(turn)
    floor = bench.floors.prefill(config, bench.layout, count, length)
    floor += bench.floors.prefill(config, bench.layout, 1, shared) if shared else 0
    floor += bench.floors.decode(config, bench.layout, count, shared + length, values.output_len - 1)
    peers = {name: times[0][1] for name, times in bench.peers.items()}
    figures = [
        Figure(
            "greedy output", tokens / seconds, "tokens/s", floor / seconds, {n: tokens / t for n, t in peers.items()}
        ),
        Figure("time", seconds, "s", floor / seconds, peers),
    ]
    for name, other in zip(variants, others, strict=True):
        figures.append(Figure(f"{name} output", tokens / other, "tokens/s", floor / other))
        figures.append(Figure(f"{name}, against greedy generate", 100 * seconds / other, "%"))
    settings = {"num_prompts": count, "input_len": length, "prefix_len": shared, "output_len": values.output_len}
    bench.show(figures, settings, lambda: bench.generate(prompts(0), params))
    return 0
