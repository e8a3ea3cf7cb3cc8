"""llama.cpp as a peer on the CPU, through `llama-cpp-python`. It never imports JAX."""

import ctypes
import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from .divergence import mean_kl
from .llama_files import files

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def run(job: dict[str, Any]) -> dict[str, Any]:
    """A result for each of its types of file. With `convert_into`, only the first file's path."""
    llama_cpp.llama_log_set(_QUIET, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    if "convert_into" in job:
        return {"path": str(next(files(job, Path(job["convert_into"]), _quantize))[1])}
    with tempfile.TemporaryDirectory() as folder:
        return {f"llama.cpp {kind}".strip(): _measure(path, job) for kind, path in files(job, Path(folder), _quantize)}


def _measure(path: Path, job: dict[str, Any]) -> dict[str, Any]:
    """Prefill and decoding each count with flash attention on or off, whichever is faster."""
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError("llama.cpp could not load the model")
    result: dict[str, Any] = {"times": [], "bytes": llama_cpp.llama_model_size(model)}
    for runs in job["loads"]:
        prefills, decodes = zip(*(_time(model, runs, job, flash) for flash in (0, 1)), strict=True)
        result["times"].append([min(prefills), min(prefills) + min(decodes)])
    if job["reference"]:
        result["kl"] = mean_kl(job["reference"], job["text"], functools.partial(logits, model, job["threads"]))
    llama_cpp.llama_model_free(model)
    return result


def _quantize(dense: Path, packed: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(dense), bytes(packed), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not make {kind} of the model")


def logits(model: Any, threads: int, tokens: list[int]) -> np.ndarray:
    """[tokens, vocab], for one sequence."""
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = len(tokens)
    options.n_threads = options.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model, options)
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    _fill(batch, [tokens], 0, every_logit=True)
    if not context or llama_cpp.llama_decode(context, batch):
        raise RuntimeError("a step of llama.cpp failed")
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    found = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), vocabulary)).copy()
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return found


def _fill(batch: Any, tokens: list[list[int]], start: int, every_logit: bool = False) -> None:
    """With as many tokens for each request, from the position `start`."""
    count = len(tokens[0])
    batch.n_tokens = len(tokens) * count
    for row in range(batch.n_tokens):
        request, offset = divmod(row, count)
        batch.token[row] = tokens[request][offset]
        batch.pos[row] = start + offset
        batch.n_seq_id[row] = 1
        batch.seq_id[row][0] = request
        batch.logits[row] = every_logit or offset == count - 1


def _time(model: Any, runs: list[list[list[int]]], job: dict[str, Any], flash: int) -> tuple[float, float]:
    """The median seconds of prefill and of greedy decoding. The first run warms up."""
    requests = len(runs[0])
    length = len(runs[0][0])
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = requests * (length + job["output_len"])
    options.n_batch = requests * length
    options.n_seq_max = requests
    options.n_threads = options.n_threads_batch = job["threads"]
    options.flash_attn_type = flash
    context = llama_cpp.llama_init_from_model(model, options)
    if not context:
        raise RuntimeError(f"llama.cpp can't run {requests} requests at once")
    batch = llama_cpp.llama_batch_init(requests * length, 0, 1)

    def step(tokens: list[list[int]], start: int) -> list[list[int]]:
        """Appends each request's tokens, and returns its next one."""
        _fill(batch, tokens, start)
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("a step of llama.cpp failed")
        scores = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (requests, vocabulary))
        return scores.argmax(1, keepdims=True).tolist()

    prefills = []
    decodes = []
    for prompts in runs:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        start = time.perf_counter()
        tokens = step(prompts, 0)
        first = time.perf_counter()
        for position in range(length, length + job["output_len"] - 1):
            tokens = step(tokens, position)
        prefills.append(first - start)
        decodes.append(time.perf_counter() - first)
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return statistics.median(prefills[1:]), statistics.median(decodes[1:])
