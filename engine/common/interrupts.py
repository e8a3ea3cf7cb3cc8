"""Keeps Ctrl-C and other signals from leaving bookkeeping half done, and from being lost inside a library."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM  # whose handlers commonly raise


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a short stretch of code. A signal that comes during it is handled at its end."""
    held: dict[int, tuple[Handler, FrameType | None]] = {}

    def hold(handler: Handler, number: int, frame: FrameType | None) -> None:
        held.setdefault(number, (handler, frame))

    try:
        with _intercepted(hold):
            yield
    finally:
        for number, (handler, frame) in held.items():
            handler(number, frame)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """What a signal's handler raises comes out as it is. JAX's compiled parts drop it, or make it a `ValueError`."""
    raised: list[BaseException] = []

    def note(handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        with _intercepted(note):
            yield
    finally:
        if raised:
            raise raised[0] from None


@contextlib.contextmanager
def _intercepted(instead: Callable[[Handler, int, FrameType | None], None]) -> Iterator[None]:
    """Only the main thread hears signals, and only those with a handler in Python."""
    heard = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Handler] = {
        number: handler for number in heard if callable(handler := signal.getsignal(number))
    }
    active = True

    def intercept(number: int, frame: FrameType | None) -> None:
        handler = handlers[number]
        if active:
            instead(handler, number, frame)
        else:  # a signal cut short the putting back
            handler(number, frame)

    try:
        for number in handlers:
            signal.signal(number, intercept)
        yield
    finally:
        active = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
