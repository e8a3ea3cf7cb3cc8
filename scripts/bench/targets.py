"""Checks the kernels and measures every GPU target on Qwen3.5-4B's shape, each benchmark in a process of its own."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

from absl import flags as absl_flags

from .. import flags
from . import report

log = logging.getLogger("headrace")

_INT4, _LONG = "--quantization=int4", ("--input_len=256", "--input_len=8192", "--input_len=32768")
# In order: the first compiles from nothing, and the second finds its programs in the cache.
RUNS = {
    "cold": ("latency", _INT4),
    "int4": ("latency", _INT4, "--profile"),
    "bf16": ("latency", *_LONG, "--repeats=2", "--profile"),
    "flood": ("throughput", "--sampling", "--repeats=1", "--profile"),
    "flood_int4": ("throughput", _INT4, "--repeats=1"),
    "kernels": ("kernels",),
}


class Target(NamedTuple):
    name: str
    goal: float
    unit: str  # times in s and ms are to stay under the goal
    figure: tuple[str, str]  # a run, and a figure of it
    against: tuple[str, str] | None = None  # for a percentage


_DECODING, _GREEDY, _START = "decoding, 256 in", "greedy output", "start to first token, weights loaded"
TARGETS = [
    Target("one request, bf16, decoding", 280, "tokens/s", ("bf16", _DECODING)),
    Target("one request, int4, decoding", 550, "tokens/s", ("int4", _DECODING)),
    Target("1,024 requests, bf16", 10_500, "tokens/s", ("flood", _GREEDY)),
    Target("the same in int4", 95, "%", ("flood_int4", _GREEDY), ("flood", _GREEDY)),
    Target("the same, sampled", 95, "%", ("flood", "sampled output"), ("flood", _GREEDY)),
    Target("prefill of 8,192 tokens", 55_000, "tokens/s", ("bf16", "prefill, 8192 in")),
    Target("decoding at 32,768 against 256", 80, "%", ("bf16", "decoding, 32768 in"), ("bf16", _DECODING)),
    *(Target(f"int4 projections, {n} rows", 1, "ms", ("kernels", f"128 int4 projections, {n} rows")) for n in (1, 16)),
    Target("start to first token, cold", 45, "s", ("cold", _START)),
    Target("the same with the compile cache", 10, "s", ("int4", _START)),
]


def define(values: flags.Values) -> None:
    text = f"<{'|'.join(RUNS)}> Run only this benchmark. Repeat it for more."
    absl_flags.DEFINE_multi_enum("only", list(RUNS), list(RUNS), text, flag_values=values)
    absl_flags.DEFINE_bool("compare", False, "Run the installed peers too.", flag_values=values)
    report.define(values)


def run(values: flags.Values) -> int:
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in (name for name in RUNS if name in values.only):
            # Under `pallas`, a kernel that fails its check is an error that names it.
            arguments = ["bench", *RUNS[name], "--random_weights", "--kernels=pallas", *["--compare"] * values.compare]
            log.info("headrace %s", " ".join(arguments))
            command = [sys.executable, "-m", "headrace.scripts.main", *arguments, "--output_format=json"]
            environment = os.environ | {"XDG_CACHE_HOME": cache, "JAX_COMPILATION_CACHE_DIR": cache}
            done = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=False)
            if done.returncode == 0:
                results[name] = json.loads(done.stdout)
                log.info("\n%s", report.figure_table([report.Figure(**f) for f in results[name]["figures"]]))
    verdicts = [judge(target, results) for target in TARGETS]
    rows = [["", "measured", "target", "", ""]]
    for v in verdicts:
        measured = "" if v["value"] is None else report.number(v["value"])
        rows.append([v["name"], measured, report.number(v["goal"]), v["unit"], v["verdict"]])
    report.show(values, report.machine(), report.table(rows), {"targets": verdicts, "runs": results})
    return int(results.keys() != set(values.only))


def judge(target: Target, results: dict[str, Any]) -> dict[str, Any]:
    found = {(run, f["name"]): f["value"] for run, result in results.items() for f in result["figures"]}
    value, verdict = found.get(target.figure), "unmeasured"
    if value is not None and target.against:
        value = 100 * value / found[target.against] if target.against in found else None
    if value is not None:
        met = value <= target.goal if target.unit in ("s", "ms") else value >= target.goal
        verdict = "met" if met else "missed"
    return {"name": target.name, "value": value, "goal": target.goal, "unit": target.unit, "verdict": verdict}
