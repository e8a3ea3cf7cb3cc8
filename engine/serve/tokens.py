"""vLLM's /tokenize and /detokenize."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, StrictBool, StrictInt

from ...model.base.errors import ContextLengthError, RequestError
from ..core.preparer import Preparer
from ..core.prompts import CHAT_KEYS, given
from ..openai.requests import checked, refuse_unknown
from ..openai.tools import offered
from ..text.interface import TokenizerInterface

TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
_LEAST_LIMIT = (
    65_536  # tokens. Clients ask in order to learn that a text is too long, so the limit is above the context
)

_PROMPT_KEYS = ("prompt", "messages", "add_special_tokens", *CHAT_KEYS)


class _Tokenize(BaseModel):
    return_token_strs: StrictBool = False


class _Detokenize(BaseModel):
    tokens: list[StrictInt] = Field(fail_fast=True)


def prompt_to_tokenize(body: Mapping[str, Any]) -> dict[str, Any]:
    fields = given(body)
    refuse_unknown(fields, frozenset((*_PROMPT_KEYS, "model", *_Tokenize.model_fields)), TOKENIZE)
    if "messages" in fields and fields.get("add_special_tokens") is False:  # a conversation never gets any
        del fields["add_special_tokens"]
    if fields.get("tools"):
        fields["tools"], _, _ = offered(fields)
    return {key: fields[key] for key in _PROMPT_KEYS if key in fields}


def tokenize(prompt: Any, body: Mapping[str, Any], preparer: Preparer, pieces: TokenizerInterface) -> dict[str, Any]:
    with_pieces = checked(_Tokenize, given(body)).return_token_strs
    limit = max(2 * preparer.max_len, _LEAST_LIMIT)
    try:
        _, tokens = preparer.tokenize(prompt, limit)
    except ContextLengthError:
        raise RequestError(f"the text is over the limit of {limit:,} tokens for {TOKENIZE}; send it in parts") from None
    listed = pieces.convert_ids_to_tokens(tokens) if with_pieces else None
    return {"count": len(tokens), "max_model_len": preparer.max_len, "tokens": tokens, "token_strs": listed}


def detokenize(body: Mapping[str, Any], preparer: Preparer) -> dict[str, Any]:
    fields = given(body)
    refuse_unknown(fields, frozenset(("model", "tokens")), DETOKENIZE)
    tokens = checked(_Detokenize, fields).tokens
    if len(tokens) > (limit := max(2 * preparer.max_len, _LEAST_LIMIT)):
        raise RequestError(f"there are {len(tokens):,} tokens, over the limit of {limit:,}; send them in parts")
    preparer.check_ids("tokens", tokens)
    return {"prompt": preparer.opened.tokenizer.decode(tokens)}
