"""Files of a cache. Each begins with a checksum, and appears whole or not at all."""

import hashlib
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from . import disk

log = logging.getLogger("headrace")
Kept = TypeVar("Kept")


def read(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    if not os.path.exists(path):
        return None
    try:
        stored = path.read_bytes()
    except OSError as error:
        log.warning("Making %s again, as it can't be read: %s", path, error.strerror)
        return None
    if hashlib.sha256(stored[32:]).digest() != stored[:32]:
        log.debug("Making %s again, as it is damaged", path)
        return None
    return stored[32:]


def unpickled(path: Path, revive: Callable[..., Kept]) -> Kept | None:
    """`revive` of a pickled tuple's items. None if that fails in any way."""
    try:
        return None if (stored := read(path)) is None else revive(*pickle.loads(stored))
    except Exception as error:
        log.warning("Making %s again, as it can't be loaded: %s", path, error)
        return None


def write(path: Path, content: bytes) -> None:
    """A folder that can't be written costs only time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(path) as file:
            file.write(hashlib.sha256(content).digest() + content)
    except OSError as error:
        log.debug("%s was not kept: %s", path, error)
