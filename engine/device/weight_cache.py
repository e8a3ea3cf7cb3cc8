"""Weights in the native kernels' layout, in files that later starts map read-only and so share.

A file has the arrays, each on a boundary of 64 bytes, then a pickled `_Index`, its SHA-256, and its length in 8 bytes.
It gets its name only once it is whole and on the disk, and is never written again. The index has the file's size and
time of modification, so any later write shows without reading the weights.
"""

import contextlib
import errno
import hashlib
import logging
import math
import mmap
import os
import pickle
import re
import shutil
import time
from pathlib import Path
from typing import IO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...model.base import disk, numa
from ...model.base.sources import SOURCES
from ...model.weights.params import size_in_bytes
from ..common.progress import human
from . import cache_folder

log = logging.getLogger("headrace")

_ALIGNMENT = 64  # a CPU device takes an array over with no copy if it starts on such a boundary
_TRAILER = 32 + 8
_SPARE_DISK = 1 << 30  # that a write leaves to other programs
_BACKDATED = 10  # seconds, so that a write changes the time even where the file system's clock is coarse


class _Array(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: str


class _Index(NamedTuple):
    name: str
    modified: int  # in seconds
    end: int  # of the arrays
    arrays: list[_Array]
    structure: jax.tree_util.PyTreeDef


def place(label: str, facts: object) -> Path:
    """`facts` are all that shaped the weights, but for the code. `label` is for whoever lists the folder."""
    everything = SOURCES, jax.__version__, jax.lib.__version__, np.__version__, facts
    digest = hashlib.sha256(repr(everything).encode()).hexdigest()[:32]
    name = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII)[-100:].lstrip(".-")
    return cache_folder.location() / cache_folder.WEIGHTS / f"{name}.{digest}"


def load(path: Path, device: jax.Device) -> object | None:
    """None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            index = _read_index(file)
            status = os.fstat(file.fileno())
            if index is None or (index.name, index.modified * 10**9) != (path.name, status.st_mtime_ns):
                log.debug("Making %s again, as it is damaged", path)
                return None
            pages = _map(file, index.end)
            with contextlib.suppress(OSError):  # the folder may be read-only
                os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
    except OSError as error:
        log.debug("%s can't be mapped: %s", path, error)
        return None
    arrays = [
        np.frombuffer(pages, jnp.dtype(array.dtype), math.prod(array.shape), array.start).reshape(array.shape)
        for array in index.arrays
    ]
    return jax.tree.unflatten(index.structure, jax.device_put(arrays, device))


def _read_index(file: IO[bytes]) -> _Index | None:
    size = os.fstat(file.fileno()).st_size
    file.seek(max(size - _TRAILER, 0))
    trailer = file.read()
    length = int.from_bytes(trailer[32:], "little")
    end = size - _TRAILER - length
    if end <= 0 or length > 1 << 26:
        return None
    file.seek(end)
    pickled = file.read(length)
    if hashlib.sha256(pickled).digest() != trailer[:32]:
        return None
    index: _Index = pickle.loads(pickled)
    return index if index.end == end else None


def _map(file: IO[bytes], size: int) -> mmap.mmap:
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    with numa.interleaved() as spreading:
        if spreading:  # else each page would go to the node of the thread that first reads it
            np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE].sum()
    return pages


def save(path: Path, tree: object) -> bool:
    """Whether they were kept. A failure costs only the next start's time."""
    size = size_in_bytes(tree)
    limit = cache_folder.limit()
    if size > limit:
        if limit:
            log.info(
                "The weights are not kept for the next start: raise %s above %s",
                cache_folder.LIMIT_VARIABLE,
                human(size),
            )
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        cache_folder.trim(room=size)
        if shutil.disk_usage(path.parent).free < size + _SPARE_DISK:
            raise OSError(errno.ENOSPC, f"they need {human(size + _SPARE_DISK)} of free space")
        with numa.interleaved(), disk.replacing(path, 0o600) as file:  # the model may be private
            modified = int(time.time() - _BACKDATED) // 2 * 2
            _write(file, tree, path.name, modified)
            file.flush()
            os.utime(file.fileno(), (time.time(), modified))
    except OSError as error:
        log.warning("The weights are not kept in %s, so the next start is slow too: %s", path.parent, error.strerror)
        return False
    return True


def _write(file: IO[bytes], tree: object, name: str, modified: int) -> None:
    leaves, structure = jax.tree.flatten(tree)
    arrays = []
    for leaf in leaves:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        arrays.append(_Array(file.tell(), leaf.shape, leaf.dtype.name))
        file.write(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    pickled = pickle.dumps(_Index(name, modified, file.tell(), arrays, structure))
    file.write(pickled + hashlib.sha256(pickled).digest() + len(pickled).to_bytes(8, "little"))
