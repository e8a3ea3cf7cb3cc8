"""The `AsyncLLM` class: the engine for coroutines."""

import asyncio
import contextlib
import functools
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from ..model.base.errors import HeadraceError, OptionError, RequestError, brief
from ..model.steering import Steering
from .common.outputs import EmbeddingRequestOutput, RequestOutput, RequestOutputKind, Stats
from .common.porting import LikeVllm
from .common.request_options import PoolingParams, SamplingParams
from .core import calls, embedding
from .core.calls import LoraArgument, LoraChoice
from .core.channel import Channel
from .core.prompts import Prompt
from .core.worker import Worker
from .llm import LLM, engine_of, signature_with_options
from .text.interface import TokenizerInterface

_CLOSED = "this AsyncLLM is closed; make a new one"


class AsyncLLM(LikeVllm):
    """It takes the arguments of `LLM`, and steps the engine on a thread of its own. Any event loop may use it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._start(LLM(model, **options), owns=True)

    @classmethod
    def from_llm(cls, llm: LLM) -> Self:
        """Shares its weights and its batches. Closing the one that this returns leaves `llm` open."""
        if not isinstance(llm, LLM):
            raise OptionError(f"from_llm takes an LLM, not {brief(llm)}")
        self = cls.__new__(cls)
        self._start(llm, owns=False)
        return self

    def _start(self, llm: LLM, owns: bool) -> None:
        self._llm = llm
        self._owns = owns
        self._engine = engine_of(llm)
        self._worker = Worker(self._engine, recovers=True)
        self._channels: dict[str, Channel] = {}  # by request id
        self._stop = weakref.finalize(self, self._worker.stop)  # its thread would keep the engine for good

    def __repr__(self) -> str:
        return f"Async{self._llm!r}"

    @property
    def max_model_len(self) -> int:
        return self._llm.max_model_len

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoraChoice = None,
        *,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        **ported: object,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields one prompt's output so far, or what `sampling_params.output_kind` says.

        Cancelling the task, or closing or dropping the generator, frees the request.
        """
        request_id = uuid.uuid4().hex if request_id is None else request_id
        with self._channel(request_id) as channel:
            arguments = [prompt], sampling_params, lora_request, hidden_states, steering, ported
            prepared = await asyncio.to_thread(calls.for_generating, self._engine, *arguments)
            self._check_open()
            channel.submit(prepared, prepared[0].params.output_kind, request_id)
            async for _, output in channel:
                if output.finished:  # the caller may never come back for more
                    self._forget(request_id, channel)
                yield output

    async def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoraArgument = None,
        **ported: object,
    ) -> list[EmbeddingRequestOutput]:
        with self._channel(uuid.uuid4().hex) as channel:
            arguments = prompts, pooling_params, lora_request, ported
            prepared = await asyncio.to_thread(calls.for_embedding, self._engine, *arguments)
            self._check_open()
            channel.submit(prepared, RequestOutputKind.FINAL_ONLY)
            results = {index: result async for index, result in channel}
        return [embedding.output_of(results[index]) for index in sorted(results)]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each gets a last output, with the reason `abort`. An unknown id is ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if channel := self._channels.pop(name, None):
                channel.abort()

    async def update_weights(self, tree: object, *, partial: bool = False) -> None:
        await self._between_steps(functools.partial(self._llm.update_weights, tree, partial=partial))

    async def reset_prefix_cache(self) -> None:
        await self._between_steps(self._llm.reset_prefix_cache)

    async def sleep(self, level: int = 1) -> None:
        """Requests that are unfinished fail."""
        await self._between_steps(functools.partial(self._llm.sleep, level))

    async def wake_up(self) -> None:
        await self._between_steps(self._llm.wake_up)

    async def warmup(self) -> None:
        await self._between_steps(self._llm.warmup)

    def stats(self) -> Stats:
        return self._llm.stats()

    def get_tokenizer(self) -> TokenizerInterface:
        return self._llm.get_tokenizer()

    def close(self) -> None:
        """Requests that are unfinished fail. It waits for the step that is running."""
        if self._stop.detach():
            self._worker.fail(HeadraceError(_CLOSED))
            self._worker.close()
            if self._owns:
                self._llm.close()

    shutdown = close  # vLLM's name

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    @contextlib.contextmanager
    def _channel(self, request_id: str) -> Iterator[Channel]:
        self._check_open()
        if not isinstance(request_id, str) or not request_id or request_id in self._channels:
            raise RequestError(f"request_id must be a string that no unfinished request has, not {brief(request_id)}")
        channel = self._channels[request_id] = Channel(self._worker)
        try:
            yield channel
        finally:
            self._forget(request_id, channel)
            channel.close()

    def _forget(self, request_id: str, channel: Channel) -> None:
        if self._channels.get(request_id) is channel:
            del self._channels[request_id]

    async def _between_steps(self, work: Callable[[], None]) -> None:
        self._check_open()
        await asyncio.wrap_future(self._worker.between_steps(work))

    def _check_open(self) -> None:
        if not self._stop.alive:
            raise HeadraceError(_CLOSED)


AsyncLLM.__init__.__signature__ = signature_with_options(AsyncLLM.__init__)  # type: ignore[attr-defined]


def for_serving(llm: LLM) -> tuple[AsyncLLM, Worker]:
    """For headrace's own server, which prepares its requests itself and ends when a step fails."""
    served = AsyncLLM.from_llm(llm)
    served._worker.recovers = False
    return served, served._worker
