"""Turns the arguments of `generate` and `embed` into prepared requests, for `LLM` and `AsyncLLM` alike."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

from ...checkpoints.adapters import Adapter
from ...model.base.errors import RequestError
from ...model.steering import Steering
from ..common import vllm_arguments
from ..common.checked import refuse_all, unknown
from ..common.inputs import LoRARequest
from ..common.request_options import PoolingParams, SamplingParams
from . import embedding
from .engine import Engine
from .preparer import Extras, Prepared
from .prompts import Prompt, as_list

LoraChoice: TypeAlias = LoRARequest | str | None  # text is a name among `lora_modules`
LoraArgument: TypeAlias = LoraChoice | Sequence[LoraChoice]
Prompts: TypeAlias = Prompt | Iterable[Prompt]
Keywords: TypeAlias = Mapping[str, object]
Item = TypeVar("Item")

_FOR_IMAGES = "mm_processor_kwargs", "media_io_kwargs"
_OWN = dict.fromkeys(("truncate_prompt_tokens", "add_special_tokens", *_FOR_IMAGES))  # of vLLM's other arguments


def for_generating(
    engine: Engine,
    prompts: Prompts,
    params: SamplingParams | Sequence[SamplingParams] | None,
    lora: LoraArgument,
    hidden_states: Sequence[int] | None,
    steering: Steering | None,
    ported: Keywords,
) -> list[Prepared]:
    def prepare(prompt: Prompt, own: SamplingParams | None, adapter: Adapter | None, changes: Keywords) -> Prepared:
        own = engine.opened.default_params if own is None else own
        own = own.clone(**changes) if changes and isinstance(own, SamplingParams) else own
        return engine.preparer.prepare(prompt, own, Extras(hidden_states, steering, adapter))

    return _for_each(engine, prompts, params, "SamplingParams", lora, ported, prepare)


def for_embedding(
    engine: Engine,
    prompts: Prompts,
    params: PoolingParams | Sequence[PoolingParams] | None,
    lora: LoraArgument,
    ported: Keywords,
) -> list[Prepared]:
    def prepare(prompt: Prompt, own: PoolingParams | None, adapter: Adapter | None, changes: Keywords) -> Prepared:
        own = PoolingParams() if own is None else own
        own = own.clone(**changes) if changes and isinstance(own, PoolingParams) else own
        return embedding.prepare(engine.preparer, prompt, own, adapter)

    return _for_each(engine, prompts, params, "PoolingParams", lora, ported, prepare)


def _for_each(
    engine: Engine,
    prompts: Prompts,
    params: Item | Sequence[Item] | None,
    kind: str,
    lora: LoraArgument,
    ported: Keywords,
    prepare: Callable[[Prompt, Item | None, Adapter | None, Keywords], Prepared],
) -> list[Prepared]:
    changes, refusals = vllm_arguments.CALL.port(ported)
    refuse_all(refusals + unknown(changes, _OWN))
    changes = {name: value for name, value in changes.items() if value is not None}
    special = changes.pop("add_special_tokens", None)
    for_images = {name: changes.pop(name) for name in _FOR_IMAGES if name in changes}
    engine.loop.check_available()
    listed = as_list(prompts)
    loras: Sequence[LoraChoice] = _one_each(lora, listed, "LoRA requests")  # type: ignore[arg-type]
    each = zip(listed, _one_each(params, listed, kind), loras, strict=True)
    adapters: dict[int, Adapter | None] = {}
    prepared = []
    for index, (prompt, own, request) in enumerate(each):
        with naming(f"prompt {index}", len(listed)):
            if id(request) not in adapters:
                adapters[id(request)] = engine.opened.adapters.find(request)
            if for_images and isinstance(prompt, Mapping):
                prompt = {**for_images, **prompt}
            prepared.append(prepare(_with_special(prompt, special), own, adapters[id(request)], changes))
    return prepared


def _with_special(prompt: Prompt, special: bool | None) -> Prompt:
    """Only text gets special tokens."""
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if special is None or not isinstance(fields, Mapping) or fields.get("prompt") is None:
        return prompt
    return {"add_special_tokens": special, **fields}


def _one_each(given: Sequence[Item] | Item | None, prompts: list[Prompt], kind: str) -> Sequence[Item | None]:
    each = given if isinstance(given, list | tuple) else [cast(Item, given)] * len(prompts)
    if len(each) != len(prompts):
        raise RequestError(f"there are {len(prompts)} prompts and {len(each)} {kind}; give one, or one each")
    return each


@contextlib.contextmanager
def naming(item: str, count: int) -> Iterator[None]:
    """Says which of several items an error is about."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{item}: {error}" if count > 1 else str(error)) from error.__cause__
