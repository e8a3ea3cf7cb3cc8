"""Turns a prompt into a request for its pooled final states, and that request's output into an embedding."""

import os
import sys
from collections.abc import Mapping

import numpy as np

from ...checkpoints.adapters import Adapter
from ...checkpoints.pooling import Embedder, Pooling
from ...model.base.errors import ContextLengthError, HeadraceError, RequestError, brief
from ..common.outputs import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from ..common.request_options import PoolingParams, SamplingParams
from .preparer import Extras, Prepared, Preparer, truncation
from .prompts import BESIDE_ANY, Prompt, Truncation


def prepare(preparer: Preparer, prompt: Prompt, params: PoolingParams | None, adapter: Adapter | None) -> Prepared:
    if not isinstance(params, PoolingParams | None):
        raise RequestError(f"pooling_params must be a PoolingParams, not {brief(params)}")
    params = params or PoolingParams()
    checkpoint = preparer.opened.checkpoint
    if (params.dimensions or 0) > checkpoint.config.hidden_size:
        raise RequestError(f"dimensions={params.dimensions} is above this model's {checkpoint.config.hidden_size}")
    embedder = preparer.opened.embedder
    usual = embedder.pooling
    normalize = next(each for each in (params.normalize, params.use_activation, usual.normalize) if each is not None)
    final_dimensions = None if params.dimensions else usual.final_dimensions
    pooling = Pooling(params.pooling_type or usual.type, normalize, params.dimensions, final_dimensions)
    max_len = min(preparer.max_len, embedder.max_len or preparer.max_len)
    lead = _lead(embedder, params.prompt_name)
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if isinstance(fields, Mapping) and isinstance(text := fields.get("prompt"), str) and text:
        if embedder.chat is not None:
            cut = truncation(params.truncate_prompt_tokens, max_len, keep_end=False)
            prompt = {**{key: fields.get(key) for key in BESIDE_ANY}, **_as_message(preparer, lead, text, cut)}
        else:
            prompt = {**fields, "prompt": _cased(embedder, lead + text)}
            if lead and not embedder.pools_prompt:
                pooling = pooling._replace(skipped=_length_of(preparer, _cased(embedder, lead)))
    elif params.prompt_name:
        raise RequestError("prompt_name puts a prompt before a text, so give a text")
    read_only = SamplingParams(max_tokens=0, detokenize=False, truncate_prompt_tokens=params.truncate_prompt_tokens)
    try:
        prepared = preparer.prepare(prompt, read_only, Extras(adapter=adapter, pooling=pooling, max_model_len=max_len))
    except ContextLengthError:
        raise ContextLengthError("the text is longer; cut it with truncate_prompt_tokens=-1", max_len) from None
    if pooling.type != "last" and pooling.skipped >= len(prepared.tokens):
        raise RequestError("the text adds no token to the model's prompt, so there is nothing to pool")
    return prepared


def _lead(embedder: Embedder, name: str | None) -> str:
    """The checkpoint's prompt, which goes before the text."""
    if name is None:
        return embedder.default_prompt
    if name and name not in embedder.prompts:
        raise RequestError(f"this model has no prompt named {brief(name)}; it has {brief(list(embedder.prompts), 200)}")
    return embedder.prompts.get(name, "")


def _cased(embedder: Embedder, text: str) -> str:
    """Letter by letter, as a tokenizer does it."""
    return "".join(map(str.lower, text)) if embedder.lower_case else text


def _length_of(preparer: Preparer, lead: str) -> int:
    """In tokens, with a start token and without an end token."""
    tokens = preparer.opened.tokenizer.encode(lead)
    return len(tokens) - (tokens[-1] in preparer.opened.tokenizer.special_ids)


def _as_message(preparer: Preparer, lead: str, text: str, cut: Truncation | None) -> dict[str, object]:
    """A text that is `cut` keeps the template's ending, as the last token may be the one that is pooled."""
    variables = dict(preparer.opened.embedder.chat or {})
    opens_a_reply = variables.pop("add_generation_prompt", False)
    system = [{"role": "system", "content": lead}] if lead else []

    def conversation(content: str) -> dict[str, object]:
        messages = [*system, {"role": "user", "content": content}]
        return {"messages": messages, "add_generation_prompt": opens_a_reply, "chat_template_kwargs": variables}

    def tokens_of(content: str) -> list[int]:
        return preparer.tokenize(conversation(content), sys.maxsize)[1]

    if cut is None:
        return conversation(text)
    tokens = tokens_of(text[: cut.reach(preparer.opened.tokenizer)])
    if len(tokens) <= cut.length:
        return conversation(text)
    ending = len(os.path.commonprefix([tokens_of(filler)[::-1] for filler in "07"]))  # noqa: RUF071
    if ending >= cut.length:
        raise RequestError(f"a text that is cut to {cut.length} tokens has only the template's left; allow more")
    return {"prompt_token_ids": tokens[: cut.length - ending] + tokens[len(tokens) - ending :]}


def vector_of(result: RequestOutput) -> np.ndarray:
    if result.embedding is None:
        raise HeadraceError(f"embedding failed: {result.outputs[0].stop_reason or result.outputs[0].finish_reason}")
    return result.embedding


def output_of(result: RequestOutput) -> EmbeddingRequestOutput:
    vector = EmbeddingOutput(vector_of(result).tolist())
    return EmbeddingRequestOutput(result.request_id, vector, result.prompt_token_ids, result.num_cached_tokens)
