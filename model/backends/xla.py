"""The reference back end, all in plain JAX. It is what `forward` differentiates."""

from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..backend import Backend, Context, Drawing, HeadRows, total
from ..cache import RecurrentState
from ..config import Activation, AttentionConfig, ModelConfig
from ..kernels.xla import attention, deltanet, experts, linear, norm, rope, sampling, tower
from ..weights.coded import Coded
from ..weights.formats import WeightFormat
from ..weights.matrices import Plain, dequantize, selected
from ..weights.params import Attention, DeltaNet, Experts, LowRank
from ..weights.specs import specs
from ..weights.tower import Affine, LayerNorm


@dataclass(frozen=True, kw_only=True)
class Xla(Backend):
    def __str__(self) -> str:
        return "XLA kernels"

    def scratch_floats(self, config: ModelConfig, form: WeightFormat, slots: int, tokens: int) -> int:
        d = config.deltanet
        rows, blocks, span = attention.bite(self.gpu)
        bites = (4 * max(rows, blocks) * a.kv_width + 256 * blocks * a.heads for a in config.attentions)
        floats = span * max(bites, default=0)
        if e := config.experts:  # each tile's inputs and results, and the expert in hand
            height = experts.tile_height(tokens, e, 8)
            places = experts.most_tiles(tokens, e, height) * height
            floats += places * (3 * config.hidden_size + e.width) + 6 * e.width * config.hidden_size
        if d:
            floats += 4 * deltanet.rows_at_once(self.gpu) * d.value_width * d.key_dim
        if form.any_packed:
            projections = (spec.shape for spec in specs(config) if spec.kind == "projection" and not spec.experts)
            floats += 3 * max(outputs * inputs for outputs, inputs in projections)
        if (form.own_head and self._unpacks(slots)) or form.any_coded:
            floats += 2 * config.vocab_size * config.hidden_size
        return floats

    def _unpacks(self, rows: int) -> bool:
        """Whether a product of so many rows unpacks its whole int4 matrix first."""
        return True

    @property
    def head_rows(self) -> HeadRows:
        return HeadRows(sampled=64, scored=128) if self.gpu else HeadRows(sampled=4, scored=32)

    def embed(self, table: jax.Array | Coded, tokens: jax.Array) -> jax.Array:
        def rows(array: jax.Array) -> jax.Array:
            if not self.split:
                return array[tokens]
            return array.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        return dequantize(selected(table, rows)).astype(jnp.float32)

    def partial_sums(self, x: jax.Array, weight: Plain, dtype: DTypeLike, live: jax.Array | None = None) -> jax.Array:
        return linear.partial_sums(x, weight, dtype, self.gpu)

    def add_low_rank(self, y: jax.Array, x: jax.Array, p: LowRank, places: jax.Array) -> jax.Array:
        return linear.add_low_rank(y, x, p, places)

    def swiglu(
        self,
        x: jax.Array,
        weight: Plain,
        live: jax.Array | None = None,
        activation: Activation = "silu",
    ) -> jax.Array:
        return self.gate(total(self.partial_sums(x, weight, x.dtype), len(x)), activation)

    def gate(self, both: jax.Array, activation: Activation = "silu") -> jax.Array:
        return linear.gate(both, activation)

    def experts(self, p: Experts, scores: jax.Array, x: jax.Array, context: Context) -> jax.Array:
        return experts.mixture(p, scores, x, context)

    def scale_logits(self, logits: jax.Array, scale: float, cap: float | None) -> jax.Array:
        if cap is None:
            return logits * scale
        return jnp.where(jnp.isfinite(logits), cap * jnp.tanh(logits * (scale / cap)), jnp.nan)

    def add_norm(
        self, x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        return norm.add_norm(x, partials, weight, dtype, config)

    def rotation(self, config: AttentionConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rope.rotation(config, positions)

    def attention(
        self, p: Attention, pool: jax.Array | None, partials: jax.Array, x: jax.Array, context: Context
    ) -> tuple[jax.Array | None, jax.Array]:
        return attention.mix(p, pool, partials, x, context)

    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, partials: jax.Array, x: jax.Array, context: Context
    ) -> tuple[RecurrentState | None, jax.Array]:
        return deltanet.mix(p, pool, partials, x, context)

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
        dtype = p.weight.dtype
        x = tower.layer_norm(x, norm) if norm else x
        y = total(self.partial_sums(x.astype(dtype), cast(Plain, p.weight), dtype), len(x))
        if p.bias is not None:
            y += p.bias
        if activation:
            y = linear.activate(y, activation)
        return y.astype(dtype) if onto is None else onto + y

    def full_attention(self, qkv: jax.Array, live: jax.Array) -> jax.Array:
        return tower.full_attention(qkv, live, self.gpu)

    def argmax(self, x: jax.Array) -> jax.Array:
        return x.argmax(-1).astype(jnp.int32)

    def greedy(self, logits: jax.Array, allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In one pass. A logit that isn't finite becomes infinity, and so shows as the row's maximum."""

        def first_largest(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
            return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

        scores = jnp.where(jnp.isfinite(logits), jnp.where(allowed, logits, -jnp.inf), jnp.inf)
        ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        neutral = jnp.float32(-jnp.inf), jnp.int32(len(allowed) - 1)
        peak, token = jax.lax.reduce((scores, ids), neutral, first_largest, (1,))
        return token, peak < jnp.inf

    def all_finite(self, x: jax.Array) -> jax.Array:
        return jnp.isfinite(x).all(-1)

    def draw(self, scores: jax.Array, best: jax.Array, drawing: Drawing) -> tuple[jax.Array, jax.Array]:
        return sampling.draw(scores, best, drawing, unroll=self.loops == "fixed")

    def logsumexp(self, x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(x, axis=-1)


def for_default_device() -> Xla:
    return Xla(gpu=jax.default_backend() != "cpu")
