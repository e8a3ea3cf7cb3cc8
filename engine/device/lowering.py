"""The shapes of the programs for one model and cache. It needs no arrays, so it can lower them for any device."""

import functools
import itertools
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...model.backend import Backend
from ...model.cache import PagedCache
from ...model.weights import adapters
from ...model.weights.params import Params
from ...sched import Buckets, Limits, Plan
from ..common.engine_options import MAX_LOGPROBS
from . import program_cache, programs, sampler
from .mesh import SAME, SPLIT, Mesh
from .speculation import speculate
from .speculation.draft_model import DraftModel
from .speculation.lengths import Drafting, new_cache


class _Signature(NamedTuple):
    """A program, how its inputs and outputs lie on a mesh, and the inputs that it updates in place."""

    program: Any
    inputs: tuple[Any, ...]
    outputs: Any
    donated: tuple[int, ...]


_STEP = SPLIT, SPLIT, SPLIT, SAME, SAME  # the weights, the drafter's, the cache, the sampler's state and the fields
_SIGNATURES = {
    "prefill": _Signature(programs.prefill, (*_STEP, SAME), (SPLIT, SAME, SAME), donated=(2,)),
    "decode": _Signature(programs.decode, (*_STEP, SAME, SAME), (SPLIT, SAME, SAME), donated=(2, 3)),
    "speculate": _Signature(speculate.speculate, (*_STEP, SAME), (SPLIT, SAME, SAME), donated=(2, 3)),
    "catch_up": _Signature(speculate.catch_up, (SPLIT, SPLIT, SAME), SPLIT, donated=(1,)),
    "sample": _Signature(programs.sample, (SPLIT, SAME, SAME, SAME, SAME), SAME, donated=(1,)),
    "score": _Signature(programs.score, (SPLIT, SAME, SAME), SAME, donated=()),
    "admit": _Signature(programs.admit, (SPLIT, *[SAME] * 6), (SPLIT, SAME), donated=(0, 1)),
    "adapt": _Signature(adapters.put_in_place, (SPLIT, SAME, SPLIT), SPLIT, donated=(0,)),
}
_FREE_ROWS = 64  # a GPU multiplies padding too, and beyond so many rows that takes time
_CATCH_UP_BLOCKS = 8  # in one step of a draft model


class Shape(NamedTuple):
    """Names one compiled program."""

    kind: Literal["prefill", "decode", "speculate", "catch_up", "sample", "score", "admit", "adapt"]
    size: int = 0  # the bucket: tokens of a prefill, or rows that decode or speculate
    probe: Any = None  # the structure and shapes of its `Probe`, if it has one
    drafts: int = 0  # the most for a row that speculates


@functools.lru_cache(maxsize=64)
def _jitted(kind: str, mesh: Mesh, **static: Any) -> Any:
    """Engines of the same shape share it, and so what JAX has traced."""
    program, inputs, outputs, donated = _SIGNATURES[kind]
    function = functools.update_wrapper(functools.partial(program, **static), program)  # for its name
    del function.__wrapped__
    return jax.jit(mesh.on_each(function, inputs, outputs), donate_argnums=donated)


