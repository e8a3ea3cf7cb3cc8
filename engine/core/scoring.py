"""Turns a context and its continuations into requests that generate nothing, and their outputs into scores."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ...checkpoints.adapters import Adapter
from ...model.base.errors import HeadraceError, RequestError, brief
from ...model.steering import Steering
from ..common.outputs import RequestOutput, Score
from ..common.request_options import SamplingParams
from .preparer import Extras, Prepared, Preparer
from .prompts import Prompt, as_list, token_ids

Continuation: TypeAlias = str | Sequence[int] | Mapping[str, Any]  # a mapping has `prompt` or `prompt_token_ids`

_READ_ONLY = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)


def prepare(
    preparer: Preparer,
    context: Prompt,
    continuations: Continuation | Sequence[Continuation],
    steering: Steering | None,
    adapter: Adapter | None,
) -> list[Prepared]:
    max_len = preparer.max_len
    listed = as_list(continuations)
    text, tokens, pictures = preparer.read(context, max_len)
    preparer.images.place(tokens, pictures, is_text=text is not None)  # the ids that follow no longer show it was text
    if not tokens:
        raise RequestError("the context is empty; to score a text from its start, give the start or end token's id")
    special = isinstance(context, str) or (
        isinstance(context, Mapping) and "prompt" in context and context.get("add_special_tokens", True)
    )

    def encode(part: str, special: bool) -> list[int]:
        return preparer.read({"prompt": part, "add_special_tokens": special}, max_len).tokens

    def split(continuation: Continuation) -> tuple[list[int], list[int]]:
        """Text is tokenised whole, as the model saw it in training, where a token then ends with the context."""
        match continuation:
            case {"prompt": str(inner), **rest} | {"prompt_token_ids": inner, **rest} if not rest:
                continuation = inner
            case Mapping():
                raise RequestError(f"a continuation has only prompt or prompt_token_ids, not {brief(continuation)}")
        if not isinstance(continuation, str):
            return tokens, token_ids(continuation)
        if text and continuation:
            whole = encode(text + continuation, special)
            for start in (tokens, None):  # a space at the context's end belongs to the next word
                start = start or encode(text[: len(text.rstrip())], special)
                if start and whole[: len(start)] == start and len(whole) > len(start):
                    return start, whole[len(start) :]
        return tokens, encode(continuation, False)

    cache_salt = context.get("cache_salt") if isinstance(context, Mapping) else None
    salt = preparer.salt(
        steering if isinstance(steering, Steering) else None, adapter, cache_salt, shared=len(listed) > 1
    )
    prepared = []
    for index, (before, after) in enumerate(map(split, listed)):
        if not after:
            raise RequestError(f"continuation {index} is empty")
        extras = Extras(steering=steering, adapter=adapter, salt=salt, scored_from=-len(after))
        whole = {"prompt_token_ids": before + after, "multi_modal_data": {"image": pictures}, "cache_salt": cache_salt}
        prepared.append(preparer.prepare(whole, _READ_ONLY, extras))
    return prepared


def score_of(result: RequestOutput) -> Score:
    if result.prompt_logprobs is None:
        raise HeadraceError(f"scoring failed: {result.outputs[0].stop_reason or result.outputs[0].finish_reason}")
    chosen = [next(iter(entries.items())) for entries in result.prompt_logprobs if entries]
    logprobs = [entry.logprob for _, entry in chosen]
    greedy = all(entry.rank == 1 for _, entry in chosen)
    return Score(sum(logprobs), logprobs, greedy, [token for token, _ in chosen], result.num_cached_tokens)
