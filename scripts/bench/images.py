"""Times replies about images, from a file's bytes to the last token: one at a time, or a job of many."""

import base64
import functools
import io
import json
import statistics
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from absl import flags as absl_flags
from PIL import Image

from ...engine import LLM, OptionError
from ...engine.llm import engine_of
from .. import flags
from . import comparison, report, work
from .report import Figure

_QUESTION = "Describe this picture."
_PEER_CLIENTS = 4

Run = Sequence[str]  # data: URLs, which go in at once


def define(values: flags.Values) -> None:
    work.define_count(values, "width", 640, "Of each image.")
    work.define_count(values, "height", 480, "Of each image.")
    work.define_count(values, "num_prompts", 1, "Images in a run, each with a request of its own.")
    work.define_count(values, "output_len", 32, "Tokens in each reply.")
    work.define_count(values, "repeats", 3, "Timed runs, of which the median counts.")
    absl_flags.DEFINE_bool("compare", False, "Run transformers on the same work.", flag_values=values)
    text = "Send the same work to a server of the same model too, such as http://127.0.0.1:8080/v1. Repeat it for more."
    absl_flags.DEFINE_multi_string("base_url", [], text, flag_values=values)
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    model = values.model or flags.DEFAULT_IMAGE_MODEL
    if values.compare:
        comparison.installed(["transformers"])
    rng = np.random.default_rng()  # so that no server has seen them
    counts = [1, *[values.num_prompts] * values.repeats]  # the first warms up
    runs = [[_image(values.width, values.height, rng) for _ in range(count)] for count in counts]
    with LLM(model, **work.plain(flags.engine_options(values))) as llm:
        engine = engine_of(llm)
        engine.stop_compiling_ahead()
        engine.preparer.images.check()
        tokens = len(engine.preparer.prepare({"messages": _conversation(runs[0][0])}, None).tokens)
        if values.num_prompts > 1:
            engine.compile_essentials()
        ours = _median_seconds(runs, lambda urls: _answer(llm, urls, values.output_len))
        about = {"model": model, **flags.shown(values), "prompt_tokens": tokens, "output_len": values.output_len}
        about |= {"num_prompts": values.num_prompts} | report.kernels(engine.backend) | report.machine()

    peers: dict[str, float] = {}
    if values.compare:
        job = {"model": model, "revision": values.revision, "dtype": values.dtype, "runs": runs, "question": _QUESTION}
        job |= {"output_len": values.output_len, "processor": values.mm_processor_kwargs or {}}
        peers |= comparison.run_peer("transformers_on_images", "transformers", job)
    for url in values.base_url:
        peers[url] = _median_seconds(runs, functools.partial(_ask_server, url, model, values.output_len))
    each = {name: seconds / values.num_prompts for name, seconds in peers.items()}
    figures = [Figure("time", ours, "s", peers=peers), Figure("an image", ours / values.num_prompts, "s", peers=each)]
    report.show(values, about, report.figure_table(figures), {"figures": figures})
    return 0


def _image(width: int, height: int, rng: np.random.Generator) -> str:
    """Blurred patches of colour. What an image shows changes no time."""
    file = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((width, height)).save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _conversation(url: str) -> list[dict[str, object]]:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": _QUESTION}]
    return [{"role": "user", "content": parts}]


def _median_seconds(runs: Sequence[Run], answer: Callable[[Run], None]) -> float:
    times = []
    for urls in runs:
        start = time.perf_counter()
        answer(urls)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _answer(llm: LLM, urls: Run, output_len: int) -> None:
    for result in llm.chat(list(map(_conversation, urls)), work.greedy(output_len), use_tqdm=False):
        if result.outputs[0].finish_reason != "length":
            raise OptionError(f"a request of the benchmark failed: {result.outputs[0].stop_reason}")


def _ask_server(base_url: str, model: str, output_len: int, urls: Run) -> None:
    def ask(url: str) -> None:
        body = {"model": model, "messages": _conversation(url), "max_tokens": output_len, "temperature": 0}
        data = json.dumps(body | {"ignore_eos": True}).encode()
        try:
            address = f"{base_url.rstrip('/')}/chat/completions"
            request = urllib.request.Request(address, data, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request) as response:
                tokens = json.load(response)["usage"]["completion_tokens"]
        except (OSError, ValueError, KeyError) as error:
            raise OptionError(f"the server at {base_url} gave no reply: {error}") from None
        if tokens != output_len:
            raise OptionError(f"the server at {base_url} wrote {tokens} tokens, and not {output_len}")

    with ThreadPoolExecutor(_PEER_CLIENTS) as clients:
        list(clients.map(ask, urls))
