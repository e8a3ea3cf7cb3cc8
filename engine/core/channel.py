"""One caller's requests in a `Worker`, whose outputs a coroutine waits for."""

import asyncio
import collections
from collections.abc import Callable, Sequence
from typing import Self

from ..common.outputs import RequestOutput, RequestOutputKind
from .preparer import Prepared
from .worker import News, Ticket, Worker


class Channel:
    """Gives each output with its prompt's index. Closing it frees what is unfinished.

    Outputs wait here, so a slow reader delays no other and holds no engine memory. It is used on one event loop.
    """

    def __init__(self, worker: Worker, watch: Callable[[int, RequestOutput], None] | None = None) -> None:
        """`watch` is shown each output as it arrives, however late it is read."""
        self._worker = worker
        self._watch = watch
        self._ticket: Ticket | None = None
        self._aborted = False
        self._unfinished = 0
        self._unread = collections.deque[News]()
        self._arrival = asyncio.Event()

    def submit(self, prepared: Sequence[Prepared], kind: RequestOutputKind, request_id: str | None = None) -> None:
        post = asyncio.get_running_loop().call_soon_threadsafe
        self._ticket = Ticket(prepared, self._deliver, kind, post, request_id)
        self._unfinished = len(prepared)
        self._worker.submit(self._ticket)
        if self._aborted:
            self._worker.abort(self._ticket)

    def abort(self) -> None:
        """Its requests finish at once, even if they are still to be submitted."""
        self._aborted = True
        if self._ticket:
            self._worker.abort(self._ticket)

    def close(self) -> None:
        if self._ticket:
            self._worker.cancel(self._ticket)
        self._ticket = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, RequestOutput]:
        if not self._unfinished:
            raise StopAsyncIteration
        while not self._unread:
            self._arrival.clear()
            await self._arrival.wait()
        news = self._unread.popleft()
        if isinstance(news, Exception):
            raise news
        self._unfinished -= news[1].finished
        return news

    def _deliver(self, news: News) -> None:
        if self._ticket is None:
            return
        if not isinstance(news, Exception):
            last = self._unread[-1] if self._unread else None
            if self._ticket.kind is RequestOutputKind.CUMULATIVE and isinstance(last, tuple) and last[0] == news[0]:
                self._unread.pop()  # the new one has all that it had
            if self._watch:
                self._watch(*news)
        self._unread.append(news)
        self._arrival.set()
