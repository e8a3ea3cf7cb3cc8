"""An engine's weights through their life: awake on the device, stowed on the host, dropped, or closed for good."""

import dataclasses
import enum
import logging
import weakref
from typing import Generic, TypeVar, cast

import jax
import jax.numpy as jnp

from ...checkpoints.fingerprint import digest
from ...checkpoints.quantize.strengths import Calibration
from ...checkpoints.tensors import Tensors
from ...checkpoints.trees import WeightTree
from ...model.base.errors import HeadraceError
from ...model.weights.building import InputScales, build_described
from ...model.weights.folding import folded
from ...model.weights.formats import WeightFormat
from ...model.weights.params import Params, plain
from ...model.weights.specs import arrays, describe
from ..common.interrupts import uninterrupted
from . import loading
from .held import Held
from .setup import Setup
from .state import DraftWeights, Models

log = logging.getLogger("headrace")

Tree = TypeVar("Tree")


class Status(enum.Enum):
    """Each value is what a request is told."""

    AWAKE = ""
    STOWED = "this LLM is asleep; call wake_up first"
    DROPPED = "sleep(level=2) discarded the weights; call update_weights first"
    CLOSED = "this LLM is closed; make a new one"


class _Stowed(Generic[Tree]):
    def __init__(self, tree: Tree) -> None:
        self._arrays = jax.device_get(tree)
        self._shardings = jax.tree.map(lambda array: array.sharding, tree)

    def restored(self) -> Tree:
        return jax.block_until_ready(jax.device_put(self._arrays, self._shardings))


def _stowed(tree: Tree | _Stowed[Tree]) -> _Stowed[Tree]:
    return tree if isinstance(tree, _Stowed) else _Stowed(tree)


def _on_device(tree: Tree | _Stowed[Tree]) -> Tree:
    return tree.restored() if isinstance(tree, _Stowed) else tree


