"""What the benchmarks of the whole engine share: their flags, their prompts, and one timed run."""

import logging
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from absl import flags as absl_flags

from ...engine import LLM, OptionError, SamplingParams
from ...engine.common.engine_options import EngineOptions
from ...engine.core.opened import OpenedModel, open_model
from ...engine.core.prompts import Prompt
from ...engine.device import cores, hardware
from ...engine.llm import engine_of
from ...model.config.families import REFERENCE_SETTINGS
from .. import flags
from . import comparison, profile, quality, report
from .divergence import mean_kl
from .floors import Floors

log = logging.getLogger("headrace")

_COMPARING = "llama_type", "text", "text_tokens", "original", "peer_flags"
_FILE_OPTIONS = {"revision", "tokenizer", "tokenizer_revision", "download_dir", "hf_overrides"}
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}  # Qwen3.5's recommendation


def define_count(values: flags.Values, name: str, default: int | None, text: str, least: int = 1) -> None:
    absl_flags.DEFINE_integer(name, default, f"{text} Default: {default}.", lower_bound=least, flag_values=values)


def define_inspection(values: flags.Values) -> None:
    absl_flags.DEFINE_bool("profile", False, "List time by kernel, from one more run.", flag_values=values)
    report.define(values)


def define(values: flags.Values) -> None:
    define_count(values, "output_len", 128, "Tokens in each reply.")
    define_count(values, "repeats", 3, "Timed runs after the first, of which the median counts.")
    define_inspection(values)
    absl_flags.DEFINE_flag(comparison.CompareFlag(), values)
    text = "More flags for the program in --compare=PATH, such as -rtr."
    absl_flags.DEFINE_spaceseplist("peer_flags", [], text, flag_values=values)
    text = "The type of file for llama.cpp. Unset: the nearest to ours."
    absl_flags.DEFINE_multi_enum("llama_type", None, list(comparison.LLAMA_TYPES), text, flag_values=values)
    text = "A file on which --compare measures each engine's KL from the original. Unset: a short one, built in."
    absl_flags.DEFINE_string("text", None, text, flag_values=values)
    define_count(values, "text_tokens", 4096, "The most of it to use. 0 measures no KL.", least=0)
    absl_flags.DEFINE_string("original", None, "The model that a rounded one was made from.", flag_values=values)
    flags.define_engine(values)


def random_prompts(vocab: int, count: int, length: int, seed: int, shared: int = 0) -> list[list[int]]:
    """Each begins with the same `shared` tokens, and has `length` of its own."""
    rng = np.random.default_rng(seed)
    prefix = rng.integers(0, vocab, shared).tolist()
    return [prefix + own for own in rng.integers(0, vocab, (count, length)).tolist()]


def plain(options: dict[str, Any]) -> dict[str, Any]:
    """With no drafts unless they are asked for. Replies to random prompts repeat themselves, which flatters drafts."""
    return options if options.get("speculative_config") else {"enable_drafts": False} | options


def greedy(output_len: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)


def timed(
    llm: LLM, prompts: Sequence[Prompt], params: SamplingParams, adapters: list[str] | None = None
) -> tuple[float, float]:
    """Seconds until every prompt has its first token, and until `generate` returns."""
    now = engine_of(llm).loop.now
    llm.reset_prefix_cache()
    start = now()
    results = llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
    total = now() - start
    if failed := [o.stop_reason for r in results for o in r.outputs if o.finish_reason != "length"]:
        raise OptionError(f"a request of the benchmark failed: {failed[0]}")
    return max(result.metrics.first_token_latency or 0 for result in results), total


