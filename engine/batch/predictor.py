"""An engine that takes lines in batches, from several threads at once, so that it stays full between them."""

import collections
import json
import os
import queue
import secrets
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...model.base.errors import OptionError, RequestError, brief
from ..common.engine_options import EngineOptions
from ..common.outputs import RequestOutput
from ..common.progress import show_logs
from ..common.request_options import MAX_COMPLETIONS, SamplingParams
from ..core.engine import Engine
from ..core.opened import open_model
from ..core.worker import News, Ticket, Worker
from ..inputs.image_cells import set_apart
from ..inputs.memory import as_json
from ..inputs.streams import InputRecord
from .lines import Finished, Interpreter, Line, renamed, sequences_of
from .options import BatchOptions
from .tasks.generation import Generation

_LINE_OPTIONS = (
    *("prompt_column", "template", "image_column", "id_column", "setting_columns"),
    *("chat", "system", "drop_final_reply", "enable_thinking", "chat_template_kwargs"),
)
_DETAILS = (
    "stop_reason",
    "reasoning_truncated",
    "tool_calls",
    "token_ids",
    "logprobs",
    "prompt_logprobs",
    "choices",
    "final_reply",
)


class Replica:
    def __init__(self, engine: Engine, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._worker = Worker(engine)
        self._preparer = engine.preparer
        self.facts = engine.facts()
        self._clock = engine.loop.now
        self._start = self._clock()

    def busy_seconds(self) -> float:
        """Since the model was loaded, leaving out compiling."""
        return self._clock() - self._start

    def run(self, lines: Sequence[Line], input_format: str | None) -> list[Finished]:
        """A line waits while the earlier ones have as many sequences open as one line may ask for."""
        started = collections.deque[tuple[Line, Ticket, queue.SimpleQueue[News]]]()
        sequences = 0
        done = []

        def finish_oldest() -> int:
            line, ticket, news = started[0]
            done.append(self._interpreter.finish(line, _outputs(ticket, news)))
            started.popleft()
            return sequences_of(ticket.prepared)

        try:
            for line in lines:
                news = queue.SimpleQueue[News]()
                ticket = Ticket(self._interpreter.prepare(line, input_format, self._preparer), news.put)
                sequences += sequences_of(ticket.prepared)
                while started and sequences > MAX_COMPLETIONS:
                    sequences -= finish_oldest()
                started.append((line, ticket, news))
                self._worker.submit(ticket)
            while started:
                finish_oldest()
            return done
        finally:
            for _, ticket, _ in started:
                self._worker.cancel(ticket)


def _outputs(ticket: Ticket, news: "queue.SimpleQueue[News]") -> list[RequestOutput]:
    outputs: dict[int, RequestOutput] = {}
    while len(outputs) < len(ticket.prepared):
        if isinstance(item := news.get(), Exception):
            raise item
        outputs[item[0]] = item[1]
    return [outputs[index] for index in sorted(outputs)]


class BatchPredictor:
    """For Ray Data's `map_batches`: adds a batch job's results to a mapping of columns. See docs/scaling.md.

    The options are those of `LLM`, and those of `run_batch` that make a row into a prompt.
    """

    def __init__(
        self, model: str | os.PathLike[str], sampling_params: SamplingParams | None = None, **options: Any
    ) -> None:
        if not isinstance(sampling_params, SamplingParams | None):
            raise OptionError(f"sampling_params must be a SamplingParams, not {brief(sampling_params)}")
        show_logs()
        self._options = BatchOptions(**{key: options.pop(key) for key in _LINE_OPTIONS if key in options})
        if "seed" in options:
            raise OptionError("give the seed in sampling_params, where it and a row's id decide the row's draws")
        opened = open_model(model, EngineOptions(**options))
        params = opened.default_params.clone(**sampling_params.settings() if sampling_params else {})
        self._seeded = params.seed not in (None, -1)
        seed = (params.seed or 0) if self._seeded else secrets.randbits(64)
        interpreter = Interpreter(opened, Generation(), params.clone(seed=None), self._options, seed)
        self._replica = Replica(Engine(opened), interpreter)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        columns = {name: batch[name] for name in batch}
        id_column = self._options.id_column or "id"
        if id_column not in columns and (self._seeded or self._options.id_column):
            raise RequestError(f"the batch has no column {id_column!r}; add one, or set id_column to another")
        lines = []
        for number, cells in enumerate(zip(*columns.values(), strict=True), start=1):
            row, images = set_apart(dict(zip(columns, cells, strict=True)), self._options.image_column)
            fields = as_json(row)
            name = fields[id_column] if self._seeded else uuid.uuid4().hex  # it only picks the random stream
            name = int(name) if isinstance(name, float) and name.is_integer() else name
            error = f"its {id_column} is missing, and a seeded row needs one" if name in (None, "") else None
            record = InputRecord(number, number, fields, image_cell=images)
            lines.append(Line(record, False, name, dict(fields), error=error))
        done = self._replica.run(lines, "dataframe")
        results = [{} if line.error else each.result for line, each in zip(lines, done, strict=True)]
        added = {}
        for key in ("text", "reasoning", "finish_reason"):
            added[key if key != "text" else "generated_text"] = np.array([r.get(key) or "" for r in results], object)
        for key in ("prompt_tokens", "completion_tokens"):
            added[key] = np.array([each.usage[key] for each in done], np.int64)
        added["details"] = np.array([json.dumps({k: r[k] for k in _DETAILS if k in r}) for r in results], object)
        added["error"] = np.array([line.error or "" for line in lines], object)
        return renamed(columns, added) | added
