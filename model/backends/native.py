"""The back end for CPUs. Activations are float32 between its operations, whatever the weights are held in."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..backend import Backend, Context, Drawing, HeadRows, total
from ..cache import RecurrentState
from ..config import Activation, AttentionConfig, ModelConfig
from ..kernels.native import (
    affine,
    attention,
    compiler,
    deltanet,
    experts,
    ffi,
    full_attention,
    isa,
    lora,
    memory,
    norm,
    panels,
    products,
    reductions,
    rope,
    sampling,
)
from ..kernels.native.arithmetic import Arithmetic, Bytes, Floats, Pairs
from ..kernels.native.codes import CodedBytes, CodedFloats
from ..kernels.native.ffi import Cpu
from ..kernels.native.logits import scaled
from ..kernels.native.panels import PANEL, Panels
from ..kernels.native.shorts import Shorts, multiplies_shorts
from ..layers.linear import adapted, matmul
from ..weights.coded import Coded
from ..weights.formats import WeightFormat
from ..weights.int4 import Int4Weight
from ..weights.matrices import Plain
from ..weights.params import Attention, DeltaNet, Experts, LowRank
from ..weights.tower import Affine, LayerNorm


@dataclass(frozen=True, kw_only=True)
class Native(Backend):
    cpu: Cpu
    bfloat16: bool = False  # the cache is bfloat16, and dense products may round their activations to it
    int8_activations: bool = False  # products with packed weights round theirs
    int8_head: bool = False  # the head has an 8-bit copy, which products read
    rounds_tower: bool = False  # to 13 bits: its weights, and on x86 what they meet too

    def __str__(self) -> str:
        threads = f"{self.cpu.threads} thread{'s' * (self.cpu.threads > 1)}"
        rounded = ["8-bit activations"] * self.int8_activations + ["8-bit head"] * self.int8_head
        return f"native kernels ({', '.join([self.cpu.isa.name, threads, *rounded])})"

    @property
    def machine(self) -> str | None:
        return None if self.cpu.folder is None else compiler.digest(sorted(isa.host_features()))

    def load_kernels(self, names: Iterable[str]) -> bool:
        return all(ffi.load(name, self.cpu) for name in names)

    def lay_out(self, weight: Plain, form: WeightFormat, is_head: bool) -> Panels:
        if isinstance(weight, Int4Weight):
            return panels.of_int4(weight)
        if isinstance(weight, Coded):
            return panels.of_coded(weight)
        dtype = jnp.dtype(form.dtype)
        exact = panels.of_dense(weight, jnp.bfloat16 if form.narrow else dtype, dtype)
        return exact.replace(int8=panels.rounded_to_int8(weight, dtype)) if is_head and self.int8_head else exact

    @property
    def widens_weights(self) -> bool:
        return True

    @property
    def applies_turns(self) -> bool:
        return True

    @property
    def rounding(self) -> dict[str, bool]:
        return {"int8_activations": self.int8_activations, "int8_head": self.int8_head}

    def in_bfloat16(self) -> "Native":
        return dataclasses.replace(self, bfloat16=True)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return memory.unwritten(shape, dtype, self.cpu)

    def streamed(self, weight: Panels) -> Panels:
        return weight.int8 if self.int8_head and weight.int8 is not None else weight.replace(int8=None)

    def activation_dtype(self, weights: DTypeLike) -> DTypeLike:
        return jnp.float32

    def cache_dtype(self, weights: DTypeLike) -> DTypeLike:
        return jnp.bfloat16 if self.bfloat16 else jnp.float32

    def scratch_floats(self, config: ModelConfig, form: WeightFormat, slots: int, tokens: int) -> int:
        widths = [2 * a.heads * a.head_dim for a in config.attentions] + [layer.mlp_width for layer in config.layers]
        if e := config.experts:  # each pair's inputs and results, in both products
            widths.append(e.chosen * (3 * config.hidden_size + 4 * e.width))
        if d := config.deltanet:
            widths.append(d.conv_width)
        split = (attention.spare_rows(a, self.cpu) * a.heads * (a.head_dim + 2) for a in config.attentions)
        return (tokens + 1) * max(config.hidden_size, *widths) + max(split, default=0)

    @property
    def head_rows(self) -> HeadRows:
        return HeadRows(sampled=8, scored=32)

    @property
    def batch_invariant(self) -> bool:
        return True

    def embed(self, table: Panels, tokens: jax.Array) -> jax.Array:
        return products.embed(table, tokens, self.cpu)

    def _arithmetic(self, weight: Panels) -> type[Arithmetic]:
        encoding = weight.format.encoding
        if encoding == "coded":
            return CodedBytes if self.int8_activations else CodedFloats
        if encoding == "int16" and multiplies_shorts(self.cpu.isa):
            return Shorts
        if encoding in ("int4", "int8") and self.int8_activations:
            return Bytes
        if encoding == "bfloat16" and self.bfloat16 and self.cpu.isa.has("avx512bf16"):
            return Pairs
        return Floats

    def partial_sums(self, x: jax.Array, weight: Panels, dtype: DTypeLike, live: jax.Array | None = None) -> jax.Array:
        weight = self.streamed(weight)
        return products.multiply(x.astype(jnp.float32), weight, live, self._arithmetic(weight), self.cpu)[None]

    def add_low_rank(self, y: jax.Array, x: jax.Array, p: LowRank, places: jax.Array) -> jax.Array:
        return lora.add_low_rank(y, x.astype(jnp.float32), p, places, self.cpu)

    def swiglu(
        self, x: jax.Array, weight: Panels, live: jax.Array | None = None, activation: Activation = "silu"
    ) -> jax.Array:
        if weight.shape[0] % (2 * PANEL):
            return self.gate(matmul(x, weight, self, live), activation)
        return products.multiply(x.astype(jnp.float32), weight, live, self._arithmetic(weight), self.cpu, activation)

    def gate(self, both: jax.Array, activation: Activation = "silu") -> jax.Array:
        return products.gated(both, activation, self.cpu)

    def experts(self, p: Experts, scores: jax.Array, x: jax.Array, context: Context) -> jax.Array:
        return experts.mixture(p, scores, x[: context.rows].astype(jnp.float32), context, self._arithmetic, self.cpu)

    def scale_logits(self, logits: jax.Array, scale: float, cap: float | None) -> jax.Array:
        return scaled(logits, scale, cap, self.cpu)

    def add_norm(
        self, x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        return norm.add_norm(x, partials, weight, config, self.cpu)

    def rotation(self, config: AttentionConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rope.rotation(config, positions, self.cpu)

    def attention(
        self, p: Attention, pool: jax.Array | None, partials: jax.Array, x: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        assert pool is not None, "native kernels have no gradient, so whole sequences are left to XLA"
        return attention.mix(p, pool, total(partials, context.rows), context, self.cpu)

    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, partials: jax.Array, x: jax.Array, context: Context
    ) -> tuple[RecurrentState, jax.Array]:
        assert pool is not None, "native kernels have no gradient, so whole sequences are left to XLA"
        gates = adapted(x[: context.rows], p.gates, context)
        return deltanet.mix(p, pool, total(partials, context.rows), gates, context, self.cpu)

    def for_tower(self, exact: bool) -> "Native":
        return Native(cpu=self.cpu, rounds_tower=not exact)

    def lay_out_tower(self, weight: jax.Array, dtype: DTypeLike) -> Panels:
        if self.rounds_tower:
            return panels.rounded_to_shorts(weight)
        return panels.of_dense(weight, jnp.float32, jnp.float32)

    def affine(
        self,
        x: jax.Array,
        p: Affine,
        live: jax.Array,
        *,
        norm: LayerNorm | None = None,
        activation: Activation | None = None,
        onto: jax.Array | None = None,
    ) -> jax.Array:
        weight = cast(Panels, p.weight)
        return affine.apply(x, weight, p.bias, live, norm, activation, onto, self._arithmetic(weight), self.cpu)

    def full_attention(self, qkv: jax.Array, live: jax.Array) -> jax.Array:
        return full_attention.attend(qkv, live, self.rounds_tower and multiplies_shorts(self.cpu.isa), self.cpu)

    def argmax(self, x: jax.Array) -> jax.Array:
        return sampling.best(x, None, self.cpu)[0]

    def greedy(self, logits: jax.Array, allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sampling.best(logits, allowed, self.cpu)

    def draw(self, scores: jax.Array, best: jax.Array, drawing: Drawing) -> tuple[jax.Array, jax.Array]:
        return sampling.drawn(scores, best, drawing, self.cpu)

    def all_finite(self, x: jax.Array) -> jax.Array:
        return reductions.by_row(reductions.all_finite, x, jnp.bool_, self.cpu)

    def logsumexp(self, x: jax.Array) -> jax.Array:
        return reductions.by_row(reductions.logsumexp, x, jnp.float32, self.cpu)
