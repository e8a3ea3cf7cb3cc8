"""Writes a model, dense or 4-bit, as a native checkpoint. No value changes."""

import logging

from absl import flags as absl_flags

from ..checkpoints import native
from ..checkpoints.tensors import Tensors
from ..engine import OptionError
from ..engine.capacity import human
from ..engine.frontend import Frontend
from ..engine.options import EngineOptions
from . import flags

log = logging.getLogger("headrace")


def define(values: flags.Values) -> None:
    flags.define_model(values)
    flags.define_fields(values, EngineOptions, ("revision", "tokenizer"))
    absl_flags.DEFINE_string("output", None, "The folder to write.", flag_values=values)
    if "overwrite" not in values:
        absl_flags.DEFINE_bool("overwrite", False, "Replace a native checkpoint that is there.", flag_values=values)


def output(values: flags.Values) -> str:
    if not values.output:
        raise OptionError("give --output=FOLDER")
    return values.output


def run(values: flags.Values) -> int:
    target = native.check_target(output(values), values.overwrite)
    frontend = Frontend(flags.model_name(values), EngineOptions(**flags.given(values, EngineOptions)))
    tensors = Tensors(frontend.checkpoint)
    log.info("Converting %s of weights", human(tensors.size_in_bytes))
    named = ((name, tensors.read(name)) for name in tensors.names)
    native.save(named, tensors.config, frontend.checkpoint, frontend.tokenizer_source, target, values.overwrite)
    log.info("Wrote %s", target)
    return 0
