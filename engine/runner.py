"""Owns what lives on the device, and turns the scheduler's plans into calls of compiled programs."""

import concurrent.futures
import functools
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..model.cache import Cache, make_cache
from ..model.kernels import Kernels
from ..model.params import Params
from ..sched import Buckets, Limits, Plan
from . import programs, sampler
from .progress import Progress
from .sampler import SamplerState, Samples, Settings


class Shape(NamedTuple):
    """Names one compiled program."""

    kind: Literal["prefill", "decode", "sample", "admit"]
    size: int = 0  # the bucket: tokens of a prefill, rows of a decode


class Programs:
    """The programs for one model and cache. It works from shapes alone, so it can lower them for any device."""

    def __init__(self, params: Params, limits: Limits, max_len: int, kernels: Kernels) -> None:
        self.limits, self.kernels, self.max_len = limits, kernels, max_len
        self.params = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
        self.token_buckets = Buckets(limits.block_size, max(limits.token_budget, limits.block_size))
        self.row_buckets = Buckets(1, limits.slots)

    def shapes(self) -> list[Shape]:
        prefills = [Shape("prefill", size) for size in self.token_buckets.sizes]
        return [Shape("admit"), Shape("sample"), *prefills, *(Shape("decode", n) for n in self.row_buckets.sizes)]

    def shape_of(self, plan: Plan) -> Shape:
        if plan.chunks:
            return Shape("prefill", self.token_buckets.fit(len(plan.decodes) + sum(row.count for row in plan.chunks)))
        return Shape("decode", self.row_buckets.fit(len(plan.decodes)))

    def new_cache(self) -> Cache:
        return make_cache(
            self.params.config,
            self.params.embedding.dtype,
            pages=self.limits.pages,
            slots=self.limits.slots,
            block_size=self.limits.block_size,
            max_len=self.max_len,
            on_cpu=not self.kernels.gpu,
        )

    def masks(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, -(-self.params.config.vocab_size // 8)), jnp.uint8)

    def lower(self, shape: Shape, sharding: Any = None) -> jax.stages.Lowered:
        config, slots = self.params.config, self.limits.slots
        cache = jax.eval_shape(self.new_cache)
        state = jax.eval_shape(lambda: sampler.make_state(slots, np.ones(config.vocab_size, bool)))
        ints = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
        static: dict[str, Any] = {"kernels": self.kernels}
        args: tuple[Any, ...]
        if shape.kind == "prefill":
            args = (self.params, cache, state, ints((programs.PREFILL_FIELDS, shape.size)))
        elif shape.kind == "decode":
            args = (self.params, cache, state, ints((programs.DECODE_FIELDS, shape.size)), self.masks(shape.size))
            static["most_steps"] = self.limits.decode_steps
        elif shape.kind == "sample":
            hidden = jax.ShapeDtypeStruct((slots, config.hidden_size), self.params.embedding.dtype)
            args = (
                self.params.replace(layers=()),
                state,
                hidden,
                ints((programs.SAMPLE_FIELDS, slots)),
                self.masks(slots),
            )
        else:
            bias = jax.ShapeDtypeStruct((config.vocab_size,), jnp.float32)
            args, static = (state, ints(()), ints((sampler.SETTINGS_WORDS,)), ints(bias.shape), bias), {}
        args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
        return getattr(programs, shape.kind).lower(*args, **static)


class Runner:
    def __init__(self, params: Params, limits: Limits, max_len: int, kernels: Kernels, allowed: np.ndarray) -> None:
        self.params, self._allowed = params, allowed
        self.programs = Programs(params, limits, max_len, kernels)
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        self._no_counts, self._no_bias = (jnp.zeros(len(allowed), dtype) for dtype in (jnp.int32, jnp.float32))
        self._no_masks: dict[int, jax.Array] = {}
        self._memory: tuple[Cache, SamplerState] | None = None
        self._allocated()

    def drop_memory(self) -> None:
        """After a failed call the donated arrays may be gone. They are made anew when next needed."""
        self._memory = None

    def _allocated(self) -> tuple[Cache, SamplerState]:
        if self._memory is None:
            self._memory = self.programs.new_cache(), sampler.make_state(self.programs.limits.slots, self._allowed)
        return self._memory

    def missing(self, plan: Plan) -> list[Shape]:
        """The programs that must be compiled before `plan` can run."""
        shapes = [self.programs.shape_of(plan), Shape("admit"), Shape("sample")]
        return [shape for shape in shapes if shape not in self.compiled]

    def compile(self, shapes: Iterable[Shape]) -> None:
        """Tracing needs the interpreter, so it is done here. XLA compiles the traced programs side by side."""
        if not (missing := [shape for shape in shapes if shape not in self.compiled]):
            return
        pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        try:
            with Progress("Compiling", len(missing), "program", keep=False) as progress:
                futures = {shape: pool.submit(self.programs.lower(shape).compile) for shape in missing}
                for shape, future in futures.items():
                    self.compiled[shape] = future.result()
                    progress.update(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def admit(self, slot: int, settings: Settings, seen: np.ndarray | None, bias: np.ndarray | None) -> None:
        cache, state = self._allocated()
        rows = self._no_counts if seen is None else seen, self._no_bias if bias is None else bias
        self._memory = cache, self.compiled[Shape("admit")](state, np.int32(slot), settings.pack(), *rows)

    def launch(self, plan: Plan, masks: dict[int, np.ndarray]) -> Samples | jax.Array:
        """Starts a call and returns without waiting: its samples [steps, rows], or else an array to wait on.

        `masks` has the banned tokens, as bits, of those among the sampled rows that have any.
        """
        (cache, state), shape, limits = self._allocated(), self.programs.shape_of(plan), self.programs.limits
        if shape.kind == "decode":
            fields = programs.pack_decode(plan.decodes, shape.size)
            banned = self._stack(masks, shape.size)
            cache, state, result = self.compiled[shape](self.params, cache, state, fields, banned)
        else:
            fields = programs.pack_prefill(plan, shape.size, limits.block_size)
            cache, result = self.compiled[shape](self.params, cache, state, fields)
            if rows := programs.sampled_rows(plan):
                head, fields = self.params.replace(layers=()), programs.pack_sample(rows, limits.slots)
                state, result = self.compiled[Shape("sample")](
                    head, state, result, fields, self._stack(masks, limits.slots)
                )
        self._memory = cache, state
        if isinstance(result, Samples):
            result.token.copy_to_host_async()
        return result

    def _stack(self, masks: dict[int, np.ndarray], rows: int) -> np.ndarray | jax.Array:
        if not masks and rows in self._no_masks:
            return self._no_masks[rows]
        stacked = np.zeros(self.programs.masks(rows).shape, np.uint8)
        for row, mask in masks.items():
            stacked[row] = mask
        return stacked if masks else self._no_masks.setdefault(rows, jax.device_put(stacked))
