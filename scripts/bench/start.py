"""Times `headrace chat` from its launch to its first token, with warm caches, and measures its peak memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags as absl_flags

from ...engine import OptionError
from ...engine.common.engine_options import EngineOptions
from ...engine.core.opened import OpenedModel, open_model
from ...engine.device import cores
from .. import flags
from . import comparison, report, server_memory, work
from .report import Figure

_HEADRACE = sys.executable, "-m", "headrace.scripts.main"
_PROMPT = "Why is the sky blue?"
_REPLY = 32  # tokens
# As a user of llama-cpp-python would write it. Its argument is the JSON of the model, the threads and the request.
_LLAMA_CPP = """
import json, sys, llama_cpp
path, threads, prompt, tokens = json.loads(sys.argv[1])
llm = llama_cpp.Llama(path, n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False)
for _ in llm.create_chat_completion([{"role": "user", "content": prompt}], max_tokens=tokens, stream=True):
    print(".", flush=True)
"""


def define(values: flags.Values) -> None:
    work.define_count(values, "repeats", 5, "Timed starts after the first, of which the median counts.")
    text = "Then send a server so many different short prompts, one at a time, and measure its memory."
    work.define_count(values, "num_prompts", 0, text, least=0)
    absl_flags.DEFINE_string(
        "baseline", None, "Another model to start in turns, with default flags.", flag_values=values
    )
    absl_flags.DEFINE_bool("compare", False, "Start llama.cpp from Python in turns too.", flag_values=values)
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    model = flags.model_name(values)
    opened = open_model(model, EngineOptions(**flags.engine_options(values)))
    own = [f"--model={model}", *flags.as_words(flags.shown(values))]
    if values.hf_token:
        os.environ["HF_TOKEN"] = values.hf_token  # others can read a command line
    chat = [*_HEADRACE, "chat", f"--prompt={_PROMPT}", "--temperature=0", f"--max_tokens={_REPLY}"]
    commands = {"headrace": [*chat, *own]}
    if values.baseline:
        commands[values.baseline] = [*chat, f"--model={values.baseline}"]
    with tempfile.TemporaryDirectory() as folder:
        if values.compare:
            commands |= _llama_cpp(opened, folder)
        rounds = [{name: _start(command) for name, command in commands.items()} for _ in range(1 + values.repeats)]

    figures = []
    for column, (title, unit) in enumerate((("launch to first token", "s"), ("peak memory", "GB"))):
        medians = {name: statistics.median(each[name][column] for each in rounds[1:]) for name in commands}
        figures.append(Figure(title, medians.pop("headrace"), unit, peers=medians))
    if values.num_prompts:
        figures += server_memory.measure([*_HEADRACE, "serve", *own], values.num_prompts)
    about = {"model": model, **flags.shown(values), "repeats": values.repeats} | report.machine(device=False)
    report.show(values, about, report.figure_table(figures), {"figures": figures})
    return 0


def _llama_cpp(opened: OpenedModel, folder: str) -> dict[str, list[str]]:
    """Its command, once the model is converted. Empty if that failed."""
    source = opened.checkpoint.source
    options = opened.options
    if source is None or options.random_weights:
        raise OptionError("--compare needs a model's own weights; leave out --random_weights")
    job = comparison.llama_files(opened) | {"convert_into": folder}
    threads = options.num_threads or cores.kernel_threads()
    return {
        name: [sys.executable, "-c", _LLAMA_CPP, json.dumps([made["path"], threads, _PROMPT, _REPLY])]
        for name, made in comparison.run_peers(["llama_cpp"], job).items()
    }


def _start(command: Sequence[str]) -> tuple[float, float]:
    """The seconds until its first output, and the gigabytes that were resident at most, mapped files included."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        began = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise OptionError(f"a start failed: {''.join(log.read().strip().splitlines()[-1:])}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
