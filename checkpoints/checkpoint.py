"""What a checkpoint says of itself before any weight is read."""

from dataclasses import dataclass
from typing import Any

from ..model import families
from ..model.config import ModelConfig
from ..model.errors import CheckpointError, brief
from .files import Source, locate, read_json


@dataclass(frozen=True)
class Checkpoint:
    source: Source | None  # None for the built-in shape, which has no files
    config: ModelConfig
    generation: dict[str, Any]  # generation_config.json
    end_ids: frozenset[int]  # from both configs. The tokenizer may name one more


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    source = locate(model, revision)
    path = source.folder / "config.json"
    raw = read_json(path, required=True)
    try:
        config = families.parse_config(raw)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    generation = read_json(source.folder / "generation_config.json")

    end_ids: set[int] = set()
    for settings in (raw, families.text_settings(raw), generation):
        named = settings.get("eos_token_id")
        ids = [] if named is None else named if isinstance(named, list) else [named]
        if not all(type(i) is int for i in ids):
            raise CheckpointError(f"{source.folder}: eos_token_id={brief(named)} must be an id or a list of ids")
        end_ids.update(i for i in ids if 0 <= i < config.vocab_size)
    return Checkpoint(source, config, generation, frozenset(end_ids))


def reference_shape() -> Checkpoint:
    return Checkpoint(None, families.parse_config(families.REFERENCE_SETTINGS), {}, frozenset())
