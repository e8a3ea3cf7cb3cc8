"""Cores and memory nodes, from trees of files as Linux shows them."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from headrace.engine.device import cores
from headrace.model.base import numa, sysctl
from headrace.model.kernels.native import isa, panels


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def siblings(lists):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(lists)}


def capacities(values):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": value for cpu, value in enumerate(values)}


SERVER = siblings([f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)])
INTEL_HYBRID = siblings([f"{cpu & ~1}-{cpu | 1}" for cpu in range(12)] + list(range(12, 20))) | {
    "cpu_core/cpus": "0-11"
}


@pytest.mark.parametrize(
    ("files", "cpus", "count"),
    [
        (SERVER, range(16), 8),
        (SERVER, [0, 8, 9], 2),
        (INTEL_HYBRID, range(20), 6),
        (INTEL_HYBRID, range(12, 16), 4),
        (capacities([414] * 4 + [871] * 3 + [1024]), range(8), 4),
        (capacities([1024] * 64), range(64), 64),
        ({}, range(3), 3),
    ],
)
def test_physical_performance_cores(tmp_path, files, cpus, count):
    assert cores.performance_cores(set(cpus), tree(tmp_path, files)) == count


def test_a_quota_limits_the_threads(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(cores, "performance_cores", lambda _: 8)
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(16)))
    for quotas, threads in (([], 8), ([12], 8), ([3], 3)):
        monkeypatch.setattr(cores.cgroups, "core_quotas", quotas.copy)
        assert cores.kernel_threads() == threads


@pytest.mark.parametrize(("engines", "threads", "of_xla"), [(1, 8, None), (3, 2, "5"), (20, 1, "1")])
def test_engines_on_one_machine_share_the_cores(monkeypatch, engines, threads, of_xla):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(cores, "performance_cores", lambda _: 8)
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    monkeypatch.setattr(cores, "_engines", 1)
    monkeypatch.setattr(os, "environ", {})
    cores.share_among(engines)
    assert (cores.kernel_threads(), os.environ.get("PJRT_NPROC")) == (threads, of_xla)


def test_what_macos_reports(monkeypatch):
    m1 = {"hw.perflevel0.physicalcpu": 4, "hw.physicalcpu": 8}
    m1 |= {"hw.optional.arm.FEAT_LSE": 1, "hw.optional.arm.FEAT_DotProd": 1}
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(sysctl, "number", lambda name: m1.get(name, 0))
    assert (cores.kernel_threads(), isa.arm_features()) == (4, {"lse", "dotprod"})


def test_the_nodes_that_have_memory_and_our_cpus(tmp_path):
    files = {"has_memory": "0-1,3", "node0/cpulist": "0-3,8", "node1/cpulist": "4-7", "node2/cpulist": "9"}
    root = tree(tmp_path, files | {"node3/cpulist": ""})
    assert [numa.nodes_of(cpus, root) for cpus in (set(range(10)), {8}, {5, 9})] == [[0, 1], [0], [1]]


def test_weights_are_written_under_linuxs_policy_of_interleaving(monkeypatch):
    maps = Path("/proc/thread-self/numa_maps")
    monkeypatch.setattr(numa, "_spread_over", lambda: [0] if maps.exists() else [])
    with numa.interleaved() as allowed:
        if not allowed:
            pytest.skip("this system lets no policy be set")
    seen = []
    monkeypatch.setattr(panels, "_slabs", lambda *_: seen.append(maps.read_text()) or [])
    panels.of_dense(panels.jnp.zeros((64, 64)), np.float32, np.float32)
    assert "interleave:0" in seen[0]
    assert "interleave" not in maps.read_text()
