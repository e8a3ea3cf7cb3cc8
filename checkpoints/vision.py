"""What a checkpoint says of images: its tower's shape, its processor's settings, and where the tower's tensors are."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from ..model.base.errors import CheckpointError, brief
from ..model.config.vision import TOWER_KINDS, TowerKind, VisionConfig, parse_vision
from ..model.weights.names import is_of_tower
from ..model.weights.tower import Shape, tensor_shapes
from .checkpoint import Checkpoint

_BUFFERS = ".position_ids", ".inv_freq"  # that some saves have, and that follow from the config


class SpareTensors(Protocol):
    """By the names of a Hugging Face checkpoint."""

    @property
    def spare_shapes(self) -> Mapping[str, Shape]: ...

    def read_spare(self, name: str) -> np.ndarray: ...

    def identity(self) -> object | None: ...


class Vision(NamedTuple):
    config: VisionConfig
    processor: Mapping[str, object] | None  # None if the checkpoint lacks the file
    projector: SpareTensors | None = None  # a GGUF model's second file. Unset: the tower is among the model's tensors


def tower_kind(checkpoint: Checkpoint) -> TowerKind | None:
    """Of the tower that it seems to have. It reads and fetches nothing."""
    source = checkpoint.source
    if source and source.weights:
        kind = "siglip" if checkpoint.family == "llama" else TOWER_KINDS.get(checkpoint.family)
        return kind if source.projectors else None
    return TOWER_KINDS.get(checkpoint.family) if "vision_config" in checkpoint.settings else None


def open_vision(checkpoint: Checkpoint, name: str) -> Vision:
    """It may fetch a GGUF model's projector. `name` is the model's, for messages."""
    source = checkpoint.source
    family = checkpoint.family
    kind = tower_kind(checkpoint)
    if family.startswith("gemma"):
        raise CheckpointError(f"images are not implemented for Gemma ({family}); use Qwen3.5 or SmolVLM")
    if source is None or kind is None:
        lack = "mmproj file beside it" if source and source.weights else "vision tower"
        raise CheckpointError(f"{name} takes no images, as it has no {lack}; use Qwen3.5 or SmolVLM")
    if source.weights:
        from .gguf.projector import open_projector  # the package is slow to import

        projector, settings, processor = open_projector(source, kind, checkpoint.config.hidden_size)
        config = parse_vision(kind, {"text_config": checkpoint.settings} | settings, checkpoint.config)
        return Vision(config, processor, projector)
    try:
        config = parse_vision(kind, checkpoint.settings, checkpoint.config)
    except CheckpointError as error:
        raise CheckpointError(f"{source.folder / 'config.json'}: {error}") from None
    found = source.json("processor_config.json").get("image_processor") or source.json("preprocessor_config.json")
    return Vision(config, found if found and isinstance(found, dict) else None)


def check_tower(config: VisionConfig, shapes: Mapping[str, Shape], name: str) -> None:
    """`shapes` are those of a model's spare tensors."""
    expected = tensor_shapes(config)
    own = {tensor: shape for tensor, shape in shapes.items() if is_of_tower(tensor) and not tensor.endswith(_BUFFERS)}
    if not own:
        raise CheckpointError(f"{name} takes no images, as its weights were saved without the vision tower")
    fix = "use a release whose vision tower is whole, and in 16 bits"
    for tensor, shape in expected.items():
        if tensor not in own:
            raise CheckpointError(f"{name} lacks the tensor {tensor}; {fix}")
        if own[tensor] != shape:
            raise CheckpointError(
                f"tensor {tensor} of {name} has shape {list(own[tensor])} where its config implies {list(shape)}; {fix}"
            )
    if unknown := own.keys() - expected.keys():
        raise CheckpointError(f"{name} has an unknown tensor {brief(min(unknown), 200)}; {fix}")
