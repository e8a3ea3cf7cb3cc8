"""Runs functions in child processes with deadlines, so that one which crashes or hangs takes nothing else with it."""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

_FAULTS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP)


class Task(NamedTuple):
    name: str
    call: Callable[[], Any]  # it and its result are pickled
    deadline: float  # seconds
    environment: Mapping[str, str] = {}  # beside this process's own
    log: Path | None = None  # keeps the child's output


class Ending(NamedTuple):
    # "hung": it ran past a limit that it set itself, with `at_most`.
    # "timed out": it ran past the job's deadline, which a busy machine or a slow compiler can cause too.
    # "lost": its process could not start, ran out of memory, or was ended from outside.
    how: Literal["returned", "raised", "crashed", "hung", "timed out", "lost"]
    value: Any = None
    problem: str | None = None  # reads on from "it"
    seconds: float = 0

    @property
    def settled(self) -> bool:
        """Whether it says something about the function, so that another run would end alike."""
        return self.how not in ("timed out", "lost")


def run(job: Task) -> Ending:
    ((_, ending),) = run_all([job], at_once=1)
    return ending


def run_all(jobs: Iterable[Task], at_once: int) -> Generator[tuple[Task, Ending]]:
    """Yields each job as it ends. A job is taken from `jobs` just before it starts."""
    waiting = iter(jobs)
    running: list[_Child] = []
    try:
        while True:
            while len(running) < at_once and (job := next(waiting, None)):
                try:
                    running.append(_Child(job))
                except OSError as error:
                    yield job, Ending("lost", problem=f"could not start ({error})")
            if not running:
                return
            time.sleep(0.02)
            for child in list(running):
                if ending := child.poll():
                    running.remove(child)
                    child.close()
                    yield child.job, ending
    finally:
        for child in running:
            child.close()


class _Child:
    def __init__(self, job: Task) -> None:
        self.job = job
        self._temporary = tempfile.TemporaryDirectory(prefix="headrace-")
        self._folder = Path(self._temporary.name)
        self._log = job.log or self._folder / "log"
        self._start = time.monotonic()
        (self._folder / "call").write_bytes(pickle.dumps(job.call))
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._folder), str(job.deadline)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **job.environment, "PYTHONPATH": path},
                start_new_session=True,
            )

    def poll(self) -> Ending | None:
        """None while it runs."""
        status = self._process.poll()
        seconds = time.monotonic() - self._start
        if status is None and seconds < self.job.deadline:
            return None
        if status is None:
            self._process.send_signal(signal.SIGUSR1)  # it logs where it is
            time.sleep(0.1)
            return Ending("timed out", None, f"did not end within {self.job.deadline:.3g} s", seconds)
        if status < 0:
            name = signal.strsignal(-status)
            if -status == signal.SIGALRM:
                return Ending("hung", None, "hung", seconds)
            if -status in _FAULTS:
                return Ending("crashed", None, f"crashed ({name})", seconds)
            return Ending("lost", None, f"was ended from outside ({name})", seconds)
        if (result := self._folder / "result").exists() and status == 0:
            return Ending(*pickle.loads(result.read_bytes()))._replace(seconds=seconds)
        last_line = "".join(self._log.read_text(errors="replace").strip().splitlines()[-1:])
        return Ending("lost", None, f"ended with status {status}: {last_line}", seconds)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver outlasts a kill
            self._process.wait(5)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._temporary.cleanup()


@contextlib.contextmanager
def at_most(seconds: int) -> Iterator[None]:
    """In a child: ends it as "hung" if the work takes longer. 0 is no limit."""
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "OUT_OF_MEMORY" in str(error)


def describe(error: BaseException) -> str:
    return f"failed with {type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, and never writes to it."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _main(folder: Path, deadline: float) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    faulthandler.dump_traceback_later(deadline + 10, exit=True)  # this needs neither the parent nor the interpreter
    threading.Thread(target=_end_with_parent, daemon=True).start()
    call = pickle.loads((folder / "call").read_bytes())
    result: tuple[str, Any, str | None]
    try:
        result = "returned", call(), None
    except Exception as error:
        traceback.print_exc()
        result = "lost" if out_of_memory(error) else "raised", None, describe(error)
    (folder / "result").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # a device that has failed may never let a normal exit end


if __name__ == "__main__":
    _main(Path(sys.argv[1]), float(sys.argv[2]))
