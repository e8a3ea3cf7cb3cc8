"""Functions in child processes. Each child imports JAX, so they run together."""

import functools
import operator
import os
import signal
import subprocess
import sys
import time

import psutil
from headrace.model.base import child
from headrace.model.base.child import Task


def test_each_way_of_ending(tmp_path):
    jobs = [
        Task("value", functools.partial(os.getenv, "WORD"), 120, {"WORD": "yes"}),
        Task("exception", functools.partial(operator.truediv, 1, 0), 120),
        Task("abort", os.abort, 120, log=tmp_path / "log"),
        Task("slow", functools.partial(time.sleep, 1000), 1),
        Task("no memory", functools.partial(bytearray, 1 << 50), 120),
        Task("killed", functools.partial(signal.raise_signal, signal.SIGKILL), 120),
        Task("no log", os.getpid, 120, log=tmp_path / "missing" / "log"),
    ]
    endings = {job.name: ending for job, ending in child.run_all(jobs, at_once=3)}
    assert {name: ending.how for name, ending in endings.items()} == {
        "value": "returned",
        "exception": "raised",
        "abort": "crashed",
        "slow": "timed out",
        "no memory": "lost",
        "killed": "lost",
        "no log": "lost",
    }
    assert endings["value"].value == "yes"
    assert endings["exception"].problem == "failed with ZeroDivisionError: division by zero"
    assert "Fatal Python error: Aborted" in (tmp_path / "log").read_text()


def test_a_child_does_not_outlive_a_parent_that_is_killed(tmp_path):
    started = tmp_path / "started"
    script = """
import functools, subprocess, sys
from headrace.model.base import child
child.run(child.Task("", functools.partial(subprocess.run, ["sh", "-c", 'touch "$0"; sleep 500', sys.argv[1]]), 500))
"""
    with subprocess.Popen([sys.executable, "-c", script, started]) as parent:
        while not started.exists() and parent.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    _, alive = psutil.wait_procs(family, timeout=5)
    assert len(family) >= 2
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
