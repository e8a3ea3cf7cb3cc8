"""The forms that a prompt takes, and turning each into token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from ...model.base.errors import ContextLengthError, RequestError, brief
from ..common.checked import suggest
from ..text.tokenizer import Tokenizer

# Text, token ids, or a mapping with one of the keys of _PROMPT_KEYS.
Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]

CHAT_KEYS = (
    "add_generation_prompt",
    "continue_final_message",
    "tools",
    "chat_template_kwargs",
    "enable_thinking",
    "reasoning_effort",
    "verbosity",
)
_PROMPT_KEYS = {"prompt": ("add_special_tokens",), "prompt_token_ids": (), "messages": (*CHAT_KEYS, "chat_template")}
_PIECE = 1 << 16  # characters of a long text that are tokenised at once, to count its tokens


class Truncation(NamedTuple):
    length: int
    keep_end: bool

    def reach(self, tokenizer: Tokenizer) -> int:
        """The tokens that are kept lie well within so many characters."""
        return (self.length + 64) * tokenizer.longest_piece


class PromptReader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def tokenize(
        self, prompt: Prompt, max_model_len: int, cut: Truncation | None = None
    ) -> tuple[str | None, list[int]]:
        """Returns its whole text, if it has one, and its tokens."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        elif any(prompt.get(key) is not None for key in _PROMPT_KEYS):
            prompt = given(prompt)
        kinds = [key for key in _PROMPT_KEYS if key in prompt]
        if len(kinds) != 1:
            raise RequestError(f"a prompt needs exactly one of {', '.join(_PROMPT_KEYS)}; got {brief(list(prompt))}")
        (kind,) = kinds
        extras = {key: value for key, value in prompt.items() if key not in (kind, "cache_salt")}
        for key in extras:
            if key in ("multi_modal_data", "prompt_embeds"):
                raise RequestError(f"{key} is not implemented; a prompt is text or token ids")
            if key not in _PROMPT_KEYS[kind]:
                raise RequestError(f"{brief(key)} does not go with {kind}{suggest(str(key), _PROMPT_KEYS[kind])}")

        if kind == "prompt_token_ids":
            return None, self._cut(token_ids(prompt[kind]), cut, framed=False)
        if kind == "messages":
            text = self._tokenizer.chat_template.render(prompt[kind], **extras)
            add_special = False  # the template writes its own special tokens
        else:
            text = prompt[kind]
            add_special = extras.get("add_special_tokens", True)
        if not isinstance(text, str) or not isinstance(add_special, bool):
            raise RequestError(f"prompt must be text, and add_special_tokens true or false; got {brief(prompt)}")
        needed = text
        if cut:
            reach = cut.reach(self._tokenizer)
            needed = text[-reach:] if cut.keep_end else text[:reach]
        elif self._far_too_long(text, max_model_len):
            raise ContextLengthError(
                f"the prompt has {len(text)} characters, more than that can hold; shorten it or raise max_model_len",
                max_model_len,
            )
        tokens = self._tokenizer.encode(needed, add_special) if text else []
        return text, self._cut(tokens, cut, framed=add_special)

    def _cut(self, tokens: list[int], cut: Truncation | None, framed: bool) -> list[int]:
        return self._tokenizer.cut(tokens, cut.length, keep_end=cut.keep_end, framed=framed) if cut else tokens

    def _far_too_long(self, text: str, max_model_len: int) -> bool:
        """Tokenising takes a hundred times a text's size in memory, so a long one is first counted in pieces."""
        if len(text) > max_model_len * self._tokenizer.longest_piece:
            return True
        count = 0
        for start in range(0, len(text) - _PIECE, _PIECE):
            count += len(self._tokenizer.encode(text[start : start + _PIECE], False))
            if count > max_model_len * 1.1 + 64:  # each cut may add a few tokens
                return True
        return False


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def token_ids(values: Any) -> list[int]:
    try:
        listed = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(listed, list | tuple | range) and not any(isinstance(value, bool) for value in listed):
            return list(map(operator.index, listed))
    except TypeError:
        pass
    raise RequestError(f"a prompt is text or a list of token ids, not {brief(values)}; conversations go to chat()")


def as_list(prompts: Any) -> list[Any]:
    """One prompt or many, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed
