"""A job on Ray Data. The driver reads the input and writes the output, as a single process does; workers generate."""

import contextlib
import itertools
import logging
import os
import pickle
import pkgutil
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from ...checkpoints.stores import stamp
from ...model.base.errors import BatchError, HeadraceError, OptionError
from ..common.engine_options import EngineOptions
from ..common.extras import require
from ..common.progress import Progress
from ..common.request_options import SamplingParams
from ..core.engine import Engine
from ..core.opened import OpenedModel, open_model
from ..device import hardware
from .feed import Feed
from .identity import model_identity, weights_of
from .job import Job
from .lines import Interpreter, Line
from .options import BatchOptions, ClusterOptions
from .predictor import Replica
from .store import Output

log = logging.getLogger("headrace")

_LINES_A_TASK = 32
# Ray Data can't stream from a driver, so the input goes in rounds of at most this much. Engines last for a round.
_ROUND_LINES = 1_000_000
_ROUND_BYTES = 1 << 30
_RETRIES = 5  # of a task whose worker died
_API_SERVER = "ray._private.node.Node.start_api_server"  # no option turns it off, so setup.cfg bounds Ray's version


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


class Generate:
    """The class of the workers. Lines and results cross as pickles, which Arrow leaves alone."""

    def __init__(self, recipe: _Recipe) -> None:
        self._format = recipe.input_format
        self._refusal = None
        with contextlib.suppress(OSError):
            os.chdir(recipe.folder)
        try:
            opened = open_model(recipe.model, EngineOptions(**recipe.engine), legacy=recipe.legacy)
            engine = Engine(opened)
            if model_identity(opened, engine) != recipe.identity:
                raise BatchError(
                    f"its copy of {recipe.model} differs from the driver's; give every node the same files"
                )
            settings = SamplingParams(**recipe.defaults), BatchOptions(**recipe.options)
            self._replica = Replica(engine, Interpreter(opened, *settings, recipe.seed, recipe.input_folder))
        except Exception as error:  # raised here, Ray would start the worker again and again
            self._refusal = str(error) if isinstance(error, HeadraceError) else repr(error)

    def __call__(self, batch: Any) -> Any:
        (lines,) = batch["pickle"].to_pylist()
        try:
            return _block(self._refusal or (self._replica.facts, self._replica.run(pickle.loads(lines), self._format)))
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
        params: SamplingParams | None,
        options: BatchOptions,
        cluster: ClusterOptions,
    ) -> None:
        require("ray")
        super().__init__(opened, input, params, options)
        self._cluster = cluster

    def _work(self, lines: Iterator[Line], store: Output, engine: Engine | None) -> None:
        start = time.perf_counter()
        summary = self.summary
        begun = False
        with (
            connected(self._cluster.ray_address or "local") as ray,
            Progress("Generating", self._total(), "request", done=summary.resumed) as progress,
            contextlib.closing(Feed(lines, in_background=False)) as feed,
        ):
            recipe = self._recipe(store)
            placement = self._placement(ray)
            try:
                while blocks := list(_round(feed)):
                    for facts, done in self._results(ray, blocks, recipe, placement):
                        self._check_facts(store, facts)
                        if not begun:  # only now is the job sure to go ahead
                            store.begin(self._allowed_rounding(), facts)
                            store.facts = facts  # the other workers must agree
                            begun = True
                        self._write(done, store)
                        rate = summary.completion_tokens / (time.perf_counter() - start)
                        progress.update(len(done), f"{rate:,.0f} tokens/s")
                feed.raise_failure()
            finally:
                summary.seconds = time.perf_counter() - start

    def _placement(self, ray: Any) -> dict[str, Any]:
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
        return {"compute": pool, "num_gpus": each, "num_cpus": min(resources.get("CPU", 0) // replicas, 1)}

    def _recipe(self, store: Output) -> _Recipe:
        opened = self._opened
        defaults = self._params.clone(seed=None).model_dump(exclude_unset=True)
        engine = self._engine_options(store).settings()
        where = opened.name, os.getcwd(), engine, model_identity(opened)
        self._check_unchanged(stamp(weights_of(opened)))
        reading = self._reader.format, opened.legacy, self._folder
        return _Recipe(*where, defaults, self._options.settings(), self._seed, *reading)

    def _results(self, ray: Any, blocks: list[Any], recipe: _Recipe, placement: dict[str, Any]) -> Iterator[Any]:
        """Each task's results, after the facts of the engine that made them."""
        results = ray.data.from_blocks(blocks).map_batches(
            Generate,
            fn_constructor_args=[recipe],
            batch_size=None,
            batch_format="pyarrow",
            max_restarts=-1,
            max_task_retries=_RETRIES,
            **placement,
        )
        seen = set()
        try:
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for answer in map(pickle.loads, batch["pickle"].to_pylist()):
                    if isinstance(answer, str):
                        raise BatchError(f"a worker can't go on: {answer}")
                    _, done = answer
                    if done[0].result["line"] not in seen:  # a task that is tried again may answer twice
                        seen.add(done[0].result["line"])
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


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the `ray` module. A `local` cluster listens on loopback alone, contacts no one, and ends with the job."""
    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":  # Ray reads these when it is imported
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        settings |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    import ray
    import ray.data

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _without_api_server(ray.__version__) if address == "local" else contextlib.nullcontext():
            ray.init(address=address, **settings)
    except BatchError:
        raise
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BatchError(f"can't use Ray at {address} ({reason}); start it, or set ray_address to local") from None
    try:
        signal.signal(signal.SIGTERM, handler)  # Ray's own would exit in the middle of a write
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_max_block_size = None  # or results would wait for more to fill a block
        yield ray
    finally:
        ray.shutdown()


def _without_api_server(version: str) -> contextlib.AbstractContextManager[Any]:
    """With the dashboard off, Ray's API server only asks the cloud's metadata service for usage statistics."""
    try:
        pkgutil.resolve_name(_API_SERVER)
    except (ImportError, AttributeError):
        raise BatchError(
            f"headrace can't keep a local cluster of Ray {version} from contacting other machines; "
            "install the version that the extra `ray` names, or start Ray yourself and set ray_address to auto"
        ) from None
    return mock.patch(_API_SERVER)
