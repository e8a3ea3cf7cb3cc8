"""Memory for weights, in huge pages. Streaming through small ones would miss the TLB every 4 kB."""

import contextlib
import math
import mmap
import threading
import weakref

import numpy as np

_HUGE_PAGE = 2 << 20
_CHUNK = 128 << 20  # arrays share a mapping of at least this size, which is freed with the last of them
_ALIGNMENT = 64  # a CPU device takes an array over with no copy if it starts on such a boundary


class _Arena:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunk: weakref.ref[np.ndarray] | None = None
        self._used = 0

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            chunk = self._chunk() if self._chunk else None
            if chunk is None or self._used + size > len(chunk):
                chunk = _map(max(size, _CHUNK) + 2 * _HUGE_PAGE)
                self._chunk = weakref.ref(chunk)
                self._used = -chunk.ctypes.data % _HUGE_PAGE
            start = self._used
            self._used += size + -size % _ALIGNMENT
            return chunk[start : start + size]


def _map(size: int) -> np.ndarray:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


_arena = _Arena()


def zeros(*shape: int) -> np.ndarray:
    """uint8."""
    return _arena.take(math.prod(shape)).reshape(shape)
