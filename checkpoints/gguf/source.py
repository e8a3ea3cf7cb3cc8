"""Opens a GGUF file as a `Source`, with the small files of the checkpoint that it was made from."""

import json
from dataclasses import dataclass, field

from ...model.base.errors import CheckpointError
from ..files import Hub, Source
from .architectures import settings_of
from .choice import GgufFiles
from .container import Container
from .vocabulary import StoredVocabulary


@dataclass(frozen=True, kw_only=True)
class GgufSource(Source):
    container: Container = field(compare=False, repr=False)


def open_source(found: GgufFiles, hub: Hub, with_tokenizer: bool) -> GgufSource:
    """A tokenizer that the user replaces is not read, and so can't be refused."""
    container = Container(found.parts)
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
    return GgufSource(
        container.path,
        hub=hub,
        weights=tuple(found.parts),
        made=files,
        projectors=tuple(found.projectors),
        repository_of_projectors=found.repository,
        container=container,
    )
