"""Runs a job: checks what is already finished, keeps the engine full, and appends results as they come."""

import contextlib
import itertools
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...checkpoints.fingerprint import fingerprint
from ...model.errors import BatchError, OptionError, brief
from .. import startup
from ..capacity import context_limit
from ..frontend import Frontend
from ..llm import LLM
from ..loop import Loop, uninterrupted
from ..options import EngineOptions, SamplingParams
from ..outputs import RequestOutput
from ..progress import Progress, show_logs
from ..request import Inbox, Request
from .feed import Feed
from .lines import Finished, Interpreter, Line, digest
from .options import BatchOptions
from .reader import Reader
from .store import Store, Stream, is_stream

log = logging.getLogger("headrace")

PathArgument = str | os.PathLike[str]

# The options that change results. Any other may differ when a job resumes.
_ENGINE_IDENTITY = {
    "dtype",
    "quantization",
    "group_size",
    "quantize_head",
    "keep_dense",
    "max_model_len",
    "random_weights",
}
_ROUNDING = ("int8_activations", "int8_head")  # these too, but the state has what ran, and not what was asked for
_NOT_IDENTITY = {"input_format", "encoding", "ordered", "overwrite", "retry_failed"}
_ERRORS_SHOWN = 10
_LINES_A_TURN = 1024  # the most that are read between two steps


@dataclass
class BatchSummary:
    """`succeeded` and `failed` count the whole output. The rest is about this run."""

    succeeded: int = 0
    failed: int = 0
    resumed: int = 0  # results that were already there
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0


def run_batch(
    llm: LLM, input: PathArgument, output: PathArgument, sampling_params: SamplingParams | None = None, **options: Any
) -> BatchSummary:
    """Does what `headrace batch` does, resuming included. The options are its flags: see docs/batch.md.

    `sampling_params` gives the settings that a line leaves out. Its seed seeds the whole job.
    """
    if not isinstance(llm, LLM):
        raise OptionError(f"run_batch takes an LLM first, not {brief(llm)}")
    job = Job(llm._frontend, os.fspath(input), sampling_params, BatchOptions(**options))
    return job.run(os.fspath(output), lambda: llm._loop)


def check_batch(
    model: PathArgument, input: PathArgument, sampling_params: SamplingParams | None = None, **options: Any
) -> list[dict[str, Any]]:
    """The error results that a job would write, found without loading weights.

    The options are those of `run_batch`, and those of `LLM`, such as `max_model_len`.
    """
    show_logs()
    engine = EngineOptions(**{key: options.pop(key) for key in list(options) if key in EngineOptions.model_fields})
    job = Job(Frontend(model, engine), os.fspath(input), sampling_params, BatchOptions(**options))
    return list(job.check())


def model_identity(frontend: Frontend) -> dict[str, str]:
    identity, source = {}, frontend.checkpoint.source
    if source:
        identity["model"] = fingerprint(source, weights=not frontend.options.random_weights)
    if frontend.tokenizer_source and frontend.tokenizer_source != source:
        identity["tokenizer"] = fingerprint(frontend.tokenizer_source, weights=False)
    return identity


