"""Makes Ctrl-C end a command whenever it comes.

Python raises `KeyboardInterrupt` wherever it happens to be. An import may swallow that or turn it into another error,
and a finaliser only prints it. So one that comes at such a moment is sent again shortly.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

INTERRUPTED = 130
MESSAGE = "\nheadrace: interrupted"


@contextlib.contextmanager
def never_lost(*, at_once: bool = False) -> Iterator[None]:
    """`at_once` exits with no cleaning up. A background job, which ignores the signal, goes on ignoring it."""
    handler = signal.getsignal(signal.SIGINT)
    usual_hook = sys.unraisablehook
    outside = _imports_under_way(None)

    def interrupt(_: int, frame: FrameType | None) -> None:
        if at_once:
            print(MESSAGE, file=sys.stderr, flush=True)
            os._exit(INTERRUPTED)
        if _imports_under_way(frame) <= outside:
            raise KeyboardInterrupt
        _send_again()

    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    sys.unraisablehook = lambda lost: _send_again() if lost.exc_type is KeyboardInterrupt else usual_hook(lost)
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        sys.unraisablehook = usual_hook


def _imports_under_way(frame: FrameType | None) -> int:
    return sum(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))


def _send_again() -> None:
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    timer.daemon = True
    timer.start()
