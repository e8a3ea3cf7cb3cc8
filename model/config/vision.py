"""The shape of a vision tower, and how each family's `config.json` gives it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import pydantic
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..base.errors import CheckpointError, explain
from .config import ModelConfig

TowerKind = Literal["qwen3_5", "siglip"]
TOWER_KINDS: dict[str, TowerKind] = {  # by `model_type`
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "idefics3": "siglip",
    "smolvlm": "siglip",
}
QWEN_PIXELS = 65_536, 16_777_216  # the least and the most in an image, by the settings of Qwen3.5's releases
USUAL_SECTIONS = 11, 11, 10  # the rotary pairs of each axis
REFERENCE_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}  # Qwen3.5-4B's `vision_config`
_Gelu = Literal["gelu_pytorch_tanh", "gelu_new"]
_MOST_LAYERS = 256


@dataclass(frozen=True)
class VisionConfig:
    """A transformer over an image's patches. Each square of `merge` x `merge` patches then becomes one token."""

    kind: TowerKind
    layers: int
    width: int
    heads: int
    mlp_width: int
    patch: int  # pixels a side
    merge: int
    table_side: int  # of the square table of learnt positions
    out_width: int  # the language model's
    norm_eps: float = 1e-6
    frames: int = 1  # of a video in one patch. A still image fills them all
    rope_theta: float | None = None  # half of a head's pairs turn by the patch's row, and half by its column
    merger_mlp: bool = False  # merged patches go through an MLP, and else through one matrix
    # For each rotary pair of the language model, what it turns by: 0 is time, 1 a token's row and 2 its column.
    # Empty if an image's tokens have ordinary positions.
    position_axes: tuple[int, ...] = ()

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def patch_size(self) -> int:
        """The values in one."""
        return 3 * self.patch**2

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2


class _TowerRope(BaseModel):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: PositiveFloat = 10_000.0


class _QwenKeys(BaseModel):
    depth: int = Field(default=27, gt=0, le=_MOST_LAYERS)
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    hidden_act: _Gelu = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    rope_parameters: _TowerRope | None = None


class _TextRope(BaseModel):
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = USUAL_SECTIONS


class _QwenText(BaseModel):
    rope_scaling: _TextRope | None = None
    rope_parameters: _TextRope | None = None


class _Qwen(BaseModel):
    vision_config: _QwenKeys
    text_config: _QwenText = _QwenText()


class _SiglipKeys(BaseModel):
    num_hidden_layers: int = Field(default=12, gt=0, le=_MOST_LAYERS)
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: _Gelu = "gelu_pytorch_tanh"
    num_channels: Literal[3] = 3


class _Idefics(BaseModel):
    vision_config: _SiglipKeys
    scale_factor: PositiveInt = 2


def parse_vision(kind: TowerKind, raw: Mapping[str, object], text: ModelConfig) -> VisionConfig:
    """Keys that a config leaves out have transformers' defaults."""
    try:
        config = _qwen(_Qwen.model_validate(raw), text) if kind == "qwen3_5" else _siglip(raw, text)
    except pydantic.ValidationError as error:
        raise CheckpointError(explain(error)) from None
    if config.width % (config.heads * (4 if config.rope_theta else 2)):
        raise CheckpointError(f"a vision tower of width {config.width} can't have {config.heads} heads")
    return config


def _qwen(keys: _Qwen, text: ModelConfig) -> VisionConfig:
    v = keys.vision_config
    sections = (keys.text_config.rope_scaling or keys.text_config.rope_parameters or _TextRope()).mrope_section
    pairs = max((len(attention.frequencies) for attention in text.attentions), default=0)
    return VisionConfig(
        kind="qwen3_5",
        layers=v.depth,
        width=v.hidden_size,
        heads=v.num_heads,
        mlp_width=v.intermediate_size,
        patch=v.patch_size,
        merge=v.spatial_merge_size,
        table_side=math.isqrt(v.num_position_embeddings),
        out_width=text.hidden_size,
        frames=v.temporal_patch_size,
        rope_theta=(v.rope_parameters or _TowerRope()).rope_theta,
        merger_mlp=True,
        position_axes=tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)),
    )


def _siglip(raw: Mapping[str, object], text: ModelConfig) -> VisionConfig:
    keys = _Idefics.model_validate(raw)
    v = keys.vision_config
    return VisionConfig(
        kind="siglip",
        layers=v.num_hidden_layers,
        width=v.hidden_size,
        heads=v.num_attention_heads,
        mlp_width=v.intermediate_size,
        patch=v.patch_size,
        merge=keys.scale_factor,
        table_side=v.image_size // v.patch_size,
        out_width=text.hidden_size,
        norm_eps=v.layer_norm_eps,
    )
