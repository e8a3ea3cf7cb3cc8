"""The messages of a chat, the part of them that the model still sees, and their file."""

import bisect
import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Self

import pydantic

from ...engine import RequestError
from ...model.base import disk
from ...model.base.errors import brief, explain
from ..reading import MAX_BYTES, read_file


class _TextPart(pydantic.BaseModel, frozen=True, extra="forbid"):
    type: Literal["text"] = "text"
    text: pydantic.StrictStr


class _Url(pydantic.BaseModel, frozen=True):
    url: pydantic.StrictStr


class _ImagePart(pydantic.BaseModel, frozen=True, extra="forbid"):
    type: Literal["image_url"] = "image_url"
    image_url: _Url


class Message(pydantic.BaseModel, frozen=True, extra="forbid"):
    role: Literal["system", "user", "assistant"]
    content: pydantic.StrictStr | list[_TextPart | _ImagePart]


class _File(pydantic.BaseModel):
    messages: list[Message]


@dataclasses.dataclass(frozen=True)
class Conversation:
    system: str | None = None
    messages: tuple[Message, ...] = ()
    start: int = 0  # the messages before this one no longer fit the context

    def with_message(self, role: Literal["user", "assistant"], text: str, images: Sequence[str] = ()) -> Self:
        """`images` are URLs."""
        parts: list[_TextPart | _ImagePart] = [_ImagePart(image_url=_Url(url=url)) for url in images]
        content = [*parts, _TextPart(text=text)] if parts else text
        return dataclasses.replace(self, messages=(*self.messages, Message(role=role, content=content)))

    def without_reply(self) -> Self:
        """Up to the user's last message."""
        end = max(self._turns(), default=-1) + 1
        return dataclasses.replace(self, messages=self.messages[:end])

    def seen(self) -> list[dict[str, object]]:
        """What the model is sent."""
        opening = [] if self.system is None else [Message(role="system", content=self.system)]
        return [message.model_dump() for message in (*opening, *self.messages[self.start :])]

    @property
    def turns_dropped(self) -> int:
        return sum(message.role == "user" for message in self.messages[: self.start])

    def shortened(self, fits: Callable[[Self], bool]) -> Self:
        """Without the fewest of the oldest turns that make it fit. The system message and the last turn always stay."""
        candidates = [dataclasses.replace(self, start=start) for start in self._turns()]
        return candidates[bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=fits)]

    def _turns(self) -> list[int]:
        """Where each begins, of those that the model sees."""
        return [i for i, message in enumerate(self.messages) if i >= self.start and message.role == "user"]

    def save(self, path: Path) -> None:
        """All of it, as OpenAI's `messages`. The file appears whole or not at all, and only its owner can read it."""
        content = json.dumps({"messages": dataclasses.replace(self, start=0).seen()}, ensure_ascii=False, indent=2)
        data = f"{content}\n".encode(errors="backslashreplace")
        if len(data) > MAX_BYTES:
            raise RequestError(f"the conversation is over the {MAX_BYTES >> 20} MiB that /load could read again")
        try:
            with disk.replacing(path, 0o600) as file:
                file.write(data)
        except OSError as error:
            raise RequestError(f"can't write {brief(str(path), 200)}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        text = read_file(str(path))
        try:
            if text.lstrip().startswith("["):
                messages = pydantic.TypeAdapter(list[Message]).validate_json(text)
            else:
                messages = _File.model_validate_json(text).messages
        except pydantic.ValidationError as error:
            raise RequestError(f"{path} is not a conversation as /save writes it ({explain(error)})") from None
        if messages and messages[0].role == "system" and isinstance(system := messages[0].content, str):
            return cls(system, tuple(messages[1:]))
        return cls(None, tuple(messages))
