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

from ...engine import OptionError

log = logging.getLogger("headrace")


def run_peers(names: Sequence[str], job: dict[str, Any]) -> dict[str, Any]:
    """By package, what its function in `peers.py` returns."""
    installed = [name for name in names if importlib.util.find_spec(name)]
    if not installed:
        raise OptionError(f"--compare found no peer to run; install {' or '.join(names)}")
    results = {}
    for name in installed:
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
