"""The shape of a decoder. Every family is one of these: see `families.py`."""

from dataclasses import dataclass
from typing import Literal

Mixer = Literal["attention", "deltanet"]


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # RoPE's radians a position, one for each rotated pair of a head's leading dims
    rope_scale: float = 1.0  # multiplies the rotated dims
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # each query head comes with a sigmoid gate for its output

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim * (2 if self.gated else 1)

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """The channels of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    mixers: tuple[Mixer, ...]  # one a layer
    attention: AttentionConfig
    deltanet: DeltaNetConfig | None
    max_positions: int
    norm_eps: float
    norm_offset: float = 0.0  # RMS norms scale by offset + weight
    mlp_bias: bool = False
    tied_head: bool = False
    sliding_window: int | None = None  # not implemented: the engine refuses a context that it would cut

    @property
    def longest_sequence(self) -> int:
        return min(self.max_positions, self.sliding_window or self.max_positions)