class Job:
    def __init__(self, frontend: Frontend, input: str, params: SamplingParams | None, options: BatchOptions) -> None:
        if not isinstance(params, SamplingParams | None):
            raise OptionError(f"sampling_params must be a SamplingParams, not {brief(params)}")
        self._frontend, self._input, self._options = frontend, input, options
        self._params = frontend.default_params.clone(**params.settings() if params else {})
        seed = secrets.randbits(64) if self._params.seed in (None, -1) else self._params.seed
        self._seed = seed or 0
        self._interpreter = Interpreter(frontend, self._params.clone(seed=None), options, self._seed)
        self._reader = self._new_reader()
        self._from_file = os.path.isfile(input) and input != "-"
        self.summary = BatchSummary()
        self._check_defaults()

    def _new_reader(self) -> Reader:
        return Reader(self._input, self._options.input_format, self._options.encoding, self._interpreter.wanted)

    def _check_defaults(self) -> None:
        """A setting that would fail every line is refused once, here."""
        options = self._options
        conversational = options.chat or options.enable_thinking is not None
        prompt = {"messages": [{"role": "user", "content": "a"}], "enable_thinking": options.enable_thinking}
        self._frontend.prepare(
            prompt if conversational else [0], self._params, self._frontend.checkpoint.config.max_positions
        )

    def _lines(self) -> Iterator[Line]:
        """This shard's lines."""
        with contextlib.closing(self._reader.records()) as records:
            lines = map(self._interpreter.identify, records)
            yield from itertools.islice(lines, self._options.shard_index, None, self._options.num_shards)

    def check(self) -> Iterator[dict[str, Any]]:
        limit = context_limit(self._frontend.checkpoint.config, self._frontend.options)
        with Progress("Checking", None, "line") as progress:
            for line in self._lines():
                prepared = self._interpreter.prepare(line, self._reader.format, limit)
                self.summary.prompt_tokens += sum(len(each.tokens) for each in prepared)
                self.summary.succeeded += not line.error
                self.summary.failed += bool(line.error)
                progress.update(1)
                if line.error:
                    yield self._interpreter.result(line, [])

    def run(self, output: str, open_engine: Callable[[], Loop] | None = None) -> BatchSummary:
        """The engine starts only when there is work, and after everything that could refuse the job."""
        try:
            with contextlib.closing(self._open(output)) as store:
                summary = self.summary
                summary.resumed, summary.failed = len(store.finished), store.failed
                summary.succeeded = summary.resumed - summary.failed
                self._check_rounding(store)
                lines = self._unfinished(store)
                if (first := next(lines, None)) is None:
                    store.begin(self._allowed_rounding())
                else:
                    self._work(itertools.chain([first], lines), store, open_engine)
                if self._options.ordered:
                    store.put_in_order()
        except BrokenPipeError:
            raise
        except OSError as error:
            done = self.summary.succeeded + self.summary.failed
            kept = f". Its {done:,} results are kept: once that is put right, the same job resumes" if done else ""
            raise BatchError(f"can't write {output}: {error.strerror}{kept}") from None
        return self.summary

    def _work(self, lines: Iterator[Line], store: Stream, open_engine: Callable[[], Loop] | None) -> None:
        loop = open_engine() if open_engine else startup.start(self._frontend).loop
        with loop.without(self._turned_off(store)):
            rounding = loop.runner.programs.backend.rounding
            if lost := [name for name, was in (store.rounding or {}).items() if was and not rounding.get(name)]:
                log.warning(
                    "This job was free to use %s, and goes on without, so results may differ", " and ".join(lost)
                )
            store.begin(rounding)
            self._generate(loop, lines, store)

    def _check_rounding(self, store: Stream) -> None:
        if store.rounding is None:
            return
        for name in _ROUNDING:
            was = bool(store.rounding.get(name))
            if (now := getattr(self._frontend.options, name)) not in (None, was):
                raise BatchError(
                    f"can't resume {store.path}: {name} was {was} and is now {now}; "
                    "leave it unset, or set overwrite to start again"
                )

    @staticmethod
    def _turned_off(store: Stream) -> list[str]:
        """A job that resumes rounds nothing that it didn't round when it began."""
        return [] if store.rounding is None else [name for name in _ROUNDING if not store.rounding.get(name)]

    def _allowed_rounding(self) -> dict[str, bool]:
        """What the options allow, for a job that has no engine in this process to ask."""
        options = self._frontend.options
        by_default = options.dtype != "float32" and bool(options.quantization or self._frontend.checkpoint.scheme)
        return dict.fromkeys(_ROUNDING, by_default) | options.model_dump(include=set(_ROUNDING), exclude_none=True)

    def _open(self, output: str) -> Stream:
        options = self._options
        if not output:
            raise BatchError("the output's name is empty")
        if is_stream(output):
            if options.ordered or options.retry_failed:
                raise BatchError(f"ordered and retry_failed rewrite the output, so it must be a file, not {output}")
            return Stream(output)
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(0) if self._input == "-" else os.stat(self._input), os.stat(output)):
                raise BatchError(f"{output} is the input too; choose another output")
        if output.lower().endswith((".gz", ".csv", ".tsv", ".parquet", ".xlsx")):
            raise BatchError(f"results are written as plain JSON lines, which {output} would not be; name it .jsonl")
        return Store(output, self._identity(), overwrite=options.overwrite, retry_failed=options.retry_failed)

    def _identity(self) -> dict[str, Any]:
        """Settings at their defaults are left out, so that a later release can add settings and still resume."""
        identity = self._frontend.options.model_dump(include=_ENGINE_IDENTITY, exclude_defaults=True)
        identity |= self._params.model_dump(exclude_defaults=True)
        identity |= self._options.model_dump(exclude=_NOT_IDENTITY, exclude_defaults=True)
        return identity | model_identity(self._frontend)

    def _unfinished(self, store: Stream) -> Iterator[Line]:
        """Yields nothing before every finished line is found unchanged. It takes one pass, so stdin resumes too."""
        held, lines, finished = [], self._lines(), store.finished
        last = max(finished, default=0)
        if finished:
            log.info("Resuming %s, which has %s results", store.path, f"{len(finished):,}")
        while finished and (line := next(lines, None)) and line.record.line <= last:
            if line.record.line not in finished:
                held.append(line)
            elif finished[line.record.line] == int(digest(line.record), 16):
                del finished[line.record.line]
            else:
                break
        if finished:
            raise BatchError(
                f"can't resume {store.path}: line {min(finished)} of {self._input} is not what it was when its result "
                "was written; restore it, or set overwrite to start again. If it had failed, set retry_failed"
            )
        yield from held
        yield from lines

    def _generate(self, loop: Loop, lines: Iterator[Line], store: Stream) -> None:
        inbox: Inbox = {}
        running: dict[Request, tuple[Line, list[Request]]] = {}
        summary, slots, max_len = self.summary, loop.scheduler.limits.slots, loop.runner.programs.max_len
        start, clock, tokens = time.perf_counter(), loop.now(), loop.generated_tokens
        progress = Progress("Generating", self._total(), "request", done=summary.resumed)
        with progress, contextlib.closing(Feed(lines, in_background=not self._from_file)) as feed:
            try:
                while running or not feed.ended:
                    done: list[tuple[Line, list[RequestOutput]]] = []
                    # As many wait as run, so that the scheduler always has a next prompt.
                    while len(running) < 2 * slots + 1 and len(done) < _LINES_A_TURN:
                        if (line := feed.take(wait=not running and not done)) is None:
                            break
                        prepared = self._interpreter.prepare(line, self._reader.format, max_len)
                        with uninterrupted():
                            requests = [loop.add(f"line {line.record.line}", each, inbox) for each in prepared]
                            running |= dict.fromkeys(requests, (line, requests))
                        if not requests:
                            done.append((line, []))
                    with loop.lock:
                        for request in loop.wait(inbox) if running else []:
                            if request in running and not any(each.unfinished for each in running[request][1]):
                                line, requests = running[request]
                                done.append((line, [each.output() for each in requests]))
                                for each in requests:
                                    del running[each]
                    self._write([self._interpreter.finish(*each) for each in done], store)
                    progress.update(
                        len(done), f"{(loop.generated_tokens - tokens) / (loop.now() - clock):,.0f} tokens/s"
                    )
                feed.raise_failure()  # only now, so that the lines before the damage have their results
            finally:
                loop.abort(running)
                summary.seconds = time.perf_counter() - start

    def _total(self) -> int | None:
        count = self._new_reader().count() if self._from_file and log.isEnabledFor(logging.INFO) else None
        return count and len(range(self._options.shard_index, count, self._options.num_shards))

    def _write(self, done: list[Finished], store: Stream) -> None:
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
