"""Times one batch of requests at a time: start-up, prefill and decoding."""

import time

from absl import flags as absl_flags

from .. import flags
from . import work
from .report import Figure


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_multi_integer(
        "input_len", [256], "Tokens in each prompt. Repeat it for more. Default: 256.", 1, flag_values=values
    )
    work.define_count(values, "batch_size", 1, "Requests that are sent together.")
    work.define(values)


def run(values: flags.Values) -> int:
    rows = values.batch_size
    steps = values.output_len - 1
    bench = work.Bench(values, [(rows, length) for length in values.input_len])
    config = bench.config
    layout = bench.layout
    params = work.greedy(values.output_len)

    def prompts(length: int, seed: int) -> list[list[int]]:
        return work.random_prompts(config.vocab_size, rows, length, seed)

    start = time.perf_counter()
    next(bench.llm.stream(prompts(values.input_len[0], 0), params))
    figures = [Figure("start to first token, weights loaded", time.perf_counter() - start, "s")]

    def measure(index: int, length: int) -> None:
        bench.generate(prompts(length, 0), params)
        first, total = bench.repeat(lambda seed: bench.generate(prompts(length, seed), params))
        peers = {name: times[index] for name, times in bench.peers.items()}
        floors = [bench.floors.prefill(config, layout, rows, length)]
        floors.append(bench.floors.decode(config, layout, rows, length, steps))

        def add(name: str, tokens: int, floor: float, ours: float, theirs: dict[str, float]) -> None:
            rates = {peer: tokens / seconds for peer, seconds in theirs.items() if seconds > 0}
            figures.append(Figure(f"{name}, {length} in", tokens / ours, "tokens/s", floor / ours, rates))

        figures.append(Figure(f"first token, {length} in", first * 1e3, "ms"))
        figures[-1].peers = {name: times[0] * 1e3 for name, times in peers.items()}
        add("prefill", rows * length, floors[0], first, {name: times[0] for name, times in peers.items()})
        if steps:
            add("decoding", rows * steps, floors[1], total - first, {n: t[1] - t[0] for n, t in peers.items()})
        add("output, end to end", rows * (steps + 1), sum(floors), total, {n: t[1] for n, t in peers.items()})

    for index, length in enumerate(values.input_len):
        measure(index, length)
    settings = {"batch_size": rows, "output_len": values.output_len}
    bench.llm.reset_prefix_cache()
    reply = bench.llm.generate(prompts(values.input_len[0], 0), params, use_tqdm=False)[0].outputs[0].token_ids
    bench.show(figures, settings, lambda: bench.generate(prompts(values.input_len[-1], 0), params), reply=reply)
    return 0
