"""Reads the text and the images that a user gives a command, from a file or from stdin."""

import base64
import errno
import json
import mimetypes
import os
import select
import sys
from pathlib import Path
from typing import BinaryIO

from ..engine import RequestError
from ..engine.images import sources
from ..engine.images.decoding import decoded
from ..model.base.errors import brief

MAX_BYTES = 64 << 20


def text_of(stream: BinaryIO, name: str) -> str:
    """Without the last line ending, which `echo` and editors add."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} holds more than {MAX_BYTES >> 20} MiB, which is the limit for a text")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not UTF-8 text (at byte {error.start}); convert it to UTF-8") from None
    if "\0" in text:
        raise RequestError(f"{name} holds a NUL byte, so it is not text")
    return text.replace("\r\n", "\n").removesuffix("\n")


def read_file(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return text_of(file, path)
    except OSError as error:
        raise RequestError(f"can't read {brief(path, 200)}: {error.strerror}") from None


def image_url(name: str) -> str:
    """A file becomes a data: URL, so that a conversation outlasts it."""
    if sources.scheme_of(name) in ("data", "http", "https"):
        return name
    path = sources.path_of(name) if sources.scheme_of(name) else Path(os.path.expanduser(name))
    data = sources.read_file(path)
    try:
        decoded(sources.ImageFiles(None, ()).read(data))
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None
    return f"data:{mimetypes.guess_type(path)[0] or 'image/png'};base64,{base64.b64encode(data).decode()}"


def read_stdin() -> str:
    if sys.stdin is None or not sys.stdin.readable():
        return ""
    try:
        return text_of(sys.stdin.buffer, "stdin")
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves one that can't be read
            raise
        return ""


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def stdin_is_ready(seconds: float) -> bool:
    """Whether it has text, or has ended, within that time."""
    try:
        ready, _, _ = select.select([sys.stdin], [], [], seconds)
    except (OSError, TypeError):  # it is closed, or held in memory
        return True
    return bool(ready)
