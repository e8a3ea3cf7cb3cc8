"""Checks kernels against their reference before their first use, and remembers that they passed."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..backend import Backend
from ..sources import SOURCES

log = logging.getLogger("headrace")


def check_once(name: str, facts: Any, check: Callable[[], str | None], folder: Path) -> str | None:
    """A pass is kept as an empty file, named for all that it depends on. A failure may not last, and isn't kept."""
    everything = SOURCES, jax.__version__, jax.lib.__version__, facts
    passed = folder / f"{name}-{hashlib.sha256(repr(everything).encode()).hexdigest()[:32]}"
    if os.path.exists(passed):
        return None
    log.info("Checking kernels (%s) on this device, which is needed only once", name)
    if not (problem := check()):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return problem


def compare(example: Callable[[Backend], Any], backend: Backend, reference: Backend, tolerance: float) -> str | None:
    """Runs an example on both back ends. Returns what went wrong, if anything."""
    try:
        results = jax.device_get(example(backend))
    except Exception as error:  # a new JAX or driver can fail in any way
        return f"it failed with {type(error).__name__}: {str(error).strip().splitlines()[:1]}"
    for got, expected in zip(results, jax.device_get(example(reference)), strict=True):
        difference = np.linalg.norm(got.astype(float) - expected.astype(float))
        if not difference <= tolerance * np.linalg.norm(expected.astype(float)):
            return "its results differ from the reference's"
    return None
