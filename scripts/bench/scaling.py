"""Records the CPU kernels' loops on one thread, and replays them for a larger machine. Its figures are simulated."""

import collections
import statistics
from collections.abc import Sequence

from absl import flags as absl_flags

from ...engine import LLM, OptionError
from ...engine.llm import engine_of
from ...model.kernels.native.crew import MOST_THREADS
from ...model.kernels.native.recording import RecordedLoop, record
from .. import flags
from . import report, work
from .replay import Machine, name_of, replay
from .report import Figure

_STEP_END = "greedy", 1  # the last loop of a step that samples greedily
_SPARE_STEPS = 16  # for the calls that are in flight when recording begins and ends


def define(values: flags.Values) -> None:
    text = "Threads to simulate. Repeat it for more. Default: 4, 16 and 64."
    absl_flags.DEFINE_multi_integer("threads", [4, 16, 64], text, 1, MOST_THREADS, flag_values=values)
    text = "GB/s that the threads can read together. Default: 400."
    absl_flags.DEFINE_float("bandwidth", 400, text, 0.001, flag_values=values)
    text = "Microseconds that it takes to share one loop among the threads. Default: 5."
    absl_flags.DEFINE_float("loop_us", 5, text, 0, flag_values=values)
    work.define_count(values, "batch_size", 1, "Requests that are sent together.")
    work.define_count(values, "input_len", 512, "Tokens in each prompt.")
    work.define_count(values, "output_len", 16, "Decode steps to record.", least=4)
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    llm = _open(values)
    engine = engine_of(llm)
    rows = values.batch_size
    prompts = work.random_prompts(engine.config.vocab_size, rows, values.input_len, seed=0)
    length = values.output_len + _SPARE_STEPS + rows * values.input_len // engine.limits.token_budget + rows
    if values.input_len + length > engine.max_len or rows > engine.limits.slots:
        raise OptionError(
            f"the work needs max_model_len={values.input_len + length} and max_num_seqs={rows}; raise those, or lower "
            "--input_len, --output_len or --batch_size"
        )
    work.timed(llm, prompts, work.greedy(2))  # it compiles, and touches the weights
    prefill = record(lambda: work.timed(llm, prompts, work.greedy(1)))
    decode, steps = _record_decoding(llm, prompts, length, values.output_len)
    floor = engine.layout.decode_bytes([values.input_len + steps // 2] * rows) / (values.bandwidth * 1e9)

    figures = []
    machines = [Machine(threads, values.bandwidth * 1e9, values.loop_us / 1e6) for threads in sorted({*values.threads})]
    for machine in machines:
        step = sum(replay(decode, machine).values()) / steps
        prompt_speed = rows * values.input_len / sum(replay(prefill, machine).values())
        figures.append(Figure(f"simulated decoding, {machine.threads} threads", rows / step, "tokens/s", floor / step))
        figures.append(Figure(f"simulated prefill, {machine.threads} threads", prompt_speed, "tokens/s"))
    loops = {"decoding": _by_loop(decode, machines[-1], steps), "prefill": _by_loop(prefill, machines[-1], 1)}
    text = "\n\n".join([report.figure_table(figures), *(_table(*each, machines[-1]) for each in loops.items())])
    about = {"model": flags.model_name(values), **flags.shown(values), "simulated": True}
    about |= {name: values[name].value for name in ("bandwidth", "loop_us", "batch_size", "input_len", "output_len")}
    about |= report.kernels(engine.backend) | report.machine()
    report.show(values, about, text, {"figures": figures, "loops": loops})
    return 0


def _open(values: flags.Values) -> LLM:
    """Its loops are cut for the largest machine."""
    options = flags.engine_options(values)
    if options.get("kernels", "auto") not in ("auto", "native"):
        raise OptionError("only the CPU's native kernels can be recorded; leave out --kernels")
    for name in ("num_threads", "tensor_parallel_size", "speculative_config", "enable_drafts"):
        if options.get(name):
            raise OptionError(
                f"this records plain steps on one thread, for the counts in --threads; leave out --{name}"
            )
    options |= {"kernels": "native", "num_threads": max(values.threads), "enable_drafts": False}
    return LLM(flags.model_name(values), **options)


def _record_decoding(llm: LLM, prompts: list[list[int]], length: int, steps: int) -> tuple[list[RecordedLoop], int]:
    """The loops of whole steps in which every request decodes, and how many steps they are."""
    loop = engine_of(llm).loop
    stream = llm.stream(prompts, work.greedy(length))
    begun: set[str] = set()
    while len(begun) < len(prompts):
        begun.add(next(stream).request_id)

    def decode() -> None:
        enough = loop.generated_tokens + (steps + engine_of(llm).limits.decode_steps) * len(prompts)
        while loop.generated_tokens < enough:
            next(stream)
        loop.abort_all()
        loop.empty_cache()  # it waits for the calls in flight

    loops = record(decode)
    ends = [index for index, each in enumerate(loops) if (each.kernel, each.phase) == _STEP_END][: steps + 1]
    return loops[ends[0] : ends[-1]], len(ends) - 1


def _by_loop(loops: Sequence[RecordedLoop], machine: Machine, steps: int) -> list[dict[str, float | str]]:
    """For one step, slowest first."""
    turns = collections.defaultdict(list)
    for loop in loops:
        turns[name_of(loop)].append(len(loop.turns))
    recorded = replay(loops, Machine(1, float("inf"), 0))
    simulated = replay(loops, machine)
    return [
        {
            "loop": name,
            "runs": len(turns[name]) / steps,
            "turns": statistics.median(turns[name] or [0]),
            "recorded_ms": 1e3 * recorded[name] / steps,
            "simulated_ms": 1e3 * simulated[name] / steps,
        }
        for name in sorted(simulated, key=lambda name: -simulated[name])
    ]


def _table(title: str, loops: list[dict[str, float | str]], machine: Machine) -> str:
    heading = [title, "runs", "turns", "ms on 1 thread", f"simulated ms on {machine.threads}"]
    rows = [[cell if isinstance(cell, str) else report.number(cell) for cell in loop.values()] for loop in loops[:10]]
    return report.table([heading, *rows])
