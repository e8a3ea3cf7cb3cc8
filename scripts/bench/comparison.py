"""Runs each installed peer in a process of its own, so that it has the whole device and its failure is its own."""

import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from ...checkpoints.stores import shards
from ...engine import OptionError
from ...engine.core.opened import OpenedModel
from ...model.base.errors import brief

log = logging.getLogger("headrace")

LLAMA_TYPES = "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0"
_USUAL_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}


class CompareFlag(absl_flags.Flag[bool]):
    """`--compare` runs the installed peers, and `--compare=PATH` a `llama-batched-bench`. It may be repeated."""

    def __init__(self) -> None:
        self.installed = False
        self.programs: list[str] = []
        text = "Run the installed peers on the same work. As --compare=PATH, run that llama-batched-bench."
        super().__init__(absl_flags.BooleanParser(), None, "compare", False, text, boolean=True)

    def parse(self, argument: str | bool | None) -> None:
        try:
            self.installed = self.parser.parse(str(argument)) or False
        except ValueError:
            if not (path := shutil.which(os.path.expanduser(str(argument)))):
                raise absl_flags.IllegalFlagValueError(
                    f"--compare={brief(argument, 200)} is not a program; give the path of a llama-batched-bench"
                ) from None
            self.programs.append(os.path.abspath(path))
        super().parse(self.installed or bool(self.programs))


def llama_files(opened: OpenedModel, types: Sequence[str] | None = None) -> dict[str, Any]:
    """The part of a job that says which files llama.cpp runs: the model's own, or those that it makes of them."""
    source = opened.checkpoint.source
    options = opened.options
    if types and source and source.weights:
        raise OptionError("llama.cpp runs a GGUF model as it is; leave out --llama_type")
    is_dense = source and not options.random_weights and not opened.checkpoint.scheme
    return {
        "random_weights": options.random_weights,
        "dtype": options.dtype,
        "gguf": str(source.weights[0]) if source and source.weights else None,
        "folder": source and str(source.folder),
        "shards": [str(path) for path in shards(source)] if source and is_dense else [],
        "llama_types": list(types or filter(None, [_USUAL_TYPES.get(options.quantization or "")])),
        "reference": None,
    }


def installed(names: Sequence[str]) -> list[str]:
    if not (found := [name for name in names if importlib.util.find_spec(name)]):
        raise OptionError(f"--compare found no peer to run; install {' or '.join(names)}")
    return found


def run_peers(names: Sequence[str], job: dict[str, Any]) -> dict[str, Any]:
    """By package, what its function in `peers.py` returns."""
    results = {name: run_peer(name, name, job) for name in installed(names)}
    return {name: result for name, result in results.items() if result}


def run_program(path: str, flags: Sequence[str], job: dict[str, Any]) -> dict[str, Any]:
    """A `llama-batched-bench`. Its results are named after the nearest folder that isn't a `build` or a `bin`."""
    label = next((part for part in reversed(Path(path).parent.parts) if part not in ("build", "bin")), path)
    return run_peer("batched_bench", path, job | {"program": path, "label": label, "flags": list(flags)})


def run_peer(function: str, name: str, job: dict[str, Any]) -> dict[str, Any]:
    """Empty if it failed."""
    log.info("Running %s", name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(job))
        command = [sys.executable, "-m", f"{__package__}.peers", function, str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            log.warning("%s failed, and is left out: %s", name, "".join(done.stderr.strip().splitlines()[-1:]))
            return {}
        return json.loads(path.read_text())
