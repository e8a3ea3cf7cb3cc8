"""The images of a job's lines: those of `image_column`, and a digest by which a resumed job knows them again."""

import contextlib
import functools
import hashlib
import json
import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...checkpoints.fingerprint import sha256_of
from ...checkpoints.gguf.choice import projector_of
from ...checkpoints.vision import tower_kind
from ...model.base.errors import HeadraceError, RequestError, brief
from ..core.opened import OpenedModel
from ..images import sources
from ..images.decoding import decoded
from ..inputs.image_cells import items_of
from ..inputs.json import parse
from ..inputs.streams import InputRecord
from ..text.image_parts import images_in, source_of
from .template import cell


class LineImages:
    def __init__(self, opened: OpenedModel, column: str | None, folder: str | None) -> None:
        """`folder` is the input's."""
        self._opened = opened
        self._column = column
        self._folders = [os.getcwd(), *filter(None, [folder])]
        self.possible = tower_kind(opened.checkpoint) is not None

    def of_column(self, record: InputRecord) -> list[object]:
        """Naming the column is what lets its text be paths."""
        if self._column is None:
            return []
        found = []
        for item in items_of(cell(record.fields, self._column) if record.image_cell is None else record.image_cell):
            if item is None or (isinstance(item, str) and not item.strip()):
                raise RequestError(f"its {brief(self._column)} is empty")
            found.append(self._located(item.strip()) if isinstance(item, str) else item)
        return found

    def _located(self, text: str) -> Path | str:
        """A relative path starts at the input's folder or at the working one, whichever has the file."""
        if scheme := sources.scheme_of(text):
            return sources.path_of(text) if scheme == "file" else text
        if "\0" in text:
            raise RequestError(f"{brief(text, 200)} is not a path")
        slashed = text.replace("\\", "/")  # from Windows. And macOS keeps an accent apart from its letter
        for name in (text, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
            paths = [os.path.join(folder, os.path.expanduser(name)) for folder in self._folders]
            there = list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))
            if len(there) > 1:
                raise RequestError(f"{brief(text, 200)} could be {there[0]} or {there[1]}; give its whole path")
            if there:
                return Path(there[0])
        return Path(self._folders[-1], os.path.expanduser(text))

    def digest(self, record: InputRecord) -> str | None:
        """Of what the record's own fields don't show. None if it has no images. What a URL serves is not covered."""
        if not self.possible:
            return None
        try:
            hashes = list(map(self._hash, self.of_column(record)))
            for part in _parts_in(record.fields):
                with contextlib.suppress(RequestError):  # it may be in a column that is only carried along
                    hashes.append(self._hash(source_of(part)))
            return ascii((self._settings, hashes)) if hashes else None
        except HeadraceError:  # the line is refused
            return None

    def _hash(self, source: object) -> str:
        return hashlib.sha256(self._contents(source)).hexdigest()

    def _contents(self, source: object) -> bytes:
        if isinstance(source, str) and sources.scheme_of(source) == "file":
            source = sources.allowed_path(source, self._opened.options.allowed_local_media_path)
        if isinstance(source, Path):
            return sources.read_file(source)
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, str | None):
            return b""
        image = decoded(source)
        return ascii(image.size).encode() + image.tobytes()

    @functools.cached_property
    def _settings(self) -> str:
        opened = self._opened
        options = opened.options
        settings = opened.vision.processor, options.mm_processor_kwargs, options.media_io_kwargs
        source = opened.checkpoint.source
        projector = sha256_of(projector_of(source)) if source and source.weights else None
        return json.dumps([settings, projector], sort_keys=True, default=str)


def _parts_in(fields: Mapping[str, object]) -> Iterator[Mapping[str, object]]:
    """Of any conversation in a record, in its body, or in a table's cell."""
    body = fields.get("body")
    for value in (*fields.values(), *(body.values() if isinstance(body, Mapping) else ())):
        if isinstance(value, str) and value.lstrip().startswith("[") and "image" in value:
            with contextlib.suppress(ValueError):
                value = parse(value)
        yield from images_in(value)


def with_images(prompt: Mapping[str, object], images: list[object]) -> dict[str, object]:
    """They fill the conversation's image parts that have none, or else go before its first user's text."""
    messages = prompt.get("messages")
    if not isinstance(messages, list):
        raise RequestError("image_column needs a prompt's text or a conversation")
    if all(source_of(part) is not None for part in images_in(messages)):
        messages = _with_places(messages, len(images))
    return {**prompt, "messages": messages, "multi_modal_data": {"image": images}}


def _with_places(messages: list[object], count: int) -> list[object]:
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and (message.get("role") or message.get("from")) in ("user", "human"):
            key = "content" if message.get("role") else "value"
            content = message.get(key) or []
            parts = [*[{"type": "image"}] * count, *(content if isinstance(content, list) else [content])]
            return [*messages[:index], {**message, key: parts}, *messages[index + 1 :]]
    raise RequestError("its conversation has no user's message for the images")
