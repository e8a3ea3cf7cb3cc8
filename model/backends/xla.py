"""The reference back end, all in plain JAX. It is what `forward` differentiates."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..backend import Backend, HeadRows, total
from ..cache import RecurrentState
from ..config import AttentionConfig, ModelConfig
from ..context import Context
from ..kernels.xla import attention, deltanet, linear, norm, rope
from ..weights.formats import WeightFormat
from ..weights.params import Attention, DeltaNet, specs


@dataclass(frozen=True, kw_only=True)
class Xla(Backend):
    def __str__(self) -> str:
        return "XLA kernels"

    def scratch_floats(self, config: ModelConfig, form: WeightFormat, slots: int, tokens: int) -> int:
        a, d = config.attention, config.deltanet
        rows, blocks, span = attention.bite(self.gpu)
        floats = span * (4 * max(rows, blocks) * a.kv_width + 256 * blocks * a.heads)
        if d:
            floats += 4 * deltanet.rows_at_once(self.gpu) * d.value_width * d.key_dim
        if form.any_int4:
            floats += 3 * max(spec.shape[0] * spec.shape[1] for spec in specs(config) if spec.kind == "projection")
        if form.own_head and self._unpacks(slots):
            floats += 2 * config.vocab_size * config.hidden_size
        return floats

    def _unpacks(self, rows: int) -> bool:
        """Whether a product of so many rows unpacks its whole int4 matrix first."""
        return True

    @property
    def head_rows(self) -> HeadRows:
        return HeadRows(sampled=64, scored=128) if self.gpu else HeadRows(sampled=4, scored=32)

    def embed(self, table: jax.Array, tokens: jax.Array) -> jax.Array:
        if not self.split:
            return table[tokens].astype(jnp.float32)
        return table.at[tokens].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)

    def partial_sums(self, x: jax.Array, weight: Any, dtype: Any, live: jax.Array | None = None) -> jax.Array:
        return linear.partial_sums(x, weight, dtype, self.gpu)

    def swiglu(self, x: jax.Array, weight: Any, live: jax.Array | None = None) -> jax.Array:
        return self.gate(total(self.partial_sums(x, weight, x.dtype), len(x)))

    def gate(self, both: jax.Array) -> jax.Array:
        return linear.gate(both)

    def add_norm(
        self, x: jax.Array, parts: jax.Array | None, weight: jax.Array, dtype: Any, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        return norm.add_norm(x, parts, weight, dtype, config)

    def rotation(self, config: AttentionConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rope.rotation(config, positions)

    def attention(
        self, p: Attention, pool: jax.Array | None, parts: jax.Array, x: jax.Array, context: Context
    ) -> tuple[jax.Array | None, jax.Array]:
        return attention.mix(p, pool, parts, x, context)

    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, parts: jax.Array, x: jax.Array, context: Context
    ) -> tuple[RecurrentState | None, jax.Array]:
        return deltanet.mix(p, pool, parts, x, context)

    def argmax(self, x: jax.Array) -> jax.Array:
        return x.argmax(-1).astype(jnp.int32)

    def all_finite(self, x: jax.Array) -> jax.Array:
        return jnp.isfinite(x).all(-1)

    def sum(self, x: jax.Array) -> jax.Array:
        return x.sum(-1)

    def cumsum(self, x: jax.Array) -> jax.Array:
        return jnp.cumsum(x, axis=-1)

    def logsumexp(self, x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(x, axis=-1)


def for_default_device() -> Xla:
    return Xla(gpu=jax.default_backend() != "cpu")
