"""All that decides a job's results, and so must be the same when it resumes."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoints.fingerprint import embedding_fingerprint, fingerprint
from ...checkpoints.stores import WHOLE_FILE, weight_files
from ...model.base.errors import BatchError
from ..common.request_options import SamplingParams
from ..core.engine import Engine
from ..core.opened import OpenedModel
from .options import BatchOptions
from .store import recorded_job

FILE_OPTIONS = "input_format", "encoding", "quoting", "sheet"

_RULES = 2  # by which inputs are read. A job that records none is `legacy`
# The options that change results. Any other may differ when a job resumes.
_ENGINE_OPTIONS = {
    "dtype",
    "quantization",
    "group_size",
    "quantize_head",
    "keep_dense",
    "max_model_len",
    "random_weights",
    "hf_overrides",
    "logprobs_mode",
    "allow_special_tokens",
}
_OTHER_OPTIONS = {*FILE_OPTIONS, "ordered", "overwrite", "retry_failed"}


def is_legacy(output: str | None, options: BatchOptions) -> bool:
    """Whether release 0.1.0 began the job that this one resumes."""
    earlier = recorded_job(output) if output and not options.overwrite else None
    return earlier is not None and "rules" not in earlier


def job_identity(
    opened: OpenedModel, params: SamplingParams, options: BatchOptions, engine: Engine | None, output: str
) -> dict[str, Any]:
    """Settings at their defaults are left out, so that a later release can add settings and still resume."""
    identity = opened.options.model_dump(include=_ENGINE_OPTIONS, exclude_defaults=True)
    identity |= params.model_dump(exclude_defaults=True)
    identity |= options.model_dump(exclude=_OTHER_OPTIONS, exclude_defaults=True)
    if not opened.legacy:
        identity["rules"] = _RULES
    elif engine:
        _fit_to_legacy(identity, recorded_job(output) or {}, opened, engine, output)
    return identity | model_identity(opened, engine)


def _fit_to_legacy(
    identity: dict[str, Any], earlier: Mapping[str, Any], opened: OpenedModel, engine: Engine, output: str
) -> None:
    """An engine that is already running can't change its RoPE."""
    if engine.config.layers != opened.checkpoint.config.layers:
        raise BatchError(f"{output} was begun with another rope_theta, which only `headrace batch` can resume it with")
    if (short := engine.config.short_context) and "max_model_len" not in earlier:
        if engine.max_len <= short:
            raise BatchError(f"{output} was begun with LongRoPE's long factors; set max_model_len above {short}")
        del identity["max_model_len"]


def weights_of(opened: OpenedModel, engine: Engine | None = None) -> list[Path]:
    """The files that an engine has loaded, or will."""
    source = opened.checkpoint.source
    if source is None or opened.options.random_weights:
        return []
    return engine.tensors.files if engine and engine.tensors else weight_files(source)


def model_identity(opened: OpenedModel, engine: Engine | None = None) -> dict[str, str]:
    identity = {}
    source = opened.checkpoint.source
    if source:
        weights = weights_of(opened, engine)
        if opened.legacy and source.folder / WHOLE_FILE in weights:
            weights = [source.folder / WHOLE_FILE]
        identity["model"] = engine.fingerprint(weights) if engine else fingerprint(source, weights)
        if not opened.legacy and (embedding := embedding_fingerprint(source)):
            identity["embedding files"] = embedding
    if opened.tokenizer_source and opened.tokenizer_source != source:
        identity["tokenizer"] = fingerprint(opened.tokenizer_source)
    if (template := opened.tokenizer.chat_template).replaced:
        identity["chat_template"] = hashlib.sha256(ascii(template.templates).encode()).hexdigest()[:32]
    for name, adapter in opened.adapters.named.items():
        identity[f"adapter {name}"] = adapter.digest.hex()[:32]
    return identity
