"""Works out how long recorded loops would take on more threads. Each thread is as fast as the one that was recorded."""

import collections
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from ...model.kernels.native.recording import RecordedLoop

BETWEEN = "outside the kernels"


class Machine(NamedTuple):
    threads: int
    bandwidth: float  # bytes a second, for all threads together
    sharing: float  # the seconds that it takes to hand a loop out and to collect it


def loop_seconds(loop: RecordedLoop, machine: Machine) -> float:
    """Each turn goes to the first thread that is free."""
    busy_until = [0.0] * min(machine.threads, max(len(loop.turns), 1))
    for seconds in loop.turns.tolist():
        heapq.heapreplace(busy_until, busy_until[0] + seconds)
    sharing = machine.sharing if len(busy_until) > 1 else 0
    return max(*busy_until, loop.moved / machine.bandwidth) + sharing


def replay(loops: Sequence[RecordedLoop], machine: Machine) -> dict[str, float]:
    """Seconds by loop. The time between two loops stays as it was."""
    seconds: dict[str, float] = collections.defaultdict(float)
    ended = loops[0].start
    for loop in loops:
        seconds[BETWEEN] += loop.start - ended
        seconds[name_of(loop)] += loop_seconds(loop, machine)
        ended = loop.start + float(loop.turns.sum())
    return seconds


def name_of(loop: RecordedLoop) -> str:
    return f"{loop.kernel}, loop {loop.phase + 1}"