class Lowering:
    def __init__(
        self,
        params: Params,
        limits: Limits,
        max_len: int,
        backend: Backend,
        mesh: Mesh | None = None,
        drafting: Drafting | None = None,
        most_logprobs: int = MAX_LOGPROBS,
        adapter_rank: int = 0,
    ) -> None:
        """`params` has the shapes on one device."""
        self.limits = limits
        self.backend = backend
        self.max_len = max_len
        self.most_logprobs = most_logprobs
        self.adapter_rank = adapter_rank
        self.admitting = [Shape("admit"), Shape("adapt")] if limits.adapters else [Shape("admit")]
        self.mesh = mesh or Mesh()
        self.params = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
        self.vocab_size = params.config.vocab_size * self.mesh.tp_size
        self.token_buckets = Buckets(limits.block_size, max(limits.token_budget, limits.block_size))
        self.row_buckets = Buckets(1, limits.slots)
        self.most_rows = self.token_buckets.sizes[-1]
        self.drafting = drafting
        self.drafter = drafting.drafter if drafting else None
        self.most_drafts = drafting.most_drafts(limits.slots, limits.token_budget) if drafting else {}  # by bucket
        self.catch_up = Shape(
            "catch_up", min(self.most_rows // limits.block_size, _CATCH_UP_BLOCKS) * limits.block_size
        )

    def shapes(self) -> list[Shape]:
        prefills = [Shape("prefill", size) for size in self.token_buckets.sizes]
        decodes = [Shape("decode", size) for size in self.row_buckets.sizes]
        return [
            *self.admitting,
            Shape("sample"),
            Shape("score"),
            *prefills,
            *decodes,
            *self._speculating(self.limits.slots),
        ]

    def _speculating(self, rows: int) -> list[Shape]:
        """For up to so many sequences."""
        shapes = [shape for size in self.row_buckets.up_to(rows) for shape in self._checking_steps(size)]
        return [*shapes, self.catch_up] if shapes and isinstance(self.drafter, DraftModel) else shapes

    def _checking_steps(self, size: int) -> list[Shape]:
        """Of a bucket, from the narrowest."""
        most = self.most_drafts.get(size, 0)
        shorter = [drafts for drafts in (1, 3, 7) if drafts < most and size * (drafts + 1) >= _FREE_ROWS]
        return [Shape("speculate", size, drafts=drafts) for drafts in (*shorter, most) if drafts]

    def shapes_within(self, rows: int, tokens: int) -> list[Shape]:
        """All that a job can come to need, with so many sequences and so many prompt tokens still to run.

        Larger ones come first, as a job drains from them to the smaller.
        """
        rows = min(rows, self.limits.slots)
        decodes = [Shape("decode", size) for size in self.row_buckets.up_to(rows)]
        prefills = [Shape("prefill", size) for size in self.token_buckets.up_to(tokens + rows)] if tokens else []
        pairs = itertools.zip_longest(reversed(decodes), reversed(prefills))
        return [shape for pair in pairs for shape in pair if shape] + self._speculating(rows)[::-1]

    def shape_of(self, plan: Plan, probe: Any) -> Shape:
        if probe is not None:
            leaves, structure = jax.tree.flatten(probe)
            probe = structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves)
        if plan.drafts:
            shapes = self._checking_steps(self.row_buckets.fit(len(plan.decodes)))
            return next(shape for shape in shapes if shape.drafts >= plan.drafts)
        if not plan.chunks:
            return Shape("decode", self.row_buckets.fit(len(plan.decodes)), probe)
        tokens = len(plan.decodes) + sum(row.count for row in plan.chunks)
        return Shape("prefill", self.token_buckets.fit(tokens), probe)

    def new_cache(self) -> PagedCache:
        """One device's."""
        limits = self.limits
        cache = new_cache(
            self.params,
            self.backend,
            self.drafter,
            max(self.most_drafts.values(), default=0),
            self.backend.lazy_records(limits.slots),
            window_pages=limits.window_pages if limits.window else None,
            pages=limits.pages,
            slots=limits.all_slots,
            block_size=limits.block_size,
            max_len=self.max_len,
        )
        return cache.replace(adapters=self._new_adapters(limits.adapters)) if limits.adapters else cache

    def _new_adapters(self, places: int) -> adapters.Adapters:
        sizes = {"places": places, "rank": self.adapter_rank, "slots": self.limits.all_slots}
        return adapters.make_adapters(self.params.config, self.params.dtype, **sizes)

    def masks(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, -(-self.vocab_size // 8)), jnp.uint8)

    def lower(self, shape: Shape, sharding: Any = None) -> jax.stages.Lowered:
        signature = _SIGNATURES[shape.kind]
        own, static = self._arguments(shape)
        args = tuple(self.mesh.abstract(arg, spec, sharding) for arg, spec in zip(own, signature.inputs, strict=True))
        jitted = _jitted(shape.kind, self.mesh, **static)
        if self._worth_keeping(shape):
            device = next(iter(sharding.device_set))
            function = program_cache.kept(jitted.__wrapped__, args, (shape, static), device)
            jitted = jax.jit(function, donate_argnums=signature.donated)
        return jitted.lower(*args)

    def executable_place(self, shape: Shape, device: jax.Device) -> Path | None:
        """Where the compiled program is kept, if it is. A probe may run the user's function, which no name covers."""
        if shape.probe or self.mesh.grid or self.backend.machine is None:
            return None
        args, static = self._arguments(shape)
        facts = self.backend.machine, device.id, shape, static, jax.tree.flatten(args)
        return program_cache.place("compiled", facts, device)

    @functools.cached_property
    def _memory_shapes(self) -> tuple[PagedCache, sampler.SamplerState]:
        allowed = np.ones(self.vocab_size, bool)
        state = jax.eval_shape(lambda: sampler.make_state(self.limits.all_slots, allowed, self.most_logprobs))
        return jax.eval_shape(self.new_cache), state

    def _arguments(self, shape: Shape) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The shapes of a program's arguments on one device, and its static keywords."""
        params = self.params
        slots = self.limits.slots
        cache, state = self._memory_shapes
        head = params.replace(layers=())
        activations = self.backend.activation_dtype(params.dtype)
        hidden = jax.ShapeDtypeStruct((self.most_rows, params.config.hidden_size), activations)
        probe = jax.tree.unflatten(*shape.probe) if shape.probe else None
        draft = self.drafting.weights if self.drafting else None
        static = {"backend": self.backend}
        stepping = {**static, "drafter": self.drafter}

        match shape.kind:
            case "prefill":
                fields = _ints(programs.PREFILL_FIELDS, shape.size)
                return (params, draft, cache, state, fields, probe), {**stepping, "most_rows": self.most_rows}
            case "decode":
                fields = _ints(programs.DECODE_FIELDS, shape.size)
                args = params, draft, cache, state, fields, self.masks(shape.size)
                return (*args, probe), {**stepping, "most_steps": self.limits.decode_steps}
            case "speculate":
                fields = _ints(speculate.SPECULATE_FIELDS, shape.size)
                args = params, draft, cache, state, fields, self.masks(shape.size)
                return args, {**stepping, "most_drafts": shape.drafts}
            case "catch_up":
                return (draft, cache, _ints(programs.PREFILL_FIELDS, shape.size)), {"drafter": self.drafter}
            case "sample":
                return (head, state, hidden, _ints(programs.SAMPLE_FIELDS, slots), self.masks(slots)), static
            case "score":
                return (head, hidden, _ints(programs.SCORE_FIELDS, self.most_rows)), {
                    **static,
                    "top": self.most_logprobs,
                }
            case "admit":
                slot = _ints()
                tables = programs.slot_tables(cache)
                rows = jax.tree.map(lambda table: _ints(*table.shape[1:]), tables)
                settings = _ints(sampler.SETTINGS_WORDS)
                seen = _ints(self.vocab_size)
                bias = jax.ShapeDtypeStruct((self.vocab_size,), jnp.float32)
                return (tables, state, slot, rows, settings, seen, bias), {}
            case "adapt":
                return (cache.adapters.table, _ints(), jax.eval_shape(lambda: self._new_adapters(1).table)), {}

    def _worth_keeping(self, shape: Shape) -> bool:
        """A probe may run the user's function, and no name says what that does."""
        return (
            self.backend.slow_to_lower and shape.kind not in ("sample", "score", "admit", "adapt") and not shape.probe
        )


def _ints(*sizes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, jnp.int32)
