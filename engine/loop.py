"""The step loop: schedule, run, update, with the host one call ahead of the device."""

import collections
import contextlib
import logging
import random
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import cast

import jax

from ..model.errors import NotEnoughMemoryError
from ..sched import Plan, Row, Scheduler
from .frontend import Frontend, Prepared
from .outputs import Stats
from .programs import sampled_rows
from .request import Inbox, Request, Sample
from .runner import Runner, Shape
from .sampler import Samples

log = logging.getLogger("headrace")


class Loop:
    """Every way of generating goes through here. Threads take turns."""

    def __init__(self, frontend: Frontend, runner: Runner, seed: int | None) -> None:
        self.frontend, self.runner = frontend, runner
        self.scheduler = Scheduler(runner.programs.limits)
        self.lock = threading.RLock()
        self.generated_tokens = 0
        self._in_flight: collections.deque[tuple[Plan, Samples | jax.Array]] = collections.deque()
        self._seeds = random.Random(seed)
        self._compile_seconds = 0.0

    def now(self) -> float:
        """A clock that stands still while programs compile."""
        return time.perf_counter() - self._compile_seconds

    def add(self, name: str, prepared: Prepared, inbox: Inbox) -> Request:
        """The request is put in `inbox` whenever it has news."""
        with self.lock:
            seed = prepared.params.seed
            if seed is None or seed == -1:
                seed = self._seeds.getrandbits(128)
            request = Request(name, prepared, seed, self.frontend, inbox, self.now())
            for sample in request.samples:
                self.scheduler.add(sample)
            return request

    def abort(self, requests: Iterable[Request]) -> None:
        with self.lock, uninterrupted():
            for request in requests:
                for sample in request.samples:
                    if not sample.finish_reason:
                        sample.end("abort")
                        request.post(self.now())
                    self.scheduler.finish(sample)

    def step(self) -> None:
        """Launches the next call, then waits for the one before it."""
        with self.lock, self._recovering():
            while len(self._in_flight) < 2:
                with uninterrupted():
                    plan = self.scheduler.schedule()
                if plan is None:
                    break
                if missing := self.runner.missing(plan):
                    self.compile(missing)
                self._launch(plan)
            if self._in_flight:
                self._collect()

    def wait(self, inbox: Inbox) -> list[Request]:
        """Takes the requests that have news, after a step if there were none. The caller holds the lock."""
        if not inbox:
            self.step()
        requests = list(inbox)
        inbox.clear()
        return requests

    def compile(self, shapes: list[Shape]) -> None:
        with self.lock, self._recovering():
            while self._in_flight:  # else the device would work while the clock stands still
                self._collect()
            start = time.perf_counter()
            self.runner.compile(shapes)
            self._compile_seconds += time.perf_counter() - start

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=1 - len(scheduler.free_pages) / scheduler.limits.pages,
            preemptions=scheduler.preemptions,
            recomputed_tokens=scheduler.recomputed_tokens,
            compiles=len(self.runner.compiled),
        )

    def _launch(self, plan: Plan) -> None:
        for row in plan.chunks:
            if row.start == 0:
                self.runner.admit(row.slot, *_sample_of(row).sampler_inputs())
        steered = ((i, row) for i, row in enumerate(sampled_rows(plan)) if row.sequence.steered_from is not None)
        masks = {i: mask for i, row in steered if (mask := _sample_of(row).banned(row)) is not None}
        self._in_flight.append((plan, self.runner.launch(plan, masks)))

    def _collect(self) -> None:
        plan, result = self._in_flight[0]
        rows = sampled_rows(plan)
        columns = jax.device_get(result.token).T.tolist() if isinstance(result, Samples) else []
        wanted = any(_sample_of(row).params.logprobs is not None for row in rows)
        result = jax.device_get(result) if wanted else jax.block_until_ready(result)
        with uninterrupted():
            self._in_flight.popleft()
            accepted = [
                (row, _sample_of(row).accept(columns[i][: row.samples], cast(Samples, result), i))
                for i, row in enumerate(rows)
                if not row.sequence.finished  # it stopped or was aborted after this call was planned
            ]
            self.scheduler.update(accepted)
            now = self.now()
            for row, tokens in accepted:
                sample = _sample_of(row)
                self.generated_tokens += len(tokens)
                sample.request.post(now)
                if sample.finish_reason:
                    self.scheduler.finish(sample)
                if sample.finish_reason == "error":
                    log.error("Request %s failed: %s", sample.request.name, sample.stop_reason)

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """After any failure or Ctrl-C, starts again from the tokens that have come back. No request is lost."""
        try:
            with out_of_memory_explained():
                yield
        except BaseException:
            with uninterrupted():
                self._in_flight.clear()
                self.scheduler.restart()
                self.runner.drop_memory()
            raise


def _sample_of(row: Row) -> Sample:
    return cast(Sample, row.sequence)


@contextlib.contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise NotEnoughMemoryError(
            "the device ran out of memory; free some, or lower gpu_memory_utilization, kv_cache_memory_bytes or "
            "max_num_batched_tokens"
        ) from error


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end of a short stretch of bookkeeping, so that it is never left half done."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
