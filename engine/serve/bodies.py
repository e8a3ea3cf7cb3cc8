"""Receives and parses requests' bodies, within limits on the memory that they take."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request

from ...model.base.errors import RequestError
from ..inputs.json import parse
from .options import BODY_BUDGET_BYTES, BODY_SECONDS, MAX_BODY_BYTES, MAX_BODY_ITEMS, SMALL_BODY_BYTES
from .refusals import Refusal

_ITEM = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|["\[{]')


class Bodies:
    """Large bodies share a budget from their first byte until they are tokenised. It is used on the event loop."""

    def __init__(self) -> None:
        self.held = 0
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        """Large ones are given one at a time, since parsing takes several times their size."""
        too_large = Refusal(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        own = 0
        try:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for part in request.stream():
                        data += part
                        if len(data) > MAX_BODY_BYTES:
                            raise too_large
                        if len(data) > SMALL_BODY_BYTES:
                            self._take(len(data) - own)
                            own = len(data)
            except TimeoutError:
                raise Refusal(408, "timeout", f"the body took over {BODY_SECONDS} seconds to arrive") from None
            async with self._turn if own else contextlib.nullcontext():
                yield data
        finally:
            self.held -= own
            data.clear()  # an error's traceback would keep it

    def _take(self, size: int) -> None:
        if self.held + size > BODY_BUDGET_BYTES:
            message = f"other uploads fill the server's {BODY_BUDGET_BYTES >> 20} MiB for bodies; try again shortly"
            raise Refusal(429, "too_many_uploads", message, {"Retry-After": "1"})
        self.held += size


def parse_json(data: bytes | bytearray) -> Any:
    """In Python each string, list and object takes 50 bytes or more, so they are counted first."""
    try:
        text = data.decode(json.detect_encoding(data))
        for count, item in enumerate(_ITEM.finditer(text)):
            if item[0] == '"':  # a string with no end, which `parse` reports
                break
            if count == MAX_BODY_ITEMS:
                raise ValueError(f"it has over the limit of {MAX_BODY_ITEMS:,} strings, lists and objects")
        return parse(text)
    except ValueError as error:
        raise RequestError(f"can't read the body: {error}") from None
