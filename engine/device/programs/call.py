"""What the step loop asks of the device at once, and what comes back."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from ....model.decoder import Probe
from ....sched import Plan
from ..sampler import SampledTokens

Field = TypeVar("Field")  # a number or a NumPy array on the host, and an array on the device


class Scored(NamedTuple, Generic[Field]):
    """A prompt's token whose logprob is wanted."""

    row: Field  # of the batch: that of the token before it
    token: Field
    temperature: Field  # the bits of a float32
    slot: Field


class Guess(NamedTuple):
    """A draft that the host has made."""

    token: int
    mask: np.ndarray | None  # for the token after it


class ImageChunk(NamedTuple):
    """What images make of a chunk that begins before the last of them ends."""

    start: int  # its first row in the batch
    at: np.ndarray  # its tokens that stand for an image, from there
    rows: np.ndarray  # what the tower has made of those
    offsets: np.ndarray | None  # as in `ImageInputs`, as far as any is not 0
    axes: tuple[int, ...]


class Call(NamedTuple):
    """A plan, and what its requests add to it. With no arguments it runs nothing."""

    plan: Plan = Plan([], [])
    masks: Mapping[int, np.ndarray] = {}  # the banned tokens, as bits, of those among the sampled rows that have any
    scored: Sequence[Scored[int]] = ()
    probe: Probe | None = None
    pooled: bool = False  # a row wants its final states
    guesses: Mapping[int, Sequence[Guess]] = {}  # of those among the rows whose drafts are the host's
    images: Sequence[ImageChunk] = ()


class Outcome(NamedTuple):
    """A call's results. They are on the device, and may not be ready yet."""

    last: jax.Array  # ready when the call has ended
    sampled: SampledTokens | None  # [steps, sampled rows]
    probed: Sequence[jax.Array] = ()  # by layer: [rows, hidden] of a prefill, [steps, rows, hidden] of a decode
    scores: SampledTokens | None = None  # [1, scored tokens]
    final_states: jax.Array | None = None  # [rows and more, hidden], of a prefill that is `pooled`
    drafts: jax.Array | None = None  # [rows]: how many were checked
    caught_up: bool = False  # the drafter had to do that first


class ProbeShape(NamedTuple):
    """All of a probe that its program depends on."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(probe: Probe) -> "ProbeShape":
        leaves, structure = jax.tree.flatten(probe)
        return ProbeShape(structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))

    def example(self) -> Probe:
        return jax.tree.unflatten(self.structure, self.leaves)
