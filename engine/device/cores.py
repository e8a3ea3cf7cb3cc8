"""How many threads this process should run."""

import contextlib
import os
import sys
from pathlib import Path

from ...model.base import sysctl
from ...model.base.numa import cpu_list
from . import cgroups

_DEVICES = Path("/sys/devices")
_engines = 1  # that share this machine


def share_among(engines: int) -> None:
    """Leaves this process only its share of the cores. Call it before JAX starts."""
    global _engines
    _engines = engines
    if engines > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(usable_cores() // engines, 1)))  # the size of XLA's thread pool


def usable_cores() -> int:
    """Those of the affinity mask, as far as a quota can keep them busy."""
    return min([len(_allowed()), *cgroups.core_quotas()])


def kernel_threads() -> int:
    """One for each physical performance core. A loop would wait for a slower core, or for two threads on one."""
    if sys.platform == "darwin":
        count = sysctl.number("hw.perflevel0.physicalcpu") or sysctl.number("hw.physicalcpu") or usable_cores()
    else:
        count = min(performance_cores(_allowed()), usable_cores())
    return max(count // _engines, 1)


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def performance_cores(cpus: set[int], devices: Path = _DEVICES) -> int:
    """Among these logical CPUs of Linux. If they are all efficiency cores, those count."""
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in cpus}
    fast = cpus & cpu_list(devices / "cpu_core/cpus")  # on Intel's hybrids
    if not fast:
        capacities = {cpu: _capacity(folder) for cpu, folder in folders.items()}  # on Arm's
        most = max(capacities.values())
        fast = {cpu for cpu in cpus if 3 * capacities[cpu] >= 2 * most}
    return len({min(cpu_list(folders[cpu] / "topology/thread_siblings_list"), default=cpu) for cpu in fast})


def _capacity(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return int((folder / "cpu_capacity").read_text())
    return 0
