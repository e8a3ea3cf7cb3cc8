"""The keys and tensors of a GGUF file, or of all the parts of a split one."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ...model.base.errors import CheckpointError, brief

_MOST_ITEMS = 1 << 21  # of one array
_MOST_ENTRIES = 1 << 16  # keys, or tensors, in one file
_PREAMBLE = 24  # bytes: the magic, the version and two counts
_FIX = "download it again"


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]  # slowest first, as in NumPy
    type: str  # such as Q4_K
    start: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def __str__(self) -> str:
        return f"tensor {brief(self.name, 120)} of {self.path}"


class Container:
    def __init__(self, paths: Sequence[Path]) -> None:
        """`paths` are all its parts, in order. Every size and offset is held against the files'."""
        self.path = paths[0]
        self.tensors: dict[str, StoredTensor] = {}
        self._versions = {path: _version(path) for path in paths}
        for number, path in enumerate(paths):
            with _explained(path):
                header = _Header(path)
                keys = header.keys()
                listed = header.listed(path)
            if number == 0:
                self.keys = keys
            if (keys.get("split.no", 0), keys.get("split.count") or 1) != (number, len(paths)):
                raise CheckpointError(
                    f"{path} is part {keys.get('split.no', 0) + 1} of {keys.get('split.count', 1)}, and its name "
                    f"says {number + 1} of {len(paths)}; keep the names that the parts came with"
                )
            for tensor in listed:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise CheckpointError(f"{tensor} is there twice; {_FIX}")
        if (stated := self.keys.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise CheckpointError(f"{self.path} has {len(self.tensors)} of its {brief(stated)} tensors; {_FIX}")

    def read(self, tensor: StoredTensor, first: int = 0, rows: int | None = None) -> np.ndarray:
        """uint8 [rows, bytes]. Pages of a mapped file would count as a second copy."""
        data = np.empty((tensor.rows if rows is None else rows, tensor.row_bytes), np.uint8)
        with _explained(tensor.path), tensor.path.open("rb") as file:
            file.seek(tensor.start + first * tensor.row_bytes)
            whole = file.readinto(data.reshape(-1).data) == data.nbytes
        if not whole or _version(tensor.path) != self._versions[tensor.path]:
            raise CheckpointError(f"{tensor.path} has changed since it was opened; load the model again")
        return data


def _version(path: Path) -> tuple[int, int]:
    with _explained(path):
        status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, OverflowError, struct.error) as error:
        reason = "its header is cut short" if isinstance(error, IndexError | struct.error) else str(error)[:200]
        raise CheckpointError(f"{path} is damaged, or is no GGUF file ({reason}); {_FIX}") from None


class _Header(gguf.GGUFReader):
    """The package's reader makes several arrays for each token of a vocabulary, which takes Qwen3.5's twenty seconds.

    It also names no tensor whose type it lacks. So arrays and tensors are left to this class.
    """

    def __init__(self, path: Path) -> None:
        if path.stat().st_size < _PREAMBLE:
            raise ValueError("its header is cut short")
        self._arrays: dict[int, list[Any]] = {}  # by where their values start
        super().__init__(path)

    def keys(self) -> dict[str, Any]:
        def value(field: gguf.ReaderField) -> Any:
            if field.types[0] == gguf.GGUFValueType.ARRAY:
                return self._arrays[field.offset + sum(part.nbytes for part in field.parts[:3])]
            if field.types[0] == gguf.GGUFValueType.FLOAT32:
                return float(str(field.parts[-1][0]))  # 1e-06, and not 9.999999974752427e-07
            return field.contents()

        return {name: value(field) for name, field in self.fields.items() if not name.startswith("GGUF.")}

    def listed(self, path: Path) -> list[StoredTensor]:
        tensors = sorted((self._described(path, field) for field in self._listed), key=lambda tensor: tensor.start)
        end = 0
        for tensor in tensors:
            if tensor.start < end:
                raise CheckpointError(f"{tensor} overlaps another; {_FIX}")
            end = tensor.start + tensor.rows * tensor.row_bytes
        if end > len(self.data):
            raise CheckpointError(f"{path} is cut short: it has {len(self.data):,} of {end:,} bytes; {_FIX}")
        return tensors

    def _described(self, path: Path, field: gguf.ReaderField) -> StoredTensor:
        *_, sizes, (number,), (offset,) = field.parts
        tensor = StoredTensor(path, field.name, tuple(sizes.tolist()[::-1]), "", int(self.data_offset) + int(offset), 0)
        if number not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(f"{tensor} has type {number}, which is not implemented; use a file such as Q4_K_M")
        kind = gguf.GGMLQuantizationType(number)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        if not 0 < len(tensor.shape) <= 4 or not all(tensor.shape) or tensor.shape[-1] % weights:
            raise CheckpointError(f"{tensor} has the shape {brief(tensor.shape)}, which no {kind.name} has; {_FIX}")
        return tensor._replace(type=kind.name, row_bytes=tensor.shape[-1] // weights * size)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is for big-endian machines")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > _MOST_ENTRIES:
            raise ValueError(f"it lists over {_MOST_ENTRIES:,} keys or tensors")
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self._listed = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = memoryview(self.data)  # type: ignore[arg-type]
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if count > _MOST_ITEMS:
            raise ValueError(f"it has an array of over {_MOST_ITEMS:,} items")
        at = orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                (length,) = struct.unpack_from("<Q", data, at)
                at += 8 + length
                items.append(str(data[at - length : at], "utf-8"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)
            at += numbers.nbytes
            items = numbers.tolist()
        self._arrays[orig_offs] = items
        return at - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]
