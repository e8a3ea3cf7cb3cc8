"""What threads need from the processor and the system: atomic memory, sleep, a clock, and a mode of rounding."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from .buffers import Buffer
from .code import Code
from .values import I32, I64, POINTER, VOID, Index, Value

_SPINS = 128  # between two offers to yield the core
_MASK_WORDS = 16  # of a `cpu_set_t`


@dataclass
class Atomics:
    """int64 fields that several threads read and write."""

    buffer: Buffer

    def after(self, field: Index) -> "Atomics":
        return Atomics(self.buffer.at(field).view(None))

    def address(self, field: Index) -> ir.Value:
        pointer = self.buffer.at(field).pointer.raw
        pointer.type = ir.PointerType(I64)  # llvmlite wants a pointee for atomics
        return pointer

    def __getitem__(self, field: Index) -> Value:
        builder = self.buffer.pointer.builder
        return Value(builder, builder.load_atomic(self.address(field), "acquire", 8))

    def __setitem__(self, field: Index, value: Index) -> None:
        self.buffer.pointer.builder.store_atomic(raw(value), self.address(field), "release", 8)

    def update(self, operation: str, field: Index, value: Index) -> Value:
        """Returns what the field held before."""
        builder = self.buffer.pointer.builder
        return Value(builder, builder.atomic_rmw(operation, self.address(field), raw(value), "acq_rel"))

    def replace(self, field: Index, expected: Index, value: Index) -> Value:
        """Compare and swap. Returns whether it swapped."""
        builder = self.buffer.pointer.builder
        outcome = builder.cmpxchg(self.address(field), raw(expected), raw(value), "acq_rel", "acquire")
        return Value(builder, builder.extract_value(outcome, 1))


def raw(value: Index) -> ir.Value:
    return value.raw if isinstance(value, Value) else I64(value)


class Bed:
    """Where one thread sleeps until another wakes it."""

    WORDS = 32
    _ASLEEP, _MUTEX, _CONDITION = 0, 8, 20

    def __init__(self, k: Code, fields: Atomics) -> None:
        self._k = k
        self._fields = fields
        self._mutex = fields.address(self._MUTEX)
        self._condition = fields.address(self._CONDITION)

    def make(self) -> None:
        self._k.call("pthread_mutex_init", I32, self._mutex, POINTER(None))
        self._k.call("pthread_cond_init", I32, self._condition, POINTER(None))

    def sleep(self) -> None:
        k = self._k
        k.call("pthread_mutex_lock", I32, self._mutex)
        self._fields[self._ASLEEP] = 1
        with k.repeat() as go_on_if:
            go_on_if(self._fields[self._ASLEEP] > 0)
            k.call("pthread_cond_wait", I32, self._condition, self._mutex)
        k.call("pthread_mutex_unlock", I32, self._mutex)

    def wake(self) -> None:
        """It only reads, unless the thread sleeps."""
        k = self._k
        with k.when(self._fields[self._ASLEEP] > 0):
            k.call("pthread_mutex_lock", I32, self._mutex)
            self._fields[self._ASLEEP] = 0
            k.call("pthread_mutex_unlock", I32, self._mutex)
            k.call("pthread_cond_signal", I32, self._condition)


def wait_until(k: Code, done: Callable[[], Value]) -> None:
    spins = k.variable(0)
    with k.repeat() as go_on_if:
        go_on_if(~done())
        spins.set(spins + 1)
        spin(k, spins)


def spin(k: Code, spins: Value) -> Value:
    """Pauses, and now and then offers the core to other threads. Returns whether it did that."""
    if k.isa.architecture == "x86_64":
        k.call("llvm.x86.sse2.pause", VOID)
    elif k.isa.architecture == "aarch64":
        k.call("llvm.aarch64.isb", VOID, I32(15))
    yields = (spins % _SPINS).equals(0)
    with k.when(yields):
        k.call("sched_yield", I32)
    return yields


def core(k: Code) -> Value:
    """The one that this thread is on."""
    if sys.platform != "linux":
        return k.value(-1)
    return Value(k.builder, k.builder.sext(k.call("sched_getcpu", I32).raw, I64))


def leave_core(k: Code, taken: Value) -> None:
    """Linux may wake a helper on its caller's core, and leave both there for seconds while another core is idle."""
    if sys.platform != "linux":
        return
    with k.when(core(k).equals(taken) & (taken >= 0) & (taken < 64 * _MASK_WORDS)):
        allowed = k.scratch(_MASK_WORDS, dtype=np.int64)
        others = k.scratch(_MASK_WORDS, dtype=np.int64)
        this_thread = I32(0)
        size = I64(8 * _MASK_WORDS)
        with k.when(k.call("sched_getaffinity", I32, this_thread, size, allowed.pointer).equals(0)):
            for word in k.range(_MASK_WORDS):
                others[word] = allowed[word]
            others[taken // 64] &= ~(k.value(1) << taken % 64)
            for mask in (others, allowed):
                k.call("sched_setaffinity", I32, this_thread, size, mask.pointer)


def nanoseconds(k: Code) -> Value:
    timespec = k.scratch(2, dtype=np.int64)
    k.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec.pointer)
    return timespec[0] * 10**9 + timespec[1]


def flush_denormals(k: Code) -> Callable[[], object]:
    """Every thread must round alike, and XLA's flush denormals to zero. Returns what restores the thread's own mode."""
    if k.isa.architecture == "x86_64":
        modes = k.scratch(2, dtype=np.int32)
        modes[1] = 0x9FC0  # round to nearest, mask exceptions, flush results and operands
        k.call("llvm.x86.sse.stmxcsr", VOID, modes.pointer)
        k.call("llvm.x86.sse.ldmxcsr", VOID, modes.at(1).pointer)
        return lambda: k.call("llvm.x86.sse.ldmxcsr", VOID, modes.pointer)
    if k.isa.architecture == "aarch64":
        before = k.call("llvm.aarch64.get.fpcr", I64)
        k.call("llvm.aarch64.set.fpcr", VOID, I64(1 << 24))
        return lambda: k.call("llvm.aarch64.set.fpcr", VOID, before)
    return lambda: None
