"""Time by kernel, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from . import report

_SHOWN = 25


def time_by_kernel(run: Callable[[], object]) -> list[dict[str, Any]]:
    """Longest first. The copies of a kernel in different layers count as one."""
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(path)).planes)
        lines = [line for p in planes if p.name.startswith("/device") for line in p.lines if "Stream" in line.name]
        events = [event for line in lines for event in line.events] or [
            event for p in planes for line in p.lines for event in line.events if "hlo_op" in dict(event.stats)
        ]
        times = collections.defaultdict(list)
        for event in events:
            if not event.name.startswith(("while", "cond", "call", "end: ")):  # these hold other events
                times[re.sub(r"([._]\d+|\.clone)+$", "", event.name)].append(event.duration_ns / 1e6)
    kernels = sorted(times, key=lambda name: -sum(times[name]))
    return [{"kernel": name, "calls": len(times[name]), "ms": sum(times[name])} for name in kernels]


def table(kernels: list[dict[str, Any]]) -> str:
    total = sum(kernel["ms"] for kernel in kernels)
    rows = [[k["kernel"][:70], f"{k['calls']:,}", report.number(k["ms"]), f"{k['ms'] / total:.0%}"] for k in kernels]
    return report.table([["kernel", "calls", "ms", "share"], *rows[:_SHOWN]])
