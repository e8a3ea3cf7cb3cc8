"""Spreads weights over a server's memory nodes. On one node, all cores would share that node's bandwidth."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

_NODES = Path("/sys/devices/system/node")
_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236)}  # set_mempolicy and get_mempolicy, which glibc doesn't wrap
_DEFAULT = 0
_INTERLEAVE = 3
_MOST_NODES = 64


def cpu_list(path: Path) -> set[int]:
    """From one of Linux's files such as "0-3,8". A missing one is empty."""
    cpus: set[int] = set()
    with contextlib.suppress(OSError):
        for part in path.read_text().replace(",", " ").split():
            first, _, last = part.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def nodes_of(cpus: set[int], root: Path = _NODES) -> list[int]:
    return [node for node in sorted(cpu_list(root / "has_memory")) if cpu_list(root / f"node{node}/cpulist") & cpus]


@functools.cache
def _spread_over() -> list[int]:
    """Empty if this process runs on one node."""
    if sys.platform != "linux" or platform.machine() not in _CALLS:
        return []
    nodes = [node for node in nodes_of(os.sched_getaffinity(0)) if node < _MOST_NODES]
    return nodes if len(nodes) > 1 else []


@contextlib.contextmanager
def interleaved() -> Iterator[bool]:
    """The pages that this thread first touches meanwhile, of files too, go to the nodes in turn.

    Gives whether they will. A policy that the user has set, as with numactl, stays. A container may forbid any.
    """
    nodes = _spread_over()
    changed = bool(nodes) and policy() == _DEFAULT and _set_policy(_INTERLEAVE, nodes)
    try:
        yield changed
    finally:
        if changed:
            _set_policy(_DEFAULT, [])


def policy() -> int:
    mode = ctypes.c_int(_DEFAULT)
    nothing = [ctypes.c_long(0)] * 4
    ctypes.CDLL(None).syscall(ctypes.c_long(_CALLS[platform.machine()][1]), ctypes.byref(mode), *nothing)
    return mode.value


def _set_policy(mode: int, nodes: list[int]) -> bool:
    mask = ctypes.c_ulong(sum(1 << node for node in nodes))
    call = ctypes.c_long(_CALLS[platform.machine()][0])
    return ctypes.CDLL(None).syscall(call, ctypes.c_long(mode), ctypes.byref(mask), ctypes.c_long(_MOST_NODES + 1)) == 0
