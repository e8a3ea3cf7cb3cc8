"""The device's measured limits, and the least time that a piece of work could take on it."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp

from ...engine.common.engine_options import EngineOptions
from ...engine.device.hardware import choose_backend
from ...engine.device.layout import Layout
from ...model.backend import Backend
from ...model.backends.xla import Xla
from ...model.config import AttentionConfig, ModelConfig
from ...model.kernels.xla.linear import contract
from ...model.weights.formats import WeightFormat
from ...model.weights.specs import specs


def best_seconds(run: Callable[[], Any], calls: int = 1, repeats: int = 5) -> float:
    """Of one call, after a first that compiles. `calls` are queued together, which hides the cost of dispatch."""
    jax.block_until_ready(run())
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(calls)])
        times.append((time.perf_counter() - start) / calls)
    return min(times)


@dataclass(frozen=True)
class Floors:
    bandwidth: float  # bytes a second
    matmul: float  # floating-point operations a second

    @staticmethod
    def measure(options: EngineOptions, config: ModelConfig) -> "Floors":
        """Reads an array that no cache holds, and multiplies two large ones: bfloat16 on a GPU, float32 on a CPU."""
        gpu = jax.default_backend() != "cpu"
        calls, side, dtype = (8, 8192, jnp.bfloat16) if gpu else (1, 2048, jnp.float32)
        product = jax.jit(functools.partial(contract, "ri,oi->ro"))
        data = jnp.ones((1 << (17 if gpu else 15), 4096), jnp.float32)
        row = jnp.ones((1, 4096), jnp.float32)
        total = jax.jit(jnp.sum)
        reading = min(best_seconds(lambda: total(data), calls), best_seconds(lambda: product(row, data), calls))
        bandwidth = max(data.nbytes / reading, _native_bandwidth(options, config))
        square = jax.random.normal(jax.random.key(0), (side, side), dtype)  # a GPU multiplies constants faster
        return Floors(bandwidth, 2 * side**3 / best_seconds(lambda: product(square, square), calls))

    def with_native_product(self, backend: Backend, form: WeightFormat) -> "Floors":
        """Native kernels multiply faster than XLA, by a factor that depends on the weights' format."""
        if isinstance(backend, Xla):
            return self
        from . import native_floors

        operations, run = native_floors.product(cast(Any, backend), form)
        return Floors(self.bandwidth, max(self.matmul, operations / best_seconds(run, repeats=200)))

    def about(self) -> dict[str, float]:
        return {"read_gb_per_s": round(self.bandwidth / 1e9, 1), "matmul_tflop_per_s": round(self.matmul / 1e12, 3)}

    def seconds(self, moved: float, operations: float) -> float:
        return max(moved / self.bandwidth, operations / self.matmul)

    def prefill(self, config: ModelConfig, layout: Layout, rows: int, tokens: int) -> float:
        operations = tokens * _token_operations(config) + _attention_operations(config, tokens)
        return self.seconds(layout.weights_read(rows * tokens), rows * operations)

    def decode(self, config: ModelConfig, layout: Layout, rows: int, prompt: int, steps: int) -> float:
        """The rows run in as few groups as `max_num_seqs` allows."""
        groups = math.ceil(rows / layout.limits.slots)
        moved = groups * layout.decode_bytes([prompt + steps // 2] * (rows // groups))
        moved += layout.cache_traffic([prompt + steps // 2] * (rows % groups))
        operations = rows * (_token_operations(config) + 2 * config.vocab_size * config.hidden_size)
        return steps * self.seconds(moved, operations)


def _native_bandwidth(options: EngineOptions, config: ModelConfig) -> float:
    """0 unless the options lead to native kernels."""
    if jax.default_backend() != "cpu" or options.kernels not in ("auto", "native"):
        return 0
    wishes = EngineOptions(kernels=options.kernels, num_threads=options.num_threads)
    backend = choose_backend(wishes, jax.devices()[:1], config, WeightFormat(jnp.float32))
    if isinstance(backend, Xla):
        return 0
    from . import native_floors

    return max(size / best_seconds(run) for size, run in native_floors.reads(cast(Any, backend)))


def _token_operations(config: ModelConfig) -> float:
    chosen = config.experts.share_read(1) if config.experts else 1
    projections = [spec for spec in specs(config) if spec.kind == "projection"]
    return 2 * sum(math.prod(spec.shape) * (chosen if spec.experts else 1) for spec in projections)


def _attention_operations(config: ModelConfig, tokens: int) -> float:
    """Of one prompt."""
    total = 0.0
    for layer in config.layers:
        if isinstance(a := layer.mixer, AttentionConfig):
            seen = min(tokens, a.window or tokens)
            total += 4 * a.heads * a.head_dim * seen * (tokens - seen / 2)
    return total
