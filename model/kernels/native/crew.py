"""The threads that share a kernel's parallel loops. One crew serves every engine and device of the process.

A caller posts its loop on a board, and starts on it alone. Each helper has a seat of its own there, with a stretch of
the loop's turns, so that a thread streams memory in order. Whoever finishes its stretch takes turns from the next few,
and the caller from all. So a helper that is late, asleep or busy elsewhere delays nobody.

No word is written by all threads, so a loop's cost is linear in their number.

A loop often lasts less than it takes to wake a thread. So an idle helper watches the boards for `_LINGER_NS`, giving
its core to any thread that wants it, and only then sleeps. Each thread that comes to a loop wakes two more.
"""

import numpy as np
from llvmlite import ir

from . import threads
from .code import Code
from .isa import InstructionSet
from .threads import Atomics, Bed
from .values import I32, I64, POINTER, VOID, Index, Value, maximum, minimum

RUN = "headrace_run"  # void run(body, frame, threads): runs all loops of a `Kernel`'s body
HIRE = "headrace_hire"  # void hire(helpers): starts threads until there are so many. They end with the process
SHARED = "headrace_crew"  # the symbol of `SHARED_WORDS` int64 zeros, on a boundary of 128 bytes

MOST_THREADS = 256  # that share one loop
NEIGHBOURS = 3  # a helper leaves a loop once so many stretches in a row had no turn for it

_MOST_HELPERS = 1024
_LINGER_NS = 500_000
_BOARDS = 64  # a caller that finds none free works alone

# Fields that different threads write are `_LINE` words apart, as processors fetch cache lines in pairs.
_LINE = 16
# The crew's own fields. Then come the helpers' beds, and the boards.
_HELPERS = 0
_IN_USE = 1  # no board after so many has ever been taken
LOG = 2  # the address of a log, or 0: see `_record`
_LOGGING = _LINE
_BEDS = 2 * _LINE
_FIRST_BOARD = _BEDS + _MOST_HELPERS * Bed.WORDS
# A board's fields, and then its seats.
_TAKEN = 0
_POSTED, _BODY, _FRAME, _PHASE, _THREADS, _FIRST_HELPER, _CORE = range(_LINE, _LINE + 7)  # the first counts its loops
_SEATS = 2 * _LINE
_BOARD_WORDS = _SEATS + MOST_THREADS * _LINE
# A seat's.
_TICKET = 0  # the end of its stretch in the high half, and the next turn in the low half
_UNFINISHED = 1  # turns of its stretch
_HALF = 32

SHARED_WORDS = _FIRST_BOARD + _BOARDS * _BOARD_WORDS


def build(isa: InstructionSet) -> ir.Module:
    module = ir.Module()
    shared = ir.GlobalVariable(module, I64, SHARED)
    shared.type = POINTER
    helper = _Crew(Code(module, "headrace_help", I64, [I64], isa), shared)
    helper.help()
    _Crew(Code(module, HIRE, VOID, [I64], isa), shared).hire(helper.k.function)
    _Crew(Code(module, RUN, VOID, [I64, POINTER, I64], isa), shared).run()
    return module


