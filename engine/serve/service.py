"""What a server's requests share, and how each one's body is read."""

import asyncio
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from fastapi import Request

from ...model.base.errors import RequestError, brief
from ..async_llm import for_serving
from ..core.preparer import Prepared
from ..llm import LLM, engine_of
from ..openai import routes
from ..openai.requests import EMBEDDINGS, ApiRequest
from . import tokens
from .bodies import Bodies, parse_json
from .metrics import Metrics
from .options import IMAGE_BUDGET_BYTES, MAX_CHOICES, MAX_EMBEDDINGS, ServeOptions
from .refusals import Refusal

Result = TypeVar("Result")

_IMAGE_PART = re.compile(rb'"(image|image_url|input_image)"')
_IMAGE_THREADS = 4


class Work(NamedTuple):
    request: ApiRequest
    prepared: list[Prepared]
    model: str  # the name that it asked for


class Caller(NamedTuple):
    key: str
    address: str
    forwarded: bool  # a proxy on this machine gave the address

    @staticmethod
    def of(request: Request) -> "Caller":
        _, _, key = request.headers.get("authorization", "").partition(" ")
        return Caller(key, request.client.host if request.client else "", "x-forwarded-for" in request.headers)


class Service:
    """It is used on the event loop's thread, but for `read` and `convert_tokens`."""

    def __init__(self, llm: LLM, options: ServeOptions) -> None:
        engine = engine_of(llm)
        self.opened = engine.opened
        self.name = options.served_model_name or self.opened.name
        self.models = [self.name, *self.opened.adapters.named]
        self._preparer = engine.preparer
        self.max_len = engine.max_len
        self.llm, self.worker = for_serving(llm)
        self.metrics = Metrics(engine)
        self.bodies = Bodies()
        self.room = engine.limits.slots + options.max_queue  # for more sequences
        self.image_room = IMAGE_BUDGET_BYTES
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "headrace-read-images")
        self._template_kwargs = options.default_chat_template_kwargs
        self._sharing = options.share_prefixes

    async def in_background(self, read: Callable[[], Result], data: bytearray) -> Result:
        """Bodies with images have threads of their own, so that text never waits for a decoder or a slow host."""
        threads = self._image_threads if _IMAGE_PART.search(data) else None
        return await asyncio.get_running_loop().run_in_executor(threads, read)

    def read(self, url: str, data: bytearray, caller: Caller) -> Work:
        opened = self.opened
        body, model = self._parse(data)
        request = routes.parse_body(url, body, opened.default_params, live=True).for_model(opened)
        request = dataclasses.replace(request, cache_salt=self._salt(caller, body, request.cache_salt))
        limit = MAX_EMBEDDINGS if url == EMBEDDINGS else MAX_CHOICES
        if len(request.prompts) * request.params.n > limit:
            raise RequestError(f"the prompts times n are over the limit of {limit}; send several requests")
        adapter = opened.adapters.named.get(model)
        prompts = map(self._with_defaults, request.prompts)
        prepared = [request.prepare(self._preparer, prompt, request.params, adapter) for prompt in prompts]
        return Work(request, prepared, model)

    def _salt(self, caller: Caller, body: Mapping[str, Any], own: str | None) -> str | None:
        """A reply's speed and `cached_tokens` show what was shared, which would confirm a guess at another's prompt."""
        if self._sharing == "all":
            return own
        who = caller if self._sharing == "caller" else caller.key
        names = [body.get(key) or None for key in ("user", "safety_identifier")]
        return hashlib.sha256(json.dumps([who, names, own]).encode()).hexdigest()

    def convert_tokens(self, url: str, data: bytearray) -> dict[str, Any]:
        body, _ = self._parse(data)
        if url == tokens.DETOKENIZE:
            return tokens.detokenize(body, self._preparer)
        prompt = self._with_defaults(tokens.prompt_to_tokenize(body))
        return tokens.tokenize(prompt, body, self._preparer, self.llm.get_tokenizer())

    def _parse(self, data: bytearray) -> tuple[dict[str, Any], str]:
        """The body, and the model that it names."""
        body = parse_json(data)
        if not isinstance(body, dict):
            raise RequestError(f"body must be a JSON object, not {brief(body)}")
        model = self.name if body.get("model") in (None, "") else body["model"]
        if model not in self.models:
            raise Refusal(
                404, "model_not_found", f"there is no model {brief(model)} here; use {' or '.join(self.models)}"
            )
        return body, model

    def _with_defaults(self, prompt: Any) -> Any:
        """What a request says of thinking comes before the server's variables."""
        own = prompt.get("chat_template_kwargs") or {}
        if not self._template_kwargs or "messages" not in prompt or not isinstance(own, Mapping):
            return prompt
        defaults = dict(self._template_kwargs)
        if prompt.get("enable_thinking") is not None or prompt.get("reasoning_effort"):
            defaults.pop("enable_thinking", None)
            defaults.pop("reasoning_effort", None)
        return prompt | {"chat_template_kwargs": {**defaults, **own}}
