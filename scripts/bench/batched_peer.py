"""Any build or fork of llama.cpp as a peer, through its own `llama-batched-bench`. It never imports JAX."""

import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .llama_files import files

# A line of its table: a prompt's tokens, the steps, the requests, the cached tokens, and seconds and speeds in turn.
_ROW = re.compile(r"^\|(?: *\d+ *\|){4} *([\d.]+) *\|[^|]*\| *([\d.]+) *\|", re.MULTILINE)


def run(job: dict[str, Any]) -> dict[str, Any]:
    """A result for each type of file. The `llama-quantize` beside the program rounds them."""
    program = Path(job["program"])

    def quantize(dense: Path, packed: Path, kind: str) -> None:
        _output_of([str(program.with_name("llama-quantize")), str(dense), str(packed), kind])

    with tempfile.TemporaryDirectory() as folder:
        return {
            f"{job['label']} {kind}".strip(): {
                "times": [_time(path, runs, job) for runs in job["loads"]],
                "bytes": path.stat().st_size,
            }
            for kind, path in files(job, Path(folder), quantize)
        }


def _time(path: Path, runs: list[list[list[int]]], job: dict[str, Any]) -> list[float]:
    """The median seconds to the first tokens, and to the last. The first run warms up."""
    requests = len(runs[0])
    length = len(runs[0][0])
    settings = {
        "-m": path.absolute(),
        "-t": job["threads"],
        "-tb": job["threads"],
        "-c": requests * (length + job["output_len"]),
        "-npp": length,
        "-ntg": job["output_len"] - 1,
        "-npl": ",".join([str(requests)] * len(runs)),
    }
    output = _output_of([job["program"], *(str(word) for pair in settings.items() for word in pair), *job["flags"]])
    rows = [tuple(map(float, row)) for row in _ROW.findall(output)]
    if len(rows) != len(runs):
        raise RuntimeError(f"it gave {len(rows)} rows of times, and not {len(runs)}")
    prefill, decode = map(statistics.median, zip(*rows[1:], strict=True))
    return [prefill, prefill + decode]


def _output_of(command: list[str]) -> str:
    """Some builds print their table to stderr, and leave a log in their working folder."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, capture_output=True, cwd=folder, text=True, errors="replace", check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line.lower()] or done.stderr.splitlines()[-1:]
        raise RuntimeError(f"{Path(command[0]).name} ended with status {done.returncode}: {''.join(errors[:1])}")
    return done.stdout + done.stderr
