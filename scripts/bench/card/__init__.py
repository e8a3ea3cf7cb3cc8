"""Checks, tunes and measures a GPU. Each item runs in a process of its own, so a hang or a crash loses that alone."""

import logging
from pathlib import Path

from absl import flags as absl_flags

from ....engine import OptionError
from ....model.config.families import REFERENCE_MODEL
from ... import flags
from . import summary
from .stages import STAGES, Survey

log = logging.getLogger("headrace")

_BUDGET = 540


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_string("output", None, "A folder for the events, report, tuning and logs.", flag_values=values)
    text = f"A Hub name or a folder, whose shape runs on random weights. Unset: {REFERENCE_MODEL}."
    absl_flags.DEFINE_string("model", None, text, flag_values=values)
    text = f"Seconds after which it stops and reports what it has. Default: {_BUDGET}."
    absl_flags.DEFINE_integer("budget", _BUDGET, text, lower_bound=1, flag_values=values)
    text = f"<{'|'.join(STAGES)}> Run only this stage, and those that it needs. Repeat it for more."
    absl_flags.DEFINE_multi_enum("only", list(STAGES), list(STAGES), text, flag_values=values)
    absl_flags.DEFINE_bool("resume", False, "Go on with the run that the folder holds.", flag_values=values)
    absl_flags.DEFINE_bool("install", True, "Have engines on this kind of card use the tuning.", flag_values=values)
    absl_flags.DEFINE_bool("compare", False, "Run the installed peers too.", flag_values=values)
    absl_flags.DEFINE_bool("rehearse", False, "Run every stage on the CPU, with a tiny model.", flag_values=values)


def run(values: flags.Values) -> int:
    if not values.output:
        raise OptionError("--output must name a folder for the results")
    if values.rehearse and values.model is not None:
        raise OptionError("--rehearse brings its own tiny model; leave out --model")
    folder = Path(values.output)
    with Survey(folder, values.model, values.budget, rehearse=values.rehearse, resume=values.resume) as survey:
        try:
            survey.run(values.only, install=values.install, compare=values.compare)
        finally:
            if survey.machine:
                text = summary.markdown(survey)
                (folder / "report.md").write_text(text)
    if survey.machine is None:
        raise OptionError(survey.stopped)
    print(text)
    log.info("The report is in %s", folder / "report.md")
    return int(bool(survey.stopped or survey.failures()))
