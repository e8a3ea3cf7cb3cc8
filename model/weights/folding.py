"""Moves the input scales of turns into the operations before them, where they cost nothing.

The result is an ordinary model with other norms, as AWQ makes. A GPU runs it with no more kernels, and other engines
read it. Its projections see other inputs than the original's, so it is not for adapters.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .coded import Coded
from .int4 import Int4Weight
from .matrices import LaidOut, Packed, Stack, Weight
from .params import Attention, Layer, Linear, Params
from .specs import Spec

_AFTER_A_NORM = ("q_proj", "k_proj", "v_proj", "in_proj_qkv", "in_proj_z", "gate_proj", "up_proj")

Tree = TypeVar("Tree")


def can_fold(piece: Spec) -> bool:
    """Each expert's down projection has inputs of its own, and a mixer's heads share what comes before its output."""
    module = piece.name.split(".")[-2]
    return piece.name.startswith("layers.") and (
        module in _AFTER_A_NORM or (module == "down_proj" and not piece.experts)
    )


def folded(tree: Tree) -> Tree:
    """Shares the large arrays. A turn that can't be folded stays, and so does any tree but `Params`."""
    if not isinstance(tree, Params):
        return tree
    return tree.replace(layers=tuple(_layer(layer, tree.config.norm_offset) for layer in tree.layers))


def _layer(layer: Layer, offset: float) -> Layer:
    mixer = layer.mixer
    if isinstance(mixer, Attention):
        norm, (qkv,) = _into_norm(layer.mixer_norm, offset, [mixer.qkv])
        layer = layer.replace(mixer_norm=norm, mixer=mixer.replace(qkv=qkv))
    else:
        norm, (qkvz, gates) = _into_norm(layer.mixer_norm, offset, [mixer.qkvz, mixer.gates])
        layer = layer.replace(mixer_norm=norm, mixer=mixer.replace(qkvz=qkvz, gates=gates))

    experts = layer.experts
    if experts and not experts.norms:
        readers = [layer.gate_up, experts.gate_up, experts.router]
        norm, (gate_up, routed, router) = _into_norm(layer.mlp_norm, offset, readers)
        experts = experts.replace(gate_up=routed, router=router)
    else:
        norm, (gate_up,) = _into_norm(layer.mlp_norm, offset, [layer.gate_up])
    if experts and experts.norms:
        own, (routed,) = _into_norm(experts.norms.input, offset, [experts.gate_up])
        experts = experts.replace(gate_up=routed, norms=experts.norms.replace(input=own))
    gate_up, down = _into_up_projection(gate_up, layer.down) if gate_up and layer.down else (gate_up, layer.down)
    return layer.replace(mlp_norm=norm, gate_up=gate_up, down=down, experts=experts)


def _pieces(weight: Weight) -> Sequence[Any]:
    return weight.pieces if isinstance(weight, Stack) else [weight]


def _with_pieces(linear: Linear, pieces: Sequence[Any]) -> Linear:
    return linear.replace(weight=Stack(tuple(pieces)) if isinstance(linear.weight, Stack) else pieces[0])


def _shared_scales(linears: Sequence[Linear]) -> jax.Array | None:
    """Those that every packed matrix among them has, with no rotation. The dense ones can take any."""
    pieces = [piece for linear in linears for piece in _pieces(linear.weight)]
    turns = [piece.turn for piece in pieces if isinstance(piece, Packed)]
    if not turns or any(isinstance(piece, LaidOut) for piece in pieces):
        return None
    if any(turn is None or turn.rotation > 1 for turn in turns):
        return None
    first, *others = (turn.scales for turn in turns if turn)
    return first if all(jnp.array_equal(first, other) for other in others) else None


def _taking_scaled(linear: Linear, scales: jax.Array) -> Linear:
    def changed(piece: Any) -> Any:
        return piece.replace(turn=None) if isinstance(piece, Packed) else (piece / scales).astype(piece.dtype)

    return _with_pieces(linear, [changed(piece) for piece in _pieces(linear.weight)])


def _into_norm(norm: jax.Array, offset: float, readers: list[Linear | None]) -> tuple[jax.Array, list[Any]]:
    """`readers` are all the projections of its output."""
    scales = _shared_scales([reader for reader in readers if reader])
    if scales is None:
        return norm, readers
    return (norm + offset) * scales - offset, [reader and _taking_scaled(reader, scales) for reader in readers]


def _into_up_projection(gate_up: Linear, down: Linear) -> tuple[Linear, Linear]:
    scales = _shared_scales([down])
    pieces = _pieces(gate_up.weight)
    if scales is None or any(isinstance(piece, Coded | LaidOut) for piece in pieces):
        return gate_up, down
    factors = jnp.concatenate([jnp.ones_like(scales), scales])
    scaled = list(map(_with_scaled_rows, pieces, jnp.split(factors, len(pieces))))
    bias = None if gate_up.bias is None else gate_up.bias * factors
    return _with_pieces(gate_up, scaled).replace(bias=bias), _taking_scaled(down, scales)


def _with_scaled_rows(weight: jax.Array | Int4Weight, factors: jax.Array) -> jax.Array | Int4Weight:
    if not isinstance(weight, Int4Weight):
        return (weight * factors[:, None]).astype(weight.dtype)
    padded = jnp.pad(factors, (0, weight.scales.shape[1] - len(factors)))
    return weight.replace(scales=(weight.scales * padded).astype(weight.dtype))
