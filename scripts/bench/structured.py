"""Times short JSON extractions with a schema and without, in turns on one engine."""

import itertools
import statistics

from ...engine import LLM, OptionError, SamplingParams
from ...engine.llm import engine_of
from .. import flags
from . import report, work
from .report import Figure

_FIELDS = {"name": "string", "age": "integer", "city": "string", "occupation": "string"}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
    "additionalProperties": False,
}
_TASK = "Give the name, age, city and occupation as JSON."
# Made-up people.
_NAMES = (
    "Ann Lee",
    "Omar Haddad",
    "Mei Tanaka",
    "Lucas Moreau",
    "Priya Nair",
    "Jonas Berg",
    "Sofia Rossi",
    "Kofi Mensah",
)
_CITIES = "Leeds", "Lisbon", "Osaka", "Nairobi", "Quito"
_JOBS = "nurse", "baker", "bus driver", "teacher", "software engineer", "farmer", "lawyer"


def define(values: flags.Values) -> None:
    work.define_count(values, "num_prompts", 64, "Requests in a run.")
    work.define_count(values, "output_len", 64, "The most tokens in a reply.")
    work.define_count(values, "repeats", 3, "Timed runs after the first, of which the median counts.")
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    model = flags.model_name(values)
    llm = LLM(model, **flags.engine_options(values))
    engine_of(llm).stop_compiling_ahead()
    people = zip(range(values.num_prompts), *map(itertools.cycle, (_NAMES, _CITIES, _JOBS)), strict=False)
    texts = [f"{_TASK}\n{name}, {20 + i % 50}, works as a {job} in {city}." for i, name, city, job in people]
    free = SamplingParams(temperature=0, max_tokens=values.output_len)
    bound = free.clone(structured_outputs={"json": _SCHEMA})
    runs = [[_time(llm, texts, params) for params in (bound, free)] for _ in range(1 + values.repeats)][1:]

    figures = []
    for column, (name, unit) in enumerate((("output", "tokens/s"), ("reply", "tokens"), ("time", "s"))):
        ours, theirs = (statistics.median(run[variant][column] for run in runs) for variant in range(2))
        figures.append(Figure(name, ours, unit, peers={"no schema": theirs}))
    about = {"model": model, **flags.shown(values), "num_prompts": len(texts), "output_len": values.output_len}
    about |= report.kernels(engine_of(llm).backend) | report.machine()
    report.show(values, about, report.figure_table(figures), {"figures": figures})
    return 0


def _time(llm: LLM, texts: list[str], params: SamplingParams) -> tuple[float, float, float]:
    """Output tokens a second, the mean length of a reply, and the seconds."""
    now = engine_of(llm).loop.now
    llm.reset_prefix_cache()
    start = now()
    results = llm.chat([[{"role": "user", "content": text}] for text in texts], params, use_tqdm=False)
    seconds = now() - start
    outputs = [result.outputs[0] for result in results]
    if failed := [output.stop_reason for output in outputs if output.finish_reason == "error"]:
        raise OptionError(f"a request of the benchmark failed: {failed[0]}")
    tokens = sum(len(output.token_ids) for output in outputs)
    return tokens / seconds, tokens / len(texts), seconds
