"""Runs tasks of lm-evaluation-harness, and prints their scores."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from ..engine import OptionError
from ..engine.extras import require
from ..engine.options import ChatOptions, suggest
from . import flags


def define(values: flags.Values) -> None:
    into: dict[str, Any] = {"flag_values": values}
    absl_flags.DEFINE_list("tasks", None, "Names of tasks or groups, with commas between.", **into)
    absl_flags.DEFINE_string("include_path", None, "A folder with more tasks. Their files may run code.", **into)
    absl_flags.DEFINE_integer("num_fewshot", None, "Examples in each prompt. Unset: the task's own.", 0, **into)
    absl_flags.DEFINE_integer("limit", None, "Run only so many documents of each task.", 1, **into)
    absl_flags.DEFINE_bool("apply_chat_template", False, "Send prompts through the chat template.", **into)
    flags.define_fields(values, ChatOptions, ("system", "enable_thinking"))
    flags.define_json(values, "gen_kwargs", "Generation settings that replace the tasks' own.")
    absl_flags.DEFINE_string("use_cache", None, "A path for lm-eval's cache, from which a run resumes.", **into)
    absl_flags.DEFINE_enum("output_format", "text", ["text", "json"], "What goes to stdout.", **into)
    absl_flags.DEFINE_string("output", None, "A file for the JSON, with every sample.", **into)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    options = flags.engine_options(values) | {"seed": 1234 if values.seed is None else values.seed}
    _check(values)
    require("eval")
    import lm_eval
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import handle_non_serializable, make_table

    from ..engine.harness import HeadraceLM

    manager = TaskManager(include_path=values.include_path)
    for task in set(values.tasks) - set(manager.all_tasks):
        raise OptionError(f"lm-eval has no task {task!r}{suggest(task, manager.all_tasks) or '; set include_path'}")
    model = HeadraceLM(flags.model_name(values), enable_thinking=values.enable_thinking, **options)
    names, start = ("tasks", "num_fewshot", "limit", "apply_chat_template", "gen_kwargs", "use_cache"), time.time()
    with contextlib.redirect_stdout(sys.stderr):
        results = lm_eval.simple_evaluate(
            model,
            task_manager=manager,
            system_instruction=values.system,
            log_samples=bool(values.output),
            **{name: values[name].value for name in names},
        )
    results["seconds"] = time.time() - start
    summary = json.dumps({key: results[key] for key in results if key != "samples"}, default=handle_non_serializable)
    print(summary if values.output_format == "json" else make_table(results), flush=True)
    if values.output:
        Path(values.output).write_text(json.dumps(results, indent=1, default=handle_non_serializable))
    return 0


def _check(values: flags.Values) -> None:
    if not values.tasks:
        raise OptionError("give --tasks, as in --tasks=arc_easy,gsm8k")
    if values.include_path is not None and not os.path.isdir(values.include_path):
        raise OptionError(f"--include_path={values.include_path} is no folder")
    if values.enable_thinking is not None and not values.apply_chat_template:
        raise OptionError("--enable_thinking is a setting of the chat template; add --apply_chat_template")
    if not isinstance(values.gen_kwargs, dict | None):
        raise OptionError("--gen_kwargs must be a JSON object")
    flags.check_writable(values.output)
