"""A job's output file, which is also its record of what is finished.

Each result holds its input's line number and digest, so one append finishes a line and nothing else has to agree with
it. The state file beside the output says which model and settings the results are from.
"""

import array
import contextlib
import json
import logging
import math
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...model.base import disk
from ...model.base.errors import BatchError, brief
from ..core.engine import IMAGE_FACT
from ..openai.responses import Json

log = logging.getLogger("headrace")

FORMAT_VERSION = 1
_SYNC_SECONDS = 5  # the most work that a power cut can cost
START_AGAIN = "choose another output, or set overwrite to start again"
_HEX = "0123456789abcdef"
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to `str.splitlines`, if not to JSON


def encode(result: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(result, ensure_ascii=False, allow_nan=False).translate(_LINE_BREAKS).encode() + b"\n"
    except ValueError:  # a carried field holds NaN or half of a surrogate pair
        return json.dumps(_finite(result)).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Entry(NamedTuple):
    line: int
    digest: int
    failed: bool
    offset: int
    length: int
    numbered: int | None  # its id, if that is a number


class Output:
    """An output that can't be read back, such as stdout, and so can't be resumed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.finished = dict[int, int]()
        self.numbered = set[str]()  # the ids of finished lines that are numbers, as text
        self.failed = 0
        self.rounding: dict[str, bool] | None = None  # of a job that resumes: what it has rounded to 8 bits
        self.facts: dict[str, str] = {}  # and its `Engine.facts`, if they were recorded
        self._descriptor = self._open()

    def _open(self) -> int:
        return os.dup(1) if self.path == "-" else os.open(self.path, os.O_WRONLY | os.O_APPEND)

    def check_facts(self, facts: Mapping[str, str]) -> None:
        for key, was in self.facts.items():
            if (now := facts.get(key, was)) != was:
                fixes = {"weights": "restore them", IMAGE_FACT: "use the same mm_processor_kwargs and kind of device"}
                fix = fixes.get(key, f"set dtype={self.facts.get('dtype')} or free some memory")
                raise BatchError(
                    f"can't resume {self.path}: {key} was {was!r} and is now {now!r}; {fix}, or {START_AGAIN}"
                )

    def begin(self, rounding: Mapping[str, bool], facts: Mapping[str, str]) -> None:
        """Called when the job is sure to go ahead, before the first append, with what its engine rounds to 8 bits."""

    def append(self, results: Iterable[Mapping[str, Any]]) -> None:
        data = memoryview(b"".join(map(encode, results)))
        while data:
            data = data[os.write(self._descriptor, data) :]

    def put_in_order(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        os.close(self._descriptor)


class InMemory(Output):
    """Keeps the results in a list."""

    def __init__(self, results: list[dict[str, Any]]) -> None:
        super().__init__(os.devnull)
        self._results = results

    def append(self, results: Iterable[Mapping[str, Any]]) -> None:
        self._results += map(dict, results)

    def put_in_order(self) -> None:
        self._results.sort(key=lambda result: result["line"])


class Store(Output):
    """Locks the output and reads it. Nothing on disk changes before `begin`.

    `finished` has the input's digest for each line that has a result, and `failed` counts those that are errors.
    """

    def __init__(self, path: str, identity: Mapping[str, Any], *, overwrite: bool, retry_failed: bool) -> None:
        self._file = Path(os.path.realpath(path))
        self._state = _state_of(path)
        self._created = not self._file.exists()
        super().__init__(path)
        self._identity = json.loads(json.dumps(identity))
        self._retry_failed = retry_failed
        self._resuming = not overwrite and self._size() > 0
        self._whole_until = 0  # the bytes before the first that must go
        self._synced = time.monotonic()
        self._gaps = False  # results to keep lie beyond those
        try:
            if self._resuming:
                self._check_state()
                self._read()
        except BaseException:
            os.close(self._descriptor)
            raise

    def _open(self) -> int:
        while True:
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            if not disk.lock(descriptor):
                os.close(descriptor)
                raise BatchError(f"another job is writing {self.path}; wait for it, or choose another output")
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(self._file)):
                    return descriptor
            os.close(descriptor)  # the last holder replaced the file between our opening and locking it

    def _size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def _check_state(self) -> None:
        try:
            state = json.loads(self._state.read_bytes())
            version = state["format_version"]
            earlier = dict(state["job"]) if version == FORMAT_VERSION else {}
            self.rounding = dict(state.get("rounding", {})) if version == FORMAT_VERSION else {}  # 0.1.0 never did
            self.facts = dict(state.get("engine", {})) if version == FORMAT_VERSION else {}
        except FileNotFoundError:
            raise BatchError(
                f"{self.path} exists, and has no {self._state.name} to resume from; {START_AGAIN}"
            ) from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise BatchError(f"{self._state} is damaged; {START_AGAIN}") from None
        if version != FORMAT_VERSION:
            raise BatchError(f"{self._state} has format version {brief(version)}; upgrade headrace to resume this job")
        if "dtype" not in earlier and self._identity.get("dtype") == self.facts.get("dtype", "unknown"):
            earlier["dtype"] = self.facts["dtype"]  # it names what auto chose
        for key in sorted(earlier.keys() | self._identity.keys()):
            if (was := earlier.get(key)) != (now := self._identity.get(key)):
                was, now = ("unset" if value is None else brief(value) for value in (was, now))
                raise BatchError(
                    f"can't resume {self.path}: {key} was {was} and is now {now}; restore it, or {START_AGAIN}"
                )

    def _entries(self) -> Iterator[_Entry]:
        with open(self._file, "rb") as file:
            yield from _entries_of(file, self.path)

    def _kept(self) -> Iterator[_Entry]:
        return (entry for entry in self._entries() if not (entry.failed and self._retry_failed))

    def _read(self) -> None:
        for entry in self._kept():
            if entry.line in self.finished:
                raise BatchError(f"{self.path} has two results for line {entry.line}; remove one, or {START_AGAIN}")
            self.finished[entry.line] = entry.digest
            self.failed += entry.failed
            if entry.numbered is not None:
                self.numbered.add(str(entry.numbered))
            self._gaps |= entry.offset != self._whole_until
            self._whole_until += 0 if self._gaps else entry.length

    def begin(self, rounding: Mapping[str, bool], facts: Mapping[str, str]) -> None:
        if self._gaps:
            log.info("Removing damaged or failed results from %s; their lines will run again", self.path)
            self._rewrite(self._kept())
        else:
            os.ftruncate(self._descriptor, self._whole_until)
            os.fsync(self._descriptor)  # old results are gone before new settings stand beside them
        if not self._resuming:
            state = {"format_version": FORMAT_VERSION, "job": self._identity, "rounding": rounding, "engine": facts}
            self._write_state(state)
        self._created = False

    def _write_state(self, state: Json) -> None:
        with disk.replacing(self._state, alone=True) as file:
            file.write(json.dumps(state, indent=1).encode())

    def append(self, results: Iterable[Mapping[str, Any]]) -> None:
        size = self._size()
        try:
            super().append(results)
        except BaseException:
            with contextlib.suppress(OSError):  # if this fails too, resuming repairs it
                os.ftruncate(self._descriptor, size)
            raise
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._descriptor)
            self._synced = time.monotonic()

    def put_in_order(self) -> None:
        entries = list(self._entries())
        if (ordered := sorted(entries)) != entries:
            self._rewrite(ordered)

    def _rewrite(self, entries: Iterable[_Entry]) -> None:
        """The new file is locked before it takes the output's name."""
        with contextlib.ExitStack() as on_failure:
            with disk.replacing(self._file, alone=True, flags=os.O_APPEND) as file:
                os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(self._descriptor).st_mode))
                file.writelines(os.pread(self._descriptor, entry.length, entry.offset) for entry in entries)
                descriptor = os.dup(file.fileno())  # it keeps the lock
                on_failure.callback(os.close, descriptor)
            on_failure.pop_all()
        os.close(self._descriptor)
        self._descriptor = descriptor

    def close(self) -> None:
        try:
            if self._created:
                self._file.unlink(missing_ok=True)
            os.fsync(self._descriptor)
        finally:
            super().close()


