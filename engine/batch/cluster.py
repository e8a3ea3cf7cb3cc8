"""A job on Ray Data. The driver reads the input and writes the output, as a single process does; workers generate."""

import contextlib
import itertools
import logging
import math
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...checkpoints.stores import stamp
from ...model.base.errors import BatchError, HeadraceError, OptionError
from ..common.engine_options import EngineOptions
from ..common.extras import require
from ..common.progress import Progress
from ..common.request_options import PoolingParams, SamplingParams
from ..core.engine import Engine
from ..core.opened import OpenedModel, open_model
from ..device import cores, hardware
from .connection import connected
from .feed import Feed
from .identity import model_identity, weights_of
from .job import Job
from .lines import Finished, Interpreter, Line
from .options import BatchOptions, ClusterOptions
from .predictor import Replica
from .store import Output
from .tasks.select import select_task
from .unread import UnreadLines

log = logging.getLogger("headrace")

_LINES_A_TASK = 32
# Ray Data can't stream from a driver, so the input goes in rounds of at most this much. Engines last for a round.
_ROUND_LINES = 1_000_000
_ROUND_BYTES = 1 << 30
_RETRIES = 5  # of a task whose worker died


class _Recipe(NamedTuple):
    """All that a worker needs to answer as the driver would."""

    model: str
    folder: str  # the driver's working folder
    engine: dict[str, Any]
    identity: dict[str, str]
    defaults: dict[str, Any]
    options: dict[str, Any]
    seed: int
    input_format: str | None
    legacy: bool = False
    input_folder: str | None = None
    pooling: PoolingParams | None = None  # of a job of embeddings
    neighbours: int = 1  # replicas that share a machine's cores, this one among them


class _Placement(NamedTuple):
    arguments: dict[str, object]  # for `map_batches`
    neighbours: int
    slots: int  # in all the replicas


class _Answer(NamedTuple):
    """To one task."""

    facts: dict[str, str]  # of the engine that made it
    busy_seconds: float  # of that engine so far
    done: list[Finished]


class Generate:
    """The class of the workers. Lines and results cross as pickles, which Arrow leaves alone."""

    def __init__(self, recipe: _Recipe) -> None:
        self._format = recipe.input_format
        self._refusal = None
        with contextlib.suppress(OSError):
            os.chdir(recipe.folder)
        cores.share_among(recipe.neighbours)
        try:
            opened = open_model(recipe.model, EngineOptions(**recipe.engine), legacy=recipe.legacy)
            engine = Engine(opened)
            if model_identity(opened, engine) != recipe.identity:
                raise BatchError(
                    f"its copy of {recipe.model} differs from the driver's; give every node the same files"
                )
            options = BatchOptions(**recipe.options)
            task = select_task(opened, options, recipe.pooling)
            defaults = SamplingParams(**recipe.defaults)
            interpreter = Interpreter(opened, task, defaults, options, recipe.seed, recipe.input_folder)
            self._replica = Replica(engine, interpreter)
        except Exception as error:  # raised here, Ray would start the worker again and again
            self._refusal = str(error) if isinstance(error, HeadraceError) else repr(error)

    def __call__(self, batch: Any) -> Any:
        (lines,) = batch["pickle"].to_pylist()
        if self._refusal:
            return _block(self._refusal)
        try:
            done = self._replica.run(pickle.loads(lines), self._format)
            return _block(_Answer(self._replica.facts, self._replica.busy_seconds(), done))
        except HeadraceError as error:
            return _block(str(error))


def _block(content: Any) -> Any:
    import pyarrow

    return pyarrow.table({"pickle": pyarrow.array([pickle.dumps(content)], pyarrow.large_binary())})


