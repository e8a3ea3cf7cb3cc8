"""Opens a GGUF file as a `Source`, with the small files of the checkpoint that it was made from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...model.base.errors import CheckpointError
from ..files import Source
from .architectures import settings_of
from .container import Container
from .vocabulary import StoredVocabulary


@dataclass(frozen=True, kw_only=True)
class GgufSource(Source):
    container: Container = field(compare=False, repr=False)


def open_source(paths: Sequence[Path], with_tokenizer: bool) -> GgufSource:
    """`paths` are all its parts. A tokenizer that the user replaces is not read, and so can't be refused."""
    container = Container(paths)
    try:
        vocabulary = StoredVocabulary(container)
        made = {"config.json": settings_of(container), "generation_config.json": vocabulary.generation()}
    except CheckpointError as error:
        raise CheckpointError(f"{container.path}: {error}") from None
    files = {name: json.dumps(content).encode() for name, content in made.items()}
    try:
        files |= vocabulary.files() if with_tokenizer else {}
    except CheckpointError as error:
        raise CheckpointError(f"{container.path}: {error}; set tokenizer to the model that it was made from") from None
    return GgufSource(container.path, weights=tuple(paths), made=files, container=container)
