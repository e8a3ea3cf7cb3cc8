"""Compiles an engine's programs: side by side when a call needs them, and in the background when a job soon may."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from ..common.progress import Progress
from . import executable_cache
from .hardware import trim_heap, usable_cores
from .lowering import Lowering, Shape

_MOST_THREADS = 8
_MOST_BACKGROUND_THREADS = 2  # they share the interpreter with the step loop, and a GPU with its steps while autotuning


class Compiler:
    def __init__(self, programs: Lowering, device: Any, sharding: Any) -> None:
        self._lowering = programs
        self._device = device
        self._sharding = sharding
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        self._foreseen: dict[Shape, Future[jax.stages.Compiled]] = {}
        self._background = ThreadPoolExecutor(_MOST_BACKGROUND_THREADS, "headrace-compile")

    def missing(self, shapes: Iterable[Shape]) -> list[Shape]:
        """Those that a call would have to wait for. One that the background has finished is taken in."""
        shapes = list(shapes)
        for shape in shapes:
            future = self._foreseen.get(shape)
            if future and future.done() and not future.exception():
                self.compiled[shape] = self._foreseen.pop(shape).result()
        return [shape for shape in shapes if shape not in self.compiled]

    def compile(self, shapes: Iterable[Shape]) -> None:
        """Tracing needs the interpreter, so it is done here. XLA compiles the traced programs side by side."""
        if not (missing := self.missing(shapes)):
            return
        pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        try:
            with Progress("Compiling", len(missing), "program", keep=False) as bar:
                under_way = {shape: future for shape in missing if (future := self._take_over(shape))}
                futures = {shape: pool.submit(self._prepare(shape)) for shape in missing if shape not in under_way}
                for shape, future in (futures | under_way).items():
                    if shape in under_way and future.exception():  # it may have lacked the memory beside a step
                        future = pool.submit(self._prepare(shape))
                    self.compiled[shape] = future.result()
                    bar.update(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        trim_heap()

    def foresee(self, shapes: Iterable[Shape]) -> None:
        """Starts on these, in order, and returns at once."""
        for shape in shapes:
            if shape not in self.compiled and shape not in self._foreseen:
                self._foreseen[shape] = self._background.submit(self._build, shape)

    def rest(self, *, wait: bool = False) -> None:
        """Drops the foreseen programs that have not been started. The others can't be stopped, and are kept."""
        self._foreseen = {shape: future for shape, future in self._foreseen.items() if not future.cancel()}
        if wait:
            concurrent.futures.wait(self._foreseen.values())

    def clear(self) -> None:
        self.rest(wait=True)
        self._foreseen.clear()
        self.compiled.clear()

    def _take_over(self, shape: Shape) -> Future[jax.stages.Compiled] | None:
        """What the background has begun of it. A program that is needed now must not wait in that queue."""
        future = self._foreseen.pop(shape, None)
        return None if future is None or future.cancel() else future

    def _build(self, shape: Shape) -> jax.stages.Compiled:
        return self._prepare(shape)()

    def _prepare(self, shape: Shape) -> Callable[[], jax.stages.Compiled]:
        """Does the part that needs the interpreter, and returns the rest."""
        path = self._lowering.executable_place(shape, self._device)
        if path and path.exists():
            return functools.partial(self._load, shape, path)
        return functools.partial(self._compile, self._lower(shape), path)

    def _load(self, shape: Shape, path: Path) -> jax.stages.Compiled:
        loaded = executable_cache.load(path, self._lowering.backend, self._device)
        return loaded or self._compile(self._lower(shape), path)

    def _lower(self, shape: Shape) -> jax.stages.Lowered:
        with jax.default_device(self._device):  # Mosaic compiles for the kind of card that the default device is
            return self._lowering.lower(shape, self._sharding)

    def _compile(self, lowered: jax.stages.Lowered, path: Path | None) -> jax.stages.Compiled:
        options = self._lowering.backend.compiler_options
        return executable_cache.compile_and_keep(path, lowered, options) if path else lowered.compile(options or None)