class RayJob(Job):
    def __init__(
        self,
        opened: OpenedModel,
        input: str,
        params: SamplingParams | PoolingParams | None,
        options: BatchOptions,
        cluster: ClusterOptions,
    ) -> None:
        require("ray")
        super().__init__(opened, input, params, options)
        self._cluster = cluster

    def _work(self, lines: Iterator[Line], store: Output, engine: Engine | None) -> None:
        start = time.perf_counter()
        summary = self.summary
        began = None  # when the first replica did, as if it had needed no compiling
        answered = 0
        total = self._total()
        unread = UnreadLines(total and total - summary.resumed)
        with (
            connected(self._cluster.ray_address or "local") as ray,
            contextlib.closing(Feed(lines, in_background=False)) as feed,
        ):
            placement = self._placement(ray)
            recipe = self._recipe(store, placement)
            try:
                with Progress(self._title, total, "request", done=summary.resumed, own_estimate=False) as progress:
                    while blocks := list(_round(feed)):
                        for facts, busy_seconds, done in self._results(ray, blocks, recipe, placement):
                            self._check_facts(store, facts)
                            if began is None:  # only now is the job sure to go ahead
                                store.begin(self._allowed_rounding(), facts)
                                store.facts = facts  # the other workers must agree
                                began = time.perf_counter() - busy_seconds
                            self._write(done, store)
                            for each in done:
                                ran = bool(each.usage["prompt_tokens"])
                                unread.take(ran)
                                answered += ran
                            elapsed = time.perf_counter() - began
                            rate = (summary.completion_tokens or summary.prompt_tokens) / elapsed
                            left = unread.sequences()
                            if left is not None and answered >= placement.slots:  # before, most are half done
                                progress.update(len(done), f"{rate:,.0f} tokens/s", left * elapsed / answered)
                            else:
                                progress.update(len(done))
                feed.raise_failure()
            finally:
                summary.seconds = time.perf_counter() - start

    def _placement(self, ray: Any) -> _Placement:
        resources = ray.cluster_resources()
        engine = self._opened.options
        gpus = int(resources.get("GPU", 0)) if os.environ.get("JAX_PLATFORMS") != "cpu" else 0
        each = (engine.tensor_parallel_size or 1) if gpus else 0
        replicas = self._cluster.num_replicas or (max(gpus // each, 1) if gpus else 1)
        if replicas * each > gpus:
            shortage = f"{replicas} replicas need {replicas * each} GPUs, and the cluster has {gpus}"
            if self._cluster.ray_address == "local":
                raise OptionError(f"{shortage}; lower num_replicas or tensor_parallel_size")
            log.warning("%s; the others wait for it to grow", shortage)
        log.info("Starting %d replicas on %s", replicas, f"{each} GPU each" if gpus else "CPUs")
        # A task ends with its longest reply, so several times as many lines are open as can run.
        slots = engine.max_num_seqs or hardware.defaults(gpu=bool(gpus)).max_num_seqs
        tasks = max(4 * slots // _LINES_A_TASK, 2)
        pool = ray.data.ActorPoolStrategy(
            size=replicas,
            max_tasks_in_flight_per_actor=tasks,
            max_concurrent_calls_per_actor=tasks,
            enable_true_multi_threading=True,
        )
        cpus = min(resources.get("CPU", 0) // replicas, 1)
        arguments = {"compute": pool, "num_gpus": each, "num_cpus": cpus, "scheduling_strategy": "SPREAD"}
        machines = {
            node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        }
        neighbours = 1 if gpus else math.ceil(replicas / max(len(machines), 1))
        return _Placement(arguments, neighbours, replicas * slots)

    def _recipe(self, store: Output, placement: _Placement) -> _Recipe:
        opened = self._opened
        defaults = self._params.clone(seed=None).model_dump(exclude_unset=True)
        engine = self._engine_options(store).settings()
        where = opened.name, os.getcwd(), engine, model_identity(opened)
        self._check_unchanged(stamp(weights_of(opened)))
        reading = self._source.format, opened.legacy, self._folder
        return _Recipe(
            *where, defaults, self._options.settings(), self._seed, *reading, self._pooling, placement.neighbours
        )

    def _results(self, ray: Any, blocks: list[Any], recipe: _Recipe, placement: _Placement) -> Iterator[_Answer]:
        results = ray.data.from_blocks(blocks).map_batches(
            Generate,
            fn_constructor_args=[recipe],
            batch_size=None,
            batch_format="pyarrow",
            max_restarts=-1,
            max_task_retries=_RETRIES,
            **placement.arguments,
        )
        seen = set()
        try:
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for answer in map(pickle.loads, batch["pickle"].to_pylist()):
                    if isinstance(answer, str):
                        raise BatchError(f"a worker can't go on: {answer}")
                    first = answer.done[0].result["line"]
                    if first not in seen:  # a task that is tried again may answer twice
                        seen.add(first)
                        yield answer
        except ray.exceptions.RayError as error:
            cause = "".join(str(error).strip().splitlines()[-1:])
            raise BatchError(f"Ray stopped the job ({cause}); the same command resumes it") from None
        if len(seen) != len(blocks):
            raise BatchError("Ray ended the job with lines unanswered; the same command resumes it")


def _round(feed: Feed) -> Iterator[Any]:
    size = 0
    for _ in range(_ROUND_LINES // _LINES_A_TASK):
        lines = list(itertools.islice(iter(lambda: feed.take(wait=True), None), _LINES_A_TASK))
        if lines:
            yield (block := _block(lines))
        if not lines or (size := size + block.nbytes) > _ROUND_BYTES:
            return
