"""How each weight is held on the device."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..base.errors import CheckpointError, OptionError, brief
from ..config import ModelConfig
from . import coded, folding, int4, parallel
from .coded import Coding
from .specs import EMBEDDING, HEAD, Spec, specs
from .turns import TurnKind

# Of tensors' names. Some trainers save it several times over.
PREFIX = re.compile(r"^((model|language_model|text_model)\.)+")


Rounding = Literal["nearest", "scaled", "rotated"]  # the last two give each matrix a `Turn`


class Packing(NamedTuple):
    """Of an `Int4Weight`."""

    group: int
    order: str | None = None  # equal for matrices whose inputs are reordered in the same way
    turn: TurnKind | None = None


def bits_of(packing: Packing | Coding) -> int:
    return packing.bits if isinstance(packing, Coding) else 4


@dataclass(frozen=True)
class WeightFormat:
    dtype: DTypeLike
    int4: bool = False  # round the projections that come dense
    group_size: int | None = None  # None: for each matrix, the largest that divides its inputs
    quantize_head: bool = False
    keep_dense: tuple[str, ...] = ()  # runs of a module name's dotted parts, with wildcards
    stored: Mapping[str, Packing | Coding] = field(default_factory=dict)  # the tensors that come packed, by name
    narrow: bool = False  # bfloat16 holds every dense matrix exactly, so a back end may keep them in it
    int8: bool = False  # in place of `int4`
    rounding: Rounding = "nearest"

    @property
    def any_int4(self) -> bool:
        """Whether it has an `Int4Weight`."""
        return self.int4 or any(isinstance(each, Packing) for each in self.stored.values())

    @property
    def any_coded(self) -> bool:
        return self.int8 or any(isinstance(each, Coding) for each in self.stored.values())

    @property
    def any_packed(self) -> bool:
        return self.any_int4 or self.any_coded

    @property
    def any_turned(self) -> bool:
        return self.rounding != "nearest" or any(each.turn for each in self.stored.values())

    @property
    def label(self) -> str | None:
        """For people: what its packed matrices are."""
        widths = set(map(bits_of, self.stored.values()))
        widths |= {bits for bits, used in ((4, self.int4), (8, self.int8)) if used}
        if len(widths) > 1:
            return f"{min(widths)} to {max(widths)} bits"
        return f"int{widths.pop()}" if widths else None

    @property
    def own_head(self) -> bool:
        """A tied head that is rounded is an array of its own, so that the input embedding keeps its precision."""
        return self.quantize_head or HEAD in self.stored

    def packed_head(self, config: ModelConfig) -> bool:
        return self.own_head or (config.tied_head and EMBEDDING in self.stored)

    def keeps_dense(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.keep_dense)

    def dtype_of(self, spec: Spec) -> DTypeLike:
        return jnp.float32 if spec.kind == "vector" else self.dtype

    def pieces(self, spec: Spec) -> list[Spec]:
        """The arrays that hold a spec's tensors: one, unless they are packed in different ways."""
        ways = {(self.packing_of(piece), piece.name in self.stored) for piece in spec.split()}
        if len(ways) == 1:
            return [spec]
        if spec.experts:
            raise CheckpointError(
                f"{spec.name} and the other experts of its layer are not all packed in one way, which is not "
                "implemented; use a release without desc_act, and name all of a layer's experts in keep_dense or none"
            )
        return spec.split()

    def packing_of(self, piece: Spec) -> Packing | Coding | None:
        """None for an array that stays dense."""
        if piece.name in self.stored:
            return self.stored[piece.name]
        if piece.kind in ("matrix", "vector"):
            return None
        wanted = self.quantize_head if piece.kind == "head" else self.int4 or self.int8
        if not wanted or self.keeps_dense(piece.name):
            return None
        inputs = piece.shape[1]
        fitting = [size for size in int4.GROUP_SIZES if inputs % size == 0]
        if not fitting:
            raise OptionError(
                f"rounding needs a multiple of 32 inputs, and {piece.name} has {inputs}; add it to keep_dense"
            )
        if self.group_size not in (None, *fitting):
            raise OptionError(
                f"group_size={self.group_size} does not divide the {inputs} inputs of {piece.name}; "
                f"use {fitting[0]}, or leave it unset"
            )
        group = self.group_size or fitting[0]
        turn = None
        if self.rounding == "rotated":
            turn = TurnKind(group)
        elif self.rounding == "scaled" and folding.can_fold(piece):
            turn = TurnKind(1)
        return coded.symmetric(8, group)._replace(turn=turn) if self.int8 else Packing(group, None, turn)

    def check(self, config: ModelConfig) -> None:
        for spec in specs(config):
            if spec.experts:
                self.pieces(spec)
        names = [name for spec in specs(config, True) if spec.kind != "vector" for name, _ in spec.tensors]
        for pattern in self.keep_dense:
            if not (matched := [name for name in names if _matches(name, pattern)]):
                raise OptionError(f"keep_dense={brief(pattern)} names no module; they look like layers.0.mlp.down_proj")
            if packed := self.stored.keys() & matched:
                raise OptionError(f"keep_dense={brief(pattern)} names {min(packed)}, which the checkpoint has rounded")


def exact_in_bfloat16(array: np.ndarray) -> bool:
    if array.dtype != np.float32:
        return array.dtype == jnp.bfloat16
    return not (np.ascontiguousarray(array).view(np.uint32) & 0xFFFF).any()


def narrowed(array: np.ndarray) -> np.ndarray:
    """A float32 engine mostly holds weights that came in bfloat16, and they go back to it with no loss."""
    return array.astype(jnp.bfloat16, copy=False) if exact_in_bfloat16(array) else array


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{PREFIX.sub('', pattern).strip('.')}.*")


def check_split(config: ModelConfig, form: WeightFormat, n: int) -> None:
    pieces = [piece for spec in specs(config) if parallel.split_by_input(spec) for piece in form.pieces(spec)]
    packed = [(piece, packing) for piece in pieces if (packing := form.packing_of(piece))]

    def obstacle(n: int) -> str | None:
        if not parallel.divides(config, n):
            return "it must divide this model's heads, MLP widths and vocabulary"
        for piece, packing in packed if n > 1 else []:
            if packing.order:
                return f"the inputs of {piece.name} are reordered (desc_act), so its groups span the devices"
            if piece.shape[1] // n % (group := max(packing.group, coded.RUN)):
                fix = "" if piece.name in form.stored else ", which a smaller group_size may mend"
                return f"it would cut a group of {group} inputs of {piece.name}{fix}"
        return None

    if why := obstacle(n):
        most = max((a.heads for a in config.attentions), default=1)
        sizes = [str(size) for size in range(1, most + 1) if not obstacle(size)]
        raise OptionError(
            f"tensor_parallel_size={n} is not possible: {why}. The sizes that work are {', '.join(sizes)}"
        )
