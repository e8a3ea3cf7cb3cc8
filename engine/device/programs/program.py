"""What all programs have in common, and the helpers that pack their inputs.

The host's part of a call is one int32 array, since every array that goes to the device costs the host time. A program
names that array's rows in a `NamedTuple` of *fields*.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from ....model.cache import NO_SLOT
from ..layout import Layout
from ..mesh import SAME
from ..state import Models, State
from .call import ProbeShape

Inputs = TypeVar("Inputs")
Results = TypeVar("Results")


class Program(ABC, Generic[Inputs, Results]):
    """A subclass is a frozen dataclass, whose fields name one compiled program. Its `pack` makes the inputs."""

    runs_layers: ClassVar[bool] = True  # if not, it gets the models and the state `without_layers`
    input_sharding: ClassVar[object] = SAME  # on a mesh: for all of its inputs, or a tree with one for each
    probe: ProbeShape | None = None  # with one it may run a user's function, and so is never kept on disk

    @abstractmethod
    def example(self, layout: Layout) -> Inputs:
        """Any inputs. Their shapes are those that it is compiled for."""

    @abstractmethod
    def run(self, models: Models, state: State, inputs: Inputs) -> tuple[State, Results]:
        """It is traced, and may depend on nothing but its arguments and its own fields."""


AnyProgram = Program[Any, Any]


class Launcher(Protocol):
    def __call__(self, program: Program[Inputs, Results], inputs: Inputs) -> Results:
        """Starts a compiled program on the engine's state, and returns without waiting."""


def sent(array: np.ndarray | np.generic) -> jax.Array:
    """The call takes it to the device."""
    return cast(jax.Array, array)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """For an input that a call doesn't use. The runner puts zeros in its place, which stay on the device."""
    return cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype))


def columns(kind: type[tuple[int, ...]], rows: Sequence[tuple[int, ...]], size: int) -> jax.Array:
    """[fields of that kind, size], with a column for each row. The first field is NO_SLOT in those that are spare."""
    packed = np.zeros((len(kind.__annotations__), size), np.int32)
    packed[0] = NO_SLOT
    if rows:
        packed[:, : len(rows)] = np.array(rows).T
    return sent(packed)


def banned_tokens(layout: Layout, masks: Mapping[int, np.ndarray], rows: int) -> jax.Array:
    """uint8 [rows, vocab / 8], as the sampler takes them."""
    shape = rows, -(-layout.vocab_size // 8)
    if not masks:
        return zeros(shape, np.uint8)
    stacked = np.zeros(shape, np.uint8)
    for row, mask in masks.items():
        stacked[row] = mask
    return sent(stacked)
