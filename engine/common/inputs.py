"""vLLM's small classes for what goes into a call."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, make_dataclass
from typing import Any, NotRequired, TypedDict

from ...checkpoints.adapters import on_host
from ...model.base.errors import RequestError, brief
from ...model.weights.lora import Lora
from . import vllm_arguments
from .engine_options import EngineOptions


class TextPrompt(TypedDict):
    prompt: str
    add_special_tokens: NotRequired[bool]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, object]]
    mm_processor_kwargs: NotRequired[dict[str, object]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, object]]
    mm_processor_kwargs: NotRequired[dict[str, object]]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its values, so the name and the id are only labels, and saving over it replaces it."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] | Lora = ""  # a folder that PEFT saved, a Hub name, or the adapter itself
    _: KW_ONLY
    lora: Lora | None = field(default=None, repr=False, compare=False)  # an adapter is copied to here
    lora_local_path: str | os.PathLike[str] | None = None  # the path's older name
    base_model_name: str | None = None
    load_inplace: bool = False
    identity: object = field(default=None, init=False, repr=False)  # of that copy

    def __post_init__(self) -> None:
        given = [each for each in (self.lora_path or self.lora_local_path, self.lora) if each]
        if len(given) != 1 or not isinstance(given[0], str | os.PathLike | Mapping):
            raise RequestError(f"a LoRARequest takes a name, an id, and an adapter or its folder; not {brief(given)}")
        (source,) = given
        if isinstance(source, Mapping):
            object.__setattr__(self, "lora", on_host(source))
            object.__setattr__(self, "identity", uuid.uuid4())
            source = ""
        object.__setattr__(self, "lora_path", source if isinstance(source, str) else os.path.abspath(source))


def _engine_fields() -> list[Any]:
    own = {name: option.get_default for name, option in EngineOptions.model_fields.items()}
    ported = [name for fate in vllm_arguments.ENGINE.fates for name in fate.names]
    fields = [(name, Any, field(default_factory=default, kw_only=True)) for name, default in own.items()]
    return [("model", Any), *fields, *((name, Any, field(default=None, kw_only=True)) for name in ported)]


# The arguments of `LLM` or `AsyncLLM`, for `from_engine_args` or `dataclasses.asdict`. They are checked there.
EngineArgs: Any = make_dataclass("EngineArgs", _engine_fields(), repr=False)
EngineArgs.__module__ = __name__
