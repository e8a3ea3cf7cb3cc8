"""Steps an engine on a thread of its own, for callers that add requests at any moment and must never wait on a step."""

import collections
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from ..common.outputs import RequestOutput, RequestOutputKind
from ..device.forks import refuse_in_forked_child
from .engine import Engine
from .inbox import Inbox
from .preparer import Prepared

log = logging.getLogger("headrace")

News = tuple[int, RequestOutput] | Exception  # a prompt's index and its output, or why there will be no more


Post = Callable[[Callable[[], None]], object]


def _at_once(deliveries: Callable[[], None]) -> None:
    deliveries()


@dataclass(eq=False)
class Ticket:
    """Some prompts, and where their outputs go."""

    prepared: Sequence[Prepared]
    deliver: Callable[[News], None]  # must not block
    kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY
    post: Post = _at_once  # runs a step's deliveries on the caller's thread of choice
    request_id: str | None = None  # of its outputs. Unset: each prompt's index


class Worker:
    def __init__(self, engine: Engine, *, recovers: bool = False) -> None:
        """After a step has failed, one that `recovers` takes new tickets."""
        self.recovers = recovers
        self._commands = queue.SimpleQueue[Callable[[], None] | None]()
        self._inbox: Inbox[tuple[Ticket, int]] = engine.inbox()  # by ticket and prompt's index
        self.failure: Exception | None = None  # once set, every ticket gets it
        self._thread = threading.Thread(target=self._run, name="headrace-engine", daemon=True)
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        refuse_in_forked_child()
        self._commands.put(functools.partial(self._add, ticket))

    def cancel(self, ticket: Ticket) -> None:
        """Frees its memory after the step that is running. A ticket that has ended is left alone."""
        self._commands.put(functools.partial(self._drop, ticket))

    def abort(self, ticket: Ticket) -> None:
        """Like `cancel`, and it hears that its requests have finished."""
        self._commands.put(lambda: self._inbox.abort(_keys(ticket)))

    def between_steps(self, work: Callable[[], object]) -> Future[object]:
        """A caller that asked for the engine's lock itself might wait for as long as there are steps to take."""
        refuse_in_forked_child()
        future = Future[object]()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        self._commands.put(run)
        return future

    def fail(self, error: Exception) -> None:
        self._commands.put(functools.partial(self._fail, error))

    def close(self) -> None:
        """Aborts the tickets that are left, which hear no more."""
        self.stop()
        self._thread.join()

    def stop(self) -> None:
        """`close`, with no waiting."""
        self._commands.put(None)

    def _run(self) -> None:
        while True:
            try:
                if self._inbox and self._commands.empty():
                    self._step()
                    continue
                for _ in range(max(self._commands.qsize(), 1)):  # no more, so that a flood can't hold up the steps
                    if (command := self._commands.get()) is None:
                        self._abort_all()
                        return
                    command()
                if self._inbox:
                    self._step()
            except Exception as error:
                log.error("The engine failed: %s", error, exc_info=not isinstance(error, ValueError))
                self._fail(error, for_good=not self.recovers)

    def _add(self, ticket: Ticket) -> None:
        if self.failure:
            self._send([(ticket, self.failure)])
            return
        try:
            for index, prepared in enumerate(ticket.prepared):
                self._inbox.submit((ticket, index), ticket.request_id or str(index), prepared, ticket.kind)
        except Exception as error:
            self._drop(ticket)
            self._send([(ticket, error)])

    def _drop(self, ticket: Ticket) -> None:
        self._inbox.cancel(_keys(ticket))

    def _step(self) -> None:
        self._send([(ticket, (index, output)) for (ticket, index), output in self._inbox.wait()])

    def _fail(self, error: Exception, for_good: bool = True) -> None:
        if for_good:
            self.failure = self.failure or error
        tickets = dict.fromkeys(ticket for ticket, _ in self._inbox)
        self._abort_all()
        self._send([(ticket, error) for ticket in tickets])

    def _abort_all(self) -> None:
        with contextlib.suppress(Exception):  # whatever state the engine is in, callers must hear and the thread end
            self._inbox.cancel(self._inbox)

    def _send(self, news: Sequence[tuple[Ticket, News]]) -> None:
        by_post = collections.defaultdict[Post, list[tuple[Ticket, News]]](list)
        for ticket, item in news:
            by_post[ticket.post].append((ticket, item))
        for post, own in by_post.items():
            try:
                post(functools.partial(_deliver, own))
            except RuntimeError:  # their event loop has closed
                for ticket, _ in own:
                    self._drop(ticket)


def _deliver(news: Sequence[tuple[Ticket, News]]) -> None:
    for ticket, item in news:
        ticket.deliver(item)


def _keys(ticket: Ticket) -> list[tuple[Ticket, int]]:
    return [(ticket, index) for index in range(len(ticket.prepared))]
