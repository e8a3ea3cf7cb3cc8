"""The folder of all that can be made again: where it is, what it holds, and its limit."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from ...model.base import disk
from ...model.base.errors import OptionError, brief

log = logging.getLogger("headrace")

LIMIT_VARIABLE = "HEADRACE_CACHE_GB"
_DEFAULT_GB = 20

# Its folders. Tunings and the checks' verdicts are small and took long to find, so they are no entries and stay.
WEIGHTS = "weights"
PROGRAMS = "jax"
KERNELS = "kernels"


class CachedFile(NamedTuple):
    kind: str
    path: Path
    size: int
    used: float  # when it was last read or written


def location() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "headrace"


def limit() -> int:
    """In bytes."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise OptionError(f"{LIMIT_VARIABLE}={brief(text)} must be a number of gigabytes, such as {_DEFAULT_GB}")
    return round(float(text) * 1e9)


def entries() -> list[CachedFile]:
    """From the least recently used."""
    found = [entry for kind in (WEIGHTS, PROGRAMS, KERNELS) for entry in _entries_of(kind)]
    return sorted(found, key=lambda entry: entry.used)


def _entries_of(kind: str) -> Iterator[CachedFile]:
    for folder, _, names in os.walk(location() / kind):
        for name in names:
            if kind == KERNELS and not (name.startswith("headrace_") or name.endswith(disk.PARTIAL)):  # a verdict
                continue
            path = Path(folder, name)
            with contextlib.suppress(OSError):  # another process has removed it
                status = path.lstat()
                yield CachedFile(kind, path, status.st_size, max(status.st_atime, status.st_mtime))


def trim(room: int = 0) -> None:
    """Removes what a killed writer left, and then the least recently used, until `room` more bytes fit the limit.

    A process that has mapped a file keeps its pages.
    """
    listed = [entry for entry in entries() if not (entry.path.suffix == disk.PARTIAL and _removed(entry))]
    excess = sum(entry.size for entry in listed) + room - limit()
    for entry in listed:
        if excess > 0 and _removed(entry):
            excess -= entry.size


def remove(entry: CachedFile) -> bool:
    """False for a file that is being written."""
    with contextlib.suppress(FileNotFoundError):
        if entry.path.suffix == disk.PARTIAL:
            with entry.path.open("rb") as file:
                if not disk.lock(file, shared=True):
                    return False
        entry.path.unlink()
    return True


def _removed(entry: CachedFile) -> bool:
    try:
        return remove(entry)
    except OSError:  # a folder that can't be written can't grow either
        return False


def keep_programs() -> None:
    """Turns JAX's own cache on. A process that has chosen its own folder or turned that off is left alone."""
    if not jax.config.values["jax_enable_compilation_cache"] or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = location() / PROGRAMS
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiled programs won't be kept: can't make %s (%s); set XDG_CACHE_HOME", folder, error.strerror)
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides at its first compile whether it has a cache
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
