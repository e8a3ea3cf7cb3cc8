"""The limits of containers, Slurm and systemd."""

import pytest
from headrace.engine.device import cgroups, cores, hardware

STAT = "anon 100\nfile 800\nshmem 50\n"
STAT_1 = "rss 1\ntotal_rss 100\ntotal_cache 800\n"


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root, root / "own"


@pytest.mark.parametrize(
    ("files", "rooms"),
    [
        ({}, []),
        ({"memory.max": "max\n", "memory.stat": STAT}, []),
        ({"memory.max": "1000\n", "memory.stat": STAT}, [850]),
        (
            {"own": "0::/user.slice/a:b.scope\n", "user.slice/a:b.scope/memory.high": "500\n"}
            | {"user.slice/a:b.scope/memory.stat": STAT},
            [350],
        ),
        (
            {
                "own": "0::/job/step\n",
                "job/memory.max": "1000\n",
                "job/memory.stat": STAT,
                "job/step/memory.max": "max",
            },
            [850],
        ),
        ({"own": "0::/job\n", "other/memory.max": "1000\n", "other/memory.stat": STAT}, []),
        (
            {
                "own": "4:memory:/job/step\n1:cpu:/\n",
                "memory/job/memory.limit_in_bytes": "1000\n",
                "memory/job/memory.stat": STAT_1,
            },
            [900],
        ),
    ],
)
def test_memory_limits(tmp_path, files, rooms):
    assert cgroups.memory_rooms(*tree(tmp_path, files)) == rooms


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({}, []),
        ({"cpu.max": "max 100000\n"}, []),
        ({"own": "0::/slice/job\n", "slice/cpu.max": "400000 100000\n"}, [4]),
        ({"cpu.max": "250000 100000\n"}, [2]),
        ({"cpu.max": "50000 100000\n"}, [1]),
        (
            {"own": "2:cpu,cpuacct:/a\n", "cpu/a/cpu.cfs_quota_us": "300000\n", "cpu/a/cpu.cfs_period_us": "100000\n"},
            [3],
        ),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_cpu_quotas(tmp_path, files, quotas):
    assert cgroups.core_quotas(*tree(tmp_path, files)) == quotas


def test_the_least_limit_counts(monkeypatch):
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for quotas, count in (([], 8), ([64], 8), ([6, 3], 3)):
        monkeypatch.setattr(cgroups, "core_quotas", quotas.copy)
        assert cores.usable_cores() == count
    monkeypatch.setattr(cgroups, "memory_rooms", lambda: [5000, 1000])
    assert hardware.measure_memory(hardware.jax.devices("cpu")[:1], None) == hardware.Memory(1000, 800)
