"""Writes `report.md`."""

from collections.abc import Iterator, Sequence
from typing import Any

from .. import profile, report
from . import choices, goals, parity, tower
from .stages import Survey


def markdown(survey: Survey) -> str:
    return "\n\n".join(_sections(survey)) + "\n"


def _sections(survey: Survey) -> Iterator[str]:
    assert survey.machine is not None
    about = survey.machine["about"]
    if survey.rehearse:
        yield "# A rehearsal\n\nA tiny model ran on the CPU, so no figure here says anything about a card."
    else:
        yield f"# {about['device']}\n\nThe shape of {survey.model}, on random weights."
    yield "; ".join(f"{name}={value}" for name, value in about.items())
    if survey.stopped:
        yield f"**Unfinished:** {survey.stopped}. Run the same command with `--resume` to go on."
    if failures := survey.failures():
        yield "## Failures"
        rows = [
            [stage, item, f"It {problem}", str(survey.journal.log_of(stage, item).relative_to(survey.folder))]
            for (stage, item), problem in failures.items()
        ]
        yield _table([["Stage", "Item", "What happened", "Log"], *rows])
    yield from _checks(survey)
    yield from _parity(survey)
    for _, _, result in _results(survey, "images"):
        yield "## The vision tower against XLA's float32 on the host"
        row = [str(result["patches"]), f"{result['tower_error']:.4f}", report.number(result["ms"])]
        yield _table([["Patches", f"Relative error (limit {tower.MOST_ERROR})", "ms"], row])
    if not survey.agrees:
        yield "No speed is reported, as the kernels have not been seen to agree with XLA in a whole model."
        return
    yield from _tuning(survey)
    for name, result in survey.profiles.items():
        yield f"## Time by kernel: {name}\n\n```\n{profile.table(result['profile'])}\n```"
    for name, result in survey.runs.items():
        figures = [report.Figure(**figure) for figure in result["figures"]]
        yield f"## Speed: {name}\n\nWith {result['about']['backend']}.\n\n```\n{report.figure_table(figures)}\n```"
    if survey.runs and survey.is_reference:
        yield "## Targets, which are set for an H100"
        yield _table(goals.rows([goals.judge(target, survey.runs) for target in goals.TARGETS]))


def _checks(survey: Survey) -> Iterator[str]:
    if not survey.verdicts:
        return
    yield "## Each kernel against XLA"
    rows = [["Stage", "Check", "Relative error", "Seconds", "Verdict"]]
    for key, verdict in survey.verdicts.items():
        error = "" if verdict.error is None else f"{verdict.error:.1e}"
        rows.append(
            [*key, error, f"{survey.journal.endings[key].seconds:.0f}", "failed" if verdict.problem else "passed"]
        )
    yield _table(rows)
    unsuitable = "".join(f" {name} is left out, as {why}." for name, why in survey.unsuitable.items())
    yield f"Kernels that passed: {', '.join(survey.kernels) or 'none'}.{unsuitable}"


def _results(survey: Survey, stage: str) -> Iterator[tuple[str, str, Any]]:
    for (name, item), ending in survey.journal.endings.items():
        if name.startswith(stage) and ending.value:
            yield name, item, ending.value


def _parity(survey: Survey) -> Iterator[str]:
    rows = [
        [stage, item, result["backend"], f"{result['mean_gap']:.4f}", f"{result['worst_gap']:.4f}"]
        for stage, item, result in _results(survey, "parity")
    ]
    if rows:
        yield "## The model's logprobs against XLA's"
        header = [
            "Stage",
            "Run",
            "With",
            f"Mean gap (limit {parity.MEAN_LIMIT})",
            f"Worst (limit {parity.WORST_LIMIT})",
        ]
        yield _table([header, *rows])


def _tuning(survey: Survey) -> Iterator[str]:
    rows = [
        [item, report.number(r["greedy_ms"]), report.number(r["sampled_ms"]), f"{r['greedy_in_launch']:.0%}"]
        for _, item, r in _results(survey, "loops")
        if parity.agrees(r) and r["loops"] == item
    ]
    if rows:
        yield "## Loops, on the model's first layers"
        yield _table([["Loops", "Greedy, ms a step", "Sampled", "Host's time in launching"], *rows])
    if head := survey.head:
        yield "## The 8-bit head, on random weights"
        header = ["Microseconds", "The exact head's", f"KL (limit {choices.MOST_HEAD_KL})", "Worth using"]
        times = map(report.number, (head.microseconds, head.exact_microseconds))
        yield _table([header, [*times, f"{head.kl:.1e}", "yes" if head.worthwhile else "no"]])
    tuning = survey.tuning
    settings = tuning.model_dump(exclude={"format_version", "card", "products"})
    yield "## Tuning\n\n" + "; ".join(f"{name}={value}" for name, value in settings.items())
    if tuning.products:
        rows = [[_fields(entry.product), _fields(entry.tiling)] for entry in tuning.products]
        yield _table([["Product", "Tiling"], *rows])
    if survey.installed:
        yield f"Engines on this kind of card now use it, from {survey.installed}."


def _fields(model: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in model.model_dump(exclude_defaults=True).items())


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
