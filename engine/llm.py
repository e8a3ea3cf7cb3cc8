"""The `LLM` class: the public face of the engine."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from ..checkpoints.saving import Format
from ..model.base.errors import RequestError, brief
from ..model.steering import Steering
from ..model.weights.params import Params
from .common.engine_options import EngineOptions
from .common.outputs import EmbeddingRequestOutput, RequestOutput, RequestOutputKind, Score, Stats
from .common.porting import LikeVllm
from .common.progress import Progress, show_logs
from .common.request_options import PoolingParams, SamplingParams
from .core import calls, embedding, scoring
from .core.calls import LoraArgument, LoraChoice
from .core.engine import Engine
from .core.forecast import Forecast
from .core.opened import open_model
from .core.preparer import Extras, Prepared
from .core.prompts import Prompt, as_list
from .core.scoring import Continuation
from .device import catalog
from .text.interface import TokenizerInterface, is_many_conversations

Conversation = Sequence[Mapping[str, Any]]
ParamsArgument = SamplingParams | Sequence[SamplingParams] | None


class LLM(LikeVllm):
    """A model on a device, with its cache and scheduler.

    `model` is a Hub name or a folder. docs/options.md lists the options, such as `dtype`, `quantization`,
    `max_model_len`, `max_num_seqs`, `gpu_memory_utilization` and `tensor_parallel_size`. docs/porting.md says what
    becomes of vLLM's other arguments, here and in the methods that take `**ported`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        mesh: jax.sharding.Mesh | None = None,
        mesh_axis: str | None = None,
        **options: Any,
    ) -> None:
        show_logs()
        options["tokenizer"] = tokenizer
        self._opened = open_model(model, EngineOptions(**options))
        self._engine = Engine(self._opened, mesh, mesh_axis)
        self._added = self._engine.inbox()  # the requests of `add_request`, by their ids
        self._tokenizer = TokenizerInterface(
            self._opened.tokenizer, self._opened.options.tokenizer or self._opened.name, self.max_model_len
        )

    def __repr__(self) -> str:
        engine = self._engine
        weights = engine.weights.form.label or np.dtype(engine.weights.form.dtype).name
        state = f": {status}" if (status := engine.weights.status.value) else ""
        return f"LLM({self._opened.name!r}, {weights}, max_model_len={self.max_model_len}{state})"

    @property
    def max_model_len(self) -> int:
        """The longest prompt plus output, as it was fitted to memory."""
        return self._engine.max_len

    @property
    def params(self) -> Params:
        """The engine's weights, for the functions of `headrace.model`. Copy them before you donate them.

        Native kernels hold the matrices in their own layout, so there this builds a tree: keep it in a variable.
        """
        return self._engine.params()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: ParamsArgument = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool = True,
        lora_request: LoraArgument = None,
        *,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        **ported: object,
    ) -> list[RequestOutput]:
        """Completes one prompt or many. Returns a list in the prompts' order."""
        if (prompts is None) == (prompt_token_ids is None):
            raise RequestError("give either prompts or prompt_token_ids")
        given = [{"prompt_token_ids": ids} for ids in as_list(prompt_token_ids)] if prompts is None else prompts
        prepared = calls.for_generating(
            self._engine, given, sampling_params, lora_request, hidden_states, steering, ported
        )
        return self._run(prepared, "Generating", use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsArgument = None,
        use_tqdm: bool = True,
        lora_request: LoraArgument = None,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        **ported: object,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the checkpoint's chat template."""
        many = is_many_conversations(messages)
        shared = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "enable_thinking": enable_thinking,
            "chat_template_kwargs": chat_template_kwargs,
        }
        prompts = [{"messages": conversation, **shared} for conversation in (messages if many else [messages])]
        prepared = calls.for_generating(
            self._engine, prompts, sampling_params, lora_request, hidden_states, steering, ported
        )
        return self._run(prepared, "Generating", use_tqdm)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoraArgument = None,
        **ported: object,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt: by the model's pooling config, or else its last token's normalised final state."""
        prepared = calls.for_embedding(self._engine, prompts, pooling_params, lora_request, ported)
        return list(map(embedding.output_of, self._run(prepared, "Embedding", use_tqdm)))

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsArgument = None,
        *,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        lora_request: LoraArgument = None,
    ) -> Iterator[RequestOutput]:
        """Yields what is new in each request: the pieces of text, ids and logprobs join up to `generate`'s result.

        A piece's `request_id` is its prompt's index, as text. A conversation is the prompt `{"messages": [...]}`.
        Closing or dropping the iterator aborts what is left.
        """
        # A bad request is refused now, not at `next`.
        return self._stream(
            calls.for_generating(self._engine, prompts, sampling_params, lora_request, hidden_states, steering, {})
        )

    def score(
        self,
        context: Prompt,
        continuations: Continuation | Sequence[Continuation],
        *,
        use_tqdm: bool = True,
        steering: Steering | None = None,
        lora_request: LoraChoice = None,
    ) -> list[Score]:
        """How likely each continuation is after the context, which they share."""
        return self.score_batch(
            [(context, continuations)], use_tqdm=use_tqdm, steering=steering, lora_request=lora_request
        )[0]

    def score_batch(
        self,
        pairs: Iterable[tuple[Prompt, Continuation | Sequence[Continuation]]],
        *,
        use_tqdm: bool = True,
        steering: Steering | None = None,
        lora_request: LoraChoice = None,
    ) -> list[list[Score]]:
        """`score` for each pair of a context and its continuations, all in the same batches."""
        listed = as_list(pairs)
        adapter = self._opened.adapters.find(lora_request)
        groups = []
        for index, pair in enumerate(listed):
            with calls.naming(f"pair {index}", len(listed)):
                if not isinstance(pair, list | tuple) or len(pair) != 2:
                    raise RequestError(f"expected a context and its continuations, not {brief(pair)}")
                groups.append(scoring.prepare(self._engine.preparer, pair[0], pair[1], steering, adapter))
        results = self._run([prepared for group in groups for prepared in group], "Scoring", use_tqdm)
        scores = map(scoring.score_of, results)
        return [list(itertools.islice(scores, len(group))) for group in groups]

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        lora_request: LoraChoice = None,
    ) -> None:
        """Queues a request, whose outputs `step` returns."""
        adapter = self._opened.adapters.find(lora_request)
        prepared = self._engine.preparer.prepare(prompt, sampling_params, Extras(hidden_states, steering, adapter))
        with self._engine.lock:
            if not isinstance(request_id, str) or request_id in self._added:
                raise RequestError(
                    f"request_id must be a string that no unfinished request has, not {brief(request_id)}"
                )
            self._added.submit(request_id, request_id, prepared, prepared.params.output_kind)

    def step(self) -> list[RequestOutput]:
        """Runs one call on the device. Returns the output so far of each added request that has changed."""
        return [output for _, output in self._added.wait(always_step=True)]

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """Frees added requests at once. The next `step` returns them as finished. An unknown id is ignored."""
        self._added.abort([request_ids] if isinstance(request_ids, str) else request_ids)

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has any output still to give."""
        return bool(self._added)

    def warmup(self) -> None:
        """Compiles every program for text now, so that no request waits for one."""
        self._engine.loop.compile(catalog.every_program(self._engine.layout))

    def reset_prefix_cache(self) -> None:
        self._engine.loop.forget_prefixes()

    def update_weights(self, tree: object, *, partial: bool = False) -> None:
        """Copies in new weights: a `Params`, an `nnx.State`, or a mapping or pairs by Hugging Face's names.

        Arrays are JAX's, NumPy's or torch's. With `partial`, those that are left out stay as they are.
        A tree that is refused changes nothing. Unfinished requests go on, computed again with the new weights.
        """
        self._engine.update_weights(tree, partial)

    def sleep(self, level: int = 1) -> None:
        """Frees the device. Level 1 keeps the weights on the host. Level 2 drops them, for `update_weights`."""
        self._engine.sleep(level)

    def wake_up(self) -> None:
        self._engine.wake_up()

    def close(self) -> None:
        """Aborts what is unfinished and frees all memory, for good."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        format: Format = "native",
        text_only: bool = False,
    ) -> None:
        """Writes the weights as they are now, with the config and tokenizer, as a folder that `LLM` opens.

        With `format="safetensors"`, transformers and vLLM open it too. `text_only` leaves out any tower or draft head.
        """
        self._engine.save(folder, overwrite, format, text_only)

    def stats(self) -> Stats:
        return self._engine.loop.stats()

    def get_tokenizer(self) -> TokenizerInterface:
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint recommends, which a request with no `SamplingParams` gets."""
        return self._opened.default_params.clone()

    def _run(self, prepared: list[Prepared], title: str, use_tqdm: bool) -> list[RequestOutput]:
        engine = self._engine
        results: dict[int, RequestOutput] = {}
        progress = Progress(title, len(prepared), "request", show=use_tqdm, own_estimate=False)
        with engine.inbox() as inbox, progress:
            for index, request in enumerate(prepared):
                inbox.submit(index, str(index), request)
            forecast = Forecast(engine.loop)
            while inbox:
                finished = inbox.wait()
                results.update(finished)
                for _, output in finished:
                    forecast.note(output)
                progress.update(len(finished), forecast.speed(), forecast.seconds_left())
        return [results[index] for index in range(len(prepared))]

    def _stream(self, prepared: list[Prepared]) -> Iterator[RequestOutput]:
        with self._engine.inbox() as inbox:
            for index, request in enumerate(prepared):
                inbox.submit(index, str(index), request, RequestOutputKind.DELTA)
            while inbox:
                for _, piece in inbox.wait():
                    yield piece


def signature_with_options(function: Callable[..., None]) -> inspect.Signature:
    """With each of the engine's options as a keyword, for `help` and a notebook's completion."""
    *own, rest = inspect.signature(function).parameters.values()
    named = {parameter.name for parameter in own}
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in EngineOptions.model_fields.items()
        if name not in named
    ]
    return inspect.Signature([*own, *options, rest])


LLM.__init__.__signature__ = signature_with_options(LLM.__init__)  # type: ignore[attr-defined]


def engine_of(llm: LLM) -> Engine:
    """For headrace's own commands and jobs. It is a function so that it is no part of `LLM`'s public interface."""
    return llm._engine
