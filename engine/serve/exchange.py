"""One request for the model, from its body to the last byte of its response."""

import asyncio
import collections
import functools
import json
import traceback
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from ..common.outputs import RequestOutput, RequestOutputKind
from ..core.channel import Channel
from ..openai import routes
from ..openai.item_replies import ItemsReplier
from ..openai.requests import ApiRequest
from ..openai.responses import Replier, token_counts
from .refusals import Refusal, as_refusal, json_response
from .service import Caller, Service

_DISCONNECTED = 499


class HttpExchange(Response):
    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service = service
        self._url = url
        self._channel = Channel(service.worker, self._watch)
        self._held = 0  # of the service's room
        self._image_bytes = 0
        self._streamed_by: Replier | ItemsReplier | None = None  # once a stream has begun
        self._generated = collections.Counter[tuple[int, int]]()
        self._prompt_tokens = self._cached_tokens = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _DISCONNECTED
        try:
            status = await self._serve(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            release_frames(error)
            status = refusal.status
            self._leave()
            if isinstance(self._streamed_by, ItemsReplier):
                await send(_named_events([self._streamed_by.failure(refusal.body)], last=True))
            elif self._streamed_by:
                await send(_events([refusal.body], last=True))
            else:
                await refusal.response()(scope, receive, send)
        finally:
            self._leave()
            self._service.metrics.responses.labels(status).inc()

    def _leave(self) -> None:
        self._hold(-self._held)
        self._hold_images(-self._image_bytes)
        self._channel.close()

    def _hold_images(self, size: int) -> None:
        self._image_bytes += size
        self._service.image_room -= size

    def _hold(self, sequences: int) -> None:
        self._held += sequences
        self._service.room -= sequences

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> int:
        service = self._service
        full = Refusal(429, "queue_full", "the server's queue is full; try again shortly", {"Retry-After": "1"})
        incoming = Request(scope, receive)
        async with service.bodies.receive(incoming) as data:
            if service.room <= 0:
                raise full
            self._hold(1)
            read = functools.partial(service.read, self._url, data, Caller.of(incoming))
            request, prepared, model = await service.in_background(read, data)
        pictures = {image.picture for each in prepared if each.images for image in each.images.images}
        if service.room < 0 or (pictures and service.image_room <= 0):  # another request turned out to be many
            raise full
        self._hold_images(sum(picture.held_bytes for picture in pictures))
        self._hold(len(prepared) * request.params.n - 1)
        self._channel.submit(prepared, RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY)
        replier: Any = routes.replier_for(request, uuid.uuid4().hex, model, service.opened)
        if not request.stream:
            answering = asyncio.ensure_future(self._whole(replier, scope, receive, send))
        elif isinstance(replier, ItemsReplier):
            answering = asyncio.ensure_future(self._stream_items(replier, send))
        else:
            answering = asyncio.ensure_future(self._stream(request, replier, send))
        gone = asyncio.ensure_future(receive())  # a disconnect is all that can still come
        try:
            await asyncio.wait([answering, gone], return_when=asyncio.FIRST_COMPLETED)
            return answering.result() if answering.done() else _DISCONNECTED
        finally:
            answering.cancel()
            gone.cancel()

    def _watch(self, prompt: int, result: RequestOutput) -> None:
        for output in result.outputs:
            self._generated[prompt, output.index] += len(output.token_ids)
            self._hold(-(output.finish_reason is not None))
        if result.finished:
            self._prompt_tokens += len(result.prompt_token_ids)
            self._cached_tokens += result.num_cached_tokens
            longest = max(count for (index, _), count in self._generated.items() if index == prompt)
            self._service.metrics.finished(result, longest)

    async def _outputs(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        try:
            async for index, result in self._channel:
                for output in result.outputs:
                    if output.finish_reason == "error":
                        raise Refusal(500, "generation_failed", str(output.stop_reason))
                yield index, result
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(500, "engine_failed", f"the engine failed: {error}") from None

    def _usage(self) -> dict[str, Any]:
        counts = token_counts(self._prompt_tokens, self._generated.total())
        return {"usage": {**counts, "prompt_tokens_details": {"cached_tokens": self._cached_tokens}}}

    async def _whole(self, replier: Any, scope: Scope, receive: Receive, send: Send) -> int:
        results = {index: result async for index, result in self._outputs()}
        ordered = [results[index] for index in sorted(results)]
        usage = self._usage() if isinstance(replier, Replier) else {}
        response = await asyncio.to_thread(lambda: json_response(replier.body(ordered) | usage))
        await response(scope, receive, send)
        return 200

    async def _begin_stream(self, replier: Replier | ItemsReplier, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streamed_by = replier

    async def _stream(self, request: ApiRequest, replier: Replier, send: Send) -> int:
        await self._begin_stream(replier, send)
        async for index, piece in self._outputs():
            await send(_events(replier.chunks(index, piece)))
        await send(_events([replier.chunk([]) | self._usage()] * request.stream_usage, last=True))
        return 200

    async def _stream_items(self, replier: ItemsReplier, send: Send) -> int:
        await self._begin_stream(replier, send)
        await send(_named_events(replier.opening()))
        async for index, piece in self._outputs():
            await send(_named_events(replier.chunks(index, piece)))
        await send(_named_events([], last=True))
        return 200


def _named_events(bodies: list[Any], last: bool = False) -> Message:
    data = "".join(f"event: {body['type']}\ndata: {json.dumps(body, allow_nan=False)}\n\n" for body in bodies).encode()
    return {"type": "http.response.body", "body": data, "more_body": not last}


def _events(bodies: list[Any], last: bool = False) -> Message:
    lines = [json.dumps(body, allow_nan=False) for body in bodies] + ["[DONE]"] * last
    data = "".join(f"data: {line}\n\n" for line in lines).encode()
    return {"type": "http.response.body", "body": data, "more_body": not last}


def release_frames(error: BaseException | None) -> None:
    """They hold the parsed body, in cycles that would last until the next full collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
