"""A checkpoint's weights by name: checked against its config, then read one tensor at a time."""

import dataclasses
import math
import mmap
import operator
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..model.base.errors import CheckpointError, OptionError, brief
from ..model.config import ModelConfig
from ..model.weights import matrices
from ..model.weights.building import Fetch
from ..model.weights.coded import Coded, Coding
from ..model.weights.formats import Packing, WeightFormat, bits_of
from ..model.weights.matrices import OnHost, Rows
from ..model.weights.names import is_of_tower, is_spare, is_unused, own_name
from ..model.weights.specs import EMBEDDING, HEAD, LAYER_EMBEDDING, Spec, describe_draft_head, specs
from . import fp8, native
from .checkpoint import Checkpoint
from .files import Source
from .fp8 import Fp8Module, Int8Module
from .native import NativeModule
from .packed import SUFFIXES, PackedModule
from .schemes import Scheme
from .stores import FLOATS, Entry, OrbaxStore, SafetensorsStore, stamp, weight_files

_FIX = "check that config.json and the weights belong together, and that every shard is there"

if TYPE_CHECKING:
    from .gguf.store import GgufStore


class Module(Protocol):
    """A matrix that stays packed, or a stack with one for each expert."""

    @property
    def packing(self) -> Packing | Coding: ...

    def decode(self, expert: int | None = None) -> Rows: ...


class _Part(NamedTuple):
    """Where a tensor lies in one that the checkpoint has fused."""

    fused: str
    expert: int | None
    rows: slice


