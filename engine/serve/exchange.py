"""One completion request, from its body to the last byte of its response."""

import asyncio
import collections
import json
import logging
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from ...model.errors import HeadraceError, RequestError, brief
from .. import openai
from ..batch.json_reader import parse
from ..frontend import Prepared
from ..loop import Loop
from ..outputs import RequestOutput
from ..replies import Replier, token_counts
from ..worker import News, Ticket, Worker
from .metrics import Metrics
from .options import MAX_BODY_BYTES, MAX_CHOICES

log = logging.getLogger("headrace")

_BODY_SECONDS, _DISCONNECTED = 60, 499
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    """An error in OpenAI's shape."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        self.status, self._headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, as a message may quote half of a surrogate pair."""
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


class Service:
    """What requests share. It is used on the event loop's thread, but for `read`."""

    def __init__(self, loop: Loop, name: str, max_queue: int) -> None:
        self.frontend, self.name, self.max_len = loop.frontend, name, loop.runner.programs.max_len
        self.worker, self.metrics = Worker(loop, asyncio.get_running_loop().call_soon_threadsafe), Metrics(loop)
        self.room = loop.scheduler.limits.slots + max_queue  # for more sequences

    def read(self, url: str, data: bytes) -> tuple[openai.Call, list[Prepared]]:
        try:
            body = parse(data.decode(json.detect_encoding(data)))
        except ValueError as error:
            raise RequestError(f"can't read the body: {error}") from None
        if isinstance(body, dict) and body.get("model") not in (None, "", self.name):
            raise Refusal(404, "model_not_found", f"there is no model {brief(body['model'])} here; use {self.name}")
        call = openai.parse_body(url, body, self.frontend.default_params, live=True)
        if len(call.prompts) * call.params.n > MAX_CHOICES:
            raise RequestError(f"the prompts times n are over the limit of {MAX_CHOICES}; send several requests")
        return call, [self.frontend.prepare(prompt, call.params, self.max_len) for prompt in call.prompts]


class Exchange(Response):
    """Outputs wait in a queue of the request's own, so a slow reader delays no other and holds no engine memory."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service, self._url, self._news = service, url, asyncio.Queue[News]()
        self._held = 0  # of the service's room
        self._ticket: Ticket | None = None
        self._streaming = False
        self._generated = collections.Counter[tuple[int, int]]()
        self._prompt_tokens = self._cached_tokens = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _DISCONNECTED
        try:
            status = await self._serve(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _as_refusal(error)
            status = refusal.status
            self._leave()
            if self._streaming:
                await send(_events([refusal.body], last=True))
            else:
                await refusal.response()(scope, receive, send)
        finally:
            self._leave()
            self._service.metrics.responses.labels(status).inc()

    def _leave(self) -> None:
        self._hold(-self._held)
        if self._ticket:
            self._service.worker.cancel(self._ticket)
            self._ticket = None

    def _hold(self, sequences: int) -> None:
        self._held += sequences
        self._service.room -= sequences

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> int:
        service, data = self._service, await _body(Request(scope, receive))
        full = Refusal(429, "queue_full", "the server's queue is full; try again shortly", {"Retry-After": "1"})
        if service.room <= 0:
            raise full
        self._hold(1)
        call, prepared = await asyncio.to_thread(service.read, self._url, data)
        del data
        if service.room < 0:  # another request turned out to be many
            raise full
        self._hold(len(prepared) * call.params.n - 1)
        self._ticket = Ticket(prepared, self._deliver, call.stream)
        service.worker.submit(self._ticket)
        replier = Replier(call, uuid.uuid4().hex, service.name, service.frontend.tokenizer)
        reply = self._stream(call, replier, send) if call.stream else self._whole(call, replier, scope, receive, send)
        answering, gone = asyncio.ensure_future(reply), asyncio.ensure_future(receive())  # all that can still come
        try:
            await asyncio.wait([answering, gone], return_when=asyncio.FIRST_COMPLETED)
            return answering.result() if answering.done() else _DISCONNECTED
        finally:
            answering.cancel()
            gone.cancel()

    def _deliver(self, news: News) -> None:
        if self._ticket is None:
            return
        self._news.put_nowait(news)
        if not isinstance(news, Exception):
            prompt, result = news
            for output in result.outputs:
                self._generated[prompt, output.index] += len(output.token_ids)
                self._hold(-(output.finish_reason is not None))
            if result.finished:
                self._prompt_tokens += len(result.prompt_token_ids)
                self._cached_tokens += result.num_cached_tokens
                longest = max(count for (index, _), count in self._generated.items() if index == prompt)
                self._service.metrics.finished(result, longest)

    async def _outputs(self, prompts: int) -> AsyncIterator[tuple[int, RequestOutput]]:
        while prompts:
            news = await self._news.get()
            if isinstance(news, Exception):
                raise news if isinstance(news, Refusal) else Refusal(500, "engine_failed", f"the engine failed: {news}")
            for output in news[1].outputs:
                if output.finish_reason == "error":
                    raise Refusal(500, "generation_failed", str(output.stop_reason))
            prompts -= news[1].finished
            yield news

    def _usage(self) -> dict[str, Any]:
        counts = token_counts(self._prompt_tokens, self._generated.total())
        return {"usage": {**counts, "prompt_tokens_details": {"cached_tokens": self._cached_tokens}}}

    async def _whole(self, call: openai.Call, replier: Replier, scope: Scope, receive: Receive, send: Send) -> int:
        results = {index: result async for index, result in self._outputs(len(call.prompts))}
        ordered = [results[index] for index in sorted(results)]
        response = await asyncio.to_thread(lambda: json_response(replier.body(ordered) | self._usage()))
        await response(scope, receive, send)
        return 200

    async def _stream(self, call: openai.Call, replier: Replier, send: Send) -> int:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streaming = True
        async for index, piece in self._outputs(len(call.prompts)):
            await send(_events(replier.chunks(index, piece)))
        await send(_events([replier.chunk([]) | self._usage()] * call.stream_usage, last=True))
        return 200


def _events(bodies: list[Any], last: bool = False) -> Message:
    lines = [json.dumps(body, allow_nan=False) for body in bodies] + ["[DONE]"] * last
    data = "".join(f"data: {line}\n\n" for line in lines).encode()
    return {"type": "http.response.body", "body": data, "more_body": not last}


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "timeout", f"the body took over {_BODY_SECONDS} seconds to arrive") from None
    return bytes(data)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HeadraceError):
        return Refusal(400, "invalid_request", str(error))
    log.error("A request failed", exc_info=error)
    return Refusal(500, "internal_error", "the request failed; the server's log has the cause")
