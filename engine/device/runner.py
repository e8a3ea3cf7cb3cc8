"""Owns what lives on the device, and turns the scheduler's plans into calls of compiled programs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...checkpoints.adapters import Adapter
from ...model.backend import Backend
from ...model.cache import PagedCache
from ...model.config import ModelConfig
from ...model.decoder import Probe
from ...model.weights.adapters import NO_ADAPTER, table_of
from ...model.weights.params import Params
from ...sched import Plan, Row
from . import programs, sampler
from .compiler import Compiler
from .lowering import Lowering, Shape
from .mesh import SAME
from .programs import Scored
from .sampler import SampledTokens, SamplerSettings, SamplerState
from .speculation import speculate
from .speculation.backlog import Backlog
from .speculation.draft_model import DraftModel


class Call(NamedTuple):
    """A plan, and what its requests add to it."""

    plan: Plan
    masks: dict[int, np.ndarray]  # the banned tokens, as bits, of those among the sampled rows that have any
    scored: list[Scored]
    probe: Probe | None
    pooled: bool = False  # a row wants its final states


class Outcome(NamedTuple):
    """A call's results. They are on the device, and may not be ready yet."""

    sampled: SampledTokens | None  # [steps, sampled rows]
    scores: SampledTokens | None  # [1, scored tokens]
    records: list[Any]  # for each probed layer: [rows, hidden] of a prefill, [steps, rows, hidden] of a decode
    last: jax.Array  # ready when the call has ended
    drafts: jax.Array | None = None  # [rows]: how many were checked
    caught_up: bool = False  # a draft model had to do that first
    final_states: jax.Array | None = None  # [rows and more, hidden], of a prefill that is `pooled`


