"""Runs one load at several values of a setting, in this process, and plots the results."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags as absl_flags

from ...engine import LLM, OptionError
from ...engine.common.engine_options import EngineOptions
from ...engine.common.extras import require
from ...engine.device import hardware
from ...engine.llm import engine_of
from ...engine.serve.options import for_live_traffic
from .. import flags
from . import in_process, plot, report, traffic, work
from .plot import Panel
from .serve import STANDARD
from .traffic import Load

log = logging.getLogger("headrace")

Point = dict[str, Any]  # its x, its series, and its figures


@dataclasses.dataclass(frozen=True)
class Rig:
    model: str
    options: EngineOptions
    load: Load
    gpu: bool

    @contextlib.contextmanager
    def engine(self, **changes: Any) -> Iterator[LLM]:
        options = self.options.clone(**{"max_model_len": self.options.max_model_len or self.load.longest} | changes)
        with LLM(self.model, **work.plain(for_live_traffic(options).settings())) as llm:
            in_process.warm_up(llm)
            yield llm

    def measure(self, llm: LLM, rate: float | None = None, **changes: Any) -> Point:
        load = dataclasses.replace(self.load, **changes)
        visits = load.visits(engine_of(llm).config.vocab_size, rate, self.options.seed or 0)
        return in_process.play(llm, visits) | traffic.summarise(visits)


def _rate(rig: Rig, rates: list[float]) -> Iterator[Point]:
    """Unless they are given, the rates are shares of what a flood reaches."""
    with rig.engine() as llm:
        if not rates:
            most = rig.measure(llm)["request_throughput"]
            rates = [float(f"{most * share:.2g}") for share in (0.25, 0.5, 0.75, 1, 2)]
        for rate in rates:
            yield {"x": rate} | rig.measure(llm, rate)


def _max_num_seqs(rig: Rig, caps: list[float]) -> Iterator[Point]:
    for cap in map(int, caps or (1, 4, 16, 64, 256)[: 5 if rig.gpu else 4]):
        with rig.engine(max_num_seqs=cap) as llm:
            yield {"x": cap} | rig.measure(llm, num_prompts=max(min(rig.load.num_prompts, 4 * cap), cap))


def _chunked_prefill(rig: Rig, budgets: list[float]) -> Iterator[Point]:
    """The load's prompts land at once on six running streams. Gaps count until the last has its first token."""
    load = rig.load
    longest = rig.options.max_model_len or rig.load.longest
    seed = rig.options.seed or 0
    for budget in [*map(int, budgets or ((512, 1024, 2048) if rig.gpu else (128, 256, 512))), None]:
        step = {"max_num_batched_tokens": budget or longest, "enable_chunked_prefill": bool(budget)}
        with rig.engine(max_num_seqs=6 + load.num_prompts, **step) as llm:
            vocab = engine_of(llm).config.vocab_size
            short = min(64, longest // 8 + 1)
            streams = Load(6, short, longest - short).visits(vocab, None, seed)
            long = load.visits(vocab, None, seed + 1)
            for visit in long:
                visit.sent = np.inf

            in_process.play(llm, streams + long, functools.partial(_land, streams, long))
        gaps = 1e3 * np.array(traffic.gaps(streams, long[0].sent, max(visit.chunks[0] for visit in long)))
        if not len(gaps):
            raise OptionError("the streams ended before the long prompts came; raise --input_len")
        waits = [1e3 * visit.latencies()["ttft"] for visit in long]
        figures = {"median_itl_ms": np.median(gaps), "p99_itl_ms": traffic.p99(gaps), "mean_ttft_ms": np.mean(waits)}
        yield {"x": budget or "off"} | {key: float(value) for key, value in figures.items()}


def _land(streams: list[traffic.Visit], long: list[traffic.Visit]) -> bool:
    """Sends the long prompts once the streams are running. True when each has its first token."""
    if long[0].sent == np.inf and all(len(visit.chunks) > 2 for visit in streams):
        for visit in long:
            visit.sent = streams[0].chunks[-1]
    return all(visit.chunks for visit in long)


def _cache(rig: Rig, shares: list[float]) -> Iterator[Point]:
    """Each size is a share of the cache that would hold a whole batch of the load's average request."""
    with rig.engine() as llm:
        layout = engine_of(llm).layout
        load = rig.load
    per_token = (layout.page_bytes + layout.window_page_bytes) / layout.limits.block_size
    one = layout.slot_bytes + per_token * (load.input_len + load.output_len)
    for share in shares or (0.125, 0.25, 0.5, 1):
        size = int(share * min(load.num_prompts, layout.limits.slots) * one)
        with rig.engine(kv_cache_memory_bytes=size) as llm:
            yield {"x": share, "kv_cache_memory_bytes": size} | rig.measure(llm)


def _weights(rig: Rig, batches: list[float]) -> Iterator[Point]:
    for name, quantization in (("bfloat16", None), ("int4", "int4")):
        with rig.engine(dtype="bfloat16", quantization=quantization) as llm:
            for batch in map(int, batches or (1, 4, 16, 64, 256)[: 5 if rig.gpu else 3]):
                yield {"x": batch, "series": name} | rig.measure(llm, num_prompts=batch)


class Sweep(NamedTuple):
    points: Callable[[Rig, list[float]], Iterator[Point]]
    x: str
    sets: tuple[str, ...]  # the flags that it leaves no room for
    loads: tuple[Load, Load]  # on a CPU and on a GPU
    panels: list[Panel]


_SMALL = Load(32, 64, 32)
_OUTPUT = Panel("output tokens/s", {"output_throughput": ""})
_FIRST = Panel("first token, ms", {"median_ttft_ms": "p50", "p99_ttft_ms": "p99"})
_EACH = Panel("time per output token, ms", {"median_tpot_ms": "p50", "p99_tpot_ms": "p99"})
_GAPS = Panel("streams' token gap, ms", {"median_itl_ms": "p50", "p99_itl_ms": "p99"})
_FULL = Panel("share", {"mean_cache_fill": "cache that is live", "recomputed_share": "tokens recomputed"})
SWEEPS = {
    "rate": Sweep(_rate, "requests/s", (), (_SMALL, STANDARD), [_OUTPUT, _FIRST, _EACH]),
    "max_num_seqs": Sweep(
        _max_num_seqs, "max_num_seqs", ("max_num_seqs",), (Load(64, 64, 32), Load(1024, 256, 128)), [_OUTPUT, _EACH]
    ),
    "chunked_prefill": Sweep(
        _chunked_prefill,
        "max_num_batched_tokens",
        ("max_num_batched_tokens", "enable_chunked_prefill", "max_num_seqs"),
        (Load(2, 2000, 32), Load(12, 6000, 32)),
        [_GAPS, Panel("long prompts' first token, ms", {"mean_ttft_ms": ""})],
    ),
    "cache": Sweep(
        _cache,
        "cache, as a share of what the batch needs",
        ("kv_cache_memory_bytes",),
        (Load(40, 128, 64, 0.5), Load(200, 512, 512, 0.9)),
        [_OUTPUT, _FULL, Panel("preemptions", {"preemptions": ""})],
    ),
    "weights": Sweep(
        _weights,
        "requests at once",
        ("dtype", "quantization", "num_prompts"),
        (_SMALL, STANDARD),
        [_OUTPUT, Panel("time per output token, ms", {"median_tpot_ms": ""})],
    ),
}


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_enum("knob", None, list(SWEEPS), "What to vary.", flag_values=values)
    absl_flags.DEFINE_list("values", [], "Its values, with commas between. Unset: a usual range.", flag_values=values)
    absl_flags.DEFINE_string("plot", None, "A .png, .svg or .pdf file. Unset: only the table.", flag_values=values)
    traffic.define(values, "Unset: what suits the sweep and the device.")
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    if values.knob is None:
        raise OptionError(f"give --knob, one of {', '.join(SWEEPS)}")
    sweep = SWEEPS[values.knob]
    options = EngineOptions(**flags.given(values, EngineOptions))
    for name in (name for name in sweep.sets if values[name].value is not None):
        raise OptionError(f"--knob={values.knob} sets --{name} itself; leave it out")
    if values.plot is not None:
        plot.check(values.plot)
        require("plot")
    numbers = _numbers(values.values, whole=values.knob not in ("rate", "cache"))
    hardware.open_device(options.gpu_memory_utilization)
    gpu = jax.default_backend() != "cpu"
    rig = Rig(flags.model_name(values), options, traffic.load_of(values, sweep.loads[gpu]), gpu)
    points = []
    keys = [key for panel in sweep.panels for key in panel.lines]
    rows = [[sweep.x, *keys]]
    for point in sweep.points(rig, numbers):
        points.append(point)
        cells = ["" if point[key] is None else report.number(point[key]) for key in keys]
        rows.append([f"{point.get('series', '')} {point['x']}".strip(), *cells])
        log.info("%s", ", ".join(map("=".join, zip(rows[0], rows[-1], strict=True))))
    about = {
        "knob": values.knob,
        "model": rig.model,
        **vars(rig.load),
        **options.model_dump(exclude_unset=True),
    } | report.machine()
    report.show(values, about, report.table(rows), {"points": points})
    if values.plot:
        where = about["device"] if gpu else f"{about['cores']} cores of {about['cpu']}"
        title = f"{rig.model} on {where}; {rig.load.input_len} tokens in, {rig.load.output_len} out"
        plot.draw(values.plot, title, sweep.x, sweep.panels, points)
    return 0


def _numbers(words: list[str], whole: bool) -> list[float]:
    with contextlib.suppress(ValueError):
        numbers = [float(int(word) if whole else word) for word in words]
        if all(0 < number < np.inf for number in numbers):
            return numbers
    raise OptionError(f"--values must be positive {'whole ' * whole}numbers, with commas between")
