"""How an embedding model makes one vector of a text, from the files of sentence-transformers."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import pydantic

from ..model.base.errors import CheckpointError, brief, explain
from .files import Source

PoolingType = Literal["last", "mean", "cls"]

_TYPES: dict[str, PoolingType] = {"lasttoken": "last", "mean_tokens": "mean", "cls_token": "cls"}
_TYPES |= {"mean": "mean", "cls": "cls"}
# Arguments for loading the model or its tokenizer that change no vector.
_HARMLESS = ("dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "use_cache", "padding_side")


class Pooling(NamedTuple):
    type: PoolingType = "last"
    normalize: bool = True
    dimensions: int | None = None  # the first so many are kept, before any normalising
    final_dimensions: int | None = None  # the same, after it
    skipped: int = 0  # positions at the start that are left out


@dataclass(frozen=True)
class Embedder:
    pooling: Pooling = Pooling()  # noqa: RUF009
    prompts: dict[str, str] = field(default_factory=dict)  # by name. One goes before each text
    default_prompt: str = ""
    pools_prompt: bool = True
    chat: dict[str, Any] | None = None  # if texts go through the chat template: its arguments and variables
    lower_case: bool = False
    max_len: int | None = None


class _Model(pydantic.BaseModel):
    """config_sentence_transformers.json"""

    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: pydantic.PositiveInt | None = None


class _Modality(pydantic.BaseModel):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state"]


class _Processing(pydantic.BaseModel, extra="forbid"):
    chat_template: dict[str, Any] = {}
    image: object = None
    audio: object = None
    video: object = None


class _Transformer(pydantic.BaseModel, extra="forbid"):
    """sentence_bert_config.json"""

    max_seq_length: pydantic.PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing = _Processing()
    # These don't act on a plain call of `encode`.
    unpad_inputs: object = None
    query_length: object = None
    document_length: object = None
    query_expansion: object = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_harmless_arguments(cls, given: dict[str, Any]) -> dict[str, Any]:
        def is_harmless(key: str, value: object) -> bool:
            return key.endswith(("_args", "_kwargs")) and isinstance(value, dict) and not value.keys() - _HARMLESS

        return {key: value for key, value in given.items() if value is not None and not is_harmless(key, value)}


class _Normalize(pydantic.BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


def read_embedder(source: Source | None, legacy: bool) -> Embedder:
    if source is None or not source.has("modules.json"):
        return Embedder()
    paths = _module_paths(source, legacy)
    if "Pooling" not in paths:
        return Embedder()
    settings_name = f"{paths['Pooling']}/config.json"
    if not source.has(settings_name):
        raise CheckpointError(f"{source.folder / settings_name} is missing; download it again")
    settings = source.json(settings_name)
    modes = _modes(settings)
    if len(modes) != 1 or modes[0] not in _TYPES:
        raise CheckpointError(
            f"{source.folder / settings_name} pools by {brief(modes)}; "
            "only one of lasttoken, mean and cls is implemented"
        )
    pooling = Pooling(_TYPES[modes[0]], normalize="Normalize" in paths)
    if legacy:
        return Embedder(pooling)
    if "Normalize" in paths:
        _read(_Normalize, source, f"{paths['Normalize']}/config.json")
    embedder = _with_prompts(Embedder(pooling, pools_prompt=settings.get("include_prompt") is not False), source)
    return _with_preprocessing(embedder, source)


def _module_paths(source: Source, legacy: bool) -> dict[str, str]:
    """By each module's kind."""
    path = source.folder / "modules.json"
    modules = source.any_json(path.name)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CheckpointError(f"{path} must hold a list of objects; repair it or download it again")
    names = [str(module.get("type")) for module in modules]
    kinds = [name.rpartition(".")[2] for name in names]
    expected = ["Transformer", "Pooling", "Normalize"]
    for name, kind in zip(names, kinds, strict=True):
        if kind not in expected or not (legacy or name.startswith("sentence_transformers.")):
            raise CheckpointError(f"{path} has the module {brief(name, 120)}, which is not implemented")
    if not legacy and kinds != expected[: len(kinds)]:
        raise CheckpointError(f"{path} has the modules {brief(kinds)}; only {', '.join(expected)} is implemented")
    return {kind: str(module.get("path")) for kind, module in zip(kinds, modules, strict=True)}


def _modes(settings: dict[str, Any]) -> list[str]:
    """Older files have a switch for each."""
    if named := settings.get("pooling_mode"):
        return list(map(str, named if isinstance(named, list) else [named]))
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, value in settings.items() if key.startswith(prefix) and value]


def _with_prompts(embedder: Embedder, source: Source) -> Embedder:
    name = "config_sentence_transformers.json"
    model = _read(_Model, source, name)
    prompts = {key: text or "" for key, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise CheckpointError(f"{source.folder / name} has no prompt {brief(model.default_prompt_name)}; repair it")
    pooling = embedder.pooling._replace(final_dimensions=model.truncate_dim)
    return replace(
        embedder, pooling=pooling, prompts=prompts, default_prompt=prompts.get(model.default_prompt_name or "", "")
    )


def _with_preprocessing(embedder: Embedder, source: Source) -> Embedder:
    name = min(source.small_files("sentence_*_config.json"), default="sentence_bert_config.json")
    transformer = _read(_Transformer, source, name)
    chat = transformer.processing_kwargs.chat_template if "message" in transformer.modality_config else None
    if chat is not None and (transformer.do_lower_case or chat.keys() & {"max_length", "truncation", "chat_template"}):
        raise CheckpointError(f"{source.folder / name} changes the chat template's text, which is not implemented")
    own_limit = source.json("tokenizer_config.json").get("model_max_length")
    max_len = transformer.max_seq_length or (own_limit if isinstance(own_limit, int) and own_limit > 0 else None)
    return replace(embedder, chat=chat, lower_case=transformer.do_lower_case, max_len=max_len)


_File = TypeVar("_File", bound=pydantic.BaseModel)


def _read(kind: type[_File], source: Source, name: str) -> _File:
    try:
        return kind.model_validate(source.json(name))
    except pydantic.ValidationError as error:
        raise CheckpointError(f"{source.folder / name} asks for what is not implemented ({explain(error)})") from None
