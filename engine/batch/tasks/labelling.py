"""A job with `choices`: the model scores every label, and generates nothing."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from ....checkpoints.adapters import Adapter
from ....model.base.errors import RequestError, brief
from ...common.outputs import RequestOutput, Score
from ...common.request_options import SamplingParams
from ...core import scoring
from ...core.preparer import Prepared, Preparer
from ...core.prompts import Prompt
from ...openai.requests import ApiRequest
from ...openai.responses import Json
from ...text.guide import Phase
from ..kinds import FLOAT, TEXT, Kind
from .task import ANSWER, RESULT_KEYS, BatchTask, Heading

_OPENING_QUOTE = re.compile(r"""[\s:=(\[{]["'`]""")
_NO_THOUGHT = "choices scores the labels with no thought before them"
_INSTEAD = 'to sample a label, give structured_outputs={"choice": [...]} instead'


class Labelling(BatchTask):
    result_keys = RESULT_KEYS | {"probabilities"}
    name = "choices"

    def __init__(self, labels: Sequence[str], defaults: SamplingParams) -> None:
        """`defaults` are the checkpoint's."""
        self._labels = labels
        self._defaults = defaults

    def prepare(
        self, request: ApiRequest, preparer: Preparer, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> list[Prepared]:
        assert isinstance(prompt, Mapping)
        self._refuse_sampling(request, params)
        labels = self._labels
        if "messages" in prompt:
            prompt = _without_thinking(prompt, preparer)
        elif isinstance(text := prompt.get("prompt"), str) and _space_follows(text):
            prompt = {**prompt, "prompt": text.rstrip(" ")}  # a word's first token has the space before it
            labels = [f" {label}" for label in labels]
        prepared = scoring.prepare(preparer, prompt, labels, None, adapter)
        if prepared[0].phase is Phase.THINKING:
            raise RequestError(f"{_NO_THOUGHT}, and this prompt opens one; {_INSTEAD}")
        spelt: dict[tuple[int, ...], str] = {}
        for label, each in zip(self._labels, prepared, strict=True):
            if (other := spelt.setdefault(tuple(each.tokens[each.extras.scored_from :]), label)) != label:
                raise RequestError(f"the choices {brief(other)} and {brief(label)} are the same to this model")
        return prepared

    def _refuse_sampling(self, request: ApiRequest, params: SamplingParams) -> None:
        """A seed, a limit and greedy decoding ask for nothing that scoring doesn't give."""
        changed = [name for name, value in params if value != getattr(self._defaults, name)]
        for name in (*changed, *["tools"] * bool(request.tools)):
            if name not in ("seed", "max_tokens") and (name, params.temperature) != ("temperature", 0):
                raise RequestError(
                    f"choices scores the labels, so {name} would do nothing; leave it out, or {_INSTEAD}"
                )

    def answer(self, outputs: Sequence[RequestOutput], plain: Callable[[RequestOutput], Json]) -> Json:
        shares = dict(zip(self._labels, _shares(list(map(scoring.score_of, outputs))), strict=True))
        return {"text": max(shares, key=shares.__getitem__), "probabilities": shares}

    def columns(self) -> dict[Heading, Kind]:
        return {ANSWER: TEXT} | dict.fromkeys(map(_heading, self._labels), FLOAT)

    def cells(self, result: Json) -> Mapping[Heading, object]:
        return {ANSWER: result["text"]} | {_heading(label): share for label, share in result["probabilities"].items()}

    def prompt_tokens(self, prompts: Sequence[list[int]]) -> int:
        """What the labels have in common counts once."""
        shared = len(os.path.commonprefix(prompts))  # noqa: RUF071
        return shared + sum(len(tokens) - shared for tokens in prompts)


def _heading(label: str) -> Heading:
    return Heading(f"probability_{label}")


def _space_follows(text: str) -> bool:
    """Not after a new line, an opening bracket or quote, or Chinese or Japanese."""
    if not text or text.endswith(" "):
        return True
    last = text[-1]
    is_hangul = unicodedata.name(last, "").startswith("HANGUL")
    is_unspaced = unicodedata.east_asian_width(last) in "WF" and unicodedata.category(last) != "So" and not is_hangul
    opens = unicodedata.category(last) in ("Ps", "Pi") or _OPENING_QUOTE.search(text[-2:])
    return not (last.isspace() or opens or is_unspaced)


def _without_thinking(prompt: Mapping[str, object], preparer: Preparer) -> Mapping[str, object]:
    variables = prompt.get("chat_template_kwargs")
    for settings in (prompt, variables if isinstance(variables, Mapping) else {}):
        if settings.get("enable_thinking") or settings.get("reasoning_effort") not in (None, "none"):
            raise RequestError(f"{_NO_THOUGHT}; turn thinking off, or {_INSTEAD}")
    if "enable_thinking" in preparer.opened.tokenizer.chat_template.source(with_tools=False):
        return {**prompt, "enable_thinking": False}
    return prompt


def _shares(scores: Sequence[Score]) -> list[float]:
    """They add up to 1. A reply that begins with "10" begins with "1" too, and counts only for the longer label."""
    best = max(score.logprob for score in scores)
    weights = {tuple(score.token_ids): math.exp(score.logprob - best) for score in scores}
    own = dict(weights)
    for tokens, weight in weights.items():
        starts = (tokens[:length] for length in range(len(tokens) - 1, 0, -1))
        if shorter := next((start for start in starts if start in weights), None):
            own[shorter] = max(own[shorter] - weight, 0)
    total = sum(own.values())
    return [weight / total for weight in own.values()]
