"""The small items of `bench card`. Each runs in a child process, and returns what JSON can hold."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ....engine.common.engine_options import EngineOptions
from ....engine.device import hardware
from ....model.backends import cards
from ....model.backends.card_checks import Site
from ....model.config import ModelConfig
from ... import main
from .. import report
from ..floors import Floors

_STEPS = (
    "jit_prefill",
    "jit_decode",
    "jit_speculate",
    "jit_sample",
)  # of other programs, JAX keeps only those that compiled slowly


def machine(config: ModelConfig) -> dict[str, Any]:
    target = hardware.open_device(None)
    if obstacle := cards.platform_obstacle(target):
        return {"obstacle": obstacle}
    facts = cards.describe(target)._asdict()
    del facts["tuning"]
    driver = _ask_driver() if target.platform != "cpu" else {}
    return {
        "site": Site.of(target),
        "card": facts,
        "memory": (target.memory_stats() or {}).get("bytes_limit"),
        "about": report.machine() | driver | Floors.measure(EngineOptions(kernels="xla"), config).about(),
    }


def _ask_driver() -> dict[str, str]:
    """The first card's answers. Without `nvidia-smi` there are none."""
    names = "driver_version", "compute_mode"
    command = ["nvidia-smi", f"--query-gpu={','.join(names)}", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        return dict(zip(names, lines.partition("\n")[0].split(", "), strict=True))
    return {}


def small_sum(kind: str) -> bool:
    """Whether the card still works."""
    return hardware.open_device(None).device_kind == kind and int(jnp.arange(1000).sum()) == 499_500


def benchmark(arguments: Sequence[str], empty_cache: bool) -> dict[str, Any]:
    """The JSON of `headrace bench`, and how many programs it added to the compile cache."""
    cache = Path(jax.config.values["jax_compilation_cache_dir"])
    if empty_cache:
        shutil.rmtree(cache, ignore_errors=True)

    def programs() -> set[Path]:
        compiled = (path for path in cache.glob("*") if path.name.startswith(_STEPS))
        return {*compiled, *cache.glob("headrace-lowered/*")}

    before = programs()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        main.run_command(f"bench {arguments[0]}", [*arguments[1:], f"--output={output}"])
        return json.loads(output.read_text()) | {"programs_added": len(programs() - before)}
