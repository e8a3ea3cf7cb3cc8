"""Runs items in child processes within a budget, and notes each in `events.jsonl`, from which a run resumes."""

import contextlib
import datetime
import json
import logging
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....engine import OptionError
from ....model.base import child, disk
from ....model.base.child import Ending, Task

log = logging.getLogger("headrace")

_RESERVE = 3  # seconds of the budget, for ending children and writing the report
_MOST_TIMEOUTS = 3  # of one item, so that one which never ends doesn't use up every resumed run


class Stop(Exception):
    """Nothing more can run now, though a later run may resume."""


class EventLog:
    def __init__(self, folder: Path, identity: dict[str, Any], resume: bool, budget: float) -> None:
        """`identity` has all that must be the same for a run to resume."""
        self._end = time.monotonic() + budget - _RESERVE
        self._logs = folder / "logs"
        self._path = folder / "events.jsonl"
        if resume and not self._path.exists():
            raise OptionError(f"{folder} holds no run to resume; leave out --resume")
        if not resume and folder.exists() and any(folder.iterdir()):
            raise OptionError(f"{folder} is not empty; add --resume to go on with its run, or name a new folder")
        self._logs.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a")
        try:
            self.events = self._take_over(identity)
        except BaseException:
            self.close()
            raise
        self.note("run", identity=identity)
        self.endings: dict[tuple[str, str], Ending] = {}  # of this run and those that it resumes, by stage and item

    def _take_over(self, identity: dict[str, Any]) -> list[dict[str, Any]]:
        if not disk.lock(self._file):
            raise OptionError(f"another run is writing {self._path}; wait for it to end")
        content = self._path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]  # a run that was killed may have left half a line
        try:
            events = [json.loads(line) for line in whole.splitlines() if line.strip()]
            earlier = events[0]["identity"] if events else identity
            changed = [name for name in identity if earlier[name] != identity[name]]
        except (ValueError, KeyError, TypeError):
            raise OptionError(f"{self._path} is damaged; name a new folder") from None
        if changed:
            raise OptionError(f"can't resume {self._path}: the {changed[0]} has changed; name a new folder")
        self._file.truncate(len(whole))
        return events

    def close(self) -> None:
        self._file.close()

    def note(self, event: str, **fields: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        line = json.dumps({"time": now, "event": event, **fields})
        print(line, file=self._file, flush=True)
        self.events.append(json.loads(line))

    def log_of(self, stage: str, item: str) -> Path:
        return self._logs / (re.sub(r"\W+", "-", f"{stage} {item}").strip("-") + ".log")

    def run(self, stage: str, jobs: Sequence[Task], settings: Any = None, at_once: int = 1) -> dict[str, Ending]:
        """Runs the jobs that haven't yet ended under these settings. Raises `Stop` if the budget ends first.

        Values come back as JSON has them, whether they are new or from an earlier run.
        """
        found = {job.name: ending for job in jobs if (ending := self._recall(stage, job.name, settings))}
        self.endings |= {(stage, name): ending for name, ending in found.items()}
        pending = {job.name: job for job in jobs if job.name not in found}

        def starting() -> Iterator[Task]:
            for job in pending.values():
                if (left := self._end - time.monotonic()) < 1:
                    return
                self.note("start", stage=stage, item=job.name)
                yield job._replace(deadline=min(job.deadline, left), log=self.log_of(stage, job.name))

        with contextlib.closing(child.run_all(starting(), at_once)) as endings:
            for job, ending in endings:
                if ending.how == "timed out" and job.deadline < pending[job.name].deadline:
                    self.note("cut", stage=stage, item=job.name)
                    continue
                self.note("end", stage=stage, item=job.name, settings=settings, **ending._asdict())
                found[job.name] = self.endings[stage, job.name] = _ending_of(self.events[-1])
                log.info("%s, %s: %s", stage, job.name, f"it {ending.problem}" if ending.problem else "done")
        if len(found) < len(jobs):
            raise Stop(f"the budget ran out in the stage {stage}")
        return {job.name: found[job.name] for job in jobs}

    def _recall(self, stage: str, item: str, settings: Any) -> Ending | None:
        """An item that was lost or timed out says nothing of the card, and so runs again."""
        wanted = {"event": "end", "stage": stage, "item": item, "settings": json.loads(json.dumps(settings))}
        endings = [_ending_of(event) for event in self.events if wanted.items() <= event.items()]
        timeouts = sum(ending.how == "timed out" for ending in endings)
        if endings and (endings[-1].settled or timeouts >= _MOST_TIMEOUTS):
            return endings[-1]
        return None


def _ending_of(event: dict[str, Any]) -> Ending:
    return Ending._make(event[name] for name in Ending._fields)