class Tensors:
    """Every name, shape and dtype is checked before any large tensor is read."""

    def __init__(self, checkpoint: Checkpoint, draft_head: bool | None = False) -> None:
        """With `draft_head`, the tensors under `mtp.` are needed too. With None they are, if there are any."""
        source = checkpoint.source
        scheme = checkpoint.scheme
        config = checkpoint.config
        assert source is not None
        self._folder = source.folder
        self.files = weight_files(source)
        self._gguf = _open_gguf(source, config) if source.weights else None
        is_native = scheme and scheme.layout == "native"
        self._store = self._gguf or (OrbaxStore(source) if is_native else SafetensorsStore(self.files))
        self.stamp = stamp(self.files)
        self._scheme = scheme
        self.label = source.repository or source.folder.name
        entries = self._by_name()
        self._used = [entry for name, entry in entries.items() if not is_unused(name, config)]
        self._fp8 = self._take_fp8(entries, scheme) if scheme and scheme.layout in ("fp8", "int8") else {}
        self._spare = {name: entry for name, entry in entries.items() if is_spare(name)}
        has_draft_head = any(name.startswith("mtp.") for name in entries)
        self.draft_head = draft_head = has_draft_head if draft_head is None else draft_head
        self._entries = {
            name: entry
            for name, entry in entries.items()
            if not is_unused(name, config) or (draft_head and name.startswith("mtp."))
        }
        if draft_head and not has_draft_head:
            raise CheckpointError(
                f"the method 'mtp' needs a draft head, and {self._folder} has no tensors under 'mtp.'; "
                "use a release that keeps them, or the method 'ngram' or 'draft_model'"
            )
        draft_specs: list[Spec] = jax.tree.leaves(describe_draft_head(config)) if draft_head else []
        possible = specs(config, True) + draft_specs
        self._packed = self._take_packed(possible, source, scheme) if scheme else {}
        self._parts = {name: part for spec in possible if self._is_fused(spec) for name, part in _parts_of(spec)}
        if checkpoint.embeds and not config.tied_head and not self._has(HEAD):
            config = dataclasses.replace(config, tied_head=True, headless=True)
        self.config = self._settle_head(config)
        needed = specs(self.config) + draft_specs
        self._check(needed)
        self.names = [name for spec in needed for name, _ in spec.tensors]
        if self._has(HEAD) and HEAD not in self.names:  # a tied head in 4 bits
            self.names.append(HEAD)
        self._matrices = [name for spec in needed if spec.kind != "vector" for name, _ in spec.tensors]
        kept = [name for spec in possible if spec.kind in ("projection", "head") for name, _ in spec.tensors]
        tables = (name for name in (EMBEDDING, LAYER_EMBEDDING) if name in self._packed)
        kept += [name for name in tables if isinstance(self._packed[name].packing, Coding)]  # int4 has no lookup
        self.packings = {
            name: self._packed[self._stored(name)].packing for name in kept if self._stored(name) in self._packed
        }

    def identity(self) -> object | None:
        """Equal only for the same values. None if the files may have changed since they were opened."""
        unchanged = self.stamp is not None and stamp(self.files) == self.stamp
        return (self.stamp, self._scheme) if unchanged else None

    @property
    def size_in_bytes(self) -> int:
        """As they are stored, without the tensors that the text model doesn't use."""
        if self._gguf:
            return sum(path.stat().st_size for path in self.files)
        return sum(math.prod(entry.shape) * int(re.findall(r"\d+", entry.dtype)[0]) // 8 for entry in self._used)

    @property
    def all_bfloat16(self) -> bool:
        """Whether every matrix that doesn't stay packed is stored in bfloat16, or in FP8, which is decoded to that."""
        entries = (self._entries.get(self._stored(name)) for name in self._matrices if name not in self.packings)
        return all(entry is not None and entry.dtype in ("BF16", *fp8.DTYPES) for entry in entries)

    @property
    def widened(self) -> bool:
        """Whether some that were rounded can only be read as floats."""
        return bool(self._gguf and self._gguf.widened)

    def check_rounding(self, form: WeightFormat) -> None:
        """Nothing is rounded twice. `form` may round what a release left dense, or name the bits that it has."""
        if not form.int4 and not form.int8:
            return
        wanted = 4 if form.int4 else 8
        names = [name for spec in specs(self.config) if spec.kind == "projection" for name, _ in spec.tensors]
        stored = [self.packings.get(name) for name in names if not form.keeps_dense(name)]
        if self.widened or (all(stored) and any(bits_of(each) != wanted for each in stored if each)):
            raise OptionError(f"quantization='int{wanted}' would round this model again; leave it unset")

    def report_widening(self, form: WeightFormat) -> None:
        if self._gguf:
            self._gguf.report_widening(jnp.dtype(form.dtype).itemsize)

    def read(self, name: str) -> OnHost:
        """One tensor, as it is stored. FP8 is decoded."""
        if part := self._parts.get(name):
            return matrices.selected(self._read_stored(part.fused, part.expert), operator.itemgetter(part.rows))
        return self._read_stored(EMBEDDING if name == HEAD and not self._has(HEAD) else name)

    def hold_spare(self) -> None:
        """So that `spare` outlasts the folder. A native checkpoint's files can't be held."""
        if isinstance(self._store, SafetensorsStore):
            self._store.hold(entry for entry in self._store.entries if is_spare(own_name(entry.name)))

    def spare(self) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors that the text model doesn't use, and that whatever is saved keeps."""
        return ((name, self.read_spare(name)) for name in self._spare)

    @property
    def has_tower(self) -> bool:
        return any(map(is_of_tower, self._spare))

    @property
    def spare_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._spare.items()}

    def read_spare(self, name: str) -> np.ndarray:
        if name in self._fp8:
            return self._fp8[name].decode().astype(jnp.bfloat16)
        return self._store.read(self._spare[name])

    def fetcher(self, form: WeightFormat) -> Fetch:
        def fetch(spec: Spec) -> OnHost:
            if spec.name in form.stored:
                whole = matrices.joined([self.read(name) for name, _ in spec.tensors])
                as_int4 = isinstance(whole, Coded) and isinstance(form.stored[spec.name], Packing)
                return matrices.as_int4(whole) if as_int4 else whole
            return self._fetch(spec, form.dtype_of(spec))

        return fetch

    def dense(self, spec: Spec) -> np.ndarray:
        """With no loss, in as few bytes as that takes."""
        narrow = spec.kind != "vector" and self.all_bfloat16 and not self.packings
        return self._fetch(spec, jnp.bfloat16 if narrow else np.float32)

    def _fetch(self, spec: Spec, dtype: DTypeLike) -> np.ndarray:
        # Whole pages of its own: a CPU device takes them over with no copy, and they leave no hole in the heap.
        pages = mmap.mmap(-1, math.prod(spec.shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
        array = np.frombuffer(pages, dtype).reshape(spec.shape)
        start = 0
        for name, (rows, *_) in spec.tensors:
            tensor = self.read(name)
            array[start : start + rows] = matrices.to_dense(tensor) if isinstance(tensor, Rows) else tensor
            start += rows
        return array

    def _read_stored(self, name: str, index: int | None = None) -> OnHost:
        if name in self._packed:
            return self._packed[name].decode(index)
        if name in self._fp8:
            return self._fp8[name].decode(index)
        return self._store.read(self._entries[name], index)

    def _stored(self, name: str) -> str:
        """The tensor that holds it."""
        return self._parts[name].fused if name in self._parts else name

    def _has(self, name: str) -> bool:
        return name in self._entries or name in self._packed

    def _is_fused(self, spec: Spec) -> bool:
        return spec.fused is not None and self._has(spec.fused[0])

    def _by_name(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for entry in self._store.entries:
            name = own_name(entry.name)
            if twin := entries.get(name):
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is also in {twin.path.name}, as {twin.name}; keep one of them"
                )
            entries[name] = entry
        return entries

    def _take_fp8(self, entries: dict[str, Entry], scheme: Scheme) -> dict[str, Fp8Module]:
        """Takes the scales out of `entries`."""
        modules = {}
        for name, entry in list(entries.items()):
            if name.endswith(fp8.OTHER_SCALES):
                del entries[name]
            elif entry.dtype in (fp8.DTYPES if scheme.layout == "fp8" else ("I8",)) and len(entry.shape) >= 2:
                scales = next((name + suffix for suffix in fp8.SCALES if name + suffix in entries), None)
                if scales is None:
                    raise CheckpointError(
                        f"tensor {entry.name} of {entry.path} has 8 bits, and lacks its scales; {_FIX}"
                    )
                modules[name] = Fp8Module(entry, entries.pop(scales), scheme.block, self._store.read)
        return modules

    def _take_packed(self, possible: list[Spec], source: Source, scheme: Scheme) -> dict[str, Module]:
        """Releases are only partly quantised, and their lists of skipped modules follow no common rule."""
        modules: dict[str, Module] = {}
        entries = self._entries
        read = self._store.read
        is_native = scheme.layout == "native"
        stated = native.read_stated(source) if is_native else {}
        suffixes = native.SUFFIXES if is_native else tuple(filter(None, SUFFIXES.get(scheme.layout, ())))
        for name, shape in (tensor for spec in possible for tensor in (*spec.tensors, spec.fused) if tensor):
            if name in entries:
                if self._gguf and name in self._gguf.modules:
                    del entries[name]
                    modules[name] = self._gguf.modules[name]
                elif name in self._fp8 and entries[name].dtype == "I8" and entries[name].shape == shape:
                    modules[name] = Int8Module(entries.pop(name), self._fp8[name], read)
                continue
            if len(shape) == 2:
                names = {suffix: name.removesuffix("weight") + suffix for suffix in suffixes}
            elif len(shape) == 3 and scheme.layout == "compressed-tensors":  # `gate_up_proj_packed` has every expert's
                names = {suffix: name + suffix.removeprefix("weight") for suffix in suffixes}
            else:
                continue
            own = {suffix: entries.pop(full) for suffix, full in names.items() if full in entries}
            if own and is_native:
                modules[name] = NativeModule(
                    stated.get(name.removesuffix(".weight"), native.Stated()), own, shape, read
                )
            elif own:
                modules[name] = PackedModule(scheme, own, shape, read)
        return modules

    def _settle_head(self, config: ModelConfig) -> ModelConfig:
        """As in transformers, a tied model that stores both tables is untied if they differ."""
        entries = self._entries
        if not config.tied_head or HEAD not in entries:
            return config
        if not self._has(EMBEDDING):
            entries[EMBEDDING] = entries.pop(HEAD)
        elif EMBEDDING in entries and self._tables_are_equal():
            del entries[HEAD]
        else:
            return dataclasses.replace(config, tied_head=False)
        return config

    def _tables_are_equal(self) -> bool:
        head, embedding = (np.asarray(self._read_stored(name)) for name in (HEAD, EMBEDDING))
        return np.array_equal(head, embedding)

    def _check(self, needed: list[Spec]) -> None:
        expected: dict[str, tuple[int, ...]] = {}
        for spec in needed:
            expected.update([spec.fused] if spec.fused and self._is_fused(spec) else spec.tensors)
        for bias in (name.removesuffix("weight") + "bias" for name in self._packed):
            if bias in self._entries and bias not in expected and not self._store.read(self._entries[bias]).any():
                del self._entries[bias]  # AutoGPTQ gave every module a bias, of zeros where it had none
        if unknown := [entry for name, entry in self._entries.items() if name not in expected]:
            raise CheckpointError(
                f"{unknown[0].path} has an unknown tensor {brief(unknown[0].name, 200)}{_and_more(unknown)}; {_FIX}"
            )
        if twice := [name for name in self._packed if name in self._parts]:
            raise CheckpointError(f"{self._folder} has {twice[0]} both alone and in {self._stored(twice[0])}; keep one")
        if missing := [name for name in expected if not self._has(name)]:
            why = ", and tie_word_embeddings is false" if missing == [HEAD] else _and_more(missing)
            raise CheckpointError(f"{self._folder} lacks the tensor {missing[0]}{why}; {_FIX}")
        for name, entry in self._entries.items():
            if entry.shape != expected[name]:
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} has shape {list(entry.shape)} "
                    f"where config.json implies {list(expected[name])}; {_FIX}"
                )
            if entry.dtype not in FLOATS and name not in self._fp8:
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is {entry.dtype}, which is not implemented; "
                    "use the model's 16- or 32-bit release"
                )


def _open_gguf(source: Source, config: ModelConfig) -> "GgufStore":
    from .gguf.source import GgufSource  # the package is slow to import
    from .gguf.store import GgufStore

    assert isinstance(source, GgufSource)
    return GgufStore(source.container, config)


def _parts_of(spec: Spec) -> Iterator[tuple[str, _Part]]:
    assert spec.fused is not None
    fused, (*_, height, _) = spec.fused
    start = 0
    for name, (rows, _) in spec.tensors:
        expert, first = divmod(start, height)
        yield name, _Part(fused, expert if spec.experts else None, slice(first, first + rows))
        start += rows


def _and_more(items: list[Any]) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
