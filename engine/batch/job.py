"""Runs a job: checks what is already finished, keeps the engine full, and appends results as they come."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ...checkpoints.stores import stamp
from ...checkpoints.vision import tower_kind
from ...model.base.errors import BatchError, OptionError, brief
from ..common.engine_options import EngineOptions
from ..common.extras import require
from ..common.interrupts import uninterrupted
from ..common.outputs import RequestOutput
from ..common.progress import Progress
from ..common.request_options import PoolingParams, SamplingParams
from ..core.engine import IMAGE_FACT, Engine
from ..core.forecast import Forecast
from ..core.inbox import Inbox
from ..core.opened import OpenedModel
from ..core.preparer import Preparer
from ..device.planner import context_limit
from ..openai.requests import make_request
from ..openai.responses import Json
from .feed import Feed
from .identity import job_identity, weights_of
from .lines import Finished, Interpreter, Line, sequences_of
from .options import BatchOptions
from .source import Input, JobInput, folder_of
from .store import InMemory, Output, SavedResults, Store, is_stream
from .summary import BatchSummary
from .tables.formats import TableFormat, journal_of, table_format
from .tables.frame import as_frame
from .tables.store import TableStore
from .tasks.select import select_task
from .template import warn_of_typed_escapes
from .unread import UnreadLines

log = logging.getLogger("headrace")

_ROUNDING = ("int8_activations", "int8_head")  # the state has what ran, and not what was asked for
_ERRORS_SHOWN = 10
_LINES_A_TURN = 1024  # the most that are read between two steps
_IMAGE_LINES_A_TURN = 4  # each takes up to a second to decode


@dataclass(eq=False)
class _OpenLine:
    """A line whose requests are in the engine. An OpenAI line may have several prompts."""

    line: Line
    requests: int
    outputs: dict[int, RequestOutput] = field(default_factory=dict)  # those that have finished, by index


_Inbox = Inbox[tuple[_OpenLine, int]]


class Job:
    def __init__(
        self, opened: OpenedModel, input: Input, params: SamplingParams | PoolingParams | None, options: BatchOptions
    ) -> None:
        if not isinstance(params, SamplingParams | PoolingParams | None):
            raise OptionError(f"sampling_params must be a SamplingParams or a PoolingParams, not {brief(params)}")
        self._opened = opened
        self._options = options
        self._pooling = params.clone() if isinstance(params, PoolingParams) else None
        self._params = opened.default_params.clone(**params.settings() if isinstance(params, SamplingParams) else {})
        seed = secrets.randbits(64) if self._params.seed in (None, -1) else self._params.seed
        self._seed = seed or 0
        self._folder = folder_of(input)
        self._task = select_task(opened, options, self._pooling)
        defaults = self._params.clone(seed=None)
        self._interpreter = Interpreter(opened, self._task, defaults, options, self._seed, self._folder)
        self._source = JobInput(input, options, self._interpreter)
        self._title = "Generating" if self._pooling is None else "Embedding"
        self._aborted = False
        self._open_sequences = 0
        self._stamp: object = None  # of the weights' files, when they were hashed for an engine that is yet to start
        self.summary = BatchSummary()

    def _check_defaults(self, headless: bool = False) -> None:
        """A setting that would fail every line is refused once, here."""
        options = self._options
        warn_of_typed_escapes("template", options.template)
        warn_of_typed_escapes("system", options.system)
        if self._pooling is not None and len(self._opened.adapters.named) > 1:
            raise OptionError("a job of embeddings applies one adapter to every line; give lora_modules only one")
        if headless and not self._task.name:  # its lines can only ask for embeddings
            return
        prompt: dict[str, object] = {"prompt": "a"} if self._task.name else {"prompt_token_ids": [0]}
        if options.chat or options.image_column or options.enable_thinking is not None:
            prompt = {"messages": [{"role": "user", "content": "a"}], "enable_thinking": options.enable_thinking}
        preparer = Preparer(self._opened, self._opened.checkpoint.config.max_positions, headless)
        if options.image_column:
            preparer.images.check()
        self._task.prepare(make_request("", [prompt], {}, self._params), preparer, prompt, self._params, None)

    def _table_format(self, output: str) -> TableFormat | None:
        """Refuses a table that could not be written at the end."""
        if (form := table_format(output)) is None:
            return None
        if self._pooling is not None and not form.holds_vectors:
            raise BatchError(f"embeddings are written as .jsonl or .parquet, not as {output}")
        if is_stream(output):
            raise BatchError(f"a table is written whole at the end, so {output} must be a plain file")
        if form.extra:
            require(form.extra)
        self._source.make_rereadable()
        if form.max_rows and (count := self._source.count() or 0) > form.max_rows:
            raise BatchError(f"{output} could hold {form.max_rows:,} of the {count:,} rows; use .csv or .parquet")
        return form

    def check(self, output: str | None = None) -> Iterator[Json]:
        self._check_defaults()
        strict_ids = not (output and self._table_format(output))
        preparer = Preparer(self._opened, context_limit(self._opened.checkpoint.config, self._opened.options))
        with Progress("Checking", None, "line") as progress:
            for line in self._source.lines(strict_ids=strict_ids):
                prepared = self._interpreter.prepare(line, self._source.format, preparer)
                self.summary.prompt_tokens += self._task.prompt_tokens([each.tokens for each in prepared])
                self.summary.succeeded += not line.error
                self.summary.failed += bool(line.error)
                progress.update(1)
                if line.error:
                    yield self._interpreter.finish(line, []).result

    def run(self, output: str | None, engine: Engine | None = None) -> BatchSummary:
        """With no `engine`, one starts only when there is work, and after everything that could refuse the job."""
        self._check_defaults(headless=engine is not None and engine.preparer.headless)
        try:
            with contextlib.closing(self._open(output, engine)) as store:
                summary = self.summary
                summary.resumed = len(store.finished)
                summary.failed = store.failed
                summary.succeeded = summary.resumed - summary.failed
                self._check_rounding(store, engine)
                facts = engine.facts() if engine else {}
                self._check_facts(store, facts)
                lines = self._unfinished(store)
                if (first := next(lines, None)) is None:
                    store.begin(self._allowed_rounding(), facts)
                else:
                    self._work(itertools.chain([first], lines), store, engine)
                self._conclude(store)
        except BrokenPipeError:
            raise
        except OSError as error:
            done = self.summary.succeeded + self.summary.failed
            kept = f". Its {done:,} results are kept: once that is put right, the same job resumes" if done else ""
            raise BatchError(f"can't write {output}: {error.strerror}{kept}") from None
        return self.summary

    def _conclude(self, store: Output) -> None:
        if self._options.ordered or isinstance(store, InMemory):
            store.put_in_order()
        if isinstance(store, TableStore):
            store.write_table(self._source, self._task)
        results: Iterable[Json] | None = SavedResults(store.path) if isinstance(store, Store) else None
        if self.summary.results is not None:
            results = list(self.summary.results)  # the caller may sort its own
        if results is not None and self._source.rereadable:
            self.summary.make_frame = functools.partial(as_frame, self._source, results, self._task)

    def _work(self, lines: Iterator[Line], store: Output, engine: Engine | None) -> None:
        engine = engine or Engine(dataclasses.replace(self._opened, options=self._engine_options(store)))
        self._check_unchanged(engine.tensors and engine.tensors.stamp)
        if self._options.image_column:
            engine.preparer.images.check()
        rounding = engine.backend.rounding
        if lost := [name for name, was in (store.rounding or {}).items() if was and not rounding.get(name)]:
            log.warning("This job was free to use %s, and goes on without, so results may differ", " and ".join(lost))
        with engine.lock:
            facts = engine.facts()
            swaps = engine.weights.swaps
        self._check_facts(store, facts)
        if swaps and self.summary.resumed and not store.facts:
            log.warning("%s doesn't record its weights, and it goes on with those of update_weights", store.path)
        store.begin(rounding, facts)
        self._generate(engine, lines, store, swaps)

    def _check_facts(self, store: Output, facts: Mapping[str, str]) -> None:
        """A job of text may go on where images would have another size."""
        has_images = self._options.image_column or self._interpreter.resumes_images
        store.check_facts({key: value for key, value in facts.items() if has_images or key != IMAGE_FACT})

    def _check_unchanged(self, loaded: object) -> None:
        if self._stamp and loaded != self._stamp:
            raise BatchError("the model's files changed while the job was starting; start it again")

    def _check_rounding(self, store: Output, engine: Engine | None) -> None:
        if store.rounding is None:
            return
        began = self._rounding_of(store)
        method = engine.weights.form.rounding if engine else self._opened.options.rounding
        if began and method not in (None, began):
            raise BatchError(
                f"can't resume {store.path}: rounding was {began!r} and is now {method!r}; "
                f"set rounding={began!r}, or set overwrite to start again"
            )
        for name in _ROUNDING:
            was = bool(store.rounding.get(name))
            now = True if engine and engine.backend.rounding[name] else getattr(self._opened.options, name)
            if now not in (None, was):
                fix = "leave it unset" if was else f"set {name}=False"
                raise BatchError(
                    f"can't resume {store.path}: {name} was {was} and is now {now}; "
                    f"{fix}, or set overwrite to start again"
                )

    def _engine_options(self, store: Output) -> EngineOptions:
        """A job that resumes rounds nothing that it didn't round when it began."""
        off = [] if store.rounding is None else [name for name in _ROUNDING if not store.rounding.get(name)]
        began = self._rounding_of(store)
        return self._opened.options.clone(**dict.fromkeys(off, False), **{"rounding": began} if began else {})

    def _rounding_of(self, store: Output) -> str | None:
        """How a job that resumes has rounded its weights. One that doesn't say began before there was a choice."""
        if store.rounding is None or not self._opened.options.quantization:
            return None
        return store.facts.get("rounding", "nearest")

    def _allowed_rounding(self) -> dict[str, bool]:
        """What the options allow, for a job that has no engine in this process to ask."""
        options = self._opened.options
        by_default = options.dtype != "float32" and bool(options.quantization or self._opened.checkpoint.scheme)
        return dict.fromkeys(_ROUNDING, by_default) | options.model_dump(include=set(_ROUNDING), exclude_none=True)

    def _open(self, output: str | None, engine: Engine | None) -> Output:
        options = self._options
        if output is None:
            if options.retry_failed:
                raise BatchError("retry_failed rewrites an output, so give one")
            self._source.make_rereadable()
            self.summary.results = []
            return InMemory(self.summary.results)
        if not output:
            raise BatchError("the output's name is empty")
        form = self._table_format(output)
        if is_stream(output):
            if options.ordered or options.retry_failed:
                raise BatchError(f"ordered and retry_failed rewrite the output, so it must be a file, not {output}")
            return Output(output)
        journal = journal_of(output)
        for path in filter(self._source.is_same_file, (output, journal)):
            raise BatchError(f"{path} is the input too; choose another output")
        if engine is None:
            self._stamp = stamp(weights_of(self._opened))
        identity = job_identity(self._opened, self._params, options, engine, journal)
        if self._pooling is not None:
            identity["embedding"] = self._pooling.model_dump(exclude_defaults=True)
        # These two change only lines that would have failed, so `retry_failed` may use them.
        if self._pooling is not None and self._pooling.truncate_prompt_tokens == -1:
            del identity["embedding"]["truncate_prompt_tokens"]
        if options.json_schema is not None:
            identity.pop("max_tokens", None)
        if form:
            return TableStore(output, form, identity, overwrite=options.overwrite, retry_failed=options.retry_failed)
        return Store(output, identity, overwrite=options.overwrite, retry_failed=options.retry_failed)

    def _unfinished(self, store: Output) -> Iterator[Line]:
        """Yields nothing before every finished line is found unchanged. It takes one pass, so stdin resumes too."""
        held = []
        strict_ids = not isinstance(store, TableStore | InMemory)  # there a row's place says which it is
        lines = self._source.lines(strict_ids=strict_ids)
        finished = store.finished
        last = max(finished, default=0)
        if finished:
            log.info("Resuming %s, which has %s results", store.path, f"{len(finished):,}")
        while finished and (line := next(lines, None)) and line.record.line <= last:
            if line.record.line not in finished:
                held.append(line)
            elif self._interpreter.is_unchanged(line.record, finished[line.record.line]):
                del finished[line.record.line]
            else:
                break
        if finished:
            also = ", or its images or their settings are not" if tower_kind(self._opened.checkpoint) else ""
            raise BatchError(
                f"can't resume {store.path}: line {min(finished)} of {self._source.name} is not what it was "
                f"when its result was written{also}; restore it, or set overwrite to start again. "
                "If it had failed, set retry_failed"
            )
        for line in itertools.chain(held, lines):
            if strict_ids and str(line.id) in store.numbered:
                # A line with no id was given its number, before this one was appended.
                line.error = f"the id {line.id} is already that of a result in {store.path}; give the line another"
                line.id = None
            yield line

    def _generate(self, engine: Engine, lines: Iterator[Line], store: Output, swaps: int) -> None:
        start = time.perf_counter()
        total = self._total()
        unread = UnreadLines(total and total - self.summary.resumed)
        forecast = Forecast(engine.loop)
        preparer = Preparer(self._opened, engine.max_len, engine.preparer.headless, engine.preparer.images)
        with (
            Progress(self._title, total, "request", done=self.summary.resumed, own_estimate=False) as progress,
            contextlib.closing(Feed(lines, in_background=not self._source.rereadable)) as feed,
            engine.inbox() as inbox,
        ):
            try:
                while inbox or not feed.ended:
                    done = self._fill(preparer, engine.limits.slots, inbox, feed, unread)
                    if inbox:
                        done += self._collect(inbox, forecast)
                    if engine.weights.swaps != swaps:
                        raise BatchError("update_weights was called during the job; restore the weights to resume it")
                    self._write(done, store)
                    progress.update(len(done), forecast.speed(), forecast.seconds_left(unread.sequences()))
                    if self._aborted:
                        raise BatchError("the LLM was closed during the job; the same job resumes on a new one")
                feed.raise_failure()  # only now, so that the lines before the damage have their results
            finally:
                self.summary.seconds = time.perf_counter() - start

    def _fill(self, preparer: Preparer, slots: int, inbox: _Inbox, feed: Feed, unread: UnreadLines) -> list[Finished]:
        """Submits lines until as many sequences wait as can run. Returns the results of those that were refused."""
        refused: list[Finished] = []
        with_images = 0
        while self._open_sequences <= 2 * slots and len(refused) < _LINES_A_TURN and with_images < _IMAGE_LINES_A_TURN:
            line = feed.take(wait=not inbox and not refused)
            if line is None:
                break
            requests = self._interpreter.prepare(line, self._source.format, preparer)
            if not requests:
                refused.append(self._interpreter.finish(line, []))
            unread.take(sequences_of(requests))
            with_images += bool(line.images)
            open_line = _OpenLine(line, len(requests))
            self._open_sequences += sequences_of(requests)
            for index, prepared in enumerate(requests):
                inbox.submit((open_line, index), f"line {line.record.line}", prepared)
        return refused

    def _collect(self, inbox: _Inbox, forecast: Forecast) -> list[Finished]:
        """Waits for a step. Returns the results of the lines that it finished."""
        done = []
        for (open_line, index), output in inbox.wait():
            self._open_sequences -= len(output.outputs)
            forecast.note(output)
            if any(each.finish_reason == "abort" for each in output.outputs):
                self._aborted = True  # it gets no result, so that it runs again
                continue
            open_line.outputs[index] = output
            if len(open_line.outputs) == open_line.requests:
                outputs = [open_line.outputs[index] for index in range(open_line.requests)]
                done.append(self._interpreter.finish(open_line.line, outputs))
        return done

    def _total(self) -> int | None:
        return self._source.count() if log.isEnabledFor(logging.INFO) else None

    def _write(self, done: list[Finished], store: Output) -> None:
        if not done:
            return
        summary = self.summary
        with uninterrupted() if isinstance(store, Store) else contextlib.nullcontext():  # a pipe may block for good
            store.append([each.result for each in done])
            for result, usage in done:
                summary.prompt_tokens += usage["prompt_tokens"]
                summary.completion_tokens += usage["completion_tokens"]
                summary.succeeded += not result.get("error")
                summary.failed += bool(result.get("error"))
                if result.get("error") and summary.failed <= _ERRORS_SHOWN:
                    log.warning("%s", result["error"]["message"])
