"""The back end for NVIDIA cards: the Pallas kernels that are named in it, and XLA's versions of the rest."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax

from ..cache import RecurrentState
from ..config import ModelConfig
from ..context import Context
from ..kernels.pallas import Card
from ..kernels.xla import attention, deltanet, linear
from ..weights.int4 import TILE_OUT, Int4Weight
from ..weights.params import Attention, DeltaNet
from .xla import Xla

# The int4 kernel unpacks the weights anew for each tile of rows. With more rows than this, XLA unpacks them once.
MOST_KERNEL_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class Pallas(Xla):
    kernels: tuple[str, ...]  # by their names in `cards.KERNELS`
    card: Card = field(default_factory=Card)
    gpu: bool = True

    def __str__(self) -> str:
        return f"Pallas kernels ({', '.join(sorted(self.kernels))})"

    def _unpacks(self, rows: int) -> bool:
        return "int4_matmul" not in self.kernels or rows > MOST_KERNEL_ROWS

    @property
    def slow_to_lower(self) -> bool:
        return not self.card.interpret  # the interpreter's programs call back into Python, and can't be kept

    def partial_sums(self, x: jax.Array, weight: Any, dtype: Any, live: jax.Array | None = None) -> jax.Array:
        if not isinstance(weight, Int4Weight) or self._unpacks(len(x)):
            return super().partial_sums(x, weight, dtype)
        from ..kernels.pallas import int4_matmul

        return int4_matmul.partial_sums(*linear.in_order(x, weight), self.card)

    def swiglu(self, x: jax.Array, weight: Any, live: jax.Array | None = None) -> jax.Array:
        if not isinstance(weight, Int4Weight) or self._unpacks(len(x)) or weight.shape[0] % TILE_OUT:
            return super().swiglu(x, weight)
        from ..kernels.pallas import int4_matmul

        return int4_matmul.swiglu(*linear.in_order(x, weight), self.card)

    def add_norm(
        self, x: jax.Array, parts: jax.Array | None, weight: jax.Array, dtype: Any, config: ModelConfig
    ) -> tuple[jax.Array, jax.Array]:
        if "add_norm" not in self.kernels:
            return super().add_norm(x, parts, weight, dtype, config)
        from ..kernels.pallas import residual

        return residual.add_norm(x, parts, weight, dtype, config, self.card)

    def attention(
        self, p: Attention, pool: jax.Array | None, parts: jax.Array, x: jax.Array, context: Context
    ) -> tuple[jax.Array | None, jax.Array]:
        if "attention" not in self.kernels or pool is None or context.batch is None:
            return super().attention(p, pool, parts, x, context)
        from ..kernels.pallas import attention_step, paged_attention

        if context.batch.blocks is None:
            return attention_step.attention_step(p, pool, parts, context, self.card)
        return attention.mix(p, pool, parts, x, context, functools.partial(paged_attention.attend, card=self.card))

    def deltanet(
        self, p: DeltaNet, pool: RecurrentState | None, parts: jax.Array, x: jax.Array, context: Context
    ) -> tuple[RecurrentState | None, jax.Array]:
        from ..kernels.pallas import delta_scan, delta_step

        halves: dict[str, Any] = {}
        if "delta_step" in self.kernels:
            halves["decode"] = functools.partial(delta_step.delta_step, card=self.card)
        if "delta_scan" in self.kernels:
            halves["prefill"] = functools.partial(delta_scan.prefill, card=self.card)
        return deltanet.mix(p, pool, parts, x, context, **halves)
