"""Locking and syncing files, for all that must survive a second process or a power cut."""

import os
from pathlib import Path
from typing import IO, Any


def lock(file: int | IO[Any], *, shared: bool = False, wait: bool = False) -> bool:
    """Locks an open file or folder until it is closed or the process dies. False if another holds it."""
    import fcntl  # Windows lacks it, and can still import headrace

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def sync(path: Path) -> None:
    """Of a file's content, or of a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
