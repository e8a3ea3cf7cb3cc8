"""Reads a Hugging Face safetensors checkpoint, one tensor at a time."""

import contextlib
import dataclasses
import math
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from ..model.config import ModelConfig
from ..model.errors import CheckpointError, brief
from ..model.params import Spec, specs
from .files import Source, read_json

_PREFIX = re.compile(r"^(model\.language_model|language_model\.model|language_model|model)\.")
# The vision tower, the draft head, and the RoPE tables of old Llama saves. The text model uses none of them.
_EXTRA = re.compile(r"(visual|mtp)\.|layers\.\d+\.self_attn\.rotary_emb\.inv_freq$")
_FLOATS = ("BF16", "F16", "F32", "F64")
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class Entry(NamedTuple):
    path: Path
    name: str  # as the file has it
    shape: tuple[int, ...]
    dtype: str


class TensorFiles:
    """A checkpoint whose every name, shape and dtype has been checked against the config, from the headers alone."""

    def __init__(self, source: Source, config: ModelConfig) -> None:
        self._folder = source.folder
        self._entries: dict[str, Entry] = {}
        for path in shards(source):
            self._scan(path)
        self.config = self._settle_head(config)
        self._check()

    def read(self, spec: Spec, dtype: Any) -> np.ndarray:
        # Whole pages of its own: a CPU device takes them over with no copy, and they leave no hole in the heap.
        pages = mmap.mmap(-1, math.prod(spec.shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
        array, start = np.frombuffer(pages, dtype).reshape(spec.shape), 0
        for name, (rows, *_) in spec.parts:
            array[start : start + rows] = self._read(name)
            start += rows
        return array

    def _read(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        with _open(entry.path) as file:
            return file.get_tensor(entry.name)

    def _scan(self, path: Path) -> None:
        with _open(path) as file:
            for stored in file.keys():  # noqa: SIM118 (it is no mapping)
                name, tensor = _PREFIX.sub("", stored), file.get_slice(stored)
                if twin := self._entries.get(name):
                    raise CheckpointError(
                        f"tensor {stored} of {path} is also in {twin.path.name}, as {twin.name}; keep one of them"
                    )
                if not _EXTRA.match(name):
                    self._entries[name] = Entry(path, stored, tuple(tensor.get_shape()), tensor.get_dtype())

    def _settle_head(self, config: ModelConfig) -> ModelConfig:
        """As in transformers, a tied model that stores both tables is untied if they differ."""
        if not config.tied_head or _HEAD not in self._entries:
            return config
        if _EMBEDDING not in self._entries:
            self._entries[_EMBEDDING] = self._entries.pop(_HEAD)
        elif np.array_equal(self._read(_HEAD), self._read(_EMBEDDING)):
            del self._entries[_HEAD]
        else:
            return dataclasses.replace(config, tied_head=False)
        return config

    def _check(self) -> None:
        expected = {name: shape for spec in specs(self.config) for name, shape in spec.parts}
        fix = "check that config.json and the weights belong together, and that every shard is there"
        if unknown := [entry for name, entry in self._entries.items() if name not in expected]:
            raise CheckpointError(
                f"{unknown[0].path} has an unknown tensor {brief(unknown[0].name, 200)}{_and_more(unknown)}; {fix}"
            )
        if missing := [name for name in expected if name not in self._entries]:
            why = ", and tie_word_embeddings is false" if missing == [_HEAD] else _and_more(missing)
            raise CheckpointError(f"{self._folder} lacks the tensor {missing[0]}{why}; {fix}")
        for name, entry in self._entries.items():
            if entry.shape != expected[name]:
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} has shape {list(entry.shape)} "
                    f"where config.json implies {list(expected[name])}; {fix}"
                )
            if entry.dtype not in _FLOATS:
                raise CheckpointError(
                    f"tensor {entry.name} of {entry.path} is {entry.dtype}, which is not implemented; "
                    "use the model's 16- or 32-bit release"
                )


def _and_more(items: list[Any]) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""


def shards(source: Source) -> list[Path]:
    """The index names the shards. Folders hold other weights too, so there is no guessing from file names."""
    index_path = source.folder / "model.safetensors.index.json"
    names = ["model.safetensors"]
    if index_path.exists():
        weight_map = read_json(index_path).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise CheckpointError(f"{index_path} has no weight_map; download it again")
        for name in weight_map.values():
            if not isinstance(name, str) or not re.fullmatch(r"[^/\\*?\[\0]+\.safetensors", name):
                raise CheckpointError(f"{index_path} names {brief(name)}, which is no safetensors file beside it")
        names = sorted(set(weight_map.values()))
    source.fetch(names)
    for name in names:
        if not (source.folder / name).is_file():
            raise CheckpointError(
                f"{source.folder / name} is missing; download it again. "
                "Only safetensors weights are read: convert .bin, .pt or GGUF files first"
            )
    return [source.folder / name for name in names]


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        # Pages of a mapped file count against the process's memory, as a second copy of the weights would.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or unreadable ({error}); download it again") from None
