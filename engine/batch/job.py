"""Runs a job: checks what is already finished, keeps the engine full, and appends results as they come."""

import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...checkpoints.stores import stamp
from ...checkpoints.vision import tower_kind
from ...model.base.errors import BatchError, OptionError, brief
from ..common.engine_options import EngineOptions
from ..common.interrupts import uninterrupted
from ..common.outputs import RequestOutput
from ..common.progress import Progress, show_logs
from ..common.request_options import SamplingParams
from ..core.engine import IMAGE_FACT, Engine
from ..core.inbox import Inbox
from ..core.opened import OpenedModel, open_model
from ..core.preparer import Preparer
from ..device.planner import context_limit
from ..inputs.memory import MemoryReader
from ..inputs.reader import Reader
from ..llm import LLM, engine_of
from .feed import Feed
from .identity import FILE_OPTIONS, is_legacy, job_identity, weights_of
from .ids import Id, Ids
from .lines import Finished, Interpreter, Line, sequences_of
from .options import BatchOptions
from .store import InMemory, Output, Store, is_stream
from .template import warn_of_typed_escapes

log = logging.getLogger("headrace")

PathArgument = str | os.PathLike[str]
Input = PathArgument | Iterable[Any]  # or a list of rows, or a DataFrame

_ROUNDING = ("int8_activations", "int8_head")  # the state has what ran, and not what was asked for
_ERRORS_SHOWN = 10
_LINES_A_TURN = 1024  # the most that are read between two steps
_IMAGE_LINES_A_TURN = 4  # each takes up to a second to decode


@dataclass
class BatchSummary:
    """`succeeded` and `failed` count the whole output. The rest is about this run."""

    succeeded: int = 0
    failed: int = 0
    resumed: int = 0  # results that were already there
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    results: list[dict[str, Any]] | None = field(default=None, repr=False)  # of a job with no output, in order


def run_batch(
    llm: LLM,
    input: Input,
    output: PathArgument | None = None,
    sampling_params: SamplingParams | None = None,
    **options: Any,
) -> BatchSummary:
    """Does what `headrace batch` does, resuming included. The options are its flags: see docs/batch.md.

    `sampling_params` gives the settings that a line leaves out. Its seed seeds the whole job. With no `output`, the
    results are in the summary.
    """
    if not isinstance(llm, LLM):
        raise OptionError(f"run_batch takes an LLM first, not {brief(llm)}")
    if not isinstance(output, str | os.PathLike | None):
        raise OptionError(f"output is a path or None, not {brief(output)}; give sampling_params by name")
    engine = engine_of(llm)
    settings = BatchOptions(**options)
    path = None if output is None else os.fspath(output)
    opened = engine.opened.as_legacy() if is_legacy(path, settings) else engine.opened
    return Job(opened, input, sampling_params, settings).run(path, engine)


def check_batch(
    model: PathArgument, input: Input, sampling_params: SamplingParams | None = None, **options: Any
) -> list[dict[str, Any]]:
    """The error results that a job would write, found without loading weights.

    The options are those of `run_batch`, and those of `LLM`, such as `max_model_len`.
    """
    show_logs()
    engine = EngineOptions(**{key: options.pop(key) for key in list(options) if key not in BatchOptions.model_fields})
    job = Job(open_model(model, engine), input, sampling_params, BatchOptions(**options))
    return list(job.check())


@dataclass(eq=False)
class _OpenLine:
    """A line whose requests are in the engine. An OpenAI line may have several prompts."""

    line: Line
    requests: int
    outputs: dict[int, RequestOutput] = field(default_factory=dict)  # those that have finished, by index


_Inbox = Inbox[tuple[_OpenLine, int]]


