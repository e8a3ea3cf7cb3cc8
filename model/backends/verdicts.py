"""How a kernel's results are held against its reference's, and where the verdict is kept."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from ..base import sealed
from ..base.sources import SOURCES


class Verdict(NamedTuple):
    problem: str | None = None  # reads on from "its check". None is a pass
    error: float | None = None  # the largest relative one, if there were results
    lasting: bool = True  # false if the check could not be made, and so may pass another time


def place(name: str, facts: object, folder: Path) -> Path:
    """A file that is named for all that the verdict depends on."""
    everything = SOURCES, jax.__version__, jax.lib.__version__, facts
    return folder / f"{name}-{hashlib.sha256(repr(everything).encode()).hexdigest()[:32]}"


def recall(path: Path) -> Verdict | None:
    stored = sealed.read(path)
    return None if stored is None else Verdict(*json.loads(stored))


def keep(path: Path, verdict: Verdict) -> None:
    if verdict.lasting:
        sealed.write(path, json.dumps(verdict).encode())


def compare(results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> Verdict:
    errors = []
    for got, wanted in zip(results, expected, strict=True):
        difference = np.linalg.norm(got.astype(float) - wanted.astype(float))
        errors.append(difference and difference / np.linalg.norm(wanted.astype(float)))
    if not np.isfinite(errors).all():
        return Verdict("gave results that differ from the reference's without bound")
    error = float(max(errors))
    return Verdict(
        f"gave results that differ from the reference's by {error:.2g}" if error > tolerance else None, error
    )
