"""Runs tasks of lm-evaluation-harness, and prints their scores."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from absl import flags as absl_flags

from ..engine import OptionError
from ..engine.common.checked import suggest
from ..engine.common.extras import require
from ..engine.common.request_options import ChatOptions
from . import flags

log = logging.getLogger("headrace")


def define(values: flags.Values) -> None:
    into: dict[str, Any] = {"flag_values": values}
    absl_flags.DEFINE_list("tasks", None, "Names of tasks or groups, with commas between.", **into)
    absl_flags.DEFINE_string("include_path", None, "A folder with more tasks. Their files may run code.", **into)
    absl_flags.DEFINE_integer("num_fewshot", None, "Examples in each prompt. Unset: the task's own.", 0, **into)
    absl_flags.DEFINE_float("limit", None, "Run only so many documents of each task. Under 1, that share.", **into)
    absl_flags.DEFINE_bool("apply_chat_template", False, "Send prompts through the chat template.", **into)
    absl_flags.DEFINE_bool("add_bos_token", None, "Begin with the start token. Unset: as the model needs.", **into)
    flags.define_fields(values, ChatOptions, ("system", "enable_thinking"))
    pairs = "JSON, or key=value,key=value."
    absl_flags.DEFINE_multi_string("gen_kwargs", None, f"Settings that replace the tasks' own. {pairs}", **into)
    absl_flags.DEFINE_multi_string("metadata", None, f"For tasks such as RULER, with the model's name. {pairs}", **into)
    absl_flags.DEFINE_bool("confirm_run_unsafe_code", False, "Allow tasks that run the model's code here.", **into)
    absl_flags.DEFINE_string("use_cache", None, "A path for lm-eval's cache, from which a run resumes.", **into)
    absl_flags.DEFINE_enum("output_format", "text", ["text", "json"], "What goes to stdout.", **into)
    absl_flags.DEFINE_string("output", None, "A file for the JSON, with every sample.", **into)
    absl_flags.DEFINE_bool("log_samples", None, "Write each task's samples as JSONL too, beside --output.", **into)
    flags.define_engine(values, adapters=True)


def run(values: flags.Values) -> int:
    options: dict[str, Any] = flags.engine_options(values) | {"seed": 1234 if values.seed is None else values.seed}
    _check(values)
    require("eval")
    import lm_eval
    from lm_eval.utils import handle_non_serializable, make_table

    from ..engine.harness import HeadraceLM

    name = flags.model_name(values)
    gen_kwargs = _mapping(values, "gen_kwargs") or None
    metadata = {"pretrained": name, "tokenizer": values.tokenizer or name} | _mapping(values, "metadata")
    limit = int(values.limit) if values.limit and values.limit >= 1 else values.limit
    manager = _task_manager(values, metadata)
    options |= {"enable_thinking": values.enable_thinking, "add_bos_token": values.add_bos_token}
    model = HeadraceLM(name, lora_request=flags.only_adapter(values), **options)
    names = ("tasks", "num_fewshot", "apply_chat_template", "use_cache", "confirm_run_unsafe_code")
    start = time.time()
    with contextlib.redirect_stdout(sys.stderr), _refusals_explained():
        results = lm_eval.simple_evaluate(
            model,
            task_manager=manager,
            system_instruction=values.system,
            limit=limit,
            gen_kwargs=gen_kwargs,
            metadata=metadata,
            log_samples=bool(values.output) and values.log_samples is not False,
            **{name: values[name].value for name in names},
        )
    results["seconds"] = time.time() - start
    summary = json.dumps({key: results[key] for key in results if key != "samples"}, default=handle_non_serializable)
    print(summary if values.output_format == "json" else make_table(results), flush=True)
    if values.output:
        Path(values.output).write_text(json.dumps(results, indent=1, default=handle_non_serializable))
    for task, samples in results["samples"].items() if values.log_samples else ():
        path = Path(values.output).with_suffix(f".samples_{quote(task, safe='')}.jsonl")
        path.write_text("".join(json.dumps(sample, default=handle_non_serializable) + "\n" for sample in samples))
        log.info("The samples of %s are in %s", task, path)
    return 0


def _task_manager(values: flags.Values, metadata: dict[str, Any]) -> Any:
    """Listing lm-eval's own thousands of tasks takes seconds, and one from `include_path` has no need of them."""
    from lm_eval.tasks import TaskManager

    if values.include_path:
        own = TaskManager(include_path=values.include_path, include_defaults=False, metadata=metadata)
        if set(values.tasks) <= set(own.all_subtasks):
            return own
    manager = TaskManager(include_path=values.include_path, metadata=metadata)
    for task in set(values.tasks) - set(manager.all_tasks):
        raise OptionError(f"lm-eval has no task {task!r}{suggest(task, manager.all_tasks) or '; set include_path'}")
    return manager


def _mapping(values: flags.Values, flag: str) -> dict[str, Any]:
    from lm_eval._cli.utils import key_val_to_dict  # the public parser cuts a list at its commas

    merged: dict[str, Any] = {}
    for text in values[flag].value or ():
        try:
            merged |= json.loads(text) if text.lstrip().startswith("{") else key_val_to_dict(text)
        except (ValueError, RecursionError) as error:
            raise OptionError(f"--{flag} must be a JSON object, or key=value,key=value: {error}") from None
    return merged


@contextlib.contextmanager
def _refusals_explained() -> Iterator[None]:
    """lm-eval and its metrics raise a bare `ValueError` for a task that runs code."""
    try:
        yield
    except ValueError as error:
        if "confirm_run_unsafe_code" in str(error):
            reason = str(error).partition(". Set")[0]
            raise OptionError(f"{reason}, as it runs the model's code here; add --confirm_run_unsafe_code") from None
        if "HF_ALLOW_CODE_EVAL" in str(error):
            raise OptionError("a task runs the model's code here; set HF_ALLOW_CODE_EVAL=1 to allow that") from None
        raise


def _check(values: flags.Values) -> None:
    if not values.tasks:
        raise OptionError("give --tasks, as in --tasks=arc_easy,gsm8k")
    if values.include_path is not None and not os.path.isdir(values.include_path):
        raise OptionError(f"--include_path={values.include_path} is no folder")
    if values.enable_thinking is not None and not values.apply_chat_template:
        raise OptionError("--enable_thinking is a setting of the chat template; add --apply_chat_template")
    if values.limit is not None and not 0 < values.limit < math.inf:
        raise OptionError(f"--limit={values.limit} must be a number of documents, or a share above 0")
    if values.log_samples and not values.output:
        raise OptionError("--log_samples writes its files beside the results; add --output=results.json")
    flags.check_writable(values.output)
