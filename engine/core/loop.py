"""The step loop: schedule, run, update, with the host one call ahead of the device."""

import collections
import contextlib
import functools
import itertools
import logging
import random
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from ...model.decoder import Probe
from ...model.steering import Steering
from ...sched import Plan, Row, Scheduler
from ..common.interrupts import interruptible, uninterrupted
from ..common.outputs import Stats
from ..device import catalog
from ..device.forks import refuse_in_forked_child
from ..device.hardware import out_of_memory_explained
from ..device.mesh import Mesh
from ..device.programs.call import Call, Outcome
from ..device.programs.program import AnyProgram
from ..device.runner import Runner
from ..device.sampler import NO_TOKEN, SampledTokens
from ..device.tower_weights import TowerWeights
from .image_queue import ImageQueue
from .opened import OpenedModel
from .preparer import Prepared
from .request import Completion, Request

log = logging.getLogger("headrace")

_CALLS_IN_FLIGHT = 2  # one runs on the device while the host reads the one before it


class _InFlight(NamedTuple):
    call: Call
    outcome: Outcome
    launch_seconds: float


class Loop:
    """Every way of generating goes through here. Threads take turns."""

    def __init__(self, opened: OpenedModel, runner: Runner, tower: TowerWeights) -> None:
        self._opened = opened
        self._runner = runner
        self._speculator = speculator = runner.speculator
        self._limits = runner.layout.limits
        draft_lengths = functools.partial(speculator.draft_lengths, runner.compiler) if speculator else None
        self.images = ImageQueue(runner, tower)
        self.scheduler = Scheduler(self._limits, draft_lengths, self.images.ready)
        self._lock = threading.RLock()
        self.generated_tokens = 0
        self.prompt_seconds = 0.0  # the prompts' share of the calls so far
        self.step_seconds = 0.0  # that a decoding row waited for each token, in the last call that only decoded
        self.compiles_ahead = runner.layout.backend.gpu  # on a CPU it would take the cores from the steps
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._seeds = random.Random(opened.options.seed)
        self._compile_seconds = 0.0
        self._newcomers = False  # requests have come since the last look ahead

    @property
    def lock(self) -> "threading.RLock":
        """In a forked child it raises, as the thread that holds it may be gone."""
        refuse_in_forked_child()
        return self._lock

    def add(self, request_id: str, prepared: Prepared, changed: dict[Request, None]) -> Request:
        """The request puts itself in `changed` whenever it has news."""
        with self.lock:
            self.check_available()
            seed = prepared.params.seed
            if seed is None or seed == -1:
                seed = self._seeds.getrandbits(128)
            request = Request(request_id, prepared, seed, self._opened, changed, self.now())
            for completion in request.completions:
                self.scheduler.add(completion)
            self._newcomers = True
            return request

    def step(self) -> None:
        """Launches the next call, then waits for the one before it."""
        with self.lock, self._recovering():
            self.check_available()
            while len(self._in_flight) < _CALLS_IN_FLIGHT:
                with uninterrupted():
                    plan = self.scheduler.schedule()
                if plan is None:
                    break
                self._launch(plan)
            if self.images:
                self._encode()
            if self._in_flight:
                self._look_ahead()
                self._collect()
            self._rest_if_idle()

    def abort(self, requests: Iterable[Request]) -> None:
        with self.lock, uninterrupted():
            for request in requests:
                for completion in request.completions:
                    if not completion.finish_reason:
                        completion.end("abort")
                        request.post(self.now())
                    self.scheduler.finish(completion)
            self._rest_if_idle()

    def abort_all(self) -> None:
        sequences = [*self.scheduler.running, *self.scheduler.waiting]
        self.abort(dict.fromkeys(cast(Completion, sequence).request for sequence in sequences))

    def compile(self, programs: list[AnyProgram]) -> None:
        with self.lock, self._recovering():
            self.check_available()
            self._drain()  # else the device would work while the clock stands still
            start = time.perf_counter()
            self._runner.compiler.compile(programs)
            self._compile_seconds += time.perf_counter() - start

    def empty_cache(self) -> None:
        """Frees the cache, with the prefixes in it. Running requests will be computed again from their tokens."""
        with self.lock, self._recovering():
            self._drain()
            self._restart()

    def forget_prefixes(self) -> None:
        with self.lock, uninterrupted():
            self.scheduler.forget_prefixes()
            self.images.forget_rows()

    def restart_readings(self) -> None:
        """After `empty_cache`, from which every unfinished completion runs again."""
        for sequence in self.scheduler.waiting:
            cast(Completion, sequence).start_readings()

    def check_available(self) -> None:
        refuse_in_forked_child()
        self._runner.weights.check_available()

    def now(self) -> float:
        """A clock that stands still while programs compile."""
        return time.perf_counter() - self._compile_seconds

    def live_cache_bytes(self) -> int:
        """The keys, values and recurrent state of the running sequences."""
        return self._runner.layout.cache_bytes([sequence.computed for sequence in self.scheduler.running])

    def stats(self) -> Stats:
        scheduler = self.scheduler
        speculator = self._speculator
        accepted = tuple(speculator.accepted_by_position) if speculator else ()
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=scheduler.cache_usage,
            preemptions=scheduler.preemptions,
            recomputed_tokens=scheduler.recomputed_tokens,
            compiles=self._runner.compiler.count,
            drafts=speculator.drafts if speculator else 0,
            draft_tokens=speculator.draft_tokens if speculator else 0,
            accepted_tokens=sum(accepted),
            accepted_tokens_per_position=accepted,
            images_encoded=self.images.encoded,
        )

    # Launching a call

    def _launch(self, plan: Plan) -> None:
        scored = []
        for row, offset in plan.offsets()[len(plan.decodes) :]:
            scored += _completion_of(row).scored(row, offset)
        pooled = any(_completion_of(row).readings.pooling for row in plan.chunks)
        masks: dict[int, np.ndarray] = {}
        guesses = {
            index: taken for index, row in enumerate(plan.decodes) if (taken := _completion_of(row).take_guesses(row))
        }
        call = Call(plan, masks, scored, self._probe(plan.rows), pooled, guesses, list(self.images.chunks(plan)))
        if missing := self._runner.missing(call, decodes_follow=not self.scheduler.waiting):
            self.compile(missing)
        in_use = self.scheduler.adapters_in_use if self._limits.adapters else ()
        for row in plan.chunks:
            if row.admitted:
                completion = _completion_of(row)
                adapter = completion.request.prepared.extras.adapter
                self._runner.admit(row, completion.admission(), adapter, in_use)
        with uninterrupted():  # a grammar calls back into Python, and would take a signal's exception for a dead end
            for index, row in enumerate(plan.sampled_rows):
                mask = _completion_of(row).banned(row)
                if mask is not None:
                    masks[index] = mask
        start = time.perf_counter()
        outcome = self._runner.launch(call)
        self._in_flight.append(_InFlight(call, outcome, time.perf_counter() - start))

    def _encode(self) -> None:
        """Gives the vision tower its turn. An image that fails ends only the requests that have it."""
        if (failure := self.images.advance(idle=not self._in_flight)) is None:
            return
        with uninterrupted():
            for completion in (each for each in failure.completions if not each.finished):
                completion.end("error", failure.reason)
                completion.request.post(self.now())
                self.scheduler.finish(completion)
                log.error("Request %s failed: %s", completion.request.id, failure.reason)
            if failure.on_the_device:
                self._restart()

    def _probe(self, rows: list[Row]) -> Probe | None:
        """None unless one of the rows is steered, or wants its hidden states."""
        layers = {layer for row in rows for layer in _completion_of(row).readings.layers}
        steered_rows = [row for row in rows if row.sequence.group]
        if not layers and not steered_rows:
            return None
        steered = np.zeros(self._limits.all_slots, bool)
        steered[[row.slot for row in steered_rows]] = True
        function = None
        data = None
        if steered_rows:  # the scheduler never puts two groups in one call
            steering = cast(Steering, steered_rows[0].sequence.group)
            function = steering.function
            data = steering.data
        return Probe(data, cast(jax.Array, steered), function, tuple(sorted(layers)))

    def _look_ahead(self) -> None:
        """Has the programs that the unfinished requests may need compiled beside them."""
        if not (self.compiles_ahead and self._newcomers):
            return
        self._newcomers = False
        if self._in_flight[-1].call.probe:  # its programs are its own, and may run the user's function
            return
        # A long queue fills the largest buckets, whatever comes further back in it.
        queue = itertools.islice(self.scheduler.waiting, self._limits.token_budget)
        sequences = [*self.scheduler.running, *queue]
        prompt_tokens = sum(len(each.tokens) - each.computed for each in sequences if not each.prefilled)
        rows = sum(each.max_len > len(each.tokens) for each in sequences)
        self._runner.compiler.foresee(catalog.for_job(self._runner.layout, rows, prompt_tokens))

    def _rest_if_idle(self) -> None:
        self.images.drop_finished()
        if not self.scheduler.running and not self.scheduler.waiting:
            self._runner.compiler.rest()

    # Reading a call's results

    def _drain(self) -> None:
        while self._in_flight:
            self._collect()

    def _collect(self) -> None:
        """Waits for the oldest call, and hands its results to the completions."""
        start = time.perf_counter()
        call, outcome, launch_seconds = self._in_flight[0]
        rows = call.plan.sampled_rows
        sampled = cast(SampledTokens, outcome.sampled)
        outcome.last.block_until_ready()
        tokens_by_row = jax.device_get(sampled.token).T.tolist() if rows else []
        if any(_completion_of(row).params.logprobs is not None for row in rows):
            sampled = jax.device_get(sampled)
        scores, probed, drafts = jax.device_get((outcome.scores, outcome.probed, outcome.drafts))
        final_states = jax.device_get(outcome.final_states)

        with uninterrupted():
            self._in_flight.popleft()
            # A finished sequence stopped or was aborted after this call was planned.
            live_rows = [row for row in call.plan.rows if not row.sequence.finished]
            if scores or probed:
                _deliver_readings(call, scores, probed)
            if call.pooled:
                _deliver_final_states(call.plan, final_states)
            accepted = []
            counts = [0] * len(rows)
            for index, row in enumerate(rows):
                if not row.sequence.finished:
                    tokens = [token for token in tokens_by_row[index][: row.new_tokens] if token != NO_TOKEN]
                    tokens = _completion_of(row).accept(tokens, sampled, index)
                    accepted.append((row, tokens))
                    counts[index] = len(tokens)
            self.generated_tokens += sum(counts)
            self.scheduler.update(accepted)
            now = self.now()
            for row in live_rows:
                self._report(row, now)
            # While the device is kept busy, the loop's time on each call adds up to the device's.
            seconds = launch_seconds + time.perf_counter() - start
            if prompt_tokens := sum(row.count for row in call.plan.chunks):
                self.prompt_seconds += seconds * prompt_tokens / (prompt_tokens + len(call.plan.decodes))
            elif any(counts):
                self.step_seconds = seconds / max(counts)
            if self._speculator and not call.probe:
                self._speculator.observe(call.plan, outcome, [] if drafts is None else drafts.tolist(), counts, seconds)

    def _report(self, row: Row, now: float) -> None:
        """Tells the row's request of any news, and frees a completion that has ended."""
        completion = _completion_of(row)
        if not completion.finish_reason and row.end == completion.max_len:
            completion.end("length")  # its prompt was only to be read
        if row.new_tokens or completion.finish_reason:
            completion.request.post(now)
        if completion.finish_reason:
            self.scheduler.finish(completion)
        if completion.finish_reason == "error":
            log.error("Request %s failed: %s", completion.request.id, completion.stop_reason)

    # Failures

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """After any failure or Ctrl-C, starts again from the tokens that have come back. No request is lost."""
        try:
            with interruptible(), out_of_memory_explained(), Mesh.scope():
                yield
        except BaseException:
            self._restart()
            raise

    def _restart(self) -> None:
        with uninterrupted():
            self._in_flight.clear()
            self.scheduler.restart()
            self.images.restart()
            self._runner.drop_state()


def _deliver_readings(call: Call, scores: SampledTokens | None, probed: Sequence[np.ndarray]) -> None:
    """Gives each completion its prompt's logprobs and its hidden states."""
    layers = call.probe.layers if call.probe else ()
    column = 0  # of the scores
    for row, offset in call.plan.offsets():
        completion = _completion_of(row)
        positions = completion.readings.scored(row)
        if not completion.finished:
            # A prefill gives [tokens, hidden], and a decode call [steps, rows, hidden].
            own = np.s_[offset : offset + row.count] if call.plan.chunks else np.s_[: row.count, offset]
            states = {layer: states[own] for layer, states in zip(layers, probed, strict=True)}
            completion.readings.add_states(row.start, states)
            if scores and positions:
                completion.accept_scores(positions, scores, column)
        column += len(positions)


def _deliver_final_states(plan: Plan, states: np.ndarray) -> None:
    for row, offset in plan.offsets():
        completion = _completion_of(row)
        if completion.readings.pooling and not completion.finished:
            completion.accept_final_states(row.start, states[offset : offset + row.count])


def _completion_of(row: Row) -> Completion:
    return cast(Completion, row.sequence)
