"""A GGUF model's vision tower, which is a file of its own, as the checkpoint that it was made from has it."""

import functools
from collections.abc import Mapping

import numpy as np

from ...model.base.errors import CheckpointError, brief
from ...model.config.vision import QWEN_PIXELS, TowerKind
from ...model.weights.tower import TOWER_NAMES, Shape
from ..files import Source
from ..stores import stamp
from . import blocks
from .choice import projector_of
from .container import Container, StoredTensor
from .keys import Keys

Json = dict[str, object]

_TYPES = {"qwen3_5": "qwen3vl_merger", "siglip": "idefics3"}
_SECOND_FRAME = "v.patch_embd.weight.1"
_TILES_A_SIDE = 4  # in a file from before the converter stated it


class Projector:
    def __init__(self, container: Container, kind: TowerKind, layers: int, width: int) -> None:
        self._container = container
        self._stamp = stamp([container.path])
        modules = _modules(container, kind, layers, width)
        self._frames: dict[str, list[StoredTensor]] = {}  # the converter cuts a video's kernel into one for each frame
        for stored, tensor in container.tensors.items():
            module, _, part = stored.removesuffix(".1").rpartition(".")
            if module not in modules or not blocks.is_decodable(tensor.type):
                raise CheckpointError(f"{tensor} is not implemented, or has no place in a tower of these settings")
            frames = self._frames.setdefault(f"{modules[module]}.{part}", [])
            frames.insert(len(frames) if stored == _SECOND_FRAME else 0, tensor)

    @functools.cached_property
    def spare_shapes(self) -> Mapping[str, Shape]:
        return {name: _joined_shape(frames) for name, frames in self._frames.items()}

    def read_spare(self, name: str) -> np.ndarray:
        frames = [
            blocks.as_floats(self._container.read(each), each.type).reshape(each.shape) for each in self._frames[name]
        ]
        return np.stack(frames, axis=2) if len(frames) > 1 else frames[0]

    def identity(self) -> object | None:
        return self._stamp if stamp([self._container.path]) == self._stamp else None


def _joined_shape(frames: list[StoredTensor]) -> Shape:
    shape = frames[0].shape
    return (*shape[:2], len(frames), *shape[2:]) if len(frames) > 1 else shape


def _modules(container: Container, kind: TowerKind, layers: int, width: int) -> dict[str, str]:
    """The checkpoint's name for each of the file's."""
    names = TOWER_NAMES[kind]
    up, down = "ffn_up", "ffn_down"
    if (bias := container.tensors.get("v.blk.0.ffn_down.bias")) and bias.shape != (width,):  # older converters' way
        up, down = down, up
    qkv = ["attn_qkv"] if len(names.qkv) == 1 else ["attn_q", "attn_k", "attn_v"]
    in_layer = {
        "ln1": names.attention_norm,
        "attn_out": names.out,
        "ln2": names.mlp_norm,
        up: names.up,
        down: names.down,
    }
    in_layer |= dict(zip(qkv, names.qkv, strict=True))
    modules = {"v.patch_embd": names.patches, "v.position_embd": names.positions, "v.post_ln": names.norm}
    modules |= dict(zip(["mm.model.fc"] if kind == "siglip" else ["mm.0", "mm.2"], names.merger, strict=True))
    for index in range(layers):
        modules |= {f"v.blk.{index}.{stored}": f"{names.layer}.{index}.{own}" for stored, own in in_layer.items()}
    return modules


def open_projector(source: Source, kind: TowerKind, hidden_size: int) -> tuple[Projector, Json, Json]:
    """With what it amounts to in config.json, and in preprocessor_config.json."""
    container = Container([projector_of(source)])
    keys = Keys(container.keys, "clip.")
    try:
        found = keys.get("vision.projector_type", str) or keys.need("projector_type", str)
        if found != _TYPES[kind] or keys.need("vision.projection_dim", int) != hidden_size:
            raise CheckpointError(f"it is a projector of type {brief(found)} that doesn't fit {source.folder.name}")
        keys.expect("use_gelu", True)
        settings, processor = _qwen(keys) if kind == "qwen3_5" else _siglip(keys)
        processor |= {name: keys.need(f"vision.{name}", list[float]) for name in ("image_mean", "image_std")}
        layers = keys.need("vision.block_count", int)
        width = keys.need("vision.embedding_length", int)
    except CheckpointError as error:
        raise CheckpointError(f"{container.path}: {error}") from None
    return Projector(container, kind, min(layers, len(container.tensors)), width), settings, processor


def _sizes(keys: Keys, layers: str, heads: str) -> Json:
    names = {layers: "block_count", heads: "attention.head_count", "patch_size": "patch_size"}
    names |= {"hidden_size": "embedding_length", "intermediate_size": "feed_forward_length"}
    return {name: keys.need(f"vision.{key}", int) for name, key in names.items()}


def _qwen(keys: Keys) -> tuple[Json, Json]:
    patch = keys.need("vision.patch_size", int)
    merge = keys.get("vision.spatial_merge_size", int) or 2
    side = keys.need("vision.image_size", int) // max(patch, 1)
    tower = _sizes(keys, "depth", "num_heads") | {"spatial_merge_size": merge, "num_position_embeddings": side**2}
    processor: Json = {"patch_size": patch, "merge_size": merge}
    for name, usual in zip(("min_pixels", "max_pixels"), QWEN_PIXELS, strict=True):  # the converter leaves them out
        processor[name] = keys.get(f"vision.image_{name}", int) or usual
    return {"vision_config": tower}, processor


def _siglip(keys: Keys) -> tuple[Json, Json]:
    tile = keys.need("vision.image_size", int)
    tower = _sizes(keys, "num_hidden_layers", "num_attention_heads") | {"image_size": tile}
    tower["layer_norm_eps"] = keys.need("vision.attention.layer_norm_epsilon", float)
    longest = keys.get("vision.preproc_image_size", int) or _TILES_A_SIDE * tile
    processor: Json = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}
    return {"vision_config": tower, "scale_factor": keys.need("vision.projector.scale_factor", int)}, processor
