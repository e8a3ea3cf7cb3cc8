"""Files of a cache. Each begins with a checksum, and appears whole or not at all."""

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

log = logging.getLogger("headrace")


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


def write(path: Path, content: bytes) -> None:
    """A folder that can't be written costs only time."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError as error:
        log.debug("%s was not kept: %s", path, error)
        with contextlib.suppress(OSError):
            draft.unlink()
