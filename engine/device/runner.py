"""Owns the state on the device, and turns the scheduler's plans into calls of compiled programs."""

from collections.abc import Collection
from dataclasses import replace

import jax
import numpy as np

from ...checkpoints.adapters import Adapter
from ...model.weights.adapters import NO_ADAPTER
from ...sched import Row
from . import catalog
from .compiler import Compiler
from .layout import Layout
from .programs.adapt import Adapt
from .programs.admit import Admission, Admit
from .programs.call import Call, Outcome
from .programs.decode import Decode
from .programs.prefill import Prefill
from .programs.program import AnyProgram, Inputs, Program, Results
from .programs.sample import Sample
from .programs.score import ScorePrompt
from .speculation.speculator import Speculator
from .state import STATE_SHARDING, State
from .weights import Weights


class Runner:
    def __init__(self, weights: Weights, layout: Layout, allowed: np.ndarray, speculator: Speculator | None) -> None:
        """allowed: bool [vocab], the ids that may be sampled."""
        self.weights = weights
        self.speculator = speculator
        self.compiler = Compiler(layout)
        self._allowed = allowed
        self._state: State | None = None
        self._zeros: dict[jax.ShapeDtypeStruct, object] = {}
        self._adapter_places: dict[bytes, int] = {}  # by digest, from the least recently admitted
        self.follow_weights()
        self._allocated()

    @property
    def layout(self) -> Layout:
        return self.compiler.layout

    def follow_weights(self) -> None:
        """If the back end has laid them out in another way than the programs know, those compile anew."""
        shapes = self.weights.shapes()
        if shapes != self.layout.models:
            self.compiler.clear()
            self.compiler.layout = replace(self.layout, models=shapes)

    def missing(self, call: Call, decodes_follow: bool) -> list[AnyProgram]:
        """The programs that must be compiled before a call can run.

        If its prefill is among them and its rows will decode next, that program is added, to compile beside them.
        """
        programs = catalog.for_call(self.layout, call)
        if decodes_follow and call.plan.chunks and programs[0] not in self.compiler.compiled:
            programs += catalog.after_prefill(self.layout, call)
        return self.compiler.missing(programs)

    # Calls

    def admit(
        self, row: Row, admission: Admission, adapter: Adapter | None, adapters_in_use: Collection[bytes]
    ) -> None:
        place = self._place_of(adapter, adapters_in_use) if adapter else NO_ADAPTER
        self.run(Admit(), Admit().pack(self.layout, row, place, admission))

    def _place_of(self, adapter: Adapter, in_use: Collection[bytes]) -> int:
        """Sends it to the device, unless it is there."""
        places = self._adapter_places
        place = places.pop(adapter.digest, None)
        if place is None:
            place = len(places)
            if place == self.layout.limits.adapters:
                place = places.pop(next(digest for digest in places if digest not in in_use))
            self.run(Adapt(), Adapt().pack(self.layout, place, adapter, self.weights.config))
        places[adapter.digest] = place
        return place

    def launch(self, call: Call) -> Outcome:
        """Starts a call and returns without waiting."""
        program = catalog.step_for(self.layout, call)
        if call.probe:
            call = call._replace(probe=self.layout.mesh.put(call.probe))
        if self.speculator:
            self.speculator.note(call.plan)
        if isinstance(program, Prefill):
            outcome = self._prefill(program, call)
        elif isinstance(program, Decode):
            sampled, probed = self.run(program, program.pack(self.layout, call))
            outcome = Outcome(sampled.token, sampled, probed)
        else:
            assert self.speculator is not None
            outcome = self.speculator.launch(program, call, self.run)
        if outcome.sampled:
            outcome.sampled.token.copy_to_host_async()
        return outcome

    def _prefill(self, program: Prefill, call: Call) -> Outcome:
        hidden, probed = self.run(program, program.pack(self.layout, call))
        sampled = None
        scores = None
        if call.plan.sampled_rows:
            sampled = self.run(Sample(), Sample().pack(self.layout, call, hidden))
        if call.scored:
            scores = self.run(ScorePrompt(), ScorePrompt().pack(self.layout, call, hidden))
        return Outcome(sampled.token if sampled else hidden, sampled, probed, scores, hidden if call.pooled else None)

    def run(self, program: Program[Inputs, Results], inputs: Inputs) -> Results:
        compiled = self.compiler.compiled[program]
        models = self.weights.models
        state = self._allocated()
        inputs = jax.tree.map(self._filled, inputs)
        if program.runs_layers:
            self._state, results = compiled(models, state, inputs)
        else:
            updated, results = compiled(models.without_layers(), state.without_layers(), inputs)
            self._state = updated.with_layers_of(state)
        return results

    # Memory

    def drop_state(self) -> None:
        """It is made anew when next needed. After a failed call its arrays may be gone anyway."""
        self._state = None
        self._zeros = {}
        self._adapter_places = {}
        if self.speculator:
            self.speculator.forget()

    def _allocated(self) -> State:
        if self._state is None:
            mesh = self.layout.mesh
            states = []
            for device in mesh.devices:
                with jax.default_device(device):
                    states.append(self.layout.new_state(self._allowed))
            self._state = mesh.join(states, STATE_SHARDING)
        return self._state

    def _filled(self, given: object) -> object:
        """An input that a call gives only the shape of is zeros."""
        if not isinstance(given, jax.ShapeDtypeStruct):
            return given
        if given not in self._zeros:
            self._zeros[given] = self.layout.mesh.put(np.zeros(given.shape, given.dtype))
        return self._zeros[given]