class Job:
    def __init__(self, opened: OpenedModel, input: Input, params: SamplingParams | None, options: BatchOptions) -> None:
        if not isinstance(params, SamplingParams | None):
            raise OptionError(f"sampling_params must be a SamplingParams, not {brief(params)}")
        self._opened = opened
        self._input = os.fspath(input) if isinstance(input, str | os.PathLike) else "the input"
        self._options = options
        self._params = opened.default_params.clone(**params.settings() if params else {})
        seed = secrets.randbits(64) if self._params.seed in (None, -1) else self._params.seed
        self._seed = seed or 0
        self._folder = os.path.dirname(os.path.abspath(input)) if isinstance(input, str | os.PathLike) else None
        self._interpreter = Interpreter(opened, self._params.clone(seed=None), options, self._seed, self._folder)
        self._rows = None if isinstance(input, str | os.PathLike) else MemoryReader(input, self._interpreter.reading)
        self._reader = self._new_reader()
        self._rereadable = self._rows is not None or (os.path.isfile(self._input) and self._input != "-")
        self._aborted = False
        self._open_sequences = 0
        self._stamp: object = None  # of the weights' files, when they were hashed for an engine that is yet to start
        self.summary = BatchSummary()

    def _new_reader(self) -> Reader | MemoryReader:
        options = self._options
        if self._rows is not None:
            for name in (name for name in FILE_OPTIONS if getattr(options, name) is not None):
                raise OptionError(f"{name} is for a file, and the input is in memory; leave it unset")
            return self._rows
        return Reader(self._input, options.input_format, options.encoding, self._interpreter.reading)

    def _check_defaults(self, headless: bool = False) -> None:
        """A setting that would fail every line is refused once, here."""
        options = self._options
        warn_of_typed_escapes("template", options.template)
        warn_of_typed_escapes("system", options.system)
        if headless:  # its lines can only ask for embeddings
            return
        conversational = options.chat or options.image_column or options.enable_thinking is not None
        prompt = {"messages": [{"role": "user", "content": "a"}], "enable_thinking": options.enable_thinking}
        preparer = Preparer(self._opened, self._opened.checkpoint.config.max_positions)
        if options.image_column:
            preparer.images.check()
        preparer.prepare(prompt if conversational else [0], self._params)

    def _lines(self) -> Iterator[Line]:
        """This shard's lines."""
        with contextlib.closing(self._reader.records()) as records:
            ids = Ids(self._stated_ids)
            lines = (self._interpreter.identify(record, ids) for record in records)
            yield from itertools.islice(lines, self._options.shard_index, None, self._options.num_shards)

    def _stated_ids(self) -> Iterator[Id]:
        """A pass of its own, made only if a line has no id. The job itself reports any damage."""
        if self._rereadable:
            with contextlib.suppress(BatchError):
                for record in self._new_reader().records(quiet=True):
                    _, name = self._interpreter.stated_id(record)
                    if name is not None:
                        yield name

    def check(self) -> Iterator[dict[str, Any]]:
        self._check_defaults()
        preparer = Preparer(self._opened, context_limit(self._opened.checkpoint.config, self._opened.options))
        with Progress("Checking", None, "line") as progress:
            for line in self._lines():
                prepared = self._interpreter.prepare(line, self._reader.format, preparer)
                self.summary.prompt_tokens += sum(len(each.tokens) for each in prepared)
                self.summary.succeeded += not line.error
                self.summary.failed += bool(line.error)
                progress.update(1)
                if line.error:
                    yield self._interpreter.result(line, [])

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
                if self._options.ordered or output is None:
                    store.put_in_order()
        except BrokenPipeError:
            raise
        except OSError as error:
            done = self.summary.succeeded + self.summary.failed
            kept = f". Its {done:,} results are kept: once that is put right, the same job resumes" if done else ""
            raise BatchError(f"can't write {output}: {error.strerror}{kept}") from None
        return self.summary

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
            self.summary.results = []
            return InMemory(self.summary.results)
        if not output:
            raise BatchError("the output's name is empty")
        if is_stream(output):
            if options.ordered or options.retry_failed:
                raise BatchError(f"ordered and retry_failed rewrite the output, so it must be a file, not {output}")
            return Output(output)
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(0) if self._input == "-" else os.stat(self._input), os.stat(output)):
                raise BatchError(f"{output} is the input too; choose another output")
        if output.lower().endswith((".gz", ".csv", ".tsv", ".parquet", ".xlsx")):
            raise BatchError(f"results are written as plain JSON lines, which {output} would not be; name it .jsonl")
        if engine is None:
            self._stamp = stamp(weights_of(self._opened))
        identity = job_identity(self._opened, self._params, options, engine, output)
        return Store(output, identity, overwrite=options.overwrite, retry_failed=options.retry_failed)

    def _unfinished(self, store: Output) -> Iterator[Line]:
        """Yields nothing before every finished line is found unchanged. It takes one pass, so stdin resumes too."""
        held = []
        lines = self._lines()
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
                f"can't resume {store.path}: line {min(finished)} of {self._input} is not what it was when its result "
                f"was written{also}; restore it, or set overwrite to start again. If it had failed, set retry_failed"
            )
        for line in itertools.chain(held, lines):
            if str(line.id) in store.numbered:
                # A line with no id was given its number, before this one was appended.
                line.error = f"the id {line.id} is already that of a result in {store.path}; give the line another"
                line.id = None
            yield line

    def _generate(self, engine: Engine, lines: Iterator[Line], store: Output, swaps: int) -> None:
        start = time.perf_counter()
        speed = engine.speedometer()
        preparer = Preparer(self._opened, engine.max_len, engine.preparer.headless, engine.preparer.images)
        with (
            Progress("Generating", self._total(), "request", done=self.summary.resumed) as progress,
            contextlib.closing(Feed(lines, in_background=not self._rereadable)) as feed,
            engine.inbox() as inbox,
        ):
            try:
                while inbox or not feed.ended:
                    done = self._fill(preparer, engine.limits.slots, inbox, feed)
                    if inbox:
                        done += self._collect(inbox)
                    if engine.weights.swaps != swaps:
                        raise BatchError("update_weights was called during the job; restore the weights to resume it")
                    self._write(done, store)
                    progress.update(len(done), f"{speed():,.0f} tokens/s")
                    if self._aborted:
                        raise BatchError("the LLM was closed during the job; the same job resumes on a new one")
                feed.raise_failure()  # only now, so that the lines before the damage have their results
            finally:
                self.summary.seconds = time.perf_counter() - start

    def _fill(self, preparer: Preparer, slots: int, inbox: _Inbox, feed: Feed) -> list[Finished]:
        """Submits lines until as many sequences wait as can run. Returns the results of those that were refused."""
        refused: list[Finished] = []
        with_images = 0
        while self._open_sequences <= 2 * slots and len(refused) < _LINES_A_TURN and with_images < _IMAGE_LINES_A_TURN:
            line = feed.take(wait=not inbox and not refused)
            if line is None:
                break
            requests = self._interpreter.prepare(line, self._reader.format, preparer)
            if not requests:
                refused.append(self._interpreter.finish(line, []))
            with_images += bool(line.images)
            open_line = _OpenLine(line, len(requests))
            self._open_sequences += sequences_of(requests)
            for index, prepared in enumerate(requests):
                inbox.submit((open_line, index), f"line {line.record.line}", prepared)
        return refused

    def _collect(self, inbox: _Inbox) -> list[Finished]:
        """Waits for a step. Returns the results of the lines that it finished."""
        done = []
        for (open_line, index), output in inbox.wait():
            self._open_sequences -= len(output.outputs)
            if any(each.finish_reason == "abort" for each in output.outputs):
                self._aborted = True  # it gets no result, so that it runs again
                continue
            open_line.outputs[index] = output
            if len(open_line.outputs) == open_line.requests:
                outputs = [open_line.outputs[index] for index in range(open_line.requests)]
                done.append(self._interpreter.finish(open_line.line, outputs))
        return done

    def _total(self) -> int | None:
        count = self._new_reader().count() if self._rereadable and log.isEnabledFor(logging.INFO) else None
        return count and len(range(self._options.shard_index, count, self._options.num_shards))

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
