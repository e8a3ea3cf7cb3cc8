"""Times requests that arrive at random, on an engine in this process or at the --url of any OpenAI-style server."""

import asyncio
import logging
import math
import os
from typing import Any

from absl import flags as absl_flags

from ...engine import LLM, OptionError
from ...engine.common.engine_options import EngineOptions
from ...engine.common.extras import require
from ...engine.llm import engine_of
from ...engine.serve.options import for_live_traffic
from .. import flags
from . import in_process, report, traffic, work
from .traffic import Load, Visit

log = logging.getLogger("headrace")

STANDARD = Load(num_prompts=200, input_len=256, output_len=128)
SOME_FAILED = 1


def define(values: flags.Values) -> None:
    into: dict[str, Any] = {"flag_values": values}
    absl_flags.DEFINE_float("request_rate", None, "Requests a second. Unset: all at once.", 1e-6, **into)
    traffic.define(values, "Default: 200 of 256 in and 128 out.")
    absl_flags.DEFINE_list("goodput", [], "Limits in ms for a request to count as good: ttft:500,tpot:50.", **into)
    absl_flags.DEFINE_string("url", None, "A server, as in http://127.0.0.1:8000. --model is its name there.", **into)
    absl_flags.DEFINE_string("api_key", None, "For --url. Unset: $HEADRACE_API_KEY.", **into)
    absl_flags.DEFINE_integer("vocab_size", None, "For --url: prompts use ids below this. Default: 32000.", 1, **into)
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    load = traffic.load_of(values, STANDARD)
    limits = traffic.parse_goodput(values.goodput)
    seed = values.seed or 0
    rate = values.request_rate if values.request_rate and math.isfinite(values.request_rate) else None
    engine = flags.given(values, EngineOptions)
    about = {"request_rate": rate, **vars(load), **flags.shown(values)}
    if values.url:
        for name in engine.keys() - {"seed"}:
            raise OptionError(f"--{name} is a setting of the engine; with --url, give it to the server")
        require("serve")
        from . import over_http

        visits = load.visits(values.vocab_size or 32_000, rate, seed)
        key = values.api_key
        play = over_http.play(values.url, key or os.getenv("HEADRACE_API_KEY"), values.model, Visit(0, [0], 2), visits)
        about |= {"model": asyncio.run(play), "url": values.url} | report.machine(device=False)
        inside = {}
    else:
        if values.api_key or values.vocab_size:
            raise OptionError("--api_key and --vocab_size go with --url")
        llm = LLM(flags.model_name(values), **for_live_traffic(EngineOptions(**work.plain(engine))).settings())
        visits = load.visits(engine_of(llm).config.vocab_size, rate, seed)
        in_process.warm_up(llm)
        inside = in_process.play(llm, visits)
        about |= {"model": engine_of(llm).opened.name, "url": "in process"} | report.machine()
    figures = traffic.summarise(visits, limits) | inside
    report.show(values, about, _tables(figures), figures)
    if failed := [visit.error for visit in visits if visit.error]:
        log.warning("%d requests failed; the first with: %s", len(failed), failed[0])
    return SOME_FAILED if failed else 0


def _tables(figures: dict[str, Any]) -> str:
    def cell(key: str) -> str:
        return "" if figures[key] is None else report.number(figures[key])

    totals = [[key.replace("_", " "), cell(key)] for key in figures if not key.endswith("_ms") and cell(key)]
    latencies = [
        [title, *(cell(f"{label}_{name}_ms") for label in ("mean", "median", "p99"))]
        for name, title in traffic.LATENCIES.items()
    ]
    return f"{report.table(totals)}\n\n{report.table([['ms', 'mean', 'p50', 'p99'], *latencies])}"
