"""The loop's side of speculation: it picks each call's draft length, and learns from what comes back."""

from ....sched import Plan, Sequence
from ..runner import Outcome, Runner
from .lengths import Drafting
from .tuner import Tuner


class Speculator:
    def __init__(self, runner: Runner, drafting: Drafting, streamed_bytes: int) -> None:
        """`streamed_bytes` are those of the model's own step."""
        self._runner = runner
        self._drafting = drafting
        self._tuner = Tuner(drafting.streamed_bytes / streamed_bytes)
        self.fixed: int | None = None  # a length that a benchmark has set
        self.drafts = 0  # as in `Stats`
        self.draft_tokens = 0
        self.accepted_by_position = [0] * max(runner.lowering.most_drafts.values())

    def draft_length(self, decoding: list[Sequence]) -> int:
        rows = len(decoding)
        lowering = self._runner.lowering
        most = lowering.most_drafts[lowering.row_buckets.fit(rows)]
        pinned = self._drafting.pinned(rows) if self.fixed is None else self.fixed
        if pinned is not None:
            return min(pinned, most)
        backlog = self._runner.backlog.tokens(decoding) if self._runner.backlog else 0
        return self._tuner.choose(rows, most, backlog)

    def record(self, plan: Plan, outcome: Outcome, drafts: list[int], tokens: list[int], seconds: float) -> None:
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
            self._tuner.record_prefill(sum(row.count for row in plan.rows), seconds)
        elif results:
            self._tuner.record_check(rows, results, None if outcome.caught_up else seconds)
        elif any(tokens):  # or else the device may have skipped the call
            self._tuner.record_plain(rows, max(tokens), seconds)
