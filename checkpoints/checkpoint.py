"""What a checkpoint says of itself before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..model.base.errors import CheckpointError, brief
from ..model.config import ModelConfig, families
from ..model.config.settings import text_settings
from .files import ADAPTER_CONFIG, MANIFEST, MODELOPT_CONFIG, Hub, Source, locate, missing
from .gguf import choice
from .overrides import overridden
from .schemes import Scheme, parse_scheme
from .stores import ORBAX_FOLDER, read_manifest


@dataclass(frozen=True)
class Checkpoint:
    source: Source | None  # None for the built-in shape, which has no files
    config: ModelConfig
    generation: dict[str, Any]  # generation_config.json
    end_ids: frozenset[int]  # from both configs. The tokenizer may name one more
    settings: dict[str, Any]  # config.json
    scheme: Scheme | None = None  # of its packed tensors

    @property
    def family(self) -> str:
        return str(self.settings["model_type"]).removesuffix("_text")

    @property
    def embeds(self) -> bool:
        """Whether it is saved as an embedding model, which needs no head."""
        named = self.settings.get("architectures")
        bare = isinstance(named, list) and any(str(name).endswith("Model") for name in named)
        return bare or (self.source is not None and self.source.has("modules.json"))


def locate_model(model: str, revision: str | None, hub: Hub | None, with_tokenizer: bool = True) -> Source:
    """A folder, a Hub model or a GGUF file."""
    hub = hub or Hub()
    if not (found := choice.find_files(model, revision, hub)):
        source = locate(model, revision, hub)
        if not source.repository or source.small_files("*.json"):
            return source
        if not (found := choice.from_hub(model, None, revision, hub)):
            return source
    from .gguf.source import open_source  # the package is slow to import

    return open_source(found, hub, with_tokenizer)


def open_checkpoint(
    model: str,
    revision: str | None = None,
    hub: Hub | None = None,
    overrides: Mapping[str, Any] | None = None,
    with_tokenizer: bool = True,
) -> Checkpoint:
    """`overrides` replace keys of config.json."""
    source = locate_model(model, revision, hub, with_tokenizer)
    path = source.folder / "config.json"
    if source.has(ADAPTER_CONFIG) and not source.has(path.name):
        raise CheckpointError(f"{model} is a LoRA adapter; load its base model with enable_lora, and use lora_request")
    if native := source.has(MANIFEST):
        read_manifest(source)  # a newer version is named before anything in it is found strange
    elif (source.folder / ORBAX_FOLDER).is_dir() and not any(source.folder.glob("*.safetensors")):
        raise CheckpointError(
            f"{source.folder / MANIFEST} is missing, so the save or the copy was cut short; repeat it"
        )
    if not source.has(path.name):
        raise missing(path)
    raw = overridden(source.json(path.name), overrides or {})
    quantization = text_settings(raw).get("quantization_config") or _older_quantization(source)
    try:
        config = families.parse_config(raw)
        scheme = Scheme("native") if native else parse_scheme(quantization)
    except CheckpointError as error:
        raise CheckpointError(f"{source.folder if source.weights else path}: {error}") from None
    if source.weights:
        scheme = Scheme("gguf")
    generation = source.json("generation_config.json")

    end_ids: set[int] = set()
    for settings in (raw, text_settings(raw), generation):
        named = settings.get("eos_token_id")
        ids = [] if named is None else named if isinstance(named, list) else [named]
        if not all(type(i) is int for i in ids):
            raise CheckpointError(f"{source.folder}: eos_token_id={brief(named)} must be an id or a list of ids")
        end_ids.update(i for i in ids if 0 <= i < config.vocab_size)
    return Checkpoint(source, config, generation, frozenset(end_ids), raw, scheme)


def _older_quantization(source: Source) -> dict[str, Any] | None:
    """AutoGPTQ and ModelOpt once kept their settings in files of their own."""
    if gptq := source.json("quantize_config.json"):
        return {"quant_method": "gptq"} | gptq
    if modelopt := source.json(MODELOPT_CONFIG):
        return modelopt | {"quant_method": "modelopt"}
    return None


def reference_shape() -> Checkpoint:
    return Checkpoint(
        None, families.parse_config(families.REFERENCE_SETTINGS), {}, frozenset(), families.REFERENCE_SETTINGS
    )
