"""A benchmark's results, as a table or as JSON, with the hardware and versions that they were measured on."""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from absl import flags as absl_flags

from ...engine.device.cores import usable_cores
from ...model.backend import Backend
from ...model.backends.pallas import Pallas
from .. import flags


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    floor_share: float | None = None  # the least time that the device could take, over the time that it took
    peers: dict[str, float] = field(default_factory=dict)  # the same figure for others


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_enum("output_format", "text", ["text", "json"], "What goes to stdout.", flag_values=values)
    absl_flags.DEFINE_string("output", None, "A file to write the JSON to as well.", flag_values=values)


def machine(*, device: bool = True) -> dict[str, Any]:
    cpu = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    found: dict[str, Any] = {"device": jax.devices()[0].device_kind} if device else {}
    found |= {"cpu": cpu, "cores": usable_cores(), "python": platform.python_version()}
    for package in ("headrace", "jax", "llvmlite", "llama-cpp-python", "torch", "transformers", "vllm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def kernels(backend: Backend) -> dict[str, Any]:
    return {"backend": str(backend), "pallas_kernels": sorted(backend.kernels) if isinstance(backend, Pallas) else []}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def figure_table(figures: Sequence[Figure]) -> str:
    peers = sorted({name for figure in figures for name in figure.peers})
    rows = [["", "headrace", "", "of floor", *peers]]
    for f in figures:
        share = "" if f.floor_share is None else f"{f.floor_share:.0%}"
        rows.append(
            [f.name, number(f.value), f.unit, share, *(number(f.peers[p]) if p in f.peers else "" for p in peers)]
        )
    return table(rows)


def show(values: flags.Values, about: dict[str, Any], text: str, content: dict[str, Any]) -> None:
    """`about` says what ran and where. `text` and `content` are the results in the two formats."""
    document = json.dumps({"about": about, **content}, indent=1, default=dataclasses.asdict)
    if values.output_format == "json":
        print(document, flush=True)
    else:
        print(text, "", "; ".join(f"{key}={value}" for key, value in about.items()), sep="\n", flush=True)
    if values.output:
        Path(values.output).write_text(document + "\n")
