"""The server's life: take the port, compile, serve, and drain."""

import asyncio
import ipaddress
import logging
import socket
from typing import Any

import uvicorn

from ...model.base.errors import OptionError
from ..llm import LLM
from .app import make_app
from .connections import Door, Sweeper
from .guards import guarded
from .options import STALL_SECONDS, ServeOptions
from .refusals import Refusal
from .service import Service

log = logging.getLogger("headrace")


def bind(options: ServeOptions) -> socket.socket:
    """Comes before the model loads, so that a port in use is refused at once. Nothing connects until `Server.run`."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (options.api_key or options.allow_unauthenticated or ipaddress.ip_address(address[0]).is_loopback):
            raise OptionError(
                f"anyone who can reach {options.host} could use this server; set api_key, or else allow_unauthenticated"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        reason = getattr(error, "strerror", error)
        raise OptionError(f"can't listen on {options.host}:{options.port}: {reason}; change host or port") from None
    return listener


class Server(uvicorn.Server):
    """`run([listener])` returns after a signal, or after the engine has failed, which sets `failed`."""

    def __init__(self, llm: LLM, options: ServeOptions) -> None:
        self._llm = llm
        self._options = options
        self.failed = False
        self._sweeper = Sweeper()
        config = uvicorn.Config(
            self._app,
            factory=True,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=STALL_SECONDS,
            timeout_graceful_shutdown=int(options.drain_seconds) + 5,  # then those that don't read are cut off
        )
        super().__init__(config)
        self._door = Door(self.server_state.connections)

    def _app(self) -> Any:
        self._service = Service(self._llm, self._options)
        return self._door.guarded(guarded(make_app(self._service), self._options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        (listener,) = sockets or []
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        await super().startup([])
        protocol: Any = self.config.http_protocol_class
        arguments = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        self._admitting = asyncio.create_task(self._door.admit(listener, lambda: protocol(**arguments)))
        host, port, *_ = listener.getsockname()
        log.info("Serving %s at http://%s:%d/v1", self._service.name, f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # a tick is a tenth of a second
            self._sweeper.sweep(self.server_state.connections)
        return await super().on_tick(counter) or self._service.worker.failure is not None

    def handle_exit(self, sig: int, frame: Any) -> None:
        """uvicorn's own would raise the signal again after the drain, and so hide that all went well."""
        self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._admitting.cancel()
        await asyncio.wait([self._admitting])
        worker = self._service.worker
        seconds = self._options.drain_seconds
        log.info("Finishing the open requests, for up to %g s. A second signal stops at once", seconds)
        late = Refusal(503, "shutting_down", "the server stopped before this request was finished")
        timer = asyncio.get_running_loop().call_later(seconds, worker.fail, late)
        draining = asyncio.ensure_future(super().shutdown(sockets))
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            for connection in list(self.server_state.connections) if self.force_exit else ():
                connection.transport.abort()  # asyncio would wait for it
        await draining
        timer.cancel()
        self.failed = worker.failure not in (None, late)
        await asyncio.to_thread(self._service.llm.close)
