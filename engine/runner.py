"""Owns what lives on the device, and turns the scheduler's plans into calls of compiled programs."""

import concurrent.futures
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..model.backend import Backend
from ..model.cache import Cache
from ..model.decoder import Probe
from ..model.weights.params import Params
from ..sched import Plan, Row
from . import programs, sampler
from .device import trim_heap
from .lowering import Programs, Shape
from .programs import Scored
from .progress import Progress
from .sampler import SamplerState, Samples, Settings
from .spread import SAME


class Call(NamedTuple):
    """A plan, and what its requests add to it."""

    plan: Plan
    masks: dict[int, np.ndarray]  # the banned tokens, as bits, of those among the sampled rows that have any
    scored: list[Scored]
    probe: Probe | None


class Outcome(NamedTuple):
    samples: Samples | None  # [steps, sampled rows]
    scores: Samples | None  # [1, scored tokens]
    records: list[Any]  # for each probed layer: [rows, hidden] of a prefill, [steps, rows, hidden] of a decode
    last: jax.Array  # ready when the call has ended


class Runner:
    def __init__(self, params: Params, shapes: Programs, allowed: np.ndarray) -> None:
        self.params: Params | None = params
        self.programs, self._allowed, self._spread = shapes, allowed, shapes.spread
        self.places = self._spread.places
        self._device = self.places[0][0]
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        self.compiles = 0
        self._zeros: dict[tuple[Any, ...], jax.Array] = {}
        self._memory: tuple[Cache, SamplerState] | None = None
        self._allocated()

    def reprogram(self, shapes: Any = None, backend: Backend | None = None) -> None:
        """Drops the programs, for weights of other shapes or another back end. They compile anew when needed."""
        old = self.programs
        self.programs = Programs(shapes or old.params, old.limits, old.max_len, backend or old.backend, old.spread)
        self.compiled.clear()

    def drop_memory(self) -> None:
        """Frees the cache, which is made anew when next needed. After a failed call its arrays may be gone anyway."""
        self._memory, self._zeros = None, {}

    def _allocated(self) -> tuple[Cache, SamplerState]:
        if self._memory is None:
            caches = []
            for device, _ in self.places:
                with jax.default_device(device):
                    caches.append(self.programs.new_cache())
            with jax.default_device(self._device):
                state = self._put(sampler.make_state(self.programs.limits.all_slots, self._allowed))
            self._memory = self._spread.join(caches), state
        return self._memory

    def _put(self, tree: Any) -> Any:
        return jax.device_put(tree, jax.NamedSharding(self._spread.mesh, SAME) if self._spread.mesh else self._device)

    def _blank(self, dtype: Any, *shape: int) -> jax.Array:
        """Zeros that stay on the device, for an input that a call doesn't use."""
        if (key := (dtype, *shape)) not in self._zeros:
            self._zeros[key] = self._put(np.zeros(shape, dtype))
        return self._zeros[key]

    def missing(self, call: Call, decodes_follow: bool) -> list[Shape]:
        """The programs that must be compiled before a call can run.

        If there are any and its rows will decode next, that program is added, to compile beside them.
        """
        shapes, rows = [self.programs.shape_of(call.plan, call.probe), Shape("admit")], programs.sampled_rows(call.plan)
        shapes += [Shape("sample")] * bool(call.plan.chunks and rows) + [Shape("score")] * bool(call.scored)
        going_on = [row for row in rows if row.start + row.count + 1 < row.sequence.max_len]
        if decodes_follow and going_on and shapes[0].kind == "prefill" and shapes[0] not in self.compiled:
            shapes.append(self.programs.shape_of(Plan(going_on, []), call.probe))
        return [shape for shape in shapes if shape not in self.compiled]

    def compile(self, shapes: Iterable[Shape]) -> None:
        """Tracing needs the interpreter, so it is done here. XLA compiles the traced programs side by side."""
        if not (missing := [shape for shape in shapes if shape not in self.compiled]):
            return
        pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        sharding = self._put(np.int32(0)).sharding
        try:
            # Mosaic compiles for the kind of card that the default device is.
            with jax.default_device(self._device), Progress("Compiling", len(missing), "program", keep=False) as bar:
                futures = {shape: pool.submit(self.programs.lower(shape, sharding).compile) for shape in missing}
                for shape, future in futures.items():
                    self.compiled[shape] = future.result()
                    self.compiles += 1
                    bar.update(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        trim_heap()

    def admit(self, row: Row, settings: Settings, seen: np.ndarray | None, bias: np.ndarray | None) -> None:
        cache, state = self._allocated()
        width, vocab = cache.page_table.shape[1], len(self._allowed)
        pages: Any = self._blank(np.int32, width)
        if row.shared:
            pages = np.pad(np.array(row.shared, np.int32), (0, width - len(row.shared)))
        counts = self._blank(np.int32, vocab) if seen is None else seen
        added = self._blank(np.float32, vocab) if bias is None else bias
        inputs = np.int32(row.slot), pages, settings.pack(), counts, added
        table, state = self.compiled[Shape("admit")](cache.page_table, state, *inputs)
        self._memory = cache.replace(page_table=table), state

    def launch(self, call: Call) -> Outcome:
        """Starts a call and returns without waiting."""
        assert self.params is not None
        plan, (cache, state), limits = call.plan, self._allocated(), self.programs.limits
        shape, probe = self.programs.shape_of(plan, call.probe), call.probe and self._put(call.probe)
        samples = scores = None
        if shape.kind == "decode":
            inputs = programs.pack_decode(plan.decodes, shape.size), self._stack(call.masks, shape.size), probe
            cache, state, (samples, records) = self.compiled[shape](self.params, cache, state, *inputs)
        else:
            fields, head = programs.pack_prefill(plan, shape.size, limits.block_size), self.params.replace(layers=())
            cache, hidden, records = self.compiled[shape](self.params, cache, state, fields, probe)
            if programs.sampled_rows(plan):
                fields, banned = programs.pack_sample(plan, limits.slots), self._stack(call.masks, limits.slots)
                state, samples = self.compiled[Shape("sample")](head, state, hidden, fields, banned)
            if call.scored:
                scores = self.compiled[Shape("score")](head, hidden, programs.pack_score(call.scored, len(hidden)))
        self._memory = cache, state
        if samples:
            samples.token.copy_to_host_async()
        return Outcome(samples, scores, records, samples.token if samples else hidden)

    def _stack(self, masks: dict[int, np.ndarray], rows: int) -> np.ndarray | jax.Array:
        shape = self.programs.masks(rows).shape
        if not masks:
            return self._blank(np.uint8, *shape)
        stacked = np.zeros(shape, np.uint8)
        for row, mask in masks.items():
            stacked[row] = mask
        return stacked