class Runner:
    def __init__(self, params: Params, lowering: Lowering, allowed: np.ndarray, draft: Any = None) -> None:
        """allowed: bool [vocab], the ids that may be sampled. `draft` is the drafter's weights."""
        self.params: Params | None = params
        self.draft = draft
        self.backlog: Backlog | None = None  # of a draft model
        self.lowering = lowering
        self.limits = lowering.limits
        self._allowed = allowed
        self._mesh = lowering.mesh
        self._devices = self._mesh.devices
        self.compiler = self._new_compiler()
        self._compiles_dropped = 0
        self._zeros: dict[tuple[Any, ...], jax.Array] = {}
        self._memory: tuple[PagedCache, SamplerState] | None = None
        self._adapter_places: dict[bytes, int] = {}  # by digest, from the least recently admitted
        self._allocated()

    @property
    def backend(self) -> Backend:
        return self.lowering.backend

    # Calls

    def place_adapter(self, adapter: Adapter, config: ModelConfig, in_use: Collection[bytes]) -> int:
        """Sends it to the device, unless it is there. Calls run in order, so those in flight still see the old one."""
        cache, state = self._allocated()
        places = self._adapter_places
        place = places.pop(adapter.digest, None)
        if place is None:
            full = len(places) == self.limits.adapters
            place = places.pop(next(digest for digest in places if digest not in in_use)) if full else len(places)
            lowering = self.lowering
            shape = config, lowering.params.dtype, lowering.adapter_rank, self._mesh.tp_size
            own = [
                jax.device_put(table_of(adapter.factors, *shape, rank), device) for device, rank in self._mesh.places
            ]
            table = self.compiled[Shape("adapt")](cache.adapters.table, np.int32(place), self._mesh.join(own))
            self._memory = cache.replace(adapters=cache.adapters.replace(table=table)), state
        places[adapter.digest] = place
        return place

    def admit(
        self,
        row: Row,
        settings: SamplerSettings,
        seen: np.ndarray | None,
        bias: np.ndarray | None,
        place: int = NO_ADAPTER,
    ) -> None:
        """Sets a slot up for the sequence that has just been given it."""
        cache, state = self._allocated()
        table_width = cache.page_table.shape[1]
        vocab = len(self._allowed)

        def table_row(shared: Sequence[int] | None) -> Any:
            if not shared:
                return self._blank(np.int32, table_width)
            return np.pad(np.array(shared, np.int32), (0, table_width - len(shared)))

        window_pages = table_row(row.shared_window) if self.limits.window else None
        rows = table_row(row.shared), window_pages, np.int32(place) if cache.adapters else None
        counts = self._blank(np.int32, vocab) if seen is None else seen
        added = self._blank(np.float32, vocab) if bias is None else bias
        program = self.compiled[Shape("admit")]
        tables = programs.slot_tables(cache)
        tables, state = program(tables, state, np.int32(row.slot), rows, settings.pack(), counts, added)
        self._memory = programs.with_slot_tables(cache, tables), state

    def launch(self, call: Call) -> Outcome:
        """Starts a call and returns without waiting."""
        shape = self.lowering.shape_of(call.plan, call.probe)
        probe = self._put(call.probe) if call.probe else None
        if self.backlog:  # admitting the first row has made it
            self.backlog.note(call.plan)
        if shape.kind == "speculate":
            outcome = self._speculate(call, shape)
        elif shape.kind == "decode":
            outcome = self._decode(call, shape, probe)
        else:
            outcome = self._prefill(call, shape, probe)
        if outcome.sampled:
            outcome.sampled.token.copy_to_host_async()
        return outcome

    def _decode(self, call: Call, shape: Shape, probe: Probe | None) -> Outcome:
        cache, state = self._allocated()
        fields = programs.pack_decode(call.plan.decodes, shape.size)
        banned = self._stack(call.masks, shape.size)
        program = self.compiled[shape]
        cache, state, (sampled, records) = program(self.params, self.draft, cache, state, fields, banned, probe)
        self._memory = cache, state
        return Outcome(sampled, None, records, last=sampled.token)

    def _speculate(self, call: Call, shape: Shape) -> Outcome:
        cache, state = self._allocated()
        rows = call.plan.decodes
        wanted = [row.count - 1 for row in rows]
        caught_up = [-1] * len(rows)
        plans: list[Plan] = []
        if self.backlog:
            wanted = [row.count - 1 if self.backlog.can_draft(row) else 0 for row in rows]
            plans, caught_up = self.backlog.catch_up(rows, self.lowering.catch_up.size)
        for plan in plans:
            fields = programs.pack_prefill(plan, self.lowering.catch_up.size, self.limits.block_size)
            cache = self.compiled[self.lowering.catch_up](self.draft, cache, fields)

        fields = speculate.pack_speculate(rows, wanted, caught_up, shape.size)
        banned = self._stack(call.masks, shape.size)
        cache, state, (sampled, drafts) = self.compiled[shape](self.params, self.draft, cache, state, fields, banned)
        self._memory = cache, state
        drafts.copy_to_host_async()
        return Outcome(sampled, None, [], last=sampled.token, drafts=drafts, caught_up=bool(plans))

    def _prefill(self, call: Call, shape: Shape, probe: Probe | None) -> Outcome:
        """The head runs in programs of its own, so that they serve every bucket."""
        assert self.params is not None
        cache, state = self._allocated()
        fields = programs.pack_prefill(call.plan, shape.size, self.limits.block_size)
        cache, hidden, records = self.compiled[shape](self.params, self.draft, cache, state, fields, probe)

        head = self.params.replace(layers=())
        sampled = None
        scores = None
        if programs.sampled_rows(call.plan):
            fields = programs.pack_sample(call.plan, self.limits.slots)
            banned = self._stack(call.masks, self.limits.slots)
            state, sampled = self.compiled[Shape("sample")](head, state, hidden, fields, banned)
        if call.scored:
            fields = programs.pack_score(call.scored, len(hidden))
            scores = self.compiled[Shape("score")](head, hidden, fields)
        self._memory = cache, state
        last = sampled.token if sampled else hidden
        return Outcome(sampled, scores, records, last, final_states=hidden if call.pooled else None)

    def _stack(self, masks: dict[int, np.ndarray], rows: int) -> np.ndarray | jax.Array:
        shape = self.lowering.masks(rows).shape
        if not masks:
            return self._blank(np.uint8, *shape)
        stacked = np.zeros(shape, np.uint8)
        for row, mask in masks.items():
            stacked[row] = mask
        return stacked

    # Programs

    @property
    def compiled(self) -> dict[Shape, jax.stages.Compiled]:
        return self.compiler.compiled

    @property
    def compiles(self) -> int:
        return self._compiles_dropped + len(self.compiled)

    def shapes(self) -> list[Shape]:
        return self.lowering.shapes()

    def missing(self, call: Call, decodes_follow: bool) -> list[Shape]:
        """The programs that must be compiled before a call can run.

        If its prefill is among them and its rows will decode next, that program is added, to compile beside them.
        """
        shape = self.lowering.shape_of(call.plan, call.probe)
        rows = programs.sampled_rows(call.plan)
        shapes = [shape, *self.lowering.admitting]
        if shape.kind == "prefill" and rows:
            shapes.append(Shape("sample"))
        if call.scored:
            shapes.append(Shape("score"))
        if call.plan.drafts and isinstance(self.lowering.drafter, DraftModel):
            shapes.append(self.lowering.catch_up)
        if decodes_follow and shape.kind == "prefill" and shape not in self.compiled:
            going_on = [row for row in rows if row.end + 1 < row.sequence.max_len]
            if going_on:
                shapes.append(self.lowering.shape_of(Plan(going_on, []), call.probe))
        return self.compiler.missing(shapes)

    def compile(self, shapes: list[Shape]) -> None:
        self.compiler.compile(shapes)

    def compile_ahead(self, rows: int, prompt_tokens: int) -> None:
        """In the background, all that so much work may come to need."""
        self.compiler.foresee(self.lowering.shapes_within(rows, prompt_tokens))

    def stop_compiling(self, *, wait: bool = False) -> None:
        self.compiler.rest(wait=wait)

    def drop_programs(self) -> None:
        self._compiles_dropped = self.compiles
        self.compiler.clear()

    def reprogram(self, shapes: Any = None, backend: Backend | None = None) -> None:
        """Drops the programs, for weights of other shapes or another back end. They compile anew when needed."""
        self.drop_programs()
        old = self.lowering
        backend = backend or old.backend
        self.lowering = Lowering(
            shapes or old.params,
            old.limits,
            old.max_len,
            backend,
            old.mesh,
            old.drafting,
            old.most_logprobs,
            old.adapter_rank,
        )
        self.compiler = self._new_compiler()

    def _new_compiler(self) -> Compiler:
        return Compiler(self.lowering, self._devices[0], self._put(np.int32(0)).sharding)

    # Memory

    def replace_params(self, params: Params) -> None:
        shapes = self._mesh.shapes_on_each(params)
        if shapes != self.lowering.params:  # the back end has laid them out in another way
            self.reprogram(shapes=shapes)
        self.params = params

    def drop_memory(self) -> None:
        """Frees the cache, which is made anew when next needed. After a failed call its arrays may be gone anyway."""
        self._memory = None
        self.backlog = None
        self._zeros = {}
        self._adapter_places = {}

    def _allocated(self) -> tuple[PagedCache, SamplerState]:
        if self._memory is None:
            caches = []
            for device in self._devices:
                with jax.default_device(device):
                    caches.append(self.lowering.new_cache())
            with jax.default_device(self._devices[0]):
                state = self._put(sampler.make_state(self.limits.all_slots, self._allowed, self.lowering.most_logprobs))
            self._memory = self._mesh.join(caches), state
            if isinstance(drafter := self.lowering.drafter, DraftModel):
                self.backlog = Backlog(drafter, self.limits.block_size)
        return self._memory

    def _put(self, tree: Any) -> Any:
        """A copy on every device."""
        grid = self._mesh.grid
        return jax.device_put(tree, jax.NamedSharding(grid, SAME) if grid else self._devices[0])

    def _blank(self, dtype: Any, *shape: int) -> jax.Array:
        """Zeros that stay on the device, for an input that a call doesn't use."""
        key = dtype, *shape
        if key not in self._zeros:
            self._zeros[key] = self._put(np.zeros(shape, dtype))
        return self._zeros[key]
