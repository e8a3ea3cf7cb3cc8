"""The one way to submit requests to an engine, and to wait for their outputs."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, Self, TypeVar

from ..common.interrupts import uninterrupted
from ..common.outputs import RequestOutput, RequestOutputKind
from .loop import Loop
from .preparer import Prepared
from .request import Request

Key = TypeVar("Key", bound=Hashable)


class Inbox(Generic[Key]):
    """One caller's requests, each under a key of the caller's choice. A key stays until its last output is taken.

    Inboxes share the engine's batches, and a step that one of them takes brings outputs to all.
    Leaving a `with` block cancels what is unfinished.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._requests: dict[Key, Request] = {}
        self._wanted: dict[Request, tuple[Key, RequestOutputKind]] = {}
        self._changed: dict[Request, None] = {}  # an ordered set, which the requests add themselves to

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, key: Key) -> bool:
        return key in self._requests

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self._requests))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel(self)

    def submit(
        self, key: Key, request_id: str, prepared: Prepared, kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY
    ) -> None:
        with self._loop.lock, uninterrupted():
            request = self._loop.add(request_id, prepared, self._changed)
            self._requests[key] = request
            self._wanted[request] = key, kind

    def wait(self, *, always_step: bool = False) -> list[tuple[Key, RequestOutput]]:
        """Takes a step, unless another caller's has brought news. Returns the new outputs, which may be none."""
        with self._loop.lock:
            if always_step or not self._changed:
                self._loop.step()
            with uninterrupted():
                return self._take_outputs()

    def abort(self, keys: Iterable[Key]) -> None:
        """Ends these requests now. The next `wait` returns them as finished. An unknown key is ignored."""
        with self._loop.lock:
            self._loop.abort([self._requests[key] for key in keys if key in self._requests])

    def cancel(self, keys: Iterable[Key]) -> None:
        """Like `abort`, for requests whose outputs nobody wants."""
        with self._loop.lock, uninterrupted():
            requests = [self._requests[key] for key in keys if key in self._requests]
            try:
                self._loop.abort(requests)
            finally:
                for request in requests:
                    self._forget(request)

    def _take_outputs(self) -> list[tuple[Key, RequestOutput]]:
        outputs = []
        for request in list(self._changed):
            key, kind = self._wanted[request]
            if request.finished or kind is not RequestOutputKind.FINAL_ONLY:
                outputs.append((key, request.output(delta=kind is RequestOutputKind.DELTA)))
            if request.finished:
                self._forget(request)
        self._changed.clear()
        return outputs

    def _forget(self, request: Request) -> None:
        key, _ = self._wanted.pop(request)
        del self._requests[key]
        self._changed.pop(request, None)
