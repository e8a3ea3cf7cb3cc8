"""Batch jobs from Python."""

import os
from typing import Any

from ...model.base.errors import OptionError, brief
from ..common.engine_options import EngineOptions
from ..common.progress import show_logs
from ..common.request_options import PoolingParams, SamplingParams
from ..core.opened import open_model
from ..llm import LLM, engine_of
from ..openai.responses import Json
from .identity import is_legacy
from .job import Job
from .options import BatchOptions
from .source import Input, PathArgument
from .summary import BatchSummary
from .tables.formats import journal_of


def run_batch(
    llm: LLM,
    input: Input,
    output: PathArgument | None = None,
    sampling_params: SamplingParams | PoolingParams | None = None,
    **options: Any,
) -> BatchSummary:
    """Does what `headrace batch` does, resuming included. The options are its flags: see docs/batch.md.

    `sampling_params` gives the settings that a line leaves out. Its seed seeds the whole job. With `PoolingParams`
    there, it does what `headrace embed` does. With no `output`, the results are in the summary.
    """
    if not isinstance(llm, LLM):
        raise OptionError(f"run_batch takes an LLM first, not {brief(llm)}")
    path = _path_of(output)
    engine = engine_of(llm)
    settings = BatchOptions(**options)
    opened = engine.opened.as_legacy() if is_legacy(path and journal_of(path), settings) else engine.opened
    return Job(opened, input, sampling_params, settings).run(path, engine)


def check_batch(
    model: PathArgument,
    input: Input,
    sampling_params: SamplingParams | PoolingParams | None = None,
    *,
    output: PathArgument | None = None,
    **options: Any,
) -> list[Json]:
    """The error results that a job would write, found without loading weights.

    The options are those of `run_batch`, and those of `LLM`, such as `max_model_len`. If `output` names a table, ids
    may repeat. Nothing is written to it.
    """
    show_logs()
    engine = EngineOptions(**{key: options.pop(key) for key in list(options) if key not in BatchOptions.model_fields})
    job = Job(open_model(model, engine), input, sampling_params, BatchOptions(**options))
    return list(job.check(_path_of(output)))


def _path_of(output: object) -> str | None:
    if not isinstance(output, str | os.PathLike | None):
        raise OptionError(f"output is a path or None, not {brief(output)}; give sampling_params by name")
    return None if output is None else os.fspath(output)
