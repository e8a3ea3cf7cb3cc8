"""Which programs an engine has, and which of them a call or a job needs."""

import itertools

from ...sched import Plan
from .layout import Layout
from .programs.adapt import Adapt
from .programs.admit import Admit
from .programs.call import Call, ProbeShape
from .programs.decode import Decode
from .programs.prefill import Prefill
from .programs.program import AnyProgram
from .programs.sample import Sample
from .programs.score import ScorePrompt
from .speculation import speculate
from .speculation.drafter import drafter_of


def admitting(layout: Layout) -> list[AnyProgram]:
    return [Admit(), Adapt()] if layout.limits.adapters else [Admit()]


def every_program(layout: Layout, drafts: bool = True) -> list[AnyProgram]:
    prefills = map(Prefill, layout.token_buckets.sizes)
    decodes = map(Decode, layout.row_buckets.sizes)
    return [
        *admitting(layout),
        Sample(),
        ScorePrompt(),
        *prefills,
        *decodes,
        *(speculate.up_to(layout, layout.limits.slots) if drafts else ()),
    ]


def for_job(layout: Layout, rows: int, tokens: int) -> list[AnyProgram]:
    """All that so many sequences and prompt tokens can come to need. Larger ones are first, as a job drains."""
    decodes = [Decode(size) for size in layout.row_buckets.up_to(rows)]
    prefills = [Prefill(size) for size in layout.token_buckets.up_to(tokens + min(rows, layout.limits.slots))]
    pairs = itertools.zip_longest(reversed(decodes), reversed(prefills) if tokens else ())
    return [*(program for pair in pairs for program in pair if program), *reversed(speculate.up_to(layout, rows))]


def with_images(layout: Layout, axes: tuple[int, ...]) -> list[AnyProgram]:
    return [Prefill(size, None, axes) for size in layout.image_buckets]


def step_for(layout: Layout, call: Call) -> Prefill | Decode | speculate.Speculate:
    plan = call.plan
    probe = ProbeShape.of(call.probe) if call.probe else None
    tokens = sum(row.count for row in plan.rows)
    if call.images:
        return Prefill(next(size for size in layout.image_buckets if size >= tokens), probe, call.images[0].axes)
    if plan.chunks:
        return Prefill(layout.token_buckets.fit(tokens), probe)
    size = layout.row_buckets.fit(len(plan.decodes))
    if plan.drafts:
        return next(program for program in speculate.of_bucket(layout, size) if program.drafts >= plan.drafts)
    return Decode(size, probe)


def for_call(layout: Layout, call: Call) -> list[AnyProgram]:
    """Its step is the first."""
    programs: list[AnyProgram] = [step_for(layout, call), *admitting(layout)]
    if call.plan.chunks and call.plan.sampled_rows:
        programs.append(Sample())
    if call.scored:
        programs.append(ScorePrompt())
    if call.plan.drafts:
        programs += drafter_of(layout.models).programs(layout)
    return programs


def after_prefill(layout: Layout, call: Call) -> list[AnyProgram]:
    """The program in which its rows will decode, if any goes on."""
    going_on = [row for row in call.plan.sampled_rows if row.end + 1 < row.sequence.max_len]
    return [step_for(layout, call._replace(plan=Plan(going_on, []), images=()))] if going_on else []
