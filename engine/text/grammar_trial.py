"""Compiles each grammar in another process first, as llguidance bounds neither its stack, its memory nor its time.

A long chain of `$ref`s overflows its stack, and an `allOf` of a hundred patterns takes gigabytes. That process runs
this file as a script, so it imports nothing of headrace.
"""

import atexit
import contextlib
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading

MAX_SECONDS = 10  # of processor time
MAX_BYTES = 1 << 30
_STACK_BYTES = 4 << 20  # half of what a thread usually has


def compiles_within_limits(source: str) -> bool:
    """An invalid grammar does too. Raises `OSError` if the other process can't start."""
    return _trial(os.getpid()).run(source)


class _Trial:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._close)

    def run(self, source: str) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._close()
                self._process = _start()
            return _ask(self._process, source)

    def _close(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()


@functools.cache
def _trial(pid: int) -> _Trial:
    """A forked child gets its own."""
    return _Trial()


def _start() -> subprocess.Popen[bytes]:
    """It has its own session, so that Ctrl-C doesn't reach it, and ends when its input does."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,
    )
    if not _ask(process, 'start: "a"'):
        raise OSError(f"{sys.executable} {__file__} exited with {process.returncode}")
    return process


def _ask(process: subprocess.Popen[bytes], source: str) -> bool:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps([source, MAX_SECONDS]).encode() + b"\n")
        process.stdin.flush()
    if process.stdout.readline():
        return True
    process.wait()
    return False


# In the other process


def _serve() -> None:
    import llguidance

    tokenizer = llguidance.LLTokenizer("byte")
    for line in sys.stdin.buffer:
        source, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        with contextlib.suppress(UnicodeError):
            llguidance.LLMatcher(tokenizer, source, log_level=0).compute_bitmask()
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # it is lower already, or the system has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
