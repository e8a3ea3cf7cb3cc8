"""What the engine says on stderr: log lines, and progress as a bar on a terminal or as plain lines elsewhere."""

import logging
import sys
import threading
import time
from typing import Any, Self

from tqdm import tqdm

log = logging.getLogger("headrace")

_FIRST_LINE_SECONDS = 2
_LINE_SECONDS = 10


class _Handler(logging.Handler):
    """Writes around any bar, and stands back once the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            tqdm.write(f"headrace: {level}{record.getMessage()}", file=sys.stderr)


def show_logs() -> None:
    if not log.handlers:
        log.addHandler(_Handler())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


class Progress:
    """Silent for work that ends within a second or two, and when the log's level is above INFO."""

    def __init__(
        self,
        title: str,
        total: int | None,
        unit: str,
        *,
        keep: bool = True,
        show: bool = True,
        done: int = 0,
        own_estimate: bool = True,
    ) -> None:
        """Its `own_estimate` of the time left takes all units to be alike. Without it, `update` brings one."""
        show = show and log.isEnabledFor(logging.INFO)
        self._title = title
        self._total = total
        self._unit = unit
        self._start = time.monotonic()
        self._initial = done
        self._done = done
        self._note = ""
        self._own_estimate = own_estimate
        self._seconds_left: float | None = None
        self._bar: tqdm[Any] | None = None
        if show and sys.stderr.isatty():
            layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}{postfix}]" if total else None
            self._bar = tqdm(
                desc=title, total=total, unit=f"{unit}s", initial=done, leave=keep, delay=0.5, miniters=0, smoothing=0,
                unit_scale=(total or 0) > 1e7, bar_format=layout, dynamic_ncols=True,
            )  # fmt: skip
        # A thread does the drawing, so that it goes on while the caller waits for the device or the compiler.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True) if show else None

    def update(self, count: int, note: str = "", seconds_left: float | None = None) -> None:
        self._done = self._done + count
        self._seconds_left = seconds_left
        self._note = note

    def __enter__(self) -> Self:
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _draw(self) -> None:
        if (bar := self._bar) is None:
            wait = _FIRST_LINE_SECONDS
            while not self._closed.wait(wait):
                log.info("%s", self._line())
                wait = _LINE_SECONDS
            return
        with bar:
            closed = False
            while not closed:
                closed = self._closed.wait(0.2)
                bar.set_postfix_str(self._remarks(), refresh=False)
                bar.update(self._done - bar.n)

    def _line(self) -> str:
        count = f"{self._done:,}{f' of {self._total:,}' if self._total else ''} {self._unit}s"
        return f"{self._title}: {', '.join(filter(None, [count, self._remarks()]))}"

    def _remarks(self) -> str:
        left = self._seconds_left
        if self._own_estimate and self._total and self._done > self._initial:
            left = (time.monotonic() - self._start) * (self._total - self._done) / (self._done - self._initial)
        if left is None or self._done == self._total:
            return self._note
        return ", ".join(filter(None, [self._note, f"{tqdm.format_interval(left)} left"]))


def human(size: float) -> str:
    """A number of bytes."""
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= s), ("bytes", 1))
    return f"{max(size, 0) / scale:.3g} {unit}" if size < 1e12 else f"{size / scale:,.0f} {unit}"
