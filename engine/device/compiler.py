"""Compiles an engine's programs: side by side when a call needs them, and in the background when a job soon may."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax

from ..common.progress import Progress
from . import executable_cache, lowering
from .cores import usable_cores
from .hardware import trim_heap
from .layout import Layout
from .programs.program import AnyProgram

log = logging.getLogger("headrace")

_MOST_THREADS = 8
_MOST_BACKGROUND_THREADS = 2  # they share the interpreter with the step loop, and a GPU with its steps while autotuning


class Compiler:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._device = layout.mesh.devices[0]
        self.count = 0  # of the programs that it has compiled or loaded
        self.compiled: dict[AnyProgram, jax.stages.Compiled] = {}
        self._foreseen: dict[AnyProgram, Future[jax.stages.Compiled]] = {}
        self._background = ThreadPoolExecutor(_MOST_BACKGROUND_THREADS, "headrace-compile")

    def missing(self, programs: Iterable[AnyProgram]) -> list[AnyProgram]:
        """Those that a call would have to wait for. One that the background has finished is taken in."""
        programs = list(programs)
        for program in programs:
            future = self._foreseen.get(program)
            if future and future.done() and not future.exception():
                self.compiled[program] = self._foreseen.pop(program).result()
                self.count += 1
        return [program for program in programs if program not in self.compiled]

    def compile(self, programs: Iterable[AnyProgram]) -> None:
        """Tracing needs the interpreter, so it is done here. XLA compiles the traced programs side by side."""
        if not (missing := self.missing(programs)):
            return
        pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        try:
            with Progress("Compiling", len(missing), "program", keep=False) as bar:
                under_way = {program: future for program in missing if (future := self._take_over(program))}
                futures = {
                    program: pool.submit(self._prepare(program)) for program in missing if program not in under_way
                }
                for program, future in (futures | under_way).items():
                    if program in under_way and future.exception():  # it may have lacked the memory beside a step
                        future = pool.submit(self._prepare(program))
                    self.compiled[program] = future.result()
                    self.count += 1
                    bar.update(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        trim_heap()

    def foresee(self, programs: Iterable[AnyProgram]) -> None:
        """Starts on these, in order, and returns at once."""
        for program in programs:
            if program not in self.compiled and program not in self._foreseen:
                self._foreseen[program] = self._background.submit(self._build, program)

    @property
    def busy(self) -> bool:
        return not all(future.done() for future in self._foreseen.values())

    def rest(self, *, wait: bool = False) -> None:
        """Drops the foreseen programs that have not been started. The others can't be stopped, and are kept."""
        self._foreseen = {program: future for program, future in self._foreseen.items() if not future.cancel()}
        if wait:
            concurrent.futures.wait(self._foreseen.values())

    def clear(self) -> None:
        self.rest(wait=True)
        self._foreseen.clear()
        self.compiled.clear()

    def _take_over(self, program: AnyProgram) -> Future[jax.stages.Compiled] | None:
        """What the background has begun of it. A program that is needed now must not wait in that queue."""
        future = self._foreseen.pop(program, None)
        return None if future is None or future.cancel() else future

    def _build(self, program: AnyProgram) -> jax.stages.Compiled:
        try:
            return self._prepare(program)()
        except Exception as error:
            log.warning("%s did not compile in the background: %s", program, error)
            raise

    def _prepare(self, program: AnyProgram) -> Callable[[], jax.stages.Compiled]:
        """Does the part that needs the interpreter, and returns the rest."""
        path = lowering.executable_place(program, self.layout, self._device)
        if path and path.exists():
            return functools.partial(self._load, program, path)
        return functools.partial(self._compile, self._lower(program), path)

    def _load(self, program: AnyProgram, path: Path) -> jax.stages.Compiled:
        loaded = executable_cache.load(path, self.layout.backend, self._device)
        return loaded or self._compile(self._lower(program), path)

    def _lower(self, program: AnyProgram) -> jax.stages.Lowered:
        with jax.default_device(self._device):  # Mosaic compiles for the kind of card that the default device is
            return lowering.lower(program, self.layout, self.layout.mesh.everywhere)

    def _compile(self, lowered: jax.stages.Lowered, path: Path | None) -> jax.stages.Compiled:
        options = self.layout.backend.compiler_options
        return executable_cache.compile_and_keep(path, lowered, options) if path else lowered.compile(options or None)
