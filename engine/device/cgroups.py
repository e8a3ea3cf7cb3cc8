"""The limits that a container, Slurm or systemd sets on this process, which the machine's own figures don't show.

A limit may be on the process's own cgroup or on any of its parents, in either version of cgroups.
"""

import contextlib
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ABSENT = OSError, ValueError, KeyError  # no such version of cgroups, or no limit


def memory_rooms(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> list[int]:
    """The bytes that each limit leaves. Files in the page cache count as room, but those in a tmpfs don't."""
    rooms = []
    for group in _groups("memory", membership):
        for limit, used in (
            (root / group / "memory.max", ("anon", "shmem")),
            (root / group / "memory.high", ("anon", "shmem")),  # beyond it, a process is slowed to a crawl
            (root / "memory" / group / "memory.limit_in_bytes", ("total_rss", "total_shmem")),
        ):
            with contextlib.suppress(*_ABSENT):
                counters = dict(line.split() for line in limit.with_name("memory.stat").read_text().splitlines())
                rooms.append(max(int(limit.read_text()) - sum(int(counters.get(name, 0)) for name in used), 0))
    return rooms


def core_quotas(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> list[int]:
    """The whole cores that each quota can keep busy."""
    quotas = []
    for group in _groups("cpu", membership):
        version_1 = [root / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in ([root / group / "cpu.max"], version_1):
            with contextlib.suppress(*_ABSENT):
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    quotas.append(max(quota // period, 1))
    return quotas


def _groups(controller: str, membership: Path) -> set[Path]:
    """Relative to their root. That is always among them, as a container may see its own group there."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    return groups
