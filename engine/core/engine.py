"""The engine: one model on its devices, from loading its weights to giving its memory back.

`LLM`, batch jobs, the server and the benchmarks are all users of it. They run requests through an `inbox`.
"""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints import saving
from ...checkpoints.checkpoint import open_checkpoint
from ...checkpoints.files import MANIFEST
from ...checkpoints.fingerprint import fingerprint
from ...checkpoints.tensors import Tensors
from ...model.base.errors import CheckpointError, OptionError, brief
from ...model.weights.params import Params
from ..common.interrupts import interruptible, uninterrupted
from ..device import cache_folder, catalog, hardware
from ..device.forks import refuse_in_forked_child
from ..device.hardware import out_of_memory_explained
from ..device.layout import Layout
from ..device.mesh import Mesh
from ..device.planner import context_limit
from ..device.runner import Runner
from ..device.setup import plan
from ..device.speculation.speculator import Speculator
from ..device.tower_plan import CPU_MOST_PIXELS, pixels_for
from ..device.tower_weights import TowerWeights
from ..device.weights import Weights
from .image_reader import ImageReader
from .inbox import Inbox
from .loop import Loop
from .opened import OpenedModel
from .preparer import Preparer

log = logging.getLogger("headrace")

IMAGE_FACT = "the largest image"  # among `Engine.facts`. By default it depends on the device


