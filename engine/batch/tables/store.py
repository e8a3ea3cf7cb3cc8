"""The journal of a job whose output is a table, and the table that is made from it."""

import contextlib
import hashlib
import json
import logging
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from ....checkpoints.fingerprint import sha256_of
from ....model.base import disk
from ....model.base.errors import BatchError
from ...openai.responses import Json
from ..source import JobInput
from ..store import START_AGAIN, SavedResults, Store
from ..tasks.task import BatchTask
from .formats import TableFormat, journal_of
from .join import JoinedTable

log = logging.getLogger("headrace")


class TableStore(Store):
    """People work on in a table, so it replaces only one that is as it wrote it. The state has the hashes of those."""

    def __init__(self, path: str, form: TableFormat, identity: Json, *, overwrite: bool, retry_failed: bool) -> None:
        self._name = path
        self._table = Path(os.path.realpath(path))
        self._format = form
        self._overwrite = overwrite
        self._mode: int | None = None
        super().__init__(journal_of(path), identity, overwrite=overwrite, retry_failed=retry_failed)
        try:
            if self._table.exists():
                self._mode = stat.S_IMODE(self._table.stat().st_mode)
            if self._mode is not None and self._created:  # the journal is no more public than the table
                os.fchmod(self._descriptor, self._mode | stat.S_IRUSR | stat.S_IWUSR)
            if not overwrite:
                self._replaceable()
        except BaseException:
            self.close()
            raise

    def begin(self, rounding: Mapping[str, bool], facts: Mapping[str, str]) -> None:
        """An old table would pass for this job's, if this one were killed."""
        if self._overwrite:
            self._table.unlink(missing_ok=True)
        earlier = self._replaceable()
        super().begin(rounding, facts)
        if earlier and not self._resuming:
            self._record(earlier)

    def write_table(self, source: JobInput, task: BatchTask) -> None:
        log.info("Writing %s", self._name)
        table = JoinedTable(source, SavedResults(self.path), task, self._format.fit)
        with disk.replacing(self._table, alone=True) as file:
            if self._mode is not None:
                os.fchmod(file.fileno(), self._mode)
            self._format.write(table, file)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            self._record([*self._replaceable(), digest])  # both, as a crash may leave either
        if table.changed_lines:
            log.warning(
                "%s can't hold all the text of %s of its rows: see its column %s. The input and %s have it whole",
                *(self._name, f"{table.changed_lines:,}", table.note_column, self.path),
            )

    def _replaceable(self) -> list[str]:
        """The hash of the table, if there is one. Raises if it is not ours to replace."""
        if not self._table.exists():
            return []
        if self._created:
            raise BatchError(f"{self._name} exists, and has no {Path(self.path).name} to resume from; {START_AGAIN}")
        digest = sha256_of(self._table)
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if digest in json.loads(self._state.read_bytes())["tables"]:
                return [digest]
        raise BatchError(
            f"{self._name} is not as this job wrote it, and would be lost; rename or remove it. "
            f"The same command then writes the table from {Path(self.path).name}"
        )

    def _record(self, digests: list[str]) -> None:
        self._write_state(json.loads(self._state.read_bytes()) | {"tables": digests})
