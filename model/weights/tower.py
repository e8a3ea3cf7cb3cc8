"""A vision tower's weights, and the tensors of each family's checkpoints that they are made from."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from ..config.vision import VisionConfig
from .matrices import Weight


class Affine(struct.PyTreeNode):
    weight: Weight  # [out, in]
    bias: jax.Array | None  # float32 [out]


class LayerNorm(struct.PyTreeNode):
    weight: jax.Array  # float32 [width]
    bias: jax.Array
    eps: float = struct.field(pytree_node=False)


class Stem(struct.PyTreeNode):
    projection: Affine  # of a patch's values, in the order (channel, y, x)
    positions: jax.Array  # float32 [table side, table side, width]


class TowerLayer(struct.PyTreeNode):
    attention_norm: LayerNorm
    qkv: Affine  # all queries, then all keys, then all values
    out: Affine
    mlp_norm: LayerNorm
    up: Affine
    down: Affine


class Merger(struct.PyTreeNode):
    norm: LayerNorm  # of each patch
    hidden: Affine | None
    out: Affine


class Tower(struct.PyTreeNode):
    stem: Stem
    layers: tuple[TowerLayer, ...]
    merger: Merger


class TowerNames(NamedTuple):
    """A family's modules. Those of a layer follow `layer`, with its number."""

    patches: str
    positions: str
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str
    up: str
    down: str
    norm: str
    merger: tuple[str, ...]


TOWER_NAMES = {
    "qwen3_5": TowerNames(
        patches="visual.patch_embed.proj",
        positions="visual.pos_embed",
        layer="visual.blocks",
        attention_norm="norm1",
        qkv=("attn.qkv",),
        out="attn.proj",
        mlp_norm="norm2",
        up="mlp.linear_fc1",
        down="mlp.linear_fc2",
        norm="visual.merger.norm",
        merger=("visual.merger.linear_fc1", "visual.merger.linear_fc2"),
    ),
    "siglip": TowerNames(
        patches="vision_model.embeddings.patch_embedding",
        positions="vision_model.embeddings.position_embedding",
        layer="vision_model.encoder.layers",
        attention_norm="layer_norm1",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        mlp_norm="layer_norm2",
        up="mlp.fc1",
        down="mlp.fc2",
        norm="vision_model.post_layernorm",
        merger=("connector.modality_projection.proj",),
    ),
}

Shape = tuple[int, ...]
ReadTensor = Callable[[str, Shape], jax.Array]  # float32, by its name and the shape that it must have
HoldMatrix = Callable[[jax.Array], Weight]


def build_tower(config: VisionConfig, read: ReadTensor, hold: HoldMatrix) -> Tower:
    """It reads a module at a time, and can be traced for its shapes."""
    names = TOWER_NAMES[config.kind]
    width = config.width

    def norm(module: str) -> LayerNorm:
        return LayerNorm(read(f"{module}.weight", (width,)), read(f"{module}.bias", (width,)), config.norm_eps)

    def affine(modules: list[str], outputs: int, inputs: int, biased: bool = True) -> Affine:
        rows = outputs // len(modules)
        weight = hold(jnp.concatenate([read(f"{module}.weight", (rows, inputs)) for module in modules]))
        bias = jnp.concatenate([read(f"{module}.bias", (rows,)) for module in modules]) if biased else None
        return Affine(weight, bias)

    def layer(at: str) -> TowerLayer:
        return TowerLayer(
            attention_norm=norm(f"{at}.{names.attention_norm}"),
            qkv=affine([f"{at}.{module}" for module in names.qkv], 3 * width, width),
            out=affine([f"{at}.{names.out}"], width, width),
            mlp_norm=norm(f"{at}.{names.mlp_norm}"),
            up=affine([f"{at}.{names.up}"], config.mlp_width, width),
            down=affine([f"{at}.{names.down}"], width, config.mlp_width),
        )

    frames = (config.frames,) if config.kind == "qwen3_5" else ()
    kernel = read(f"{names.patches}.weight", (width, 3, *frames, config.patch, config.patch))
    kernel = kernel.reshape(width, 3, config.frames, -1).sum(2).reshape(width, -1)
    projection = Affine(hold(kernel), read(f"{names.patches}.bias", (width,)))
    side = config.table_side
    positions = read(f"{names.positions}.weight", (side * side, width)).reshape(side, side, width)
    layers = tuple(layer(f"{names.layer}.{index}") for index in range(config.layers))
    merged = config.merged_width
    hidden = affine([names.merger[0]], merged, merged) if config.merger_mlp else None
    out = affine([names.merger[-1]], config.out_width, merged, biased=config.merger_mlp)
    return Tower(Stem(projection, positions), layers, Merger(norm(names.norm), hidden, out))


def tensor_shapes(config: VisionConfig) -> dict[str, Shape]:
    """What a checkpoint must have."""
    shapes = {}

    def note(name: str, shape: Shape) -> jax.Array:
        shapes[name] = shape
        return jnp.zeros(shape, jnp.float32)

    jax.eval_shape(lambda: build_tower(config, note, lambda matrix: matrix))
    return shapes