class Engine:
    """Threads may share it. Every change takes `lock`, and so acts between two steps."""

    def __init__(self, opened: OpenedModel, mesh: object = None, mesh_axis: str | None = None) -> None:
        options = opened.options
        context_limit(opened.checkpoint.config, options)  # a bad length is refused before JAX starts
        refuse_in_forked_child()
        with interruptible(), Mesh.scope():
            hardware.open_device(options.gpu_memory_utilization)
            cache_folder.trim()
            cache_folder.keep_programs()
            devices = Mesh.choose(options.tensor_parallel_size, mesh, mesh_axis)
            memory = hardware.measure_memory(devices.devices, options.gpu_memory_utilization)
            pixels = CPU_MOST_PIXELS if devices.devices[0].platform == "cpu" else pixels_for(memory.allowed)
            tower = ImageReader(opened, pixels).tower_size()
            setup = plan(opened.checkpoint, options, devices, memory, opened.draft_checkpoint, opened.sample, tower)
            log.info("%s", setup)
            speculator = None
            if setup.speculative:
                speculator = Speculator(setup.layout, setup.speculative, waits=options.speculative_config is not None)
            with out_of_memory_explained():
                self.weights = Weights(setup)
                self.runner = Runner(self.weights, setup.layout, opened.tokens_with_text(), speculator)
        self.opened = opened
        self.config = setup.model.config
        self.backend = setup.model.backend
        self.limits = setup.layout.limits
        self.max_len = setup.layout.max_len
        self.tower = TowerWeights(setup, opened.name, lambda: opened.vision, exact=options.dtype == "float32")
        images = ImageReader(opened, pixels, self.tower.check)
        self.preparer = Preparer(opened, self.max_len, self.config.headless, images, setup.layout.adapter_ranks)
        self.loop = Loop(opened, self.runner, self.tower)
        self._fingerprints: dict[tuple[Path, ...], str] = {}
        self.tensors = setup.model.tensors  # the files that it was loaded from
        self._last_save: Tensors | None = None
        if self.tensors:
            self.tensors.hold_spare()

    @property
    def layout(self) -> Layout:
        return self.runner.layout

    @property
    def lock(self) -> "threading.RLock":
        return self.loop.lock

    def inbox(self) -> Inbox[Any]:
        return Inbox(self.loop)

    @contextlib.contextmanager
    def draft_length(self, length: int) -> Iterator[None]:
        """Fixes it for a while, as far as the ceiling allows. The tuner learns nothing meanwhile."""
        speculator = self.runner.speculator
        assert speculator is not None
        speculator.fixed = length
        try:
            yield
        finally:
            speculator.fixed = None

    def compile_essentials(self) -> None:
        """Every program that a request could have to wait for. Those of default drafts compile in the background."""
        self.loop.compile(catalog.every_program(self.layout, drafts=self.opened.options.speculative_config is not None))

    def stop_compiling_ahead(self) -> None:
        """For a benchmark, whose times it would disturb."""
        with self.lock:
            self.loop.compiles_ahead = False
            if self.runner.speculator:
                self.runner.speculator.waits = True
            self.runner.compiler.rest(wait=True)

    # The weights

    def params(self) -> Params:
        """In the plain layout. Where that takes a copy, the copy lasts for as long as a caller keeps it."""
        with self.lock:
            held = self.weights.params
        with out_of_memory_explained(), Mesh.scope():
            return self.weights.shown(held)

    def save(self, folder: str | os.PathLike[str], overwrite: bool, format: saving.Format, text_only: bool) -> None:
        with self.lock:
            held = self.weights.for_export(self.tensors) if format == "safetensors" else self.weights.held()
        origin = self.opened.checkpoint, self.opened.tokenizer_source
        spare = [] if text_only else self._spare_tensors()
        tensors = itertools.chain(held.tensors(), spare)
        template = self.opened.tokenizer.chat_template
        own_template = template.source(with_tools=False) if template.replaced else None
        with Mesh.scope():
            saving.save(tensors, self.config, *origin, folder, overwrite, format, own_template)
        if spare:
            self._last_save = Tensors(open_checkpoint(os.path.abspath(os.path.expanduser(folder))))

    def _spare_tensors(self) -> list[tuple[str, np.ndarray]]:
        """Those that the engine doesn't hold come from the files that it was loaded from, or has last written."""
        source = self.opened.checkpoint.source
        fix = "restore them, or save with text_only=True"
        if source and not source.complete:
            raise CheckpointError(f"the Hub's cache lacks the model's files for images, which a save keeps; {fix}")
        reason = None
        for files in filter(None, (self.tensors, self._last_save)):
            try:
                return [(name, self.tower.current(name, array)) for name, array in files.spare()]
            except CheckpointError as error:
                reason = reason or error
        if reason:
            raise CheckpointError(f"the files with the model's vision tower or draft head are gone ({reason}); {fix}")
        return []

    def fingerprint(self, weights: Sequence[Path]) -> str:
        """Of the files as they were loaded. If they changed before anyone asked, the weights in memory stand in."""
        source = self.opened.checkpoint.source
        assert source is not None
        key = tuple(weights)
        if key not in self._fingerprints:
            with contextlib.suppress(OSError):
                found = fingerprint(source, weights)
                if self.tensors is None or source.has(MANIFEST) or self.tensors.identity():
                    self._fingerprints[key] = found
        with self.lock:
            return self._fingerprints.get(key) or f"{fingerprint(source)} with {self.weights.digest()}"

    def facts(self) -> dict[str, str]:
        """What decides results, and shows neither in the options nor in the model's files."""
        with self.lock:
            self.loop.check_available()
            facts: dict[str, str] = {}
            if self.opened.options.quantization:
                facts["rounding"] = self.weights.form.rounding
            if (planned := self.tower.planned) and planned.config.position_axes:
                facts[IMAGE_FACT] = f"{planned.most_patches} patches"
            return facts | {
                "dtype": np.dtype(self.weights.form.dtype).name,
                "cache_dtype": np.dtype(self.backend.cache_dtype(self.weights.form.dtype)).name,
                "weights": f"update_weights {self.weights.digest()}" if self.weights.swaps else "the model's files",
            }

    def update_weights(self, tree: object, partial: bool = False) -> None:
        with self.lock, interruptible(), out_of_memory_explained(), Mesh.scope():
            checked = self.weights.checked(tree, partial)
            self.loop.empty_cache()  # its contents are out of date, and its room holds the new weights beside the old
            params, form = self.weights.build(checked, partial)
            tower = checked.tower_tensors() if self.preparer.images.placeholder is not None else {}
            with uninterrupted():
                if tower:
                    self.loop.images.drop_tower()
                    self.tower.swap(tower)
                self.weights.swap(params, form)
                self.runner.follow_weights()
                self.loop.restart_readings()

    def sleep(self, level: int) -> None:
        if level not in (1, 2) or isinstance(level, bool):
            raise OptionError(
                f"level is 1, which keeps the weights on the host, or 2, which drops them; not {brief(level)}"
            )
        with self.lock:
            self.weights.check_open()
            self.loop.empty_cache()
            self.runner.compiler.rest(wait=True)  # autotuning uses the device
            self.loop.images.drop_tower()
            self.weights.sleep(keep=level == 1)

    def wake_up(self) -> None:
        with self.lock, out_of_memory_explained():
            self.weights.wake_up()

    def close(self) -> None:
        with self.lock, uninterrupted():
            self.loop.abort_all()
            self.weights.close()
            self.tensors = None
            self.runner.compiler.clear()
            self.loop.empty_cache()
            self.loop.images.drop_tower()
            self.tower.close()
