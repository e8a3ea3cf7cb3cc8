"""The host's side of speculation: it picks each call's draft length, launches it, and learns from what comes back."""

from ....model.base.errors import OptionError
from ....sched import Buckets, Plan, Sequence
from ...common.speculative_config import MAX_DRAFTS, SpeculativeConfig
from ..compiler import Compiler
from ..layout import Layout
from ..programs.call import Call, Outcome
from ..programs.program import Launcher
from .drafter import drafter_of
from .speculate import DraftFields, Speculate, of_bucket
from .tuner import Tuner

_USUAL_CEILING = 7  # with the token before them, the 8 rows that a GPU's smallest product has anyway
_CHEAP_ROWS = 256  # beyond so many in a step, no device checks drafts for less than it would decode them


def _pinned(config: SpeculativeConfig, rows: int) -> int | None:
    """The length that is fixed for so many sequences, if any."""
    table = config.num_speculative_tokens_per_batch_size or ()
    return next((drafts for first, last, drafts in table if first <= rows <= last), None)


def most_drafts(config: SpeculativeConfig, slots: int, token_budget: int) -> dict[int, int]:
    """For each bucket of rows."""
    ceiling = min(config.num_speculative_tokens or _USUAL_CEILING, MAX_DRAFTS)
    most = {}
    fewest = 1
    for bucket in Buckets(1, slots).sizes:
        room = token_budget // bucket - 1
        tuned = min(ceiling, room, max(_CHEAP_ROWS // bucket - 1, 1))
        pins = {_pinned(config, rows) for rows in range(fewest, bucket + 1)}
        most[bucket] = max(tuned if pin is None else pin for pin in pins)
        if most[bucket] > room:
            raise OptionError(
                f"num_speculative_tokens_per_batch_size asks for {most[bucket]} drafts in steps of {bucket} rows; "
                f"lower that or max_num_seqs, or raise max_num_batched_tokens to {bucket * (most[bucket] + 1)}"
            )
        fewest = bucket + 1
    return most


class Speculator:
    def __init__(self, layout: Layout, config: SpeculativeConfig, waits: bool) -> None:
        """Unless it `waits` for its programs to compile, it drafts only once the background has done that."""
        self.waits = waits
        self._disturbed = False  # the background is compiling, so times say little
        self._layout = layout
        self._config = config
        self._drafter = drafter_of(layout.models)
        self._tuner = Tuner(self._drafter.streamed_bytes(layout.models) / layout.weights_read(1))
        self.fixed: int | None = None  # a length that a benchmark has set
        self.drafts = 0  # as in `Stats`
        self.draft_tokens = 0
        self.accepted_by_position = [0] * max(layout.most_drafts.values())
        self.forget()

    def forget(self) -> None:
        """The state on the device is gone."""
        self._backlog = self._drafter.new_backlog(self._layout)

    def note(self, plan: Plan) -> None:
        """Every plan must pass through here, before anything else is done for it."""
        if self._backlog:
            self._backlog.note(plan)

    def draft_lengths(self, compiler: Compiler, decoding: list[Sequence]) -> list[int]:
        self._disturbed = not self.waits and compiler.busy
        bucket = self._layout.row_buckets.fit(len(decoding))
        most = self._layout.most_drafts[bucket]
        pinned = _pinned(self._config, len(decoding)) if self.fixed is None else self.fixed
        if pinned is not None:
            length = most = min(pinned, most)
        elif not self.waits and (missing := compiler.missing(of_bucket(self._layout, bucket))):
            if self._worth_compiling(decoding, most):
                compiler.foresee(missing)
            return [0] * len(decoding)
        else:
            length = self._tuner.choose(len(decoding), most, self._backlog.tokens(decoding) if self._backlog else 0)
        return [each.guess(length, min(most, each.unplanned - 1)) if each.masked else length for each in decoding]

    def _worth_compiling(self, decoding: list[Sequence], most: int) -> bool:
        """Compiling takes the cores from the steps, so it waits for a sign that drafts will pay."""
        if not self._tuner.expects_gain(len(decoding), most):
            return False
        promising = sum(self._drafter.promises(each.tokens) or len(each.forced()) > 1 for each in decoding)
        return 2 * promising >= len(decoding)

    def launch(self, program: Speculate, call: Call, run: Launcher) -> Outcome:
        rows = [row._replace(count=1) if i in call.guesses else row for i, row in enumerate(call.plan.decodes)]
        counts = [row.count - 1 for row in rows]
        positions = [-1] * len(rows)
        caught_up = False
        if self._backlog:
            counts = [row.count - 1 if self._backlog.can_draft(row) else 0 for row in rows]
            positions, caught_up = self._backlog.catch_up(rows, run)
        sampled, drafts = run(program, program.pack(self._layout, call, list(map(DraftFields, counts, positions))))
        drafts.copy_to_host_async()
        return Outcome(sampled.token, sampled, drafts=drafts, caught_up=caught_up)

    def observe(self, plan: Plan, outcome: Outcome, drafts: list[int], tokens: list[int], seconds: float) -> None:
        """For each row that samples: the drafts that were checked, and the tokens that it took."""
        results = [(drafted, taken - 1) for drafted, taken in zip(drafts, tokens, strict=False) if taken]
        for drafted, accepted in results:
            self.drafts += drafted > 0
            self.draft_tokens += drafted
            for position in range(accepted):
                self.accepted_by_position[position] += 1
        if self.fixed is not None:
            return

        rows = len(plan.decodes)
        if plan.chunks:
            self._tuner.observe_prefill(sum(row.count for row in plan.rows), seconds)
        elif results:
            self._tuner.observe_check(rows, results, None if outcome.caught_up or self._disturbed else seconds)
        elif any(tokens) and not self._disturbed:  # with no token, the device may have skipped the call
            self._tuner.observe_plain(rows, max(tokens), seconds)
