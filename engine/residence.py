"""An engine's weights over its life: replacing them, putting them away, and giving all memory back."""

import dataclasses
import weakref
from typing import Any

import jax

from ..checkpoints.trees import WeightTree
from ..model.config import ModelConfig
from ..model.errors import HeadraceError, OptionError, brief
from ..model.weights.formats import WeightFormat, build_parts
from ..model.weights.params import Params, plain
from .loop import Loop, out_of_memory_explained, uninterrupted

_CLOSED = "this LLM is closed; make a new one"
_ASLEEP = "this LLM is asleep; call wake_up first"
_NO_WEIGHTS = "sleep(level=2) discarded the weights; call update_weights first"


class Residence:
    """Every change takes the loop's lock, so it acts between two steps."""

    def __init__(self, loop: Loop, config: ModelConfig, form: WeightFormat) -> None:
        self._loop, self._runner, self._config, self.form = loop, loop.runner, config, form
        self._spread = loop.runner.programs.spread
        self._stowed: Any = None  # the weights on the host, and where they were
        self._asleep = False
        self._lay_out = loop.runner.programs.backend.lay_out
        self._shown: weakref.ref[Params] | None = None

    def params(self) -> Params:
        """In the plain layout. Where that takes a copy, it lasts for as long as a caller keeps it."""
        held = self.held()
        shown = self._shown() if self._shown else None
        if shown is None:
            with out_of_memory_explained(), self._spread.scope(), jax.ensure_compile_time_eval():  # a caller may trace
                shown = plain(held)
            with self._loop.lock:
                if self._runner.params is held:  # steps and swaps went on meanwhile
                    self._shown = weakref.ref(shown)
        return shown

    def held(self) -> Params:
        """In the back end's layout."""
        with self._loop.lock:
            self._loop.check_available()
            if self._spread.mesh:
                raise HeadraceError("the weights are split over a mesh; load an ordinary tree with load_params")
            assert self._runner.params is not None
            return self._runner.params

    def update(self, tree: Any) -> None:
        with self._loop.lock, out_of_memory_explained(), self._spread.scope():
            self._refuse_closed()
            weights = WeightTree(tree, self._config)
            self._loop.empty_cache()  # its contents are out of date, and its room holds the new weights beside the old
            form = self.form
            if form.narrow and not weights.fits_bfloat16(form):
                form = dataclasses.replace(form, narrow=False)  # for good, so that later swaps compile nothing
            trees = build_parts(self._config, form, weights.fetcher(form), self._runner.places, self._lay_out)
            params = self._spread.join(trees)
            shapes = self._spread.shapes_on_each(params)
            with uninterrupted():
                self.form = form
                if shapes != self._runner.programs.params:  # the back end has laid them out in another way
                    self._runner.reprogram(shapes=shapes)
                self._runner.params, self._stowed = params, None
                self._settle()

    def sleep(self, level: int) -> None:
        if level not in (1, 2) or isinstance(level, bool):
            raise OptionError(
                f"level is 1, which keeps the weights on the host, or 2, which drops them; not {brief(level)}"
            )
        with self._loop.lock:
            self._refuse_closed()
            self._loop.empty_cache()
            stowed = self._stowed if level == 1 else None
            if level == 1 and (params := self._runner.params) is not None:
                stowed = jax.device_get(params), jax.tree.map(lambda array: array.sharding, params)
            with uninterrupted():
                self._runner.params, self._stowed, self._asleep = None, stowed, True
                self._settle()

    def wake_up(self) -> None:
        with self._loop.lock, out_of_memory_explained():
            self._refuse_closed()
            params = jax.block_until_ready(jax.device_put(*self._stowed)) if self._stowed else self._runner.params
            with uninterrupted():
                self._runner.params, self._stowed, self._asleep = params, None, False
                self._settle()

    def close(self) -> None:
        with self._loop.lock, uninterrupted():
            self._loop.abort_all()
            self._loop.unavailable = _CLOSED
            self._runner.params = self._stowed = None
            self._runner.compiled.clear()
            self._loop.empty_cache()

    def _refuse_closed(self) -> None:
        if self._loop.unavailable == _CLOSED:
            raise HeadraceError(_CLOSED)

    def _settle(self) -> None:
        self._shown = None
        self._loop.unavailable = _ASLEEP if self._asleep else _NO_WEIGHTS if self._runner.params is None else None
