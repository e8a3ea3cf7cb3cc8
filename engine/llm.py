"""The `LLM` class: the public face of the engine."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from ..model.errors import RequestError, brief
from . import startup
from .frontend import Frontend, Prepared, Prompt
from .loop import uninterrupted
from .options import EngineOptions, SamplingParams
from .outputs import RequestOutput, Stats
from .progress import Progress, show_logs
from .request import Inbox, Request
from .tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]
ParamsArgument = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model on a device, with its cache and scheduler.

    `model` is a Hub name or a folder. The options are `dtype`, `quantization`, `group_size`, `max_model_len`,
    `max_num_seqs`, `max_num_batched_tokens`, `enable_chunked_prefill`, `gpu_memory_utilization`,
    `kv_cache_memory_bytes`, `seed`, `kernels`, `revision`, `tokenizer` and `random_weights`: see docs/options.md.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        show_logs()
        self._frontend = Frontend(model, EngineOptions(**options))
        self._loop, self._capacity = startup.start(self._frontend)
        self._added: dict[str, Request] = {}  # by `add_request`, until `step` has returned their last output
        self._inbox: Inbox = {}

    @property
    def max_model_len(self) -> int:
        """The longest prompt plus output, as it was fitted to memory."""
        return self._capacity.max_len

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: ParamsArgument = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Completes one prompt or many. Returns a list in the prompts' order."""
        inbox: Inbox = {}
        with (
            self._running(self._prepare(prompts, sampling_params), inbox) as requests,
            Progress("Generating", len(requests), "request", show=use_tqdm) as progress,
        ):
            loop, left = self._loop, len(requests)
            start, tokens = loop.now(), loop.generated_tokens
            while left:
                with loop.lock:
                    done = sum(not request.unfinished for request in self._loop.wait(inbox))
                left -= done
                progress.update(done, f"{(loop.generated_tokens - tokens) / (loop.now() - start):,.0f} tokens/s")
        return [request.output() for request in requests]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsArgument = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the checkpoint's chat template."""
        many = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        shared = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "enable_thinking": enable_thinking,
            "chat_template_kwargs": chat_template_kwargs,
        }
        prompts = [{"messages": conversation, **shared} for conversation in (messages if many else [messages])]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: ParamsArgument = None
    ) -> Iterator[RequestOutput]:
        """Yields what is new in each request: the pieces of text, ids and logprobs join up to `generate`'s result.

        A piece's `request_id` is its prompt's index, as text. A conversation is the prompt `{"messages": [...]}`.
        Closing or dropping the iterator aborts what is left.
        """
        return self._stream(self._prepare(prompts, sampling_params))  # a bad request is refused now, not at `next`

    def add_request(self, request_id: str, prompt: Prompt, sampling_params: SamplingParams | None = None) -> None:
        """Queues a request, whose outputs `step` returns."""
        prepared = self._frontend.prepare(prompt, sampling_params, self.max_model_len)
        with self._loop.lock, uninterrupted():
            if not isinstance(request_id, str) or request_id in self._added:
                raise RequestError(
                    f"request_id must be a string that no unfinished request has, not {brief(request_id)}"
                )
            self._added[request_id] = self._loop.add(request_id, prepared, self._inbox)

    def step(self) -> list[RequestOutput]:
        """Runs one call on the device. Returns the output so far of each added request that has changed."""
        with self._loop.lock:
            self._loop.step()
            with uninterrupted():
                outputs = [request.output() for request in self._inbox]
                self._inbox.clear()
                for output in outputs:
                    if output.finished:
                        del self._added[output.request_id]
                return outputs

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """Frees added requests at once. The next `step` returns them as finished. An unknown id is ignored."""
        names = [request_ids] if isinstance(request_ids, str) else request_ids
        with self._loop.lock:
            self._loop.abort([self._added[name] for name in names if name in self._added])

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has any output still to give."""
        return bool(self._added)

    def warmup(self) -> None:
        """Compiles every program now, so that no request waits for one."""
        self._loop.compile(self._loop.runner.programs.shapes())

    def stats(self) -> Stats:
        return self._loop.stats()

    def get_tokenizer(self) -> Tokenizer:
        return self._frontend.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint recommends, which a request with no `SamplingParams` gets."""
        return self._frontend.default_params.clone()

    def _prepare(self, prompts: Prompt | Iterable[Prompt], params: ParamsArgument) -> list[Prepared]:
        listed = _as_list(prompts)
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(listed)
        if len(each) != len(listed):
            raise RequestError(f"there are {len(listed)} prompts and {len(each)} SamplingParams; give one, or one each")
        prepared = []
        for index, (prompt, settings) in enumerate(zip(listed, each, strict=True)):
            try:
                prepared.append(self._frontend.prepare(prompt, settings, self.max_model_len))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if len(listed) > 1 else str(error)) from None
        return prepared

    @contextlib.contextmanager
    def _running(self, prepared: list[Prepared], inbox: Inbox) -> Iterator[list[Request]]:
        """Queues requests for the length of a call. However the call ends, none of them outlives it."""
        requests: list[Request] = []
        try:
            with uninterrupted():
                requests += [self._loop.add(str(index), each, inbox) for index, each in enumerate(prepared)]
            yield requests
        finally:
            self._loop.abort(requests)

    def _stream(self, prepared: list[Prepared]) -> Iterator[RequestOutput]:
        inbox: Inbox = {}
        with self._running(prepared, inbox) as requests:
            left = len(requests)
            while left:
                with self._loop.lock:
                    pieces = [request.output(delta=True) for request in self._loop.wait(inbox)]
                left -= sum(piece.finished for piece in pieces)
                yield from pieces


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed
