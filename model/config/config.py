"""The shape of a decoder. Every family is one of these: see `families.py`."""

from dataclasses import dataclass, field, replace
from typing import Literal

Mixer = Literal["attention", "deltanet"]
Activation = Literal["silu", "gelu", "sigmoid"]  # of a gate. GELU is in its tanh form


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
    window: int | None = None  # a query sees so many keys, its own included
    scale: float | None = None  # of the scores. Unset: 1 / sqrt(head_dim)
    v_norm: bool = False  # values are normed by head, with no weight
    k_as_v: bool = False  # values come from the keys' projection
    kv_layer: int | None = None  # it makes no keys and values, and reads those of this earlier layer
    long_from: int | None = None  # a context that may grow beyond this has `long_frequencies` throughout
    long_frequencies: tuple[float, ...] = ()

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    def for_context(self, max_len: int) -> "AttentionConfig":
        is_long = self.long_from is not None and max_len > self.long_from
        return replace(self, frequencies=self.long_frequencies) if is_long else self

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
class ExpertsConfig:
    count: int
    chosen: int  # for each token
    width: int
    normalised: bool = True  # the chosen ones' shares sum to 1, and else those of all
    shared_gate: bool = False  # the layer's dense MLP is a shared expert, with a sigmoid gate
    own_norms: bool = False  # the router and the experts norm the stream for themselves, and both results are normed

    def share_read(self, tokens: int) -> float:
        """The share of the experts that so many tokens choose, if routing is even."""
        return 1 - (1 - self.chosen / self.count) ** tokens


@dataclass(frozen=True)
class LayerConfig:
    """Two branches that are added to the residual stream: a mixer, and then an MLP or experts or both."""

    mixer: AttentionConfig | DeltaNetConfig
    mlp_width: int  # 0 for no dense MLP
    mlp_bias: bool = False
    activation: Activation = "silu"
    experts: ExpertsConfig | None = None
    out_norms: bool = False  # each branch's result is normed too
    branch_scale: float = 1.0  # multiplies each branch's result
    stream_scale: bool = False  # a learnt number multiplies the whole stream at the end

    @property
    def kind(self) -> Mixer:
        return "attention" if isinstance(self.mixer, AttentionConfig) else "deltanet"

    @property
    def window(self) -> int | None:
        return self.mixer.window if isinstance(self.mixer, AttentionConfig) else None

    @property
    def kv_layer(self) -> int | None:
        return self.mixer.kv_layer if isinstance(self.mixer, AttentionConfig) else None


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    norm_eps: float
    norm_offset: float = 0.0  # RMS norms scale by offset + weight
    tied_head: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    layer_input_width: int = 0  # of an input that each layer gets from the token itself
    dual_chunk_from: int | None = None  # the length beyond which dual chunk attention, not implemented, would differ
    short_context: int | None = None  # the default context, as a longer one has LongRoPE's long factors throughout
    headless: bool = False  # an embedding model with no head of its own. It is run as if tied, and gives no logits
    # These only name an adapter's modules, so two configs that differ in them are still equal.
    family: str = field(default="", compare=False, repr=False)
    multimodal: bool = field(default=False, compare=False, repr=False)

    @property
    def longest_sequence(self) -> int:
        return min(self.max_positions, self.dual_chunk_from or self.max_positions)

    @property
    def default_context(self) -> int:
        return min(self.max_positions, self.short_context or self.max_positions)

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        return tuple(layer.kind for layer in self.layers)

    @property
    def kinds_of_layer(self) -> tuple[LayerConfig, ...]:
        return tuple(dict.fromkeys(self.layers))

    @property
    def attentions(self) -> tuple[AttentionConfig, ...]:
        """Each kind that it has."""
        return tuple(dict.fromkeys(layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)))

    @property
    def sliding_window(self) -> int | None:
        return max((layer.window for layer in self.layers if layer.window), default=None)

    # Each of these is that of the first layer to have one.

    @property
    def deltanet(self) -> DeltaNetConfig | None:
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetConfig)), None)

    @property
    def experts(self) -> ExpertsConfig | None:
        return next((layer.experts for layer in self.layers if layer.experts), None)

    def one_layer(self, mixer: Mixer) -> "ModelConfig":
        """With only its first layer of that kind."""
        return replace(self, layers=(self.layers[self.mixers.index(mixer)],))
