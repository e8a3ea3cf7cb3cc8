"""The back end for NVIDIA cards: the Pallas kernels that are named in it, and XLA's versions of the rest."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.typing import DTypeLike

from ..backend import Context, Loops, Matrix
from ..cache import RecurrentState
from ..config import Activation, AttentionConfig, ModelConfig
from ..kernels.pallas import Card
from ..kernels.xla import attention, deltanet, experts
from ..weights import int8
from ..weights.coded import Coded
from ..weights.formats import WeightFormat
from ..weights.int4 import TILE_OUT, Int4Weight
from ..weights.int8 import WithInt8
from ..weights.matrices import Packed, as_stored_takes
from ..weights.params import Attention, DeltaNet, Experts
from .xla import Xla


def takes_heads(a: AttentionConfig) -> bool:
    """Whether the attention kernel suits a layer."""
    return a.head_dim in (64, 128, 256) and a.heads <= 64 * a.kv_heads


@dataclass(frozen=True, kw_only=True)
class Pallas(Xla):
    kernels: tuple[str, ...]  # by their names in `cards.KERNELS`
    card: Card = field(default_factory=Card)
    gpu: bool = True
    loops: Loops = "fixed"
    int8_head: bool = False  # a dense head has an 8-bit copy, which products of few rows read

    def __str__(self) -> str:
        return f"Pallas kernels ({', '.join([*sorted(self.kernels), *['8-bit head'] * self.int8_head])})"

    def lazy_records(self, rows: int) -> int:
        tuning = self.card.tuning
        return tuning.lazy_records if "delta_step" in self.kernels and rows >= tuning.fewest_lazy_rows else 0

    def lay_out(self, weight: Matrix, form: WeightFormat, is_head: bool) -> Matrix:
        return (
            int8.with_copy(weight.astype(form.dtype))
            if is_head and self.int8_head and not isinstance(weight, Packed)
            else weight
        )

    @property
    def rounding(self) -> dict[str, bool]:
        return super().rounding | {"int8_head": self.int8_head}

    def streamed(self, weight: Matrix, rows: int = 1) -> Matrix:
        if not isinstance(weight, WithInt8):
            return weight
        rounded = self.int8_head and rows <= self.card.tuning.most_int8_head_rows and not self._unpacks(rows)
        return weight.int8 if rounded else weight.exact

    def scratch_floats(self, config: ModelConfig, form: WeightFormat, slots: int, tokens: int) -> int:
        floats = super().scratch_floats(config, form, slots, tokens)
        if config.deltanet and "delta_scan" in self.kernels:  # two square matrices for each block and head
            blocks = min(tokens, tokens // self.block_size + slots)
            return max(floats, blocks * config.deltanet.value_heads * 2 * self.block_size**2)
        return floats

    def _unpacks(self, rows: int) -> bool:
        return "int4_matmul" not in self.kernels or rows > self.card.tuning.most_kernel_rows

    @property
    def slow_to_lower(self) -> bool:
        return not self.card.interpret  # the interpreter's programs call back into Python, and can't be kept

    def embed(self, table: Matrix, tokens: jax.Array) -> jax.Array:
        return super().embed(table.exact if isinstance(table, WithInt8) else table, tokens)

    def partial_sums(self, x: jax.Array, weight: Matrix, dtype: DTypeLike, live: jax.Array | None = None) -> jax.Array:
        if isinstance(weight, WithInt8):
            weight = self.streamed(weight, len(x))
            x = int8.doubled(x) if isinstance(weight, Int4Weight) else x
        if not isinstance(weight, Int4Weight) or self._unpacks(len(x)):
            return super().partial_sums(x, weight, dtype)
        from ..kernels.pallas import int4_matmul

        return int4_matmul.partial_sums(*as_stored_takes(x, weight), self.card)

    def swiglu(
        self, x: jax.Array, weight: Matrix, live: jax.Array | None = None, activation: Activation = "silu"
    ) -> jax.Array:
        if not isinstance(weight, Int4Weight) or self._unpacks(len(x)) or weight.shape[0] % TILE_OUT:
            return super().swiglu(x, weight, live, activation)
        from ..kernels.pallas import int4_matmul

        return int4_matmul.swiglu(*as_stored_takes(x, weight), self.card, activation)

    def experts(self, p: Experts, scores: jax.Array, x: jax.Array, context: Context) -> jax.Array:
        if "experts" not in self.kernels or any(isinstance(each.weight, Coded) for each in (p.gate_up, p.down)):
            return super().experts(p, scores, x, context)
        from ..kernels.pallas.experts import fewest_rows, grouped

        kernel = functools.partial(grouped, card=self.card)
        return experts.mixture(p, scores, x, context, kernel, fewest_rows(p, self.card))

    def add_norm(
        self, x: jax.Array, partials: jax.Array | None, weight: jax.Array, dtype: DTypeLike, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        if "add_norm" not in self.kernels or x.shape[1] != config.hidden_size:
            return super().add_norm(x, partials, weight, dtype, config)
        from ..kernels.pallas import residual

        return residual.add_norm(x, partials, weight, dtype, config, self.card)

    def attention(
        self, p: Attention, pool: jax.Array | None, partials: jax.Array, x: jax.Array, context: Context
    ) -> tuple[jax.Array | None, jax.Array]:
        if (
            "attention" not in self.kernels
            or pool is None
            or context.batch is None
            or not takes_heads(context.attention)
        ):
            return super().attention(p, pool, partials, x, context)
        from ..kernels.pallas import attention_step, paged_attention

        if context.batch.blocks is None:
            return attention_step.attention_step(p, pool, partials, context, self.card)
        return attention.mix(p, pool, partials, x, context, functools.partial(paged_attention.attend, card=self.card))

    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, partials: jax.Array, x: jax.Array, context: Context
    ) -> tuple[RecurrentState | None, jax.Array]:
        from ..kernels.pallas import delta_scan, delta_step

        halves: dict[str, Any] = {}
        if "delta_step" in self.kernels:
            halves["decode"] = functools.partial(delta_step.delta_step, card=self.card)
        if "delta_scan" in self.kernels:
            halves["prefill"] = functools.partial(delta_scan.prefill, card=self.card)
        return deltanet.mix(p, pool, partials, x, context, **halves)
