"""Plays timed requests against any server that streams OpenAI's /v1/completions."""

import asyncio
import json
import time
from collections.abc import Sequence

import aiohttp

from ...engine import OptionError
from .traffic import Visit

_SILENT_SECONDS = 3600


async def play(url: str, key: str | None, model: str | None, warm_up: Visit, visits: Sequence[Visit]) -> str:
    """Fills in the visits. Returns the model's name, which is the server's first if none was given."""
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENT_SECONDS),
    ) as session:
        try:
            if model is None:
                async with session.get(f"{base}/models", raise_for_status=True) as response:
                    model = str((await response.json())["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            raise OptionError(f"can't list the models of {base} ({error}); check --url and --api_key") from None
        await _visit(session, base, model, warm_up, time.perf_counter())
        if warm_up.error:
            raise OptionError(f"a first request to {base} failed: {warm_up.error}")
        start = time.perf_counter()
        await asyncio.gather(*(_visit(session, base, model, visit, start) for visit in visits))
    return model


async def _visit(session: aiohttp.ClientSession, base: str, model: str, visit: Visit, start: float) -> None:
    body = {"model": model, "prompt": visit.prompt, "max_tokens": visit.output_len, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    await asyncio.sleep(visit.sent - (time.perf_counter() - start))
    visit.sent = time.perf_counter() - start
    try:
        async with session.post(f"{base}/completions", json=body) as response:
            if response.status != 200:
                visit.error = f"status {response.status}: {(await response.text())[:300]}"
                return
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    visit.chunks += [time.perf_counter() - start] * bool(event.get("choices"))
                    visit.tokens = (event.get("usage") or {}).get("completion_tokens", visit.tokens)
                    visit.error = str(event["error"]) if event.get("error") else visit.error
    except (aiohttp.ClientError, TimeoutError, AttributeError, ValueError) as error:
        visit.error = f"{type(error).__name__}: {error}"
    if not visit.error and not (visit.chunks and visit.tokens):
        visit.error = "the stream had no choices, or no usage to count its tokens by"
