"""Writes a model, dense or 4-bit, as a native checkpoint or for transformers and vLLM. No value changes."""

import logging
from typing import get_args

from absl import flags as absl_flags

from ..checkpoints import saving
from ..checkpoints.tensors import Tensors
from ..engine import OptionError
from ..engine.common.engine_options import EngineOptions
from ..engine.common.progress import human
from ..engine.core.opened import open_model
from . import flags

log = logging.getLogger("headrace")


def define(values: flags.Values) -> None:
    define_files(values)
    absl_flags.DEFINE_enum("format", "native", get_args(saving.Format), "Of the weights.", flag_values=values)


def define_files(values: flags.Values) -> None:
    flags.define_model(values)
    flags.define_fields(values, EngineOptions, ("revision", "tokenizer"))
    absl_flags.DEFINE_string("output", None, "The folder to write.", flag_values=values)
    if "overwrite" not in values:
        absl_flags.DEFINE_bool(
            "overwrite", False, "Replace a checkpoint that headrace wrote there.", flag_values=values
        )


def output(values: flags.Values) -> str:
    if not values.output:
        raise OptionError("give --output=FOLDER")
    return values.output


def run(values: flags.Values) -> int:
    target = saving.check_target(output(values), values.overwrite)
    opened = open_model(flags.model_name(values), EngineOptions(**flags.given(values, EngineOptions)))
    tensors = Tensors(opened.checkpoint)
    log.info("Converting %s of weights", human(tensors.size_in_bytes))
    named = saving.tensors_for(tensors, values.format)
    saving.save(
        named, tensors.config, opened.checkpoint, opened.tokenizer_source, target, values.overwrite, values.format
    )
    log.info("Wrote %s", target)
    return 0
