"""What the benchmarks of the whole engine share: their flags, their prompts, and one timed run."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import flags as absl_flags

from ...checkpoints.stores import shards
from ...engine import LLM, OptionError, SamplingParams
from ...engine.common.engine_options import EngineOptions
from ...engine.core.opened import open_model
from ...engine.core.prompts import Prompt
from ...engine.device import hardware
from ...engine.llm import engine_of
from ...model.config.families import REFERENCE_SETTINGS
from .. import flags
from . import comparison, profile, report
from .floors import Floors

SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}  # Qwen3.5's recommendation


def define_count(values: flags.Values, name: str, default: int | None, text: str, least: int = 1) -> None:
    absl_flags.DEFINE_integer(name, default, f"{text} Default: {default}.", lower_bound=least, flag_values=values)


def define_inspection(values: flags.Values) -> None:
    absl_flags.DEFINE_bool("compare", False, "Run the installed peers on the same work.", flag_values=values)
    absl_flags.DEFINE_bool("profile", False, "List time by kernel, from one more run.", flag_values=values)
    report.define(values)


def define(values: flags.Values) -> None:
    define_count(values, "output_len", 128, "Tokens in each reply.")
    define_count(values, "repeats", 3, "Timed runs after the first, of which the median counts.")
    define_inspection(values)
    flags.define_engine(values)


def random_prompts(vocab: int, count: int, length: int, seed: int, shared: int = 0) -> list[list[int]]:
    """Each begins with the same `shared` tokens, and has `length` of its own."""
    rng = np.random.default_rng(seed)
    prefix = rng.integers(0, vocab, shared).tolist()
    return [prefix + own for own in rng.integers(0, vocab, (count, length)).tolist()]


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
        options = flags.engine_options(values)
        opened = open_model(self.model, EngineOptions(**options))
        self.config = opened.checkpoint.config
        source = opened.checkpoint.source
        longest = max(length for _, length in loads) + shared + values.output_len
        self._refuse_longer(longest, opened.options.max_model_len or self.config.default_context)
        dense_files = source and not values.random_weights and not opened.checkpoint.scheme
        job = {
            "model": self.model if source else REFERENCE_SETTINGS,
            "revision": values.revision,
            "random_weights": bool(values.random_weights),
            "dtype": opened.options.dtype,
            "int4": bool(opened.options.quantization),
            "threads": opened.options.num_threads or hardware.usable_cores(),
            "folder": source and str(source.folder),
            "shards": [str(path) for path in shards(source)] if source and dense_files and values.compare else [],
            "max_model_len": longest,
            "output_len": values.output_len,
            "repeats": values.repeats,
            "loads": [
                [random_prompts(self.config.vocab_size, *load, seed, shared) for seed in range(values.repeats + 1)]
                for load in (loads if values.compare else [])
            ],
        }
        self.peers = comparison.run_peers(("transformers", "vllm", "llama_cpp"), job) if values.compare else {}
        hardware.open_device(opened.options.gpu_memory_utilization)
        self.floors = Floors.measure(opened.options, self.config)
        self.llm = LLM(self.model, **options)
        self.engine = engine_of(self.llm)
        self.floors = self.floors.with_native_product(self.engine.backend, self.engine.weights.form)
        self.layout = self.engine.layout
        self.now = self.engine.loop.now  # a clock that leaves out compiling
        self._refuse_longer(longest, self.llm.max_model_len)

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
        text = report.figure_table(figures)
        content = dict[str, Any](figures=figures, **more)
        if self.values.profile:
            content["profile"] = profile.time_by_kernel(profiled)
            text += "\n\n" + profile.table(content["profile"])
        report.show(self.values, about | report.machine() | self.floors.about(), text, content)
