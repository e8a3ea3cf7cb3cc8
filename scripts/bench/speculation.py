"""Times real text with drafts and without, in turns on one engine."""

import itertools
import statistics
from typing import Any

import numpy as np
from absl import flags as absl_flags

from ...engine import LLM, OptionError, SamplingParams
from ...engine.common.engine_options import EngineOptions
from ...engine.llm import engine_of
from .. import flags
from . import profile, report, texts, work
from .report import Figure

_WORK = {"chat": texts.CHAT, "edit": texts.EDIT}
_TIMED_LENGTHS = (1, 2, 3, 4)


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_enum("work", None, list(_WORK), "Built-in requests. Default: chat.", flag_values=values)
    absl_flags.DEFINE_multi_string("prompt", None, "A request of your own. Repeat it for more.", flag_values=values)
    work.define_count(values, "batch_size", 1, "Requests that are sent together.")
    work.define_count(values, "batches", 8, "Batches in a run. It stops sooner if the requests run out.")
    work.define_count(values, "output_len", 128, "The most tokens in a reply.", least=8)
    flags.define_fields(values, SamplingParams, ["temperature"])
    values["temperature"].help = "Default: 0."
    text = "Time the steps of one request instead, and work out its speed if this share of drafts were accepted."
    absl_flags.DEFINE_float("acceptance", None, text, lower_bound=0, upper_bound=1, flag_values=values)
    absl_flags.DEFINE_bool("profile", False, "List time by kernel, from one more run.", flag_values=values)
    report.define(values)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    options = flags.engine_options(values)
    _check(values, EngineOptions(**options))
    model = flags.model_name(values)
    params = SamplingParams(temperature=values.temperature or 0, max_tokens=values.output_len, seed=values.seed or 0)
    batches = _batches(values)
    options["enable_drafts"] = True
    llm = LLM(model, **options)
    engine_of(llm).stop_compiling_ahead()
    if values.acceptance is None:
        figures = _compare(llm, batches, params)
    else:
        figures = _project(llm, values.acceptance, params.clone(ignore_eos=True))

    text = report.figure_table(figures)
    content: dict[str, Any] = {"figures": figures}
    if values.profile:
        content["profile"] = profile.time_by_kernel(lambda: _time(llm, batches[0], params))
        text += "\n\n" + profile.table(content["profile"])
    about = {"model": model, **flags.shown(values), "temperature": params.temperature}
    about |= {"work": "own" if values.prompt else values.work or "chat", "batch_size": values.batch_size}
    about |= {"batches": len(batches), "output_len": values.output_len}
    report.show(values, about | report.kernels(engine_of(llm).backend) | report.machine(), text, content)
    return 0


def _check(values: flags.Values, options: EngineOptions) -> None:
    if options.enable_drafts is False:
        raise OptionError("there is nothing to compare; leave out --noenable_drafts")
    if values.work and values.prompt:
        raise OptionError("--prompt takes the place of --work; give one of them")
    if values.acceptance is None:
        if options.random_weights:
            raise OptionError("random weights say nothing about acceptance; state one, as in --acceptance=0.7")
    elif options.speculative_config is None or options.speculative_config.method == "ngram":
        raise OptionError(
            "--acceptance needs a drafter that always drafts; name mtp or a model in --speculative_config"
        )
    elif values.batch_size > 1 or values.work or values.prompt:
        raise OptionError(
            "--acceptance times one request of random tokens; leave out --batch_size, --work and --prompt"
        )


def _batches(values: flags.Values) -> list[list[str]]:
    requests = values.prompt or _WORK[values.work or "chat"]
    size = values.batch_size
    if size > len(requests):
        raise OptionError(f"--batch_size={size} is more than the {len(requests)} requests; lower it, or give more")
    return [requests[start : start + size] for start in range(0, len(requests) - size + 1, size)][: values.batches]


def _time(llm: LLM, requests: list[str], params: SamplingParams) -> tuple[list[list[int]], float, float]:
    """The replies, the seconds until the first of them has a token, and those until all have ended."""
    llm.reset_prefix_cache()
    start = engine_of(llm).loop.now()
    results = llm.chat([[{"role": "user", "content": text}] for text in requests], params, use_tqdm=False)
    seconds = engine_of(llm).loop.now() - start
    outputs = [result.outputs[0] for result in results]
    if failed := [output.stop_reason for output in outputs if output.finish_reason == "error"]:
        raise OptionError(f"a request of the benchmark failed: {failed[0]}")
    first = min(result.metrics.first_token_latency or 0 for result in results)
    return [output.token_ids for output in outputs], first, seconds


