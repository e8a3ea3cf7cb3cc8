"""The two containers of named tensors: safetensors shards, and the Orbax folder of a native checkpoint."""

import contextlib
import functools
import json
import logging
import os
import re
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import pydantic
import safetensors

from ..model.base.errors import CheckpointError, brief, explain
from .files import MANIFEST, Source

FORMAT_VERSION = 2  # it adds to version 1: modules in other codings, and turns
ORBAX_FOLDER = "orbax"
WHOLE_FILE = "model.safetensors"
_CLOCK_STEP = 0.05  # seconds: more than a tick of the clock that stamps files
FLOATS = ("BF16", "F16", "F32", "F64")
_DTYPES: dict[str, Any] = {"BF16": jnp.bfloat16, "F16": "f2", "F32": "f4", "F64": "f8", "U8": "u1", "I32": "i4"}
_DTYPES |= {"I8": "i1", "I16": "i2", "I64": "i8", "U32": "u4", "BOOL": "?"}  # of tensors that are only carried along
_DTYPES |= {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu}


class Entry(NamedTuple):
    path: Path
    name: str  # as the file has it
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


Read = Callable[[Entry, int | None], np.ndarray]  # a tensor, or one index of its first axis


class SafetensorsStore:
    """The library checks each file. It can't give NumPy an FP8 tensor, so values are read by the header's offsets."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.entries = []
        self._starts: dict[Entry, int] = {}
        self._versions: dict[Path, tuple[int, int]] = {}
        self._held: dict[Path, int] = {}  # descriptors
        for path in paths:
            with _explained(path), safetensors.safe_open(path, "numpy", backend="pread"), path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
                self._versions[path] = _version(file)
            header.pop("__metadata__", None)
            for name, fields in sorted(header.items()):
                entry = Entry(path, name, tuple(fields["shape"]), fields["dtype"])
                self.entries.append(entry)
                self._starts[entry] = 8 + length + fields["data_offsets"][0]

    def hold(self, entries: Iterable[Entry]) -> None:
        """Keeps their files open, so that they can be read after they are deleted or replaced."""
        for path in {entry.path for entry in entries} - self._held.keys():
            with _explained(path):
                self._held[path] = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held[path])

    def read(self, entry: Entry, index: int | None = None) -> np.ndarray:
        """The whole tensor, or one index of its first axis. Pages of a mapped file would count as a second copy."""
        if entry.dtype not in _DTYPES:
            raise CheckpointError(f"tensor {entry.name} of {entry.path} is {entry.dtype}, which is not implemented")
        array = np.empty(entry.shape if index is None else entry.shape[1:], _DTYPES[entry.dtype])
        held = self._held.get(entry.path)
        with _explained(entry.path), open(held or entry.path, "rb", closefd=not held) as file:
            file.seek(self._starts[entry] + (index or 0) * array.nbytes)
            whole = file.readinto(array.reshape(-1).view(np.uint8).data) == array.nbytes
            if not whole or _version(file) != self._versions[entry.path]:
                raise CheckpointError(f"{entry.path} has changed since it was opened; load the model again")
        return array


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def stamp(paths: Iterable[Path]) -> list[tuple[str, int, int, int, int]] | None:
    """What changes with any later write to these files, or to those in these folders. None if one can't be found.

    It waits until the clock has moved on from a new file's time, as a second write could else get the same.
    """
    files = sorted(file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    try:
        found = [(str(file.resolve()), file.stat()) for file in files]
    except OSError:
        return None
    for _, status in found:
        step = _CLOCK_STEP if status.st_ctime_ns % 10**9 else 2  # some file systems keep only every other second
        if -step < (age := time.time() - status.st_ctime) < step:
            time.sleep(step - age)
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]


def weight_files(source: Source) -> list[Path]:
    if source.weights:
        return list(source.weights)
    return [source.folder / MANIFEST, source.folder / ORBAX_FOLDER] if source.has(MANIFEST) else shards(source)


def shards(source: Source) -> list[Path]:
    """One whole file comes before an index that doesn't name it, as saving over a sharded model can leave both.

    Folders hold other weights too, so there is no guessing from file names.
    """
    names = [WHOLE_FILE]
    index_path = source.folder / "model.safetensors.index.json"
    weight_map = source.json(index_path.name).get("weight_map")
    names_it = isinstance(weight_map, dict) and WHOLE_FILE in weight_map.values()
    if source.has(index_path.name) and (names_it or not source.offers(WHOLE_FILE)):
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
                "Only safetensors weights are read: convert .bin or .pt files first"
            )
    return [source.folder / name for name in names]


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or unreadable ({error}); download it again") from None


class _Listed(pydantic.BaseModel):
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str
    crc32: int


def read_manifest(source: Source) -> dict[str, _Listed]:
    path = source.folder / MANIFEST
    manifest = source.json(MANIFEST)
    if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        fix = (
            "upgrade headrace to open it" if isinstance(version, int) and version > FORMAT_VERSION else "it is damaged"
        )
        raise CheckpointError(
            f"{path} has format version {brief(version)}, and this release reads up to {FORMAT_VERSION}; {fix}"
        )
    try:
        return pydantic.TypeAdapter(dict[str, _Listed]).validate_python(manifest.get("tensors"))
    except pydantic.ValidationError as error:
        raise CheckpointError(f"{path} is damaged ({explain(error)}); copy or make the checkpoint again") from None


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Orbax logs through absl, which configures the program's root logger if it finds no handler there."""
    stand_in = logging.NullHandler()
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