class _Crew:
    """The shared memory, as one function sees it."""

    def __init__(self, k: Code, shared: ir.GlobalVariable) -> None:
        self.k = k
        self.fields = Atomics(k.buffer(Value(k.builder, shared), np.int64, None))

    def _board(self, index: Index) -> Atomics:
        return self.fields.after(_FIRST_BOARD + index * _BOARD_WORDS)

    def _bed(self, helper: Value) -> Bed:
        return Bed(self.k, self.fields.after(_BEDS + helper * Bed.WORDS))

    def hire(self, life: ir.Function) -> None:
        """If the system refuses a thread, the others do its share."""
        k = self.k
        (wanted,) = k.arguments
        handle = k.scratch(1, dtype=np.int64)
        with k.repeat() as go_on_if:
            helper = self.fields[_HELPERS]
            go_on_if(helper < minimum(wanted, _MOST_HELPERS))
            self._bed(helper).make()
            go_on_if(k.call("pthread_create", I32, handle.pointer, POINTER(None), life, helper).equals(0))
            self.fields[_HELPERS] = helper + 1
        k.leave()

    def run(self) -> None:
        k = self.k
        body, frame_pointer, most = k.arguments
        frame = Value(k.builder, k.builder.ptrtoint(frame_pointer.raw, I64))
        restore_float_mode = threads.flush_denormals(k)
        most = minimum(minimum(most, self.fields[_HELPERS] + 1), MOST_THREADS)

        own = k.variable(-1)  # this caller's board
        for index in k.range(_BOARDS):
            with k.when((own < 0) & (most > 1)), k.when(self._board(index).replace(_TAKEN, 0, 1)):
                own.set(index)
                with k.when(self.fields[_IN_USE] <= index):
                    self.fields.update("max", _IN_USE, index + 1)
        board = self._board(own)

        phase = k.variable(0)
        with k.repeat() as go_on_if:
            count = _call_body(k, body, frame, phase, 0, 0)
            go_on_if(count >= 0)
            log = self.fields[LOG]
            alone = (own < 0) | (count < 2)
            with k.when(~log.equals(0)):
                self._record(log, body, frame, phase, count)
            with k.when(log.equals(0) & alone):
                _call_body(k, body, frame, phase, 0, count)
            with k.when(log.equals(0) & ~alone):
                sharing = minimum(most, count)
                job = {_BODY: body, _FRAME: frame, _PHASE: phase, _THREADS: sharing, _CORE: threads.core(k)}
                for field, value in (job | {_FIRST_HELPER: own * (most - 1)}).items():
                    board[field] = value
                self._share(board, count, sharing)
            phase.set(phase + 1)

        with k.when(own >= 0):
            board[_TAKEN] = 0
        restore_float_mode()
        k.leave()

    def _share(self, board: Atomics, count: Value, sharing: Value) -> None:
        """Deals out the turns of a posted loop, works on it, and waits for those that helpers have begun."""
        k = self.k
        for index in k.range(sharing):
            start = count * index // sharing
            end = count * (index + 1) // sharing
            seat = _seat(board, index)
            seat[_UNFINISHED] = end - start
            seat[_TICKET] = end << _HALF | start
        board[_POSTED] = board[_POSTED] + 1
        self._work(board, k.value(0), sharing, patience=MOST_THREADS)
        for index in k.range(sharing):
            threads.wait_until(k, lambda: _seat(board, index)[_UNFINISHED].equals(0))  # noqa: B023

    def _work(self, board: Atomics, own: Value, sharing: Value, patience: int) -> None:
        """Runs the turns of a seat's own stretch, and then what is left of those that follow.

        A late helper may get a turn of a later loop. So it reads the board once it has one, when no loop can end.
        """
        k = self.k
        # A helper that falls asleep just now is woken for the next loop.
        for follower in k.range(2 * own + 1, minimum(2 * own + 3, sharing)):
            self._bed((board[_FIRST_HELPER] + follower - 1) % self.fields[_HELPERS]).wake()
        visited = k.variable(0)
        fruitless = k.variable(0)
        with k.repeat() as go_on_if:
            go_on_if((visited < sharing) & (fruitless < patience))
            seat = _seat(board, (own + visited) % sharing)
            done = k.variable(0)
            with k.repeat() as while_turns_last:
                while_turns_last(_is_open(seat[_TICKET]))
                ticket = seat.update("add", _TICKET, 1)
                while_turns_last(_is_open(ticket))
                turn = ticket % (1 << _HALF)
                _call_body(k, board[_BODY], board[_FRAME], board[_PHASE], turn, turn + 1)
                done.set(done + 1)
            fruitless.set(fruitless + 1)
            with k.when(done > 0):
                seat.update("sub", _UNFINISHED, done)
                fruitless.set(0)
            visited.set(visited + 1)

    def help(self) -> None:
        """A helper's whole life."""
        k = self.k
        (helper,) = k.arguments
        threads.flush_denormals(k)
        seen = k.scratch(_BOARDS, dtype=np.int64)  # each board's `_POSTED`
        for index in k.range(_BOARDS):
            seen[index] = 0
        spins = k.variable(0)
        idle_since = k.variable(0)  # 0 if it has just worked
        with k.repeat():
            for index in k.range(self.fields[_IN_USE]):
                board = self._board(index)
                posted = board[_POSTED]
                with k.when(posted > seen[index]):
                    seen[index] = posted
                    helpers = maximum(self.fields[_HELPERS], 1)
                    seat = (helper + helpers - board[_FIRST_HELPER] % helpers) % helpers + 1
                    sharing = board[_THREADS]
                    with k.when(seat < sharing):
                        threads.leave_core(k, board[_CORE])
                        self._work(board, seat, sharing, patience=NEIGHBOURS)
                        spins.set(0)
                        idle_since.set(0)
            spins.set(spins + 1)
            with k.when(threads.spin(k, spins)):
                now = threads.nanoseconds(k)
                with k.when(idle_since.equals(0)):
                    idle_since.set(now)
                with k.when(now - idle_since > _LINGER_NS):
                    self._bed(helper).sleep()
                    idle_since.set(0)
        k.builder.unreachable()

    def _record(self, address: Value, body: Value, frame: Value, phase: Value, count: Value) -> None:
        """Runs a loop on this thread alone, while no other runs, and appends it to a log of int64.

        The log begins with its size and the words in use. A loop is its body, phase, turns and starting time, and then
        each turn's ending time and bytes. What doesn't fit is counted, and not written.
        """
        k = self.k
        log = k.buffer(address.new(k.builder.inttoptr(address.raw, POINTER)), np.int64, None)

        def append(*words: Value) -> None:
            for word in words:
                with k.when(log[1] < log[0]):
                    log[log[1]] = word
                log[1] += 1

        threads.wait_until(k, lambda: self.fields.replace(_LOGGING, 0, 1))
        append(body, phase, count, threads.nanoseconds(k))
        for turn in k.range(count):
            moved = _call_body(k, body, frame, phase, turn, turn + 1)
            append(threads.nanoseconds(k), moved)
        self.fields[_LOGGING] = 0


def _seat(board: Atomics, index: Value) -> Atomics:
    return board.after(_SEATS + index * _LINE)


def _is_open(ticket: Value) -> Value:
    return ticket % (1 << _HALF) < ticket >> _HALF


def _call_body(k: Code, body: Value, frame: Value, *arguments: Index) -> Value:
    function = k.builder.inttoptr(body.raw, ir.PointerType(ir.FunctionType(I64, [I64] * 4)))
    return Value(k.builder, k.builder.call(function, [frame.raw, *map(threads.raw, arguments)]))
