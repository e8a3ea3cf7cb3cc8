"""Cuts a context at fixed positions, so that threads can share one sequence's attention.

Every query attends to each segment on its own, and merges the results in order. So it gets the same bits whether one
thread does that or many. Segments grow with their position, and so a context of any length has few.
"""

from typing import NamedTuple

from llvmlite import ir

from .buffers import Buffer
from .code import Kernel
from .runs import Run
from .softmax import oldest_seen
from .values import I64, Index, Value, maximum, where

SPARE_ROWS = 512  # for the results of segments that run side by side: a row for each of their tokens

_FIRST_BITS = 7  # the first segments have 128 tokens
_STEP_BITS = 3  # each doubling of the context adds 8 segments, from the 16th on


def segment_of(k: Kernel, position: Value) -> Value:
    units = position >> _FIRST_BITS
    length = 64 - k.call("llvm.ctlz.i64", I64, units, ir.IntType(1)(0))
    doublings = maximum(length - (_STEP_BITS + 1), 0)
    return (doublings << _STEP_BITS) + (units >> doublings)


def start_of(segment: Value) -> Value:
    doublings = maximum((segment >> _STEP_BITS) - 1, 0)
    return (segment - (doublings << _STEP_BITS)) << (doublings + _FIRST_BITS)


class Stint(NamedTuple):
    """Some segments of a run, which one thread attends to."""

    run: Value
    first: Value
    end: Value
    row: Value  # where its results go: the run's own rows, or spare ones after those of the batch

    @staticmethod
    def read(stints: Buffer, index: Index) -> "Stint":
        return Stint(*(stints[index, field] for field in range(len(Stint._fields))))

    def write(self, stints: Buffer, index: Index) -> None:
        for field, value in enumerate(self):
            stints[index, field] = value


STINTS, SPLITS = range(2)  # the counts that `plan` gives


def plan(
    k: Kernel,
    runs: Buffer,
    run_count: Value,
    positions: Buffer,
    window: int | None,
    spare_rows: Value,
    stints: Buffer,
    splits: Buffer,
    counts: Buffer,
) -> None:
    """A run becomes a stint for each segment, for as long as spare rows last, and else one stint.

    `splits` lists the runs of the first kind, each with all of its segments and its first spare row.
    """
    stint_count = k.variable(0)
    split_count = k.variable(0)
    used = k.variable(0)
    for index in k.range(run_count):
        run = Run.read(runs, index)
        with k.when(run.length > 0):
            position = positions[run.start]
            first = segment_of(k, oldest_seen(k, position, window))
            end = segment_of(k, position + run.length - 1) + 1
            rows = (end - first) * run.length
            split = (end - first > 1) & (used + rows <= spare_rows)
            with k.when(~split):
                Stint(index, first, end, run.start).write(stints, stint_count)
            with k.when(split):
                start = positions.shape[0] + used
                Stint(index, first, end, start).write(splits, split_count)
                for i in k.range(end - first):
                    Stint(index, first + i, first + i + 1, start + i * run.length).write(stints, stint_count + i)
                split_count.set(split_count + 1)
                used.set(used + rows)
            stint_count.set(stint_count + where(split, end - first, 1))
    counts[STINTS] = stint_count
    counts[SPLITS] = split_count