class SavedResults:
    """A finished job's results, to be read in the input's order. It keeps 8 bytes of each in memory."""

    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        self._stamp = _stamp(os.stat(self._path))
        self._offsets: np.ndarray | None = None

    def __iter__(self) -> Iterator[Json]:
        with open(self._path, "rb") as file:
            if _stamp(os.fstat(file.fileno())) != self._stamp:
                raise BatchError(f"{self._path} has changed since this job ended; run the job again, which resumes it")
            if self._offsets is None:
                lines = array.array("q")
                offsets = array.array("q")
                for entry in _entries_of(file, self._path):
                    lines.append(entry.line)
                    offsets.append(entry.offset)
                self._offsets = np.asarray(offsets)[np.argsort(lines)]
            for offset in self._offsets:
                file.seek(offset)
                yield json.loads(file.readline())


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entries_of(file: BinaryIO, name: str) -> Iterator[_Entry]:
    """The results to keep. It passes over a line that a crash cut short, or a power cut left as zeros."""
    offset = 0
    for number, data in enumerate(file, start=1):
        start = offset
        offset = offset + len(data)
        try:
            result = json.loads(data)
        except (ValueError, RecursionError):
            continue
        match result:
            case {"line": int(line), "input_digest": str(digest)} if len(digest) == 16 and not digest.strip(_HEX):
                if data.endswith(b"\n") and not _was_aborted(result):
                    numbered = result["id"] if type(result.get("id")) is int else None
                    yield _Entry(line, int(digest, 16), bool(result.get("error")), start, len(data), numbered)
            case _ if data.endswith(b"\n"):
                raise BatchError(f"line {number} of {name} is no result of this job; {START_AGAIN}")


def _was_aborted(result: dict[str, Any]) -> bool:
    """Release 0.1.0 wrote such results when its engine was closed during a job."""
    match result:
        case {"response": {"body": {"choices": list(choices)}}} | {"choices": list(choices)}:
            return any(isinstance(choice, dict) and choice.get("finish_reason") == "abort" for choice in choices)
    return result.get("finish_reason") == "abort"


def _state_of(path: str) -> Path:
    return Path(f"{os.path.realpath(path)}.state")


def recorded_job(path: str) -> dict[str, Any] | None:
    """What an output that has results says of its job. `Store` reports any damage."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if os.path.getsize(path):
            return dict(json.loads(_state_of(path).read_bytes())["job"])
    return None


def is_stream(path: str) -> bool:
    return path in ("-", "/dev/stdout") or (os.path.exists(path) and not os.path.isfile(path))