def _compare(llm: LLM, batches: list[list[str]], params: SamplingParams) -> list[Figure]:
    """The tuner starts from nothing, and its first tries are part of the time."""
    engine = engine_of(llm)

    def plainly(batch: list[str], params: SamplingParams) -> tuple[list[list[int]], float, float]:
        with engine.draft_length(0):
            return _time(llm, batch, params)

    with engine.draft_length(1):  # a first call pays for touching the weights and the cache
        _time(llm, batches[0], params.clone(max_tokens=4))
    before = engine.loop.stats()
    plain = []
    drafting = []
    for index, batch in enumerate(batches):  # each goes first in turn, so that a machine's drift touches both alike
        if index % 2:
            drafting.append(_time(llm, batch, params))
        plain.append(plainly(batch, params))
        if not index % 2:
            drafting.append(_time(llm, batch, params))
    after = engine.loop.stats()

    def rates(runs: list[tuple[list[list[int]], float, float]]) -> tuple[float, float]:
        tokens = sum(len(reply) for replies, _, _ in runs for reply in replies)
        seconds = sum(seconds for _, _, seconds in runs)
        return (tokens - len(runs)) / (seconds - sum(first for _, first, _ in runs)), tokens / seconds

    figures = []
    for name, ours, theirs in zip(("after the first token", "end to end"), rates(drafting), rates(plain), strict=True):
        figures.append(Figure(f"output, {name}", ours, "tokens/s", peers={"no drafts": theirs}))
        figures.append(Figure(f"gain, {name}", ours / theirs, "times"))
    drafts = after.drafts - before.drafts
    drafted = after.draft_tokens - before.draft_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    figures.append(Figure("drafted", drafted, "tokens"))
    if drafts:
        figures.append(Figure("accepted", 100 * accepted / drafted, "%"))
        figures.append(Figure("mean draft", drafted / drafts, "tokens"))
        figures.append(Figure("mean yield of a step that has drafts", 1 + accepted / drafts, "tokens"))
    same = [
        a == b for ours, theirs in zip(drafting, plain, strict=True) for a, b in zip(ours[0], theirs[0], strict=True)
    ]
    return [*figures, Figure("replies that are the same", 100 * statistics.mean(same), "%")]


def _project(llm: LLM, acceptance: float, params: SamplingParams) -> list[Figure]:
    """A call's time hardly depends on what is accepted. What one more draft adds to it is a draft step."""
    engine = engine_of(llm)
    prompts = work.random_prompts(engine.config.vocab_size, 1, min(256, engine.max_len // 2), seed=0)

    def call_seconds(length: int) -> tuple[float, float]:
        """The median, and the tokens in such a call."""
        with engine.draft_length(length):
            pieces = [(engine.loop.now(), len(piece.outputs[0].token_ids)) for piece in llm.stream(prompts, params)]
        seconds = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(pieces)]
        return statistics.median(seconds), statistics.median(count for _, count in pieces[1:])

    lengths = [length for length in _TIMED_LENGTHS if length <= engine.layout.most_drafts.get(1, 0)]
    if len(lengths) < 2:
        raise OptionError("--acceptance compares draft lengths; raise num_speculative_tokens to 2 or more")
    seconds, tokens = call_seconds(0)
    calls = {length: call_seconds(length)[0] for length in lengths}
    draft_step, checking_step = np.polyfit(lengths, list(calls.values()), 1)
    speeds = {length: sum(acceptance**i for i in range(length + 1)) / calls[length] for length in lengths}
    best = max(speeds, key=speeds.__getitem__)
    return [
        Figure("plain step", 1e3 * seconds / tokens, "ms"),
        Figure("checking step", 1e3 * checking_step, "ms"),
        Figure("draft step", 1e3 * draft_step, "ms"),
        Figure(f"decoding if {acceptance:.0%} were accepted, not measured", speeds[best], "tokens/s"),
        Figure("its draft length", best, "tokens"),
    ]
