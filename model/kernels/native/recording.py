"""Records the kernels' parallel loops, with the time and the bytes of each turn."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...base.errors import OptionError
from . import crew, ffi

_LOG_WORDS = 1 << 26  # only those that are written take memory


class RecordedLoop(NamedTuple):
    kernel: str
    phase: int  # which of the kernel's loops it is
    start: float  # on `time.monotonic`'s clock
    turns: np.ndarray  # the seconds of each
    moved: int  # bytes of weights and of the cache


def record(run: Callable[[], object]) -> list[RecordedLoop]:
    """Meanwhile every loop runs on one thread. `run` must leave no call in flight."""
    log = np.zeros(_LOG_WORDS, np.int64)
    log[:2] = len(log), 2
    place = ctypes.c_int64.from_address(ffi.runtime().shared + 8 * crew.LOG)
    place.value = log.ctypes.data
    try:
        run()
    except BaseException:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(log))  # a call may still write to it
        raise
    finally:
        place.value = 0
    if log[1] > len(log):
        raise OptionError(f"the work has too many turns to record, as the limit is {len(log) // 2:,}; make it smaller")

    loops = []
    at = 2
    while at < log[1]:
        body, phase, count, start = log[at : at + 4].tolist()
        ends, moved = log[at + 4 : at + 4 + 2 * count].reshape(count, 2).T
        turns = np.diff(ends, prepend=start) / 1e9
        loops.append(RecordedLoop(ffi.kernel_at(body), phase, start / 1e9, turns, int(moved.sum())))
        at += 4 + 2 * count
    return loops
