"""Locking, syncing and replacing files, for all that must survive a second process or a power cut."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, AnyStr, BinaryIO

PARTIAL = ".partial"  # ends the name of a file that is being written


def lock(file: int | IO[AnyStr], *, shared: bool = False, wait: bool = False) -> bool:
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


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666, *, alone: bool = False, flags: int = 0) -> Iterator[BinaryIO]:
    """A locked file that takes the path's place in one step, once it is whole and on the disk.

    A writer that is `alone`, under a lock of its own, also clears what a killed one left.
    """
    partial = path.with_name(f".{path.name if alone else uuid.uuid4().hex}{PARTIAL}")
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "w+b", opener=lambda name, usual: os.open(name, usual | flags | os.O_EXCL, mode)) as file:
            lock(file, wait=True)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)
