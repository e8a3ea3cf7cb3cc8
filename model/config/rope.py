"""Rotary position embeddings: the frequencies of each kind of scaling."""

import math
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from ..base.errors import CheckpointError


class RopeSettings(BaseModel, allow_inf_nan=False):
    """`rope_parameters` of a Hugging Face config."""

    rope_type: str
    rope_theta: PositiveFloat
    partial_rotary_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: list[PositiveFloat] | None = None
    long_factor: list[PositiveFloat] | None = None

    def need(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise CheckpointError(f"RoPE scaling of type {self.rope_type!r} needs {name}")
        return value


class Rope(NamedTuple):
    """Fields of an `AttentionConfig`."""

    frequencies: tuple[float, ...]
    rope_scale: float = 1.0
    long_from: int | None = None
    long_frequencies: tuple[float, ...] = ()


def resolve(rope: RopeSettings, head_dim: int, max_positions: int) -> Rope:
    dims = int(head_dim * rope.partial_rotary_factor)
    if dims % 2 or not 0 < dims <= head_dim:
        raise CheckpointError(f"RoPE can't rotate {dims} of a head's {head_dim} dimensions")
    if rope.rope_type == "proportional":  # the whole head is paired, and the slow pairs stand still
        pairs = np.arange(0, head_dim, 2)
        turning = np.where(pairs < dims, rope.rope_theta ** -(pairs / head_dim), 0)
        return Rope(tuple((turning / (rope.factor or 1)).tolist()))
    plain = rope.rope_theta ** -(np.arange(0, dims, 2) / dims)
    if rope.rope_type == "default":
        return Rope(tuple(plain.tolist()))
    if rope.rope_type == "longrope":
        return _longrope(rope, plain, max_positions)

    # Each kind of scaling slows the low frequencies by `factor`. They differ in the share of each that stays as it is.
    kept = np.zeros(len(plain))
    scale = 1.0
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        low = rope.need("low_freq_factor")
        high = rope.need("high_freq_factor")
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    elif rope.rope_type == "yarn":
        kept = _yarn_kept(rope, dims)
        scale = _yarn_scale(rope)
    elif rope.rope_type != "linear":
        raise CheckpointError(
            f"RoPE scaling {rope.rope_type!r} is not implemented "
            "(only llama3, linear, yarn, longrope and proportional are)"
        )
    return Rope(tuple((plain * (kept + (1 - kept) / rope.need("factor"))).tolist()), scale)


def _longrope(rope: RopeSettings, plain: np.ndarray, max_positions: int) -> Rope:
    def slowed(name: str) -> tuple[float, ...]:
        if len(rope.need(name)) != len(plain):
            raise CheckpointError(f"{name} has {len(rope.need(name))} entries for {len(plain)} rotated pairs")
        return tuple((plain / rope.need(name)).tolist())

    original = rope.original_max_position_embeddings
    factor = max(rope.factor or max_positions / original, 1)
    scale = rope.attention_factor or math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    return Rope(slowed("short_factor"), scale, original, slowed("long_factor"))


def _yarn_kept(rope: RopeSettings, dims: int) -> np.ndarray:
    def pair_with(turns: float) -> float:
        """The index of the pair that turns so often over the original context."""
        return dims / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)

    first = pair_with(rope.beta_fast or 32)
    last = pair_with(rope.beta_slow or 1)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, dims - 1)
    return 1 - np.clip((np.arange(dims // 2) - first) / ((last - first) or 1e-3), 0, 1)


def _yarn_scale(rope: RopeSettings) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.need("factor"), 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