class OrbaxStore:
    """The manifest lists each tensor with a checksum, since Orbax would not notice a changed byte."""

    def __init__(self, source: Source) -> None:
        self._listed = read_manifest(source)
        self._path = (source.folder / ORBAX_FOLDER).absolute()
        source.fetch([f"{ORBAX_FOLDER}/*"])
        if not self._path.is_dir():
            raise CheckpointError(f"{self._path} is missing; copy the checkpoint's whole folder")
        self.entries = [Entry(self._path, name, each.shape, each.dtype) for name, each in self._listed.items()]
        self._ahead: dict[str, np.ndarray] = {}

    @functools.cached_property
    def _checkpointer(self) -> Any:
        return _orbax().PyTreeCheckpointer()

    def read(self, entry: Entry, index: int | None = None) -> np.ndarray:
        """A restore parses every tensor's metadata, so a layer's tensors are restored together."""
        name = entry.name
        try:
            if name not in self._ahead:
                self._ahead.clear()
                layer = re.match(r"(mtp\.)?layers\.\d+\.", name)
                self._ahead = self._restore([n for n in self._listed if n.startswith(layer[0])] if layer else [name])
            array = self._ahead.pop(name)
            problem = None if _listing(array) == self._listed[name] else "its checksum differs"
        except Exception as error:  # Orbax and TensorStore raise many kinds
            problem = str(error.__cause__ or error).strip().partition("\n")[0][:300] or type(error).__name__
        if problem:
            raise CheckpointError(f"{name} of {self._path} is damaged ({problem}); copy or make the checkpoint again")
        return array if index is None else array[index]

    @_root_logger_kept()
    def _restore(self, names: list[str]) -> dict[str, np.ndarray]:
        ocp = _orbax()
        how = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        request = ocp.args.PyTreeRestore(item=dict.fromkeys(names, 0), restore_args=how, partial_restore=True)
        return self._checkpointer.restore(self._path, args=request)

    @staticmethod
    @_root_logger_kept()
    def write(folder: Path, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Returns the manifest."""
        ocp = _orbax()
        # Weights hardly compress, and unpacking them would slow every load.
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as checkpointer:
            checkpointer.save((folder / ORBAX_FOLDER).absolute(), dict(tensors))
        listed = {name: _listing(array).model_dump() for name, array in tensors.items()}
        return {"format_version": FORMAT_VERSION, "tensors": listed}


def _listing(array: np.ndarray) -> _Listed:
    dtype = next(name for name, dtype in _DTYPES.items() if array.dtype == dtype)
    return _Listed(
        shape=array.shape, dtype=dtype, crc32=zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    )


def _orbax() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint
