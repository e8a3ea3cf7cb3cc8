"""Lets children compile side by side, and then time their work one at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ....model.base import disk


@contextlib.contextmanager
def preparing(lock: Path) -> Iterator[None]:
    """Nobody is timed meanwhile."""
    with lock.open("a") as file:
        disk.lock(file, shared=True, wait=True)
        yield


@contextlib.contextmanager
def timing(lock: Path) -> Iterator[None]:
    """Nobody else uses the card meanwhile."""
    with lock.open("a") as file:
        disk.lock(file, wait=True)
        yield
