"""A checkpoint's weights by name: checked against its config, then read one tensor at a time."""

import dataclasses
import math
import mmap
import re
from typing import Any

import numpy as np

from ..model.config import ModelConfig
from ..model.errors import CheckpointError, brief
from ..model.weights.formats import PREFIX, Fetch, WeightFormat
from ..model.weights.int4 import Rounded
from ..model.weights.params import EMBEDDING, HEAD, Spec, specs
from .checkpoint import Checkpoint
from .packed import SUFFIXES, PackedModule, to_dense
from .stores import FLOATS, Entry, OrbaxStore, SafetensorsStore

# The vision tower, the draft head, and the RoPE tables of old Llama saves. The text model uses none of them.
UNUSED = re.compile(r"(visual|mtp)\.|layers\.\d+\.self_attn\.rotary_emb\.inv_freq$")


class Tensors:
    """Every name, shape and dtype is checked before any large tensor is read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        source, scheme = checkpoint.source, checkpoint.scheme
        assert source is not None
        self._folder = source.folder
        self._store = OrbaxStore(source) if scheme and scheme.layout == "native" else SafetensorsStore(source)
        self._entries: dict[str, Entry] = {}
        for entry in self._store.entries:
            name = PREFIX.sub("", entry.name)
            if twin := self._entries.get(name):
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is also in {twin.path.name}, as {twin.name}; keep one of them"
                )
            if not UNUSED.match(name):
                self._entries[name] = entry

        # Releases are only partly quantised, and their lists of skipped modules follow no common rule.
        self._packed: dict[str, PackedModule] = {}
        for name, shape in (part for spec in specs(checkpoint.config, True) for part in spec.parts):
            if scheme and len(shape) == 2:
                names = {suffix: name.removesuffix("weight") + suffix for suffix in SUFFIXES[scheme.layout] if suffix}
                if name not in self._entries and self._entries.keys() & names.values():
                    own = {suffix: self._entries.pop(full) for suffix, full in names.items() if full in self._entries}
                    self._packed[name] = PackedModule(scheme, own, shape, self._store.read)
        self.config = self._settle_head(checkpoint.config)
        self._check()
        kept = {
            name for spec in specs(self.config, True) if spec.kind in ("projection", "head") for name, _ in spec.parts
        }
        self.packings = {name: module.packing for name, module in self._packed.items() if name in kept}

    @property
    def names(self) -> list[str]:
        return [*self._entries, *self._packed]

    @property
    def size_in_bytes(self) -> int:
        """As they are stored, without the tensors that the text model doesn't use."""
        used = (entry for entry in self._store.entries if not UNUSED.match(PREFIX.sub("", entry.name)))
        return sum(math.prod(entry.shape) * int(re.sub(r"\D", "", entry.dtype)) // 8 for entry in used)

    @property
    def all_bfloat16(self) -> bool:
        """Whether every matrix that doesn't stay packed is stored in bfloat16."""
        unpacked = self._packed.keys() - self.packings.keys()
        return not unpacked and all(entry.dtype == "BF16" for entry in self._entries.values() if len(entry.shape) == 2)

    def read(self, name: str) -> np.ndarray | Rounded:
        """One tensor, as it is stored."""
        name = EMBEDDING if name == HEAD and name not in self.names else name
        return self._packed[name].decode() if name in self._packed else self._store.read(self._entries[name])

    def fetcher(self, form: WeightFormat) -> Fetch:
        def fetch(spec: Spec) -> np.ndarray | Rounded:
            if spec.name in form.stored:
                parts = [self._packed[name].decode() for name, _ in spec.parts]
                q, scales, zeros = (np.concatenate([part[i] for part in parts]) for i in range(3))
                return Rounded(q, scales, zeros, parts[0].order)
            # Whole pages of its own: a CPU device takes them over with no copy, and they leave no hole in the heap.
            dtype = form.dtype_of(spec)
            pages = mmap.mmap(-1, math.prod(spec.shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
            array, start = np.frombuffer(pages, dtype).reshape(spec.shape), 0
            for name, (rows, *_) in spec.parts:
                tensor = self.read(name)
                array[start : start + rows] = to_dense(tensor) if isinstance(tensor, Rounded) else tensor
                start += rows
            return array

        return fetch

    def _settle_head(self, config: ModelConfig) -> ModelConfig:
        """As in transformers, a tied model that stores both tables is untied if they differ."""
        entries = self._entries
        if not config.tied_head or HEAD not in entries:
            return config
        if EMBEDDING not in self.names:
            entries[EMBEDDING] = entries.pop(HEAD)
        elif EMBEDDING in entries and np.array_equal(
            self._store.read(entries[HEAD]), self._store.read(entries[EMBEDDING])
        ):
            del entries[HEAD]
        else:
            return dataclasses.replace(config, tied_head=False)
        return config

    def _check(self) -> None:
        expected = {name: shape for spec in specs(self.config) for name, shape in spec.parts}
        for bias in (name.removesuffix("weight") + "bias" for name in self._packed):
            if bias in self._entries.keys() - expected.keys() and not self._store.read(self._entries[bias]).any():
                del self._entries[bias]  # AutoGPTQ gave every module a bias, of zeros where it had none
        fix = "check that config.json and the weights belong together, and that every shard is there"
        if unknown := [entry for name, entry in self._entries.items() if name not in expected]:
            raise CheckpointError(
                f"{unknown[0].path} has an unknown tensor {brief(unknown[0].name, 200)}{_and_more(unknown)}; {fix}"
            )
        if missing := [name for name in expected if name not in self._entries and name not in self._packed]:
            why = ", and tie_word_embeddings is false" if missing == [HEAD] else _and_more(missing)
            raise CheckpointError(f"{self._folder} lacks the tensor {missing[0]}{why}; {fix}")
        for name, entry in self._entries.items():
            if entry.shape != expected[name]:
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} has shape {list(entry.shape)} "
                    f"where config.json implies {list(expected[name])}; {fix}"
                )
            if entry.dtype not in FLOATS:
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is {entry.dtype}, which is not implemented; "
                    "use the model's 16- or 32-bit release"
                )


def _and_more(items: list[Any]) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