class Weights:
    """The engine holds its lock round every change."""

    def __init__(self, setup: Setup) -> None:
        """Loads them."""
        self.config = setup.model.config
        self.form = setup.model.form
        self.status = Status.AWAKE
        self.swaps = 0
        self._folds = not setup.layout.limits.adapters and not setup.model.backend.applies_turns
        self._mesh = setup.layout.mesh
        self._params: Params | _Stowed[Params] | None = loading.load(setup.model, self._mesh)
        # No swap brings the drafter's back, so they are never dropped.
        self._draft: DraftWeights | _Stowed[DraftWeights] = self._fold(setup.load_draft())
        self._planned = setup.layout.models.replace(draft=self._mesh.shapes_on_each(self._draft))
        self._sample = setup.model.sample
        self._folded: Models | None = None
        self._digest: str | None = None
        self._shown: tuple[weakref.ref[Params], weakref.ref[Params]] | None = None  # a tree, and its plain copy

    def check_available(self) -> None:
        if self.status is not Status.AWAKE:
            raise HeadraceError(self.status.value)

    def check_open(self) -> None:
        if self.status is Status.CLOSED:
            raise HeadraceError(self.status.value)

    @property
    def params(self) -> Params:
        """In the back end's layout."""
        self.check_available()
        return cast(Params, self._params)

    @property
    def models(self) -> Models:
        """What programs run."""
        params = self.params
        if self._folded is None:
            self._folded = self._planned.replace(params=self._fold(params), draft=self._draft)
        return self._folded

    def _fold(self, tree: Tree) -> Tree:
        if not self._folds:
            return tree
        with self._mesh.scope():
            return self._mesh.join([folded(part) for part in self._mesh.parts(tree)])

    def shapes(self) -> Models:
        """On one device."""
        return self._planned.replace(params=self._mesh.shapes_on_each(self._fold(self._params)))

    def held(self) -> Held:
        return Held(self.params, self.config, self.form, self._mesh)

    def for_export(self, files: Tensors | None) -> Held:
        """Other engines know no turns. Scales are folded in, and what was rotated on load is rounded anew without.

        That needs the `files`, as rounding twice would lose more. Any turn that stays makes the export floats.
        """
        form = self.form
        if not form.any_turned:
            return self.held()
        mesh = self._mesh
        rotated_on_load = form.int4 and form.rounding == "rotated" and not self.swaps
        with mesh.scope():
            if rotated_on_load and files and files.identity() and not self.config.experts:
                log.info("An export can't hold rotations, so its weights are rounded with rounding='scaled'")
                form = dataclasses.replace(form, rounding="scaled")
                described = describe(self.config, form.own_head)
                scales = self.held().input_scales
                parts = build_described(described, form, files.fetcher(form), mesh.places, None, input_scales=scales)
            else:
                parts = [plain(part) for part in mesh.parts(self.params)]
            return Held(mesh.join([folded(part) for part in parts]), self.config, form, mesh)

    def shown(self, params: Params) -> Params:
        """`params` in the plain layout. Any copy lasts for as long as a caller keeps it."""
        if self._mesh.grid:
            raise HeadraceError("the weights are split over a mesh; load an ordinary tree with load_params")
        earlier = self._shown
        if earlier and earlier[0]() is params and (copy := earlier[1]()):
            return copy
        with jax.ensure_compile_time_eval():  # a caller may be tracing
            copy = plain(params)
        self._shown = weakref.ref(params), weakref.ref(copy)
        return copy

    def digest(self) -> str:
        params = self.params
        if self._digest is None:
            weights = [params] if self._mesh.grid else (weight for _, weight in arrays(params))
            self._digest = digest(leaf for weight in weights for leaf in jax.tree.leaves(weight))
        return self._digest

    # Swapping

    def checked(self, tree: object, partial: bool) -> WeightTree:
        self.check_open()
        if partial and self._params is None:
            raise HeadraceError("sleep(level=2) discarded the weights; give them all, without partial")
        return WeightTree(tree, self.config, partial)

    def build(self, tree: WeightTree, partial: bool) -> tuple[Params, WeightFormat]:
        """New weights beside the old, for `swap`."""
        form = self.form
        if form.narrow and not tree.fits_bfloat16(form):
            form = dataclasses.replace(form, narrow=False)  # for good, so that later swaps compile nothing
        fetch = tree.fetcher(form)
        kept = {}
        scales: InputScales = lambda spec: None  # noqa: E731
        if self._sample is not None:
            scales = Calibration(self.config, tree.fetcher(WeightFormat(jnp.float32)), self._sample)
        if partial:
            assert self._params is not None
            held = Held(_on_device(self._params), self.config, form, self._mesh)
            fetch = tree.patcher(form, held.whole)
            scales = held.input_scales
            if form == self.form:
                kept = {spec.name: held.on_each[spec.name] for spec in held.specs if not tree.touches(spec)}
        described = describe(self.config, form.own_head)
        lay_out = self._planned.backend.lay_out
        trees = build_described(described, form, fetch, self._mesh.places, lay_out, kept, input_scales=scales)
        return self._mesh.join(trees), form

    def swap(self, params: Params, form: WeightFormat) -> None:
        self._params = params
        self._folded = None
        self.form = form
        self.swaps += 1
        self._digest = None
        if self.status is Status.DROPPED:
            self.status = Status.AWAKE

    # Sleeping

    def sleep(self, keep: bool) -> None:
        params = _stowed(self._params) if keep and self._params else None
        self._become(Status.STOWED, params, _stowed(self._draft))

    def wake_up(self) -> None:
        self.check_open()
        params = _on_device(self._params) if self._params else None
        self._become(Status.AWAKE if params else Status.DROPPED, params, _on_device(self._draft))

    def close(self) -> None:
        self._become(Status.CLOSED, None, None)

    def _become(
        self, status: Status, params: Params | _Stowed[Params] | None, draft: DraftWeights | _Stowed[DraftWeights]
    ) -> None:
        with uninterrupted():
            self.status = status
            self._params = params
            self._draft = draft
            self._folded = None
