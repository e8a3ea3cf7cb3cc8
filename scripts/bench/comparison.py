"""Runs each installed peer in a process of its own, so that it has the whole device and its failure is its own."""

import importlib.util
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...checkpoints.stores import shards
from ...engine import OptionError
from ...engine.core.opened import OpenedModel

log = logging.getLogger("headrace")

LLAMA_TYPES = "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0"
_USUAL_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}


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
    results = {}
    for name in installed(names):
        log.info("Running %s", name)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "job.json")
            path.write_text(json.dumps(job))
            command = [sys.executable, "-m", f"{__package__}.peers", name, str(path)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode:
                log.warning("%s failed, and is left out: %s", name, "".join(done.stderr.strip().splitlines()[-1:]))
            else:
                results[name] = json.loads(path.read_text())
    return results
