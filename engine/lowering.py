"""The shapes of the programs for one model and cache. It needs no arrays, so it can lower them for any device."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..model.backend import Backend
from ..model.cache import Cache, make_cache
from ..model.weights.params import Params
from ..sched import Buckets, Limits, Plan
from . import programs, sampler
from .program_cache import kept
from .spread import SAME, SPLIT, Spread

# For each program: how its inputs and outputs lie on a mesh, and the inputs that it updates in place.
_SIGNATURES: dict[str, tuple[tuple[Any, ...], Any, tuple[int, ...]]] = {
    "prefill": ((SPLIT, SPLIT, SAME, SAME, SAME), (SPLIT, SAME, SAME), (1,)),
    "decode": ((SPLIT, SPLIT, SAME, SAME, SAME, SAME), (SPLIT, SAME, SAME), (1, 2)),
    "sample": ((SPLIT, SAME, SAME, SAME, SAME), SAME, (1,)),
    "score": ((SPLIT, SAME, SAME), SAME, ()),
    "admit": ((SPLIT, *[SAME] * 6), (SPLIT, SAME), (0, 1)),
}


class Shape(NamedTuple):
    """Names one compiled program."""

    kind: Literal["prefill", "decode", "sample", "score", "admit"]
    size: int = 0  # the bucket: tokens of a prefill, rows of a decode
    probe: Any = None  # the structure and shapes of its `Probe`, if it has one


@functools.lru_cache(maxsize=64)
def _jitted(kind: str, spread: Spread, **static: Any) -> Any:
    """Engines of the same shape share it, and so what JAX has traced."""
    inputs, outputs, donated = _SIGNATURES[kind]
    function = functools.update_wrapper(functools.partial(getattr(programs, kind), **static), getattr(programs, kind))
    del function.__wrapped__
    return jax.jit(spread.on_each(function, inputs, outputs), donate_argnums=donated)


class Programs:
    def __init__(
        self, params: Params, limits: Limits, max_len: int, backend: Backend, spread: Spread | None = None
    ) -> None:
        """`params` has the shapes on one device."""
        self.limits, self.backend, self.max_len, self.spread = limits, backend, max_len, spread or Spread()
        self.params = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
        self.vocab_size = params.config.vocab_size * self.spread.parts
        self.token_buckets = Buckets(limits.block_size, max(limits.token_budget, limits.block_size))
        self.row_buckets = Buckets(1, limits.slots)
        self.most_rows = self.token_buckets.sizes[-1]

    def shapes(self) -> list[Shape]:
        prefills = [Shape("prefill", size) for size in self.token_buckets.sizes]
        decodes = [Shape("decode", size) for size in self.row_buckets.sizes]
        return [Shape("admit"), Shape("sample"), Shape("score"), *prefills, *decodes]

    def shape_of(self, plan: Plan, probe: Any) -> Shape:
        if probe is not None:
            leaves, structure = jax.tree.flatten(probe)
            probe = structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves)
        if not plan.chunks:
            return Shape("decode", self.row_buckets.fit(len(plan.decodes)), probe)
        return Shape(
            "prefill", self.token_buckets.fit(len(plan.decodes) + sum(row.count for row in plan.chunks)), probe
        )

    def new_cache(self) -> Cache:
        """One device's."""
        return make_cache(
            self.params.config,
            self.backend.cache_dtype(self.params.dtype),
            pages=self.limits.pages,
            slots=self.limits.all_slots,
            block_size=self.limits.block_size,
            max_len=self.max_len,
            on_cpu=not self.backend.gpu,
        )

    def masks(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, -(-self.vocab_size // 8)), jnp.uint8)

    def lower(self, shape: Shape, sharding: Any = None) -> jax.stages.Lowered:
        params, slots, vocab = self.params, self.limits.slots, self.vocab_size
        cache, head = jax.eval_shape(self.new_cache), params.replace(layers=())
        state = jax.eval_shape(lambda: sampler.make_state(self.limits.all_slots, np.ones(vocab, bool)))
        hidden = jax.ShapeDtypeStruct(
            (self.most_rows, params.config.hidden_size), self.backend.activation_dtype(params.dtype)
        )
        probe = shape.probe and jax.tree.unflatten(*shape.probe)

        def ints(*sizes: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(sizes, jnp.int32)

        static: dict[str, Any] = {"backend": self.backend}
        args: tuple[Any, ...]
        if shape.kind == "prefill":
            args = params, cache, state, ints(programs.PREFILL_FIELDS, shape.size), probe
            static["most_rows"] = self.most_rows
        elif shape.kind == "decode":
            args = params, cache, state, ints(programs.DECODE_FIELDS, shape.size), self.masks(shape.size), probe
            static["most_steps"] = self.limits.decode_steps
        elif shape.kind == "sample":
            args = head, state, hidden, ints(programs.SAMPLE_FIELDS, slots), self.masks(slots)
        elif shape.kind == "score":
            args = head, hidden, ints(programs.SCORE_FIELDS, self.most_rows)
        else:
            inputs = ints(sampler.SETTINGS_WORDS), ints(vocab), jax.ShapeDtypeStruct((vocab,), jnp.float32)
            args, static = (cache.page_table, state, ints(), ints(cache.page_table.shape[1]), *inputs), {}
        specs = _SIGNATURES[shape.kind][0]
        args = tuple(self.spread.abstract(arg, spec, sharding) for arg, spec in zip(args, specs, strict=True))
        jitted = _jitted(shape.kind, self.spread, **static)
        if self._worth_keeping(shape):
            device = next(iter(sharding.device_set))
            function = kept(jitted.__wrapped__, args, (shape, static), device)
            jitted = jax.jit(function, donate_argnums=_SIGNATURES[shape.kind][2])
        return jitted.lower(*args)

    def _worth_keeping(self, shape: Shape) -> bool:
        """A probe may run the user's function, and no name says what that does."""
        return self.backend.slow_to_lower and shape.kind in ("prefill", "decode") and not shape.probe
