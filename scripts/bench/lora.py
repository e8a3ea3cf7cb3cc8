"""Times decoding with random LoRA adapters on every projection, in turns with an engine that has no room for any."""

import tempfile
from pathlib import Path

import numpy as np

from ...checkpoints import save_lora
from ...engine import LLM, OptionError
from ...engine.llm import engine_of
from ...model.config import ModelConfig
from ...model.weights.lora import LoraFactors, adaptable
from ...model.weights.names import module_name
from .. import flags
from . import work
from .report import Figure


def define(values: flags.Values) -> None:
    work.define_count(values, "input_len", 64, "Tokens in each prompt.")
    work.define_count(values, "batch_size", 16, "Requests that are sent together.")
    work.define_count(values, "adapters", 4, "That the requests take in turn.")
    work.define_count(values, "rank", 16, "Of each adapter.")
    work.define(values)


def _write_adapter(folder: Path, config: ModelConfig, rank: int, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    lora = {}
    for spec in adaptable(config):
        for name, (outputs, inputs) in spec.tensors if spec.kind != "head" and not spec.experts else ():
            a = rng.standard_normal((rank, inputs), np.float32) / inputs**0.5
            lora[module_name(name, config)] = LoraFactors(a, rng.standard_normal((outputs, rank), np.float32) / 100)
    save_lora(lora, folder)
    return folder


def run(values: flags.Values) -> int:
    for name in ("compare", "enable_lora", "max_loras", "max_lora_rank"):
        if values[name].present:
            raise OptionError(f"--{name} has no use here; set --adapters and --rank")
    if values.output_len < 2:
        raise OptionError("--output_len must be at least 2, for there to be a decode step")
    rows = values.batch_size
    bench = work.Bench(values, [(rows, values.input_len)])
    with tempfile.TemporaryDirectory() as folder:
        modules = {
            str(i): _write_adapter(Path(folder, str(i)), bench.config, values.rank, i) for i in range(values.adapters)
        }
        lora = {"lora_modules": modules, "max_loras": values.adapters, "max_lora_rank": values.rank}
        adapted = LLM(bench.model, **work.plain(flags.engine_options(values)) | lora)
    names = [str(row % values.adapters) for row in range(rows)]
    params = work.greedy(values.output_len)

    def both(seed: int) -> tuple[float, ...]:
        """For each engine, the seconds of prefill and of decoding."""
        prompts = work.random_prompts(bench.config.vocab_size, rows, values.input_len, seed)
        first, total = bench.generate(prompts, params)
        first_adapted, total_adapted = work.timed(adapted, prompts, params, names)
        return first, total - first, first_adapted, total_adapted - first_adapted

    both(0)
    engine_of(adapted).stop_compiling_ahead()
    seconds = bench.repeat(both)
    figures = []
    for i, (name, tokens) in enumerate((("prefill", values.input_len), ("decoding", values.output_len - 1))):
        figures.append(Figure(f"{name}, no adapters", rows * tokens / seconds[i], "tokens/s"))
        figures.append(Figure(f"{name}, with adapters", rows * tokens / seconds[i + 2], "tokens/s"))
        figures.append(Figure(f"{name}, share of the speed", 100 * seconds[i] / seconds[i + 2], "%"))
    settings = {name: values[name].value for name in ("batch_size", "input_len", "output_len", "adapters", "rank")}
    prompts = work.random_prompts(bench.config.vocab_size, rows, values.input_len, 0)
    bench.show(figures, settings, lambda: work.timed(adapted, prompts, params, names))
    return 0
