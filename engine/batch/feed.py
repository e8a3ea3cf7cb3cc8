"""Hands a job its next line, without letting a slow pipe hold up the requests that are running."""

import contextlib
import queue
import threading
from collections.abc import Iterator

from .lines import Line


class Feed:
    """A failure to read ends the feed, and is kept for `raise_failure`."""

    def __init__(self, lines: Iterator[Line], *, in_background: bool) -> None:
        self.ended = False
        self._failure: Exception | None = None
        self._lines = self._guarded(lines)
        self._queue: queue.Queue[Line | None] | None = queue.Queue(256) if in_background else None
        if self._queue:
            threading.Thread(target=self._fill, args=[self._queue], daemon=True).start()

    def take(self, *, wait: bool) -> Line | None:
        """None at the end, or if no line is ready and `wait` is false."""
        if self.ended:
            return None
        try:
            line = self._queue.get(block=wait) if self._queue else next(self._lines)
        except queue.Empty:
            return None
        self.ended = line is None
        return line

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self.ended = True
        if self._queue:
            with contextlib.suppress(queue.Empty):
                self._queue.get_nowait()  # frees a thread that waits for room

    def _guarded(self, lines: Iterator[Line]) -> Iterator[Line | None]:
        try:
            yield from lines
        except Exception as error:
            self._failure = error
        yield None

    def _fill(self, ready: "queue.Queue[Line | None]") -> None:
        for line in self._lines:
            if self.ended:
                return
            ready.put(line)
