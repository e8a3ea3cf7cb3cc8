"""Memory for weights and for the cache.

Weights get huge pages: streaming through small ones would miss the TLB every 4 kB.
"""

import contextlib
import functools
import math
import mmap
import threading
import weakref

import jax
import numpy as np
from jax.typing import DTypeLike

from . import ffi
from .buffers import Buffer
from .code import Kernel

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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def unwritten(shape: tuple[int, ...], dtype: DTypeLike, cpu: ffi.Cpu) -> jax.Array:
    """An array whose pages cost no memory until they are written. XLA fills its own, even those of `lax.empty`."""
    return ffi.call(leave_alone, cpu, [], [jax.ShapeDtypeStruct(shape, dtype)])[0]


def leave_alone(k: Kernel, out: Buffer) -> None:
    """A kernel that writes nothing."""
