"""What `get_tokenizer` returns: the part of a transformers tokenizer that scripts use."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ...model.base.errors import RequestError, brief
from .tokenizer import Tokenizer

_SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token")
# Arguments of transformers' that aren't implemented, each with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {"clean_up_tokenization_spaces": False, "return_attention_mask": True, "verbose": True}
_NEUTRAL |= dict.fromkeys(("return_token_type_ids", "return_offsets_mapping", "return_assistant_tokens_mask"), False)
_NEUTRAL |= {"split_special_tokens": False, "tokenizer_kwargs": {}}


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"an encoding has input_ids and attention_mask, and no {name}")
        return self[name]


def _id_of(name: str) -> property:
    def get(self: "TokenizerInterface") -> int | None:
        return self.convert_tokens_to_ids(getattr(self, name))

    return property(get)


class TokenizerInterface:
    """Whatever it would have to ignore, it refuses."""

    bos_token: str | None
    eos_token: str | None
    unk_token: str | None
    pad_token: str | None
    bos_token_id = _id_of("bos_token")
    eos_token_id = _id_of("eos_token")
    unk_token_id = _id_of("unk_token")
    pad_token_id = _id_of("pad_token")

    def __init__(self, tokenizer: Tokenizer, name: str, max_length: int) -> None:
        self._tokenizer = tokenizer
        vars(self).update({key: tokenizer.named.get(key) for key in _SPECIAL})
        settings = tokenizer.settings
        if isinstance(own_limit := settings.get("model_max_length"), int) and own_limit > 0:
            max_length = min(max_length, own_limit)
        vars(self).update(name_or_path=name, model_max_length=max_length)
        for side in ("padding_side", "truncation_side"):
            vars(self)[side] = "left" if settings.get(side) == "left" else "right"

    def __setattr__(self, name: str, value: Any) -> None:
        """Only the template reaches the engine. The rest is for padding and cutting here."""
        if name == "chat_template" and isinstance(value, str) and value:
            self._tokenizer.chat_template.replace(value)
        elif name == "pad_token_id" and isinstance(value, Integral) and value in self._tokenizer.known_ids:
            self.pad_token = self.convert_ids_to_tokens(int(value))
        elif (
            name == "_tokenizer"
            or (name == "pad_token" and value in self._tokenizer.vocabulary.ids)
            or (name in ("padding_side", "truncation_side") and value in ("left", "right"))
            or (name == "model_max_length" and isinstance(value, int) and value > 0)
        ):
            vars(self)[name] = value
        else:
            raise RequestError(
                f"the tokenizer's {name} can't be set to {brief(value)}; only chat_template, model_max_length, the two "
                "sides, and a pad_token from the vocabulary can"
            )

    def __repr__(self) -> str:
        return f"Tokenizer({vars(self)['name_or_path']!r}, {len(self):,} tokens)"

    # The vocabulary

    def __len__(self) -> int:
        return len(self._tokenizer.known_ids)

    @property
    def vocab_size(self) -> int:
        """Without the added tokens."""
        return self._tokenizer.vocabulary.base_size

    def get_vocab(self) -> dict[str, int]:
        return dict(self._tokenizer.vocabulary.ids)

    @property
    def chat_template(self) -> str | None:
        return self._tokenizer.chat_template.templates.get("default")

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in _SPECIAL if getattr(self, key)}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self._tokenizer.extra]))

    @property
    def all_special_ids(self) -> list[int]:
        return self.convert_tokens_to_ids(self.all_special_tokens)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str] | None) -> Any:
        """A token that the vocabulary lacks gets the id of `unk_token`, or None."""
        if tokens is None:
            return None
        ids = self._tokenizer.vocabulary.ids
        if isinstance(tokens, str):
            return ids.get(tokens, ids.get(self.unk_token or ""))
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        listed = _as_python(ids)
        if isinstance(listed, int):
            return self._pieces.get(listed)
        skipped = self._tokenizer.special_ids if skip_special_tokens else ()
        return [self._pieces.get(int(token)) for token in listed if token not in skipped]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    @functools.cached_property
    def _pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._tokenizer.vocabulary.ids.items()}

    # From text

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        **others: Any,
    ) -> Encoding:
        _refuse(others)
        texts = [text] if isinstance(text, str) else _as_python(text)
        if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
            raise RequestError(f"the tokenizer takes a text or a list of texts, not {brief(text)}")
        if truncation not in (None, False, True, "longest_first", "only_first", "do_not_truncate"):
            raise RequestError(f"truncation={brief(truncation)} is not implemented; use True or False")
        limit = max_length or vars(self)["model_max_length"]
        rows = [self._tokenizer.encode(each, add_special_tokens) for each in texts]
        if truncation not in (None, False, "do_not_truncate") or (max_length and truncation is None and not padding):
            keep_end = vars(self)["truncation_side"] == "left"
            rows = [self._tokenizer.cut(row, limit, keep_end=keep_end, framed=add_special_tokens) for row in rows]
        masks = [[1] * len(row) for row in rows]
        if padding not in (False, "do_not_pad"):
            rows, masks = self._padded(rows, masks, padding, limit)
        fields = {"input_ids": rows, "attention_mask": masks}
        if return_tensors is not None:
            return Encoding({key: _as_tensor(value, return_tensors) for key, value in fields.items()})
        return Encoding({key: value[0] if isinstance(text, str) else value for key, value in fields.items()})

    def _padded(self, rows: list[list[int]], masks: list[list[int]], padding: Any, limit: int) -> tuple[Any, Any]:
        if padding not in (True, "longest", "max_length") or self.pad_token_id is None:
            raise RequestError("padding is True, 'longest' or 'max_length', and needs the tokenizer's pad_token set")
        width = limit if padding == "max_length" else max(map(len, rows), default=0)

        def pad(row: list[int], fill: int) -> list[int]:
            more = [fill] * (width - len(row))
            return more + row if vars(self)["padding_side"] == "left" else row + more

        return [pad(row, self.pad_token_id) for row in rows], [pad(mask, 0) for mask in masks]

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        """The options are those of calling it."""
        if not isinstance(text, str):
            raise RequestError(f"encode takes one text, not {brief(text)}; call the tokenizer with a list")
        return self(text, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Of one conversation or a list. Other keywords are those of calling it, or else variables of the template."""
        names = (
            "padding",
            "truncation",
            "max_length",
            "return_tensors",
            "return_assistant_tokens_mask",
            "tokenizer_kwargs",
        )
        options = {name: variables.pop(name) for name in names if name in variables}
        many = is_many_conversations(conversation) and bool(conversation)
        conversations: Any = conversation if many else [conversation]
        texts = [
            self._tokenizer.chat_template.render(
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template=chat_template,
                chat_template_kwargs=variables,
            )
            for messages in conversations
        ]
        text = texts if many else texts[0]
        if not tokenize:  # as in transformers, the options are then beside the point
            return text
        encoding = self(text, add_special_tokens=False, **options)
        return encoding if return_dict else encoding["input_ids"]

    # To text

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **others: Any) -> Any:
        """An id that the vocabulary lacks decodes to nothing. A list of sequences gives a list of texts."""
        _refuse(others)
        listed = _as_python(token_ids)
        listed = [listed] if isinstance(listed, int) else list(listed)
        if listed and isinstance(_as_python(listed[0]), list | tuple):
            return self.batch_decode(listed, skip_special_tokens)
        return self._tokenizer.decode(listed, skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False, **others: Any) -> list[str]:
        return [self.decode(each, skip_special_tokens, **others) for each in _as_python(sequences)]


def is_many_conversations(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)


def _refuse(others: Mapping[str, Any]) -> None:
    for name, value in others.items():
        if name not in _NEUTRAL or value not in (None, _NEUTRAL[name]):
            raise RequestError(f"{name}={brief(value)} is not implemented; use transformers' AutoTokenizer for that")


def _as_python(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _as_tensor(rows: list[list[int]], kind: str) -> Any:
    if len(set(map(len, rows))) > 1:
        raise RequestError("return_tensors needs texts of one length; set padding=True")
    array = np.array(rows, np.int64)
    if kind == "pt" and "torch" in sys.modules:
        return sys.modules["torch"].from_numpy(array)
    if kind != "np":
        raise RequestError(f"return_tensors={brief(kind)} must be 'np', or 'pt' in a program that has imported torch")
    return array
