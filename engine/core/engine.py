"""The engine: one model on its devices, from loading its weights to giving its memory back.

`LLM`, batch jobs, the server and the benchmarks are all users of it. They run requests through an `inbox`.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...checkpoints import saving
from ...checkpoints.adapters import Adapter
from ...checkpoints.checkpoint import open_checkpoint
from ...checkpoints.files import MANIFEST
from ...checkpoints.fingerprint import digest, fingerprint
from ...checkpoints.tensors import Tensors
from ...checkpoints.trees import WeightTree
from ...model.backend import Backend
from ...model.base.errors import CheckpointError, HeadraceError, OptionError, brief
from ...model.weights.formats import WeightFormat, build_described
from ...model.weights.params import Params, plain
from ...model.weights.specs import arrays, describe
from ..common.engine_options import SamplingParams
from ..common.interrupts import interruptible, uninterrupted
from ..common.outputs import Stats
from ..common.steering import Steering
from ..device import cache_folder, compile_cache, hardware, loading
from ..device.forks import refuse_in_forked_child
from ..device.hardware import out_of_memory_explained
from ..device.held import Held
from ..device.lowering import Lowering
from ..device.mesh import Mesh
from ..device.planner import context_limit
from ..device.runner import Runner
from ..device.speculation.speculator import Speculator
from .inbox import Inbox
from .loop import Loop
from .preparer import Frontend, Prepared
from .prompts import Prompt

log = logging.getLogger("headrace")

_CLOSED = "this LLM is closed; make a new one"
_ASLEEP = "this LLM is asleep; call wake_up first"
_NO_WEIGHTS = "sleep(level=2) discarded the weights; call update_weights first"


class Engine:
    """Threads may share it. Every change takes `lock`, and so acts between two steps."""

    def __init__(self, frontend: Frontend, mesh: Any = None, mesh_axis: str | None = None) -> None:
        options = frontend.options
        context_limit(frontend.checkpoint.config, options)  # a bad length is refused before JAX starts
        refuse_in_forked_child()
        with interruptible(), Mesh.scope():
            hardware.open_device(options.gpu_memory_utilization)
            cache_folder.trim()
            compile_cache.enable()
            self._mesh = Mesh.choose(options.tensor_parallel_size, mesh, mesh_axis)
            setup = loading.plan(frontend.checkpoint, options, self._mesh, frontend.draft_checkpoint)
            log.info("%s", setup)
            model = setup.model
            capacity = setup.capacity
            with out_of_memory_explained():
                params = loading.load(model, self._mesh)
                draft = loading.load(setup.draft, self._mesh) if setup.draft else None
                shapes = self._mesh.shapes_on_each(params)
                lowering = Lowering(
                    shapes,
                    capacity.limits,
                    capacity.max_len,
                    model.backend,
                    self._mesh,
                    setup.drafting,
                    capacity.most_logprobs,
                    capacity.adapter_rank,
                )
                self.runner = Runner(params, lowering, frontend.tokens_with_text(), draft)
        self.frontend = frontend
        frontend.headless = model.config.headless
        self.config = model.config
        self.form = model.form
        self.capacity = capacity
        self.limits = capacity.limits
        self.max_len = capacity.max_len
        self._speculator = Speculator(self.runner, setup.drafting, capacity.streamed_bytes) if setup.drafting else None
        self.loop = Loop(frontend, self.runner, options.seed, self._speculator)
        self.swaps = 0  # of the weights
        self._digest: str | None = None  # of the weights in memory, once it has been asked for
        self._fingerprints: dict[tuple[Path, ...], str] = {}
        self.tensors = model.tensors  # the files that it was loaded from
        self._last_save: Tensors | None = None
        if self.tensors:
            self.tensors.hold_spare()
        self._usual_backend = model.backend
        self._rounding_off: list[str] = []
        self._asleep = False
        self._stowed: Any = None  # while asleep: the weights on the host, and where they were
        self._stowed_draft: Any = None  # the same for the drafter's, which no swap brings back
        self._shown: weakref.ref[Params] | None = None  # the last result of `params`

    @property
    def lock(self) -> "threading.RLock":
        return self.loop.lock

    # Requests

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        hidden_states: Sequence[int] | None = None,
        steering: Steering | None = None,
        adapter: Adapter | None = None,
    ) -> Prepared:
        """Checks and tokenises a request. It takes no lock, so it never waits for a step."""
        return self.frontend.prepare(prompt, params, self.max_len, hidden_states, steering, adapter)

    def inbox(self) -> Inbox[Any]:
        return Inbox(self.loop)

    def check_available(self) -> None:
        self.loop.check_available()

    def reset_prefix_cache(self) -> None:
        self.loop.forget_prefixes()

    # Measurements

    def now(self) -> float:
        """A clock that stands still while programs compile."""
        return self.loop.now()

    def stats(self) -> Stats:
        return self.loop.stats()

    @property
    def generated_tokens(self) -> int:
        return self.loop.generated_tokens

    def speedometer(self) -> Callable[[], float]:
        """A function that gives the tokens generated each second since now."""
        start = self.now()
        before = self.generated_tokens
        return lambda: (self.generated_tokens - before) / (self.now() - start)

    def live_cache_bytes(self) -> int:
        """The keys, values and recurrent state of the running sequences."""
        return self.capacity.cache_bytes(self.loop.context_lengths())

    @property
    def most_drafts(self) -> int:
        """For one request."""
        return self.runner.lowering.most_drafts.get(1, 0)

    @contextlib.contextmanager
    def draft_length(self, length: int) -> Iterator[None]:
        """Fixes it for a while, as far as the ceiling allows. The tuner learns nothing meanwhile."""
        assert self._speculator is not None
        self._speculator.fixed = length
        try:
            yield
        finally:
            self._speculator.fixed = None

    # Programs

    @property
    def backend(self) -> Backend:
        return self.runner.backend

    def compile_all(self) -> None:
        self.loop.compile(self.runner.shapes())

    def stop_compiling_ahead(self) -> None:
        """For a benchmark, whose times it would disturb."""
        with self.lock:
            self.loop.compiles_ahead = False
            self.runner.stop_compiling(wait=True)

    @contextlib.contextmanager
    def without(self, rounding: list[str]) -> Iterator[None]:
        """Turns kinds of 8-bit rounding off for a while, for all requests. Several threads may ask at once."""
        try:
            with self.lock:
                self._rounding_off += rounding
                self._change_backend()
            yield
        finally:
            with self.lock:
                for name in rounding:
                    self._rounding_off.remove(name)
                self._change_backend()

    def _change_backend(self) -> None:
        backend = self._usual_backend.without(self._rounding_off)
        if backend != self.backend:
            self.loop.empty_cache()  # nothing that is cached may pass from one precision to the other
            self.runner.reprogram(backend=backend)

    # The weights

    def params(self) -> Params:
        """In the plain layout. Where that takes a copy, the copy lasts for as long as a caller keeps it."""
        held = self._held_params()
        shown = self._shown() if self._shown else None
        if shown is None:
            with out_of_memory_explained(), Mesh.scope(), jax.ensure_compile_time_eval():  # a caller may be tracing
                shown = plain(held)
            with self.lock:
                if self.runner.params is held:  # no swap came meanwhile
                    self._shown = weakref.ref(shown)
        return shown

    def save(self, folder: str | os.PathLike[str], overwrite: bool, format: saving.Format, text_only: bool) -> None:
        with self.lock:
            self.check_available()
            assert self.runner.params is not None
            held = Held(self.runner.params, self.config, self.form, self._mesh)
        frontend = self.frontend
        spare = [] if text_only else self._spare_tensors()
        tensors = itertools.chain(held.tensors(), spare)
        template = frontend.tokenizer.chat_template
        own_template = template.source(with_tools=False) if template.replaced else None
        with Mesh.scope():
            saving.save(
                tensors,
                self.config,
                frontend.checkpoint,
                frontend.tokenizer_source,
                folder,
                overwrite,
                format,
                own_template,
            )
        if spare:
            self._last_save = Tensors(open_checkpoint(os.path.abspath(os.path.expanduser(folder))))

    def _spare_tensors(self) -> list[tuple[str, np.ndarray]]:
        """Those that the engine doesn't hold come from the files that it was loaded from, or has last written."""
        source = self.frontend.checkpoint.source
        fix = "restore them, or save with text_only=True"
        if source and not source.complete:
            raise CheckpointError(f"the Hub's cache lacks the model's files for images, which a save keeps; {fix}")
        reason = None
        for files in filter(None, (self.tensors, self._last_save)):
            try:
                return list(files.spare())
            except CheckpointError as error:
                reason = reason or error
        if reason:
            raise CheckpointError(f"the files with the model's vision tower or draft head are gone ({reason}); {fix}")
        return []

    def fingerprint(self, weights: Sequence[Path]) -> str:
        """Of the files as they were loaded. If they changed before anyone asked, the weights in memory stand in."""
        source = self.frontend.checkpoint.source
        assert source is not None
        key = tuple(weights)
        if key not in self._fingerprints:
            with contextlib.suppress(OSError):
                found = fingerprint(source, weights)
                if self.tensors is None or source.has(MANIFEST) or self.tensors.identity():
                    self._fingerprints[key] = found
        return self._fingerprints.get(key) or f"{fingerprint(source)} with {self._weights_digest()}"

    def facts(self) -> dict[str, str]:
        """What decides results, and shows neither in the options nor in the model's files."""
        with self.lock:
            self.check_available()
            return {
                "dtype": np.dtype(self.form.dtype).name,
                "cache_dtype": np.dtype(self.backend.cache_dtype(self.form.dtype)).name,
                "weights": f"update_weights {self._weights_digest()}" if self.swaps else "the model's files",
            }

    def _weights_digest(self) -> str:
        with self.lock:
            self.check_available()
            if self._digest is None:
                params = self.runner.params
                assert params is not None
                weights = [params] if self._mesh.grid else (weight for _, weight in arrays(params))
                self._digest = digest(leaf for weight in weights for leaf in jax.tree.leaves(weight))
            return self._digest

    def update_weights(self, tree: Any, partial: bool = False) -> None:
        with self.lock, interruptible(), out_of_memory_explained(), Mesh.scope():
            self._refuse_closed()
            if partial and self.runner.params is None and not self._stowed:
                raise HeadraceError("sleep(level=2) discarded the weights; give them all, without partial")
            weights = WeightTree(tree, self.config, partial)
            self.loop.empty_cache()  # its contents are out of date, and its room holds the new weights beside the old
            form = self.form
            if form.narrow and not weights.fits_bfloat16(form):
                form = dataclasses.replace(form, narrow=False)  # for good, so that later swaps compile nothing
            params = self._build(weights, form, partial)
            with uninterrupted():
                self.form = form
                self.runner.replace_params(params)
                self.loop.restart_readings()
                self.swaps += 1
                self._digest = None
                self._stowed = None
                self._after_change()

    def _build(self, weights: WeightTree, form: WeightFormat, partial: bool) -> Params:
        fetch = weights.fetcher(form)
        kept = {}
        if partial:
            held = Held(self.runner.params or jax.device_put(*self._stowed), self.config, form, self._mesh)
            fetch = weights.patcher(form, held.whole)
            if form == self.form:
                kept = {spec.name: held.on_each[spec.name] for spec in held.specs if not weights.touches(spec)}
        described = describe(self.config, form.own_head)
        return self._mesh.join(
            build_described(described, form, fetch, self._mesh.places, self._usual_backend.lay_out, kept)
        )

    def sleep(self, level: int) -> None:
        if level not in (1, 2) or isinstance(level, bool):
            raise OptionError(
                f"level is 1, which keeps the weights on the host, or 2, which drops them; not {brief(level)}"
            )
        keep_weights = level == 1
        with self.lock:
            self._refuse_closed()
            self.loop.empty_cache()
            self.runner.stop_compiling(wait=True)  # autotuning uses the device
            params = self.runner.params
            stowed = self._stowed if keep_weights else None
            if keep_weights and params is not None:
                stowed = _stow(params)
            stowed_draft = self._stowed_draft or _stow(self.runner.draft)
            with uninterrupted():
                self.runner.params = None
                self.runner.draft = None
                self._stowed_draft = stowed_draft
                self._stowed = stowed
                self._asleep = True
                self._after_change()

    def wake_up(self) -> None:
        with self.lock, out_of_memory_explained():
            self._refuse_closed()
            params = self.runner.params
            if self._stowed:
                params = jax.block_until_ready(jax.device_put(*self._stowed))
            draft = self.runner.draft
            if self._stowed_draft:
                draft = jax.block_until_ready(jax.device_put(*self._stowed_draft))
            with uninterrupted():
                self.runner.params = params
                self.runner.draft = draft
                self._stowed_draft = None
                self._stowed = None
                self._asleep = False
                self._after_change()

    def close(self) -> None:
        with self.lock, uninterrupted():
            self.loop.abort_all()
            self.loop.unavailable = _CLOSED
            self.runner.params = None
            self.runner.draft = None
            self._stowed = None
            self._stowed_draft = None
            self.tensors = None
            self.runner.drop_programs()
            self.loop.empty_cache()

    def _held_params(self) -> Params:
        """In the back end's layout."""
        with self.lock:
            self.check_available()
            if self._mesh.grid:
                raise HeadraceError("the weights are split over a mesh; load an ordinary tree with load_params")
            assert self.runner.params is not None
            return self.runner.params

    def _refuse_closed(self) -> None:
        if self.loop.unavailable == _CLOSED:
            raise HeadraceError(_CLOSED)

    def _after_change(self) -> None:
        self._shown = None
        if self._asleep:
            self.loop.unavailable = _ASLEEP
        elif self.runner.params is None:
            self.loop.unavailable = _NO_WEIGHTS
        else:
            self.loop.unavailable = None


def _stow(weights: Any) -> tuple[Any, Any]:
    """The arguments with which `jax.device_put` brings them back."""
    return jax.device_get(weights), jax.tree.map(lambda array: array.sharding, weights)
