"""Keeps connections from taking all of the process's files, and closes those that make no progress."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

from .options import HEADER_SECONDS, MAX_OPEN_FILES, SPARE_FILES, STALL_SECONDS
from .refusals import Refusal

_PAUSE_SECONDS = 0.02


def raise_file_limit() -> None:
    """The usual soft limit is 1,024, which is less than the server's queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Door:
    """Connections beyond the most wait in the system's queue. Those just short of it get a 429, which frees them."""

    def __init__(self, connections: Collection[object]) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = MAX_OPEN_FILES if limit == resource.RLIM_INFINITY else limit
        self._connections = connections
        self._most = max(limit - psutil.Process().num_fds() - SPARE_FILES, 8)
        self._most_served = self._most - self._most // 8

    async def admit(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Runs until it is cancelled. asyncio's own server accepts until no file is left."""
        loop = asyncio.get_running_loop()
        while True:
            while len(self._connections) >= self._most:
                await asyncio.sleep(_PAUSE_SECONDS)
            try:
                connection, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(protocol, connection)
            except OSError:  # the client has gone, or something else has the files
                await asyncio.sleep(_PAUSE_SECONDS)

    def guarded(self, app: ASGIApp) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            if len(self._connections) <= self._most_served or scope["path"] == "/health":
                await app(scope, receive, send)
            else:
                message = f"the server has over its limit of {self._most_served} connections; try again shortly"
                refusal = Refusal(429, "too_many_connections", message, {"Retry-After": "1", "Connection": "close"})
                await refusal.response()(scope, receive, send)

        return guard


class _State(NamedTuple):
    cycle: Any  # uvicorn's latest request on the connection. None before the first whole header
    answering: bool
    unsent: int  # bytes that the client has yet to take


class Sweeper:
    """uvicorn times only the silence after a whole response."""

    def __init__(self) -> None:
        self._seen: dict[Any, tuple[_State, float]] = {}  # by connection: its state, and since when

    def sweep(self, connections: Iterable[Any]) -> None:
        now = time.monotonic()
        seen = {}
        for connection in list(connections):
            cycle = connection.cycle
            answering = cycle is not None and not cycle.response_complete
            state = _State(cycle, answering, connection.transport.get_write_buffer_size())
            earlier, since = self._seen.get(connection, (None, now))
            if state != earlier:
                since = now
            seen[connection] = state, since
            waits_for_us = answering and not state.unsent  # or for its body, which has a limit of its own
            if not waits_for_us and now - since > (HEADER_SECONDS if cycle is None else STALL_SECONDS):
                connection.transport.abort()
        self._seen = seen
