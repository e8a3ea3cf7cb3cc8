"""Encodes the images of waiting requests between the loop's calls, and keeps the rows that the tower has made.

Loading the tower, compiling for it and resizing all happen on other threads, so no running request waits for them.
"""

import collections
import concurrent.futures
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from ...model.base.errors import HeadraceError
from ...model.weights.tower import Tower
from ...sched import Plan, Sequence
from ..device import catalog, costs
from ..device.programs.call import ImageChunk
from ..device.programs.encode import tower_programs
from ..device.runner import Runner
from ..device.tower_weights import TowerWeights
from ..images.picture import Picture
from ..images.processors import Piece
from .request import Completion
from .tower_pass import TowerPass

KEPT_BYTES = 256 << 20  # of rows on the host, beside those that waiting requests need
_MOST_JOBS = 4
_PATIENCE = 0.005  # seconds that an idle loop waits for another thread, before it looks for new requests

_Key = tuple[bytes, str | None]  # a picture's digest and its owner


@dataclass(eq=False)
class _Job:
    patches: int  # of each piece
    pieces: Future[list[Piece]]
    waiting: dict[Completion, None] = field(default_factory=dict)  # an ordered set
    encoding: TowerPass | None = None


class ImageFailure(NamedTuple):
    completions: list[Completion]
    reason: str
    on_the_device: bool  # the state may be gone


class ImageQueue:
    def __init__(self, runner: Runner, weights: TowerWeights) -> None:
        self._runner = runner
        self._weights = weights
        self._threads = ThreadPoolExecutor(2, "headrace-images")
        self._tower: Future[Tower] | None = None
        self._jobs: dict[_Key, _Job] = {}  # oldest first
        self._kept: collections.OrderedDict[_Key, np.ndarray] = collections.OrderedDict()  # least recently used first
        self._kept_bytes = 0
        self._held: dict[Completion, dict[_Key, np.ndarray]] = {}  # until its last image's chunk is launched
        self.encoded = 0

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def ready(self, sequence: Sequence, start: int) -> bool:
        """Whether it has the rows of its images from that position on. Those that it lacks are queued."""
        completion = cast(Completion, sequence)
        images = completion.request.prepared.images
        if images is None or images.end <= start:
            return True
        held = self._held.setdefault(completion, {})
        needed = {(image.picture.digest, images.owner): image.picture for image in images.images if image.end > start}
        for key, picture in needed.items():
            if key in self._kept:
                self._kept.move_to_end(key)
                held[key] = self._kept[key]
            elif key not in held:
                self._queue(key, picture, completion)
        return held.keys() >= needed.keys()

    def _queue(self, key: _Key, picture: Picture, completion: Completion) -> None:
        if key not in self._jobs and len(self._jobs) < _MOST_JOBS:
            self._jobs[key] = _Job(picture.processor.patches(picture.cutting), self._threads.submit(picture.pieces))
        if key in self._jobs:
            self._jobs[key].waiting[completion] = None

    def chunks(self, plan: Plan) -> Iterator[ImageChunk]:
        for row, offset in plan.offsets()[len(plan.decodes) :]:
            completion = cast(Completion, row.sequence)
            images = completion.request.prepared.images
            if images is None or images.end <= row.start:
                continue
            places = [np.zeros(0, int)]
            rows = [np.zeros((0, self._weights.form.config.out_width), np.float32)]
            for image in images.images:
                first, last = np.searchsorted(image.at, [row.start, row.end])
                if first < last:
                    places.append(image.at[first:last] - row.start)
                    rows.append(self._held[completion][image.picture.digest, images.owner][first:last])
            offsets = None if images.offsets is None else images.offsets[:, row.start : row.end]
            axes = self._weights.form.config.position_axes
            yield ImageChunk(offset, np.concatenate(places), np.concatenate(rows), offsets, axes)
            if images.end <= row.end:
                self._held.pop(completion, None)

    def advance(self, idle: bool) -> ImageFailure | None:
        """Waits for its last turn, and launches about a prefill step's work."""
        budget = self._runner.layout.limits.token_budget * costs.multiplications(self._runner.weights.config)
        for key, job in list(self._jobs.items()):
            try:
                job.encoding = job.encoding or self._begin(job, idle)
                if job.encoding is None:
                    break
                if job.encoding.launched:
                    self._finish(key, job.encoding.rows())
                    if idle:  # its request starts at once
                        break
                elif (budget := job.encoding.advance(budget)) <= 0:
                    break
                idle = False
            except Exception as error:  # such as a file that has gone since the engine started
                del self._jobs[key]
                self._tower = None
                reason = str(error) if isinstance(error, HeadraceError) else repr(error)
                return ImageFailure(list(job.waiting), f"its image could not be encoded: {reason}", bool(job.encoding))
        return None

    def _begin(self, job: _Job, idle: bool) -> TowerPass | None:
        """None until all that it needs is there."""
        if self._tower is None:
            self._tower = self._threads.submit(self._weights.load)
        form = self._weights.form
        compiler = self._runner.compiler
        programs = catalog.with_images(self._runner.layout, form.config.position_axes)
        programs += tower_programs(form, form.bucket(job.patches))
        compiler.foresee(programs)
        if not (job.pieces.done() and self._tower.done()) or (compiler.missing(programs) and compiler.busy):
            if idle:
                time.sleep(_PATIENCE)
            return None
        compiler.compile(programs)  # any that failed in the background
        return TowerPass(self._runner, form, self._tower.result(), job.pieces.result())

    def _finish(self, key: _Key, rows: np.ndarray) -> None:
        self.encoded += 1
        for completion in self._jobs.pop(key).waiting:
            self._held.setdefault(completion, {})[key] = rows
        self._kept[key] = rows
        self._kept_bytes += rows.nbytes
        while self._kept_bytes > KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes

    def drop_finished(self) -> None:
        """Lets go of requests that have ended, and of the images that only those wanted."""
        if self._held:
            self._held = {completion: rows for completion, rows in self._held.items() if not completion.finished}
        for key, job in list(self._jobs.items()):
            if all(completion.finished for completion in job.waiting):
                del self._jobs[key]

    def restart(self) -> None:
        """Forgets the work in hand. Its requests will ask again."""
        self._jobs.clear()
        self._held.clear()

    def forget_rows(self) -> None:
        self._kept.clear()
        self._kept_bytes = 0

    def drop_tower(self) -> None:
        """After `restart`. The next image loads it again."""
        if self._tower:
            concurrent.futures.wait([self._tower])
        self._tower = None
        self.forget_rows()
