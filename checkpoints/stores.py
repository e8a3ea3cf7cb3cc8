"""The two containers of named tensors: safetensors shards, and the Orbax folder of a native checkpoint."""

import contextlib
import functools
import logging
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pydantic
import safetensors

from ..model.errors import CheckpointError, brief, explain
from .files import MANIFEST, Source, read_json

FORMAT_VERSION = 1
ORBAX_FOLDER = "orbax"
FLOATS = ("BF16", "F16", "F32", "F64")
_DTYPES: dict[str, Any] = {"BF16": jnp.bfloat16, "F16": "f2", "F32": "f4", "F64": "f8", "U8": "u1", "I32": "i4"}


class Entry(NamedTuple):
    path: Path
    name: str  # as the file has it
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class SafetensorsStore:
    def __init__(self, source: Source) -> None:
        self.entries = []
        for path in shards(source):
            with _open(path) as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
                self.entries += [Entry(path, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()]

    def read(self, entry: Entry) -> np.ndarray:
        with _open(entry.path) as file:
            return file.get_tensor(entry.name)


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


class _Listed(pydantic.BaseModel):
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str
    crc32: int


def read_manifest(folder: Path) -> dict[str, _Listed]:
    path = folder / MANIFEST
    manifest = read_json(path, required=True)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        fix = (
            "upgrade headrace to open it" if isinstance(version, int) and version > FORMAT_VERSION else "it is damaged"
        )
        raise CheckpointError(
            f"{path} has format version {brief(version)}, and this release reads {FORMAT_VERSION}; {fix}"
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
        self._listed, self._path = read_manifest(source.folder), (source.folder / ORBAX_FOLDER).absolute()
        source.fetch([f"{ORBAX_FOLDER}/*"])
        if not self._path.is_dir():
            raise CheckpointError(f"{self._path} is missing; copy the checkpoint's whole folder")
        self.entries = [Entry(self._path, name, each.shape, each.dtype) for name, each in self._listed.items()]
        self._ahead: dict[str, np.ndarray] = {}

    @functools.cached_property
    def _checkpointer(self) -> Any:
        return _orbax().PyTreeCheckpointer()

    def read(self, entry: Entry) -> np.ndarray:
        """A restore parses every tensor's metadata, so a layer's tensors are restored together."""
        name = entry.name
        try:
            if name not in self._ahead:
                self._ahead.clear()
                layer = re.match(r"layers\.\d+\.", name)
                self._ahead = self._restore([n for n in self._listed if n.startswith(layer[0])] if layer else [name])
            array = self._ahead.pop(name)
            problem = None if _listing(array) == self._listed[name] else "its checksum differs"
        except Exception as error:  # Orbax and TensorStore raise many kinds
            problem = str(error.__cause__ or error).strip().partition("\n")[0][:300] or type(error).__name__
        if problem:
            raise CheckpointError(f"{name} of {self._path} is damaged ({problem}); copy or make the checkpoint again")
        return array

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
    return _Listed(shape=array.shape, dtype=dtype, crc32=zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data))


def _orbax() -> Any:
    import orbax.checkpoint

    return orbax.checkpoint
