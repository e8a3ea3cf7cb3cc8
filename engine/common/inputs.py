"""vLLM's small classes for what goes into a call."""

import os
from dataclasses import KW_ONLY, dataclass, field, make_dataclass
from typing import Any, NotRequired, TypedDict

from ...model.base.errors import RequestError, brief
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
    """An adapter is known by its files, so the name and the id are only labels, and saving over it replaces it."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""  # a folder that PEFT saved, or a Hub name
    _: KW_ONLY
    lora_local_path: str | os.PathLike[str] | None = None  # its older name
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        path = self.lora_path or self.lora_local_path
        if not path or not isinstance(path, str | os.PathLike):
            raise RequestError(f"a LoRARequest takes a name, an id and the adapter's folder, not {brief(path)}")
        object.__setattr__(self, "lora_path", path if isinstance(path, str) else os.path.abspath(path))


def _engine_fields() -> list[Any]:
    own = {name: option.get_default for name, option in EngineOptions.model_fields.items()}
    ported = [name for fate in vllm_arguments.ENGINE.fates for name in fate.names]
    fields = [(name, Any, field(default_factory=default, kw_only=True)) for name, default in own.items()]
    return [("model", Any), *fields, *((name, Any, field(default=None, kw_only=True)) for name in ported)]


# The arguments of `LLM` or `AsyncLLM`, for `from_engine_args` or `dataclasses.asdict`. They are checked there.
EngineArgs: Any = make_dataclass("EngineArgs", _engine_fields(), repr=False)
EngineArgs.__module__ = __name__