class Bench:
    """An engine and its device's limits. Peers run first, in processes of their own, while the GPU is still free."""

    def __init__(self, values: flags.Values, loads: list[tuple[int, int]], shared: int = 0) -> None:
        """`loads` has the number and length of the prompts, for each piece of work that the peers are to run."""
        self.values = values
        self.model = flags.model_name(values)
        options = plain(flags.engine_options(values))
        opened = open_model(self.model, EngineOptions(**options))
        self.config = opened.checkpoint.config
        longest = max(length for _, length in loads) + shared + values.output_len
        self._refuse_longer(longest, opened.options.max_model_len or self.config.default_context)
        self._folder = tempfile.TemporaryDirectory()
        self._text: list[list[int]] = []
        self._results: dict[str, dict[str, Any]] = {}  # of the peers
        if values.compare:
            self._results = self._run_peers(opened, loads, shared, longest)
        elif given := [name for name in _COMPARING if values[name].present]:
            raise OptionError(f"--{given[0]} applies to --compare; add that")
        self.peers = {name: result["times"] for name, result in self._results.items()}
        hardware.open_device(opened.options.gpu_memory_utilization)
        self.floors = Floors.measure(opened.options, self.config)
        self.llm = LLM(self.model, **options)
        self.engine = engine_of(self.llm)
        self.floors = self.floors.with_native_product(self.engine.backend, self.engine.weights.form)
        self.layout = self.engine.layout
        self.now = self.engine.loop.now  # a clock that leaves out compiling
        self._refuse_longer(longest, self.llm.max_model_len)

    @property
    def _reference(self) -> Path:
        return Path(self._folder.name, "reference.npy")

    def _run_peers(
        self, opened: OpenedModel, loads: list[tuple[int, int]], shared: int, longest: int
    ) -> dict[str, Any]:
        values = self.values
        source = opened.checkpoint.source
        seeds = range(values.repeats + 1)
        job = comparison.llama_files(opened, values.llama_type)
        if values.original and opened.checkpoint.scheme and not job["gguf"]:  # llama.cpp rounds the original itself
            job = comparison.llama_files(open_model(values.original, EngineOptions()), values.llama_type or ["Q4_0"])
        job |= {
            "model": self.model if source else REFERENCE_SETTINGS,
            "revision": values.revision,
            "threads": opened.options.num_threads or cores.kernel_threads(),
            "max_model_len": longest,
            "output_len": values.output_len,
            "repeats": values.repeats,
            "loads": [
                [random_prompts(self.config.vocab_size, *load, seed, shared) for seed in seeds] for load in loads
            ],
        }
        compare = cast(comparison.CompareFlag, values["compare"])
        if values.peer_flags and not compare.programs:
            raise OptionError("--peer_flags applies to a program; add --compare=PATH")
        names = []
        if compare.installed:
            names = comparison.installed(["llama_cpp"] if job["gguf"] else ["transformers", "vllm", "llama_cpp"])
        if values.random_weights or (opened.options.tensor_parallel_size or 1) > 1:
            log.info("KL is not measured on random weights, or on several devices")
        elif values.text_tokens and opened.checkpoint.scheme and not values.original:
            log.info("To measure KL too, name the model that this one was made from in --original")
        elif values.text_tokens:
            ids = quality.sequences(opened, values.text, values.text_tokens)
            files = {} if values.original else opened.options.model_dump(include=_FILE_OPTIONS, exclude_none=True)
            log.info("Running the original on %d tokens", ids.size)
            quality.write_reference(values.original or self.model, files, ids, self._reference)
            self._text = ids.tolist()
            job |= {"reference": str(self._reference), "text": self._text}
        results = list(comparison.run_peers(names, job).values()) if names else []
        results += [comparison.run_program(path, values.peer_flags, job) for path in compare.programs]
        return {name: result for each in results for name, result in each.items()}

    def _size_and_quality(self) -> list[report.Figure]:
        """Beside the peers'."""

        def theirs(key: str, unit: float = 1) -> dict[str, float]:
            return {name: result[key] / unit for name, result in self._results.items() if key in result}

        figures = [report.Figure("weights", self.layout.weight_bytes / 1e6, "MB", peers=theirs("bytes", 1e6))]
        figures.append(report.Figure("of which a step reads", self.layout.weights_read(1) / 1e6, "MB"))
        if self._text:
            kl = mean_kl(
                str(self._reference), self._text, lambda tokens: quality.logprobs(self.engine, np.array(tokens))
            )
            figures.append(report.Figure("KL from the original", kl, "nats", peers=theirs("kl")))
        return figures

    @staticmethod
    def _refuse_longer(longest: int, limit: int) -> None:
        if longest > limit:
            raise OptionError(f"prompt and reply take {longest} tokens, and the context is {limit}; shorten them")

    def repeat(self, run: Callable[[int], tuple[float, ...]]) -> list[float]:
        """The median of each time that `run(seed)` gives. The caller has warmed up with seed 0."""
        self.engine.stop_compiling_ahead()
        kept = [run(seed) for seed in range(1, self.values.repeats + 1)]
        return [statistics.median(column) for column in zip(*kept, strict=True)]

    def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> tuple[float, float]:
        return timed(self.llm, prompts, params)

    def show(
        self, figures: list[report.Figure], settings: dict[str, Any], profiled: Callable[[], object], **more: Any
    ) -> None:
        about = {"model": self.model, **flags.shown(self.values), **settings}
        about |= {"dtype": np.dtype(self.engine.weights.form.dtype).name} | report.kernels(self.engine.backend)
        if self.values.compare:
            figures = figures + self._size_and_quality()
            about |= {"text": self.values.text or "built in", "text_tokens": sum(map(len, self._text))}
        self._folder.cleanup()
        text = report.figure_table(figures)
        content = dict[str, Any](figures=figures, **more)
        if self.values.profile:
            content["profile"] = profile.time_by_kernel(profiled)
            text += "\n\n" + profile.table(content["profile"])
        report.show(self.values, about | report.machine() | self.floors.about(), text, content)
