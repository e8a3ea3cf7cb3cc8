"""What `batch` and `embed` share: the flags for files, and running a job to its end or to a signal."""

import logging
import signal
import sys

from absl import flags as absl_flags

from ..engine import OptionError, PoolingParams, SamplingParams
from ..engine.batch.cluster import RayJob
from ..engine.batch.identity import is_legacy
from ..engine.batch.job import Job
from ..engine.batch.options import BatchOptions, ClusterOptions
from ..engine.batch.tables.formats import journal_of
from ..engine.common.engine_options import EngineOptions
from ..engine.core.opened import open_model
from . import flags

log = logging.getLogger("headrace")

LINES_FAILED = 1


def define_files(values: flags.Values, outputs: str) -> None:
    absl_flags.DEFINE_string(
        "input", None, "JSONL, JSON, CSV, TSV, Excel, Parquet or text. - is stdin.", flag_values=values
    )
    absl_flags.DEFINE_string("output", None, f"The file of results: {outputs}. - is stdout.", flag_values=values)
    absl_flags.DEFINE_bool("check", False, "List the lines that would fail, and load no weights.", flag_values=values)


def run(values: flags.Values, params: SamplingParams | PoolingParams, options: BatchOptions) -> int:
    if not values.input or not (values.output or values.check):
        raise OptionError("give --input=FILE and --output=FILE, where - is stdin or stdout")
    engine = EngineOptions(**flags.engine_options(values))
    cluster = ClusterOptions(**flags.given(values, ClusterOptions))
    legacy = is_legacy(values.output and journal_of(values.output), options)
    settings = open_model(flags.model_name(values), engine, legacy=legacy), values.input, params, options
    job = RayJob(*settings, cluster) if cluster.ray_address else Job(*settings)
    summary = job.summary
    if values.check:
        for result in job.check(values.output):
            print(result["error"]["message"])
        text = f"{summary.succeeded:,} lines can run, with {summary.prompt_tokens:,} prompt tokens"
        text += f"; {summary.failed:,} would fail"
    elif stopped_by := _run_until_signalled(job, values.output):
        done = summary.succeeded + summary.failed
        print(f"\nheadrace: stopped with {done:,} results written; the same command resumes", file=sys.stderr)
        return 128 + stopped_by
    else:
        text = f"{summary.succeeded:,} succeeded, {summary.failed:,} failed"
        if summary.resumed:
            text += f" ({summary.resumed:,} from before)"
        if summary.seconds:
            text += f"; {summary.prompt_tokens:,} tokens in and {summary.completion_tokens:,} out"
            text += f" in {summary.seconds:,.1f} s"
    log.log(logging.WARNING if summary.failed else logging.INFO, "%s", text)
    return LINES_FAILED if summary.failed else 0


def _run_until_signalled(job: Job, output: str) -> int | None:
    """SIGTERM takes the path of Ctrl-C, which is held back while results are being written."""
    received = signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal received
        received = signal.SIGTERM
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        job.run(output)
    except KeyboardInterrupt:
        return received
    finally:
        signal.signal(signal.SIGTERM, before)
    return None
