"""Rotary position embeddings: the frequencies of each kind of scaling."""

import math

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from ..errors import CheckpointError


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

    def need(self, name: str) -> float:
        if (value := getattr(self, name)) is None:
            raise CheckpointError(f"RoPE scaling of type {self.rope_type!r} needs {name}")
        return value


def frequencies(rope: RopeSettings, head_dim: int) -> tuple[tuple[float, ...], float]:
    """Returns each rotated pair's radians a position, and the factor on the rotated values."""
    dims = int(head_dim * rope.partial_rotary_factor)
    if dims % 2 or not 0 < dims <= head_dim:
        raise CheckpointError(f"RoPE can't rotate {dims} of a head's {head_dim} dimensions")
    plain = rope.rope_theta ** -(np.arange(0, dims, 2) / dims)
    if rope.rope_type == "default":
        return tuple(plain.tolist()), 1.0

    # Each kind of scaling slows the low frequencies by `factor`. They differ in the share of each that stays as it is.
    kept, scale = np.zeros(len(plain)), 1.0
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        low, high = rope.need("low_freq_factor"), rope.need("high_freq_factor")
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    elif rope.rope_type == "yarn":
        kept, scale = _yarn_kept(rope, dims), _yarn_scale(rope)
    elif rope.rope_type != "linear":
        raise CheckpointError(f"RoPE scaling {rope.rope_type!r} is not implemented (only llama3, linear and yarn are)")
    return tuple((plain * (kept + (1 - kept) / rope.need("factor"))).tolist()), scale


def _yarn_kept(rope: RopeSettings, dims: int) -> np.ndarray:
    def pair_with(turns: float) -> float:
        """The index of the pair that turns so often over the original context."""
        return dims / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)

    first, last = pair_with(rope.beta_fast or 32), pair_with(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    return 1 - np.clip((np.arange(dims // 2) - first) / ((last - first) or 1e-3), 0, 1)


def _yarn_scale(rope: RopeSettings) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.need("factor"), 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
