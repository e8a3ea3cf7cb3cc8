"""What is read off a completion's positions as they run: its prompt's logprobs, hidden states, an embedding."""

import math

import numpy as np

from ...sched import Row
from ..common.outputs import Logprob
from ..device.sampler import NOT_FINITE, SampledTokens
from ..text.tokenizer import Tokenizer
from .preparer import Prepared


def logprob_entries(
    sampled: SampledTokens, at: tuple[int, int], top: int, tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    """The token at `at`, then the `top` likeliest. With no tokenizer they have no text."""

    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.piece_bytes(token).decode(errors="replace") if tokenizer else None)

    token = int(sampled.token[at])
    entries = {token: entry(token, float(sampled.logprob[at]), int(sampled.rank[at]))}
    rivals = zip(sampled.top_ids[at][:top].tolist(), sampled.top_logprobs[at][:top].tolist(), strict=True)
    for rank, (other, logprob) in enumerate(rivals, start=1):
        if other != token and math.isfinite(logprob):
            entries[other] = entry(other, logprob, rank)
    return entries


class Readings:
    """A preempted completion runs its positions again. What was read the first time stands."""

    def __init__(self, prepared: Prepared, scores_prompt: bool, tokenizer: Tokenizer | None) -> None:
        self._top = prepared.params.prompt_logprobs or 0
        self._tokenizer = tokenizer
        self._scored = range(len(prepared.tokens))[prepared.extras.scored_from :] if scores_prompt else range(0)
        self.logprobs: list[dict[int, Logprob] | None] = [None] * self._scored.start
        self._names = prepared.layers
        self.layers = set(prepared.layers.values())
        self._states: dict[int, list[np.ndarray]] = {layer: [] for layer in self.layers}
        self._positions_kept = 0
        self.pooling = prepared.extras.pooling
        self._pooled: np.ndarray | None = None  # the first or last of the final states so far, or their sum
        self._skipped = self.pooling.skipped if self.pooling and self.pooling.type != "last" else 0
        self._pooled_positions = self._skipped  # where the next state to pool stands
        # The most positions that may come from the prefix cache, which has neither logprobs nor hidden states.
        self.reusable: int | None = None
        if self.layers or (self.pooling and self.pooling.type != "last"):
            self.reusable = 0
        elif scores_prompt:
            self.reusable = self._scored.start - 1

    @property
    def scored_all(self) -> bool:
        return len(self.logprobs) == self._scored.stop > 0

    def scored(self, row: Row) -> range:
        """The prompt's positions whose tokens this row predicts."""
        return range(max(self._scored.start, row.start + 1), min(self._scored.stop, row.end + 1))

    def add_scores(self, positions: range, scores: SampledTokens, column: int) -> bool:
        """False if the model's logits were not finite."""
        for at, position in enumerate(positions, start=column):
            if scores.token[0, at] == NOT_FINITE:
                return False
            if position == len(self.logprobs):
                self.logprobs.append(logprob_entries(scores, (0, at), self._top, self._tokenizer))
        return True

    def add_states(self, start: int, states: dict[int, np.ndarray]) -> None:
        known = self._positions_kept - start
        for layer, pieces in self._states.items():
            pieces.append(states[layer][known:].copy())  # a view would keep the whole batch's alive
            self._positions_kept = max(self._positions_kept, start + len(states[layer]))

    def add_final_states(self, start: int, states: np.ndarray) -> bool:
        """False if they are not finite."""
        assert self.pooling is not None
        new = states[max(self._pooled_positions - start, 0) :]
        self._pooled_positions = max(self._pooled_positions, start + len(states))
        if self.pooling.type == "mean":
            for state in new.astype(np.float64):  # one by one, so that the bits don't depend on the chunks
                self._pooled = state if self._pooled is None else self._pooled + state
        elif len(new) and (self.pooling.type == "last" or self._pooled is None):
            self._pooled = new[-1 if self.pooling.type == "last" else 0].astype(np.float64)
        return self._pooled is None or bool(np.isfinite(self._pooled).all())

    def embedding(self) -> np.ndarray | None:
        """Once the whole prompt has run."""
        if self.pooling is None or self._pooled is None:
            return None
        vector = self._pooled[: self.pooling.dimensions]
        if self.pooling.type == "mean":
            vector = vector / (self._pooled_positions - self._skipped)
        if self.pooling.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector[: self.pooling.final_dimensions].astype(np.float32)

    def states(self, positions: int) -> dict[int, np.ndarray] | None:
        """By layer, as the caller numbered them."""
        if not self._positions_kept:
            return None
        return {name: np.concatenate(self._states[layer])[:positions] for name, layer in self._names.items()}
