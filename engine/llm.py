"""The `LLM` class: the public face of the engine."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from ..checkpoints import native
from ..model.errors import RequestError, brief
from ..model.weights.params import Params
from . import scoring, startup
from .frontend import Frontend, Prepared, Prompt, as_list
from .loop import uninterrupted
from .options import EngineOptions, SamplingParams
from .outputs import RequestOutput, Score, Stats
from .progress import Progress, show_logs
from .request import Inbox, Request
from .scoring import Continuation
from .steering import Steering
from .tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]
ParamsArgument = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model on a device, with its cache and scheduler.

    `model` is a Hub name or a folder. docs/options.md lists the options, such as `dtype`, `quantization`,
    `max_model_len`, `max_num_seqs`, `gpu_memory_utilization` and `tensor_parallel_size`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, mesh: Any = None, mesh_axis: str | None = None, **options: Any
    ) -> None:
        show_logs()
        self._frontend = Frontend(model, EngineOptions(**options))
        self._loop, self._capacity, self._residence = startup.start(self._frontend, mesh, mesh_axis)
        self._added: dict[str, Request] = {}  # by `add_request`, until `step` has returned their last output
        self._inbox: Inbox = {}

    @property
    def max_model_len(self) -> int:
        """The longest prompt plus output, as it was fitted to memory."""
        return self._capacity.max_len

    @property
    def params(self) -> Params:
        """The engine's weights, for the functions of `headrace.model`. Copy them before you donate them.

        Native kernels hold the matrices in their own layout, so there this builds a tree: keep it in a variable.
        """
        return self._residence.params()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsArgument = None,
        *,
        use_tqdm: bool = True,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or many. Returns a list in the prompts' order."""
        return self._run(self._prepare(prompts, sampling_params, hidden_states, steering), "Generating", use_tqdm)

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
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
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
        return self.generate(
            prompts, sampling_params, use_tqdm=use_tqdm, hidden_states=hidden_states, steering=steering
        )

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsArgument = None,
        *,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
    ) -> Iterator[RequestOutput]:
        """Yields what is new in each request: the pieces of text, ids and logprobs join up to `generate`'s result.

        A piece's `request_id` is its prompt's index, as text. A conversation is the prompt `{"messages": [...]}`.
        Closing or dropping the iterator aborts what is left.
        """
        # A bad request is refused now, not at `next`.
        return self._stream(self._prepare(prompts, sampling_params, hidden_states, steering))

    def score(
        self,
        context: Prompt,
        continuations: Continuation | Sequence[Continuation],
        *,
        use_tqdm: bool = True,
        steering: Steering | None = None,
    ) -> list[Score]:
        """How likely each continuation is after the context, which they share."""
        return self.score_batch([(context, continuations)], use_tqdm=use_tqdm, steering=steering)[0]

    def score_batch(
        self,
        pairs: Iterable[tuple[Prompt, Continuation | Sequence[Continuation]]],
        *,
        use_tqdm: bool = True,
        steering: Steering | None = None,
    ) -> list[list[Score]]:
        """`score` for each pair of a context and its continuations, all in the same batches."""
        listed, groups = as_list(pairs), []
        for index, pair in enumerate(listed):
            with _naming(f"pair {index}", len(listed)):
                if not isinstance(pair, list | tuple) or len(pair) != 2:
                    raise RequestError(f"expected a context and its continuations, not {brief(pair)}")
                groups.append(scoring.prepare(self._frontend, pair[0], pair[1], self.max_model_len, steering))
        scores = map(scoring.score_of, self._run([each for group in groups for each in group], "Scoring", use_tqdm))
        return [list(itertools.islice(scores, len(group))) for group in groups]

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
    ) -> None:
        """Queues a request, whose outputs `step` returns."""
        prepared = self._frontend.prepare(prompt, sampling_params, self.max_model_len, hidden_states, steering)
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

    def reset_prefix_cache(self) -> None:
        with self._loop.lock, uninterrupted():
            self._loop.scheduler.forget_prefixes()

    def update_weights(self, tree: Any) -> None:
        """Copies in new weights: a `Params`, a mapping by Hugging Face's names, or an `nnx.State`.

        A tree that is refused changes nothing. Unfinished requests go on, computed again with the new weights.
        """
        self._residence.update(tree)

    def sleep(self, level: int = 1) -> None:
        """Frees the device. Level 1 keeps the weights on the host. Level 2 drops them, for `update_weights`."""
        self._residence.sleep(level)

    def wake_up(self) -> None:
        self._residence.wake_up()

    def close(self) -> None:
        """Aborts what is unfinished and frees all memory, for good."""
        self._residence.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the weights as they are now, with the config and tokenizer, as a folder that `LLM` opens."""
        params, frontend = self._residence.held(), self._frontend
        native.save(
            native.tensors_of(params), params.config, frontend.checkpoint, frontend.tokenizer_source, folder, overwrite
        )

    def stats(self) -> Stats:
        return self._loop.stats()

    def get_tokenizer(self) -> Tokenizer:
        return self._frontend.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint recommends, which a request with no `SamplingParams` gets."""
        return self._frontend.default_params.clone()

    def _prepare(self, prompts: Prompt | Iterable[Prompt], params: ParamsArgument, *probes: Any) -> list[Prepared]:
        self._loop.check_available()
        listed = as_list(prompts)
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(listed)
        if len(each) != len(listed):
            raise RequestError(f"there are {len(listed)} prompts and {len(each)} SamplingParams; give one, or one each")
        prepared = []
        for index, (prompt, settings) in enumerate(zip(listed, each, strict=True)):
            with _naming(f"prompt {index}", len(listed)):
                prepared.append(self._frontend.prepare(prompt, settings, self.max_model_len, *probes))
        return prepared

    def _run(self, prepared: list[Prepared], title: str, use_tqdm: bool) -> list[RequestOutput]:
        inbox: Inbox = {}
        with (
            self._running(prepared, inbox) as requests,
            Progress(title, len(requests), "request", show=use_tqdm) as progress,
        ):
            loop, left = self._loop, len(requests)
            start, tokens = loop.now(), loop.generated_tokens
            while left:
                with loop.lock:
                    done = sum(not request.unfinished for request in self._loop.wait(inbox))
                left -= done
                rate = (loop.generated_tokens - tokens) / (loop.now() - start)
                progress.update(done, f"{rate:,.0f} tokens/s" if rate else "")
        return [request.output() for request in requests]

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


@contextlib.contextmanager
def _naming(item: str, count: int) -> Iterator[None]:
    """Says which of several items an error is about."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{item}: {error}" if count > 1 else str(error)) from error.__cause__
