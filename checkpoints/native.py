"""The packed modules of a native checkpoint: their tensors, and what the manifest states of them. See docs/int4.md."""

from collections.abc import Mapping
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
import pydantic

from ..model.base.errors import CheckpointError, explain
from ..model.weights import matrices
from ..model.weights.coded import RUN, Coded, Coding
from ..model.weights.formats import Packing
from ..model.weights.int4 import Rounded
from ..model.weights.matrices import Rows
from ..model.weights.turns import Turn, TurnKind
from .files import MANIFEST, Source
from .packed import PackedModule, digest_of
from .schemes import Scheme
from .stores import FLOATS, Entry, Read

SUFFIXES = "q", "zeros", "words", "scales", "offsets", "units", "offset_units", "order", "input_scales"
_WHOLE_DTYPES = {"uint32": "U32", "uint8": "U8", "int8": "I8"}

_Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]  # by suffix: a shape, and the dtypes that may hold it
_FieldDtype = Literal["float32", "float16", "bfloat16", "int8", "uint8"]


class _StatedCoding(pydantic.BaseModel, extra="forbid"):
    bits: Literal[4, 5, 6, 8]
    group: Literal[16, 32, 64, 128]
    scale_dtype: _FieldDtype
    zero: int = pydantic.Field(ge=0, le=128)
    table: tuple[Annotated[int, pydantic.Field(ge=-127, le=127)], ...]
    offset_dtype: _FieldDtype | None
    span: Literal[32, 64, 128, 256] | None

    @pydantic.model_validator(mode="after")
    def _possible(self) -> "_StatedCoding":
        fits = (self.bits, len(self.table)) == (4, 16) if self.table else self.zero < 1 << self.bits
        if not fits or (self.bits == 8 and self.zero != 128) or (self.span or self.group) % self.group:
            raise ValueError("its fields disagree")
        return self


class Stated(pydantic.BaseModel, extra="forbid"):
    """An int4 module with no turn has no entry."""

    coding: _StatedCoding | None = None
    rotation: Literal[1, 32, 64, 128] | None = None
    turn_digest: str = ""  # of its input scales, which are thus compared without being read


def read_stated(source: Source) -> dict[str, Stated]:
    try:
        return pydantic.TypeAdapter(dict[str, Stated]).validate_python(source.json(MANIFEST).get("modules", {}))
    except pydantic.ValidationError as error:
        raise CheckpointError(
            f"{source.folder / MANIFEST} is damaged ({explain(error)}); copy or make the checkpoint again"
        ) from None


def encode(weight: Rows) -> tuple[dict[str, np.ndarray], Stated]:
    """Its tensors, by suffix."""
    stated = Stated()
    if isinstance(weight, Rounded):
        q = np.asarray(weight.q, np.uint8)
        tensors = {"q": q[:, 0::2] | q[:, 1::2] << 4, "scales": weight.scales}
        tensors["zeros"] = np.asarray(weight.zeros, np.uint8)
    else:
        tensors = dict(weight.fields)
        stated.coding = _StatedCoding(**{name: getattr(weight.coding, name) for name in _StatedCoding.model_fields})
    if weight.order is not None:
        tensors["order"] = weight.order
    if weight.turn:
        tensors["input_scales"] = scales = np.asarray(weight.turn.scales)
        stated = stated.model_copy(update={"rotation": weight.turn.rotation, "turn_digest": digest_of(scales)})
    return {suffix: np.asarray(array) for suffix, array in tensors.items()}, stated


class NativeModule:
    """As a `PackedModule`."""

    def __init__(self, stated: Stated, entries: Mapping[str, Entry], shape: tuple[int, ...], read: Read) -> None:
        self._entries = entries
        self._read = read
        self._outputs, self._inputs = shape
        some = next(iter(entries.values()))
        self._where = f"{some.name.rpartition('.')[0]} of {some.path}"
        self._int4: PackedModule | None = None
        self.packing: Packing | Coding
        expected: _Expected = {"input_scales": ((self._inputs,), FLOATS)} if stated.rotation else {}
        if stated.coding:
            self.packing = Coding(**dict(stated.coding))
            expected |= self._coded_tensors(self.packing)
            self._check(expected)
            self.packing = self.packing._replace(order=digest_of(self._order()))
        else:
            own = {suffix: entry for suffix, entry in entries.items() if suffix in ("q", "scales", "zeros", "order")}
            self._check(expected | {suffix: (entry.shape, (entry.dtype,)) for suffix, entry in own.items()})
            self._int4 = PackedModule(Scheme("native"), own, shape, read)
            self.packing = self._int4.packing
        if stated.rotation:
            if stated.rotation not in (1, self.packing.group):
                raise self._damaged("its rotation")
            self.packing = self.packing._replace(turn=TurnKind(stated.rotation, stated.turn_digest))

    def _coded_tensors(self, coding: Coding) -> _Expected:
        if self._inputs % max(coding.span or coding.group, RUN):
            raise self._damaged("its groups")
        expected: _Expected = {}
        for name, (width, dtype) in coding.fields(self._inputs).items():
            expected[name] = (self._outputs, width), (_WHOLE_DTYPES[dtype],) if dtype in _WHOLE_DTYPES else FLOATS
        return expected | ({"order": ((self._inputs,), ("I32",))} if "order" in self._entries else {})

    def _check(self, expected: _Expected) -> None:
        for suffix in sorted(expected.keys() | self._entries.keys()):
            shape, dtypes = expected.get(suffix, (None, ()))
            entry = self._entries.get(suffix)
            if entry is None or entry.shape != shape or entry.dtype not in dtypes:
                raise self._damaged(f"its tensor {suffix}")

    def _damaged(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._where} is damaged in {what}; copy or make the checkpoint again")

    def _order(self) -> np.ndarray | None:
        if "order" not in self._entries:
            return None
        order = self._read(self._entries["order"], None)
        if not np.array_equal(np.sort(order), np.arange(self._inputs)):
            raise self._damaged("its tensor order")
        return order

    def decode(self, expert: int | None = None) -> Rows:
        weight: Rows
        if isinstance(self.packing, Coding):
            kinds = self.packing.fields(self._inputs).items()
            fields = {name: self._read(self._entries[name], None).astype(jnp.dtype(kind)) for name, (_, kind) in kinds}
            weight = Coded(fields, self.packing.bare, order=self._order())  # type: ignore[arg-type]
        else:
            assert self._int4 is not None
            weight = self._int4.decode()
        if not self.packing.turn:
            return weight
        scales = self._read(self._entries["input_scales"], None).astype(np.float32)
        if digest_of(scales) != self.packing.turn.digest or not (np.isfinite(scales) & (scales > 0)).all():
            raise self._damaged("its tensor input_scales")
        return matrices.changed(weight, turn=Turn(scales, self.packing.turn.rotation))  # type: ignore[arg-type]
