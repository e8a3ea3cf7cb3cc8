"""The forms that a prompt takes, and turning each into token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from ...model.base.errors import ContextLengthError, RequestError, brief
from ..common.checked import suggest
from ..images.picture import Picture
from ..text.conversation import is_empty
from ..text.image_parts import images_in
from ..text.tokenizer import Tokenizer
from .image_reader import ImageReader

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
# These go with any of those. An image is known by its pixels, so `multi_modal_uuids` is not needed.
BESIDE_ANY = "cache_salt", "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "media_io_kwargs"
_PIECE = 1 << 16  # characters of a long text that are tokenised at once, to count its tokens


class Truncation(NamedTuple):
    length: int
    keep_end: bool

    def reach(self, tokenizer: Tokenizer) -> int:
        """The tokens that are kept lie well within so many characters."""
        return (self.length + 64) * tokenizer.longest_piece


class ReadPrompt(NamedTuple):
    text: str | None  # all of it, if it has one
    tokens: list[int]  # in which an image may still be one placeholder
    pictures: Sequence[Picture]


class PromptReader:
    def __init__(self, tokenizer: Tokenizer, images: ImageReader) -> None:
        self._tokenizer = tokenizer
        self._images = images

    def read(self, prompt: Prompt, max_model_len: int, cut: Truncation | None = None) -> ReadPrompt:
        """A prompt with images is never `cut`."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        elif any(prompt.get(key) is not None for key in _PROMPT_KEYS):
            prompt = given(prompt)
        kinds = [key for key in _PROMPT_KEYS if key in prompt]
        if len(kinds) != 1:
            raise RequestError(f"a prompt needs exactly one of {', '.join(_PROMPT_KEYS)}; got {brief(list(prompt))}")
        (kind,) = kinds
        extras = {key: value for key, value in prompt.items() if key not in (kind, *BESIDE_ANY)}
        for key in extras:
            if key == "prompt_embeds":
                raise RequestError(f"{key} is not implemented; a prompt is text or token ids")
            if key not in _PROMPT_KEYS[kind]:
                raise RequestError(f"{brief(key)} does not go with {kind}{suggest(str(key), _PROMPT_KEYS[kind])}")
        sources = _given_images(prompt.get("multi_modal_data"))
        if sources or any(images_in(prompt.get("messages"))):
            self._images.check()
            cut = None

        text = None
        if kind == "prompt_token_ids":
            tokens = self._cut(token_ids(prompt[kind]), cut, framed=False)
        elif kind == "messages":
            in_parts: list[object] = []
            text = self._tokenizer.chat_template.render(prompt[kind], **extras, images=in_parts)
            sources = _with_places_filled(in_parts, sources)
            tokens = self._encode(text, False, max_model_len, cut)  # the template writes its own special tokens
        else:
            text = prompt[kind]
            add_special = extras.get("add_special_tokens", True)
            if not isinstance(text, str) or not isinstance(add_special, bool):
                raise RequestError(f"prompt must be text, and add_special_tokens true or false; got {brief(prompt)}")
            tokens = self._encode(text, add_special, max_model_len, cut)
        return ReadPrompt(text, tokens, self._images.read(sources, prompt, max_model_len) if sources else ())

    def _encode(self, text: str, add_special: bool, max_model_len: int, cut: Truncation | None) -> list[int]:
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
        return self._cut(tokens, cut, framed=add_special)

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


def _given_images(multi_modal_data: object) -> list[object]:
    if not isinstance(multi_modal_data, Mapping | None):
        raise RequestError(f'multi_modal_data is a mapping such as {{"image": image}}, not {brief(multi_modal_data)}')
    by_kind = {kind: items for kind, items in (multi_modal_data or {}).items() if not is_empty(items)}
    if others := by_kind.keys() - {"image"}:
        raise RequestError(f"multi_modal_data has {brief(others.pop())}, and only 'image' is implemented")
    images = by_kind.get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]


def _with_places_filled(in_parts: list[object], beside: list[object]) -> list[object]:
    """A part that has no image of its own takes the next of those that came beside the conversation."""
    if (bare := sum(source is None for source in in_parts)) > len(beside):
        raise RequestError(f"{bare} image parts have no image, and {len(beside)} came beside them; give each its URL")
    rest = iter(beside)
    return [*(next(rest) if source is None else source for source in in_parts), *rest]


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
