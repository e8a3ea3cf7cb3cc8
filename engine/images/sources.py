"""Turns what names an image into its bytes. Text is a URL and never a path, and only a data: URL works unasked."""

import base64
import os
import stat
import time
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from ...model.base.errors import RequestError, brief

MAX_BYTES = 64 << 20  # of one image's file
MAX_PROMPT_BYTES = 256 << 20
FETCH_SECONDS = 20  # for all the URLs of a prompt


class ImageFiles:
    """Reads those of one prompt."""

    def __init__(self, folder: str | None, hosts: Collection[str]) -> None:
        self._folder = folder
        self._hosts = hosts
        self._bytes = 0
        self._seconds = 0.0

    def read(self, source: str | bytes | os.PathLike[str]) -> bytes:
        """A path that is an object comes from the caller's own code, and may be any."""
        if isinstance(source, str):
            data = self._of_url(source.strip())
        elif isinstance(source, bytes):
            data = source
        else:
            data = read_file(Path(source))
        self._bytes += len(data)
        if len(data) > MAX_BYTES:
            raise RequestError(f"its file is over the limit of {MAX_BYTES >> 20} MiB")
        if self._bytes > MAX_PROMPT_BYTES:
            raise RequestError(f"the prompt's images are over the limit of {MAX_PROMPT_BYTES >> 20} MiB together")
        return data

    def _of_url(self, url: str) -> bytes:
        scheme = scheme_of(url)
        if scheme == "data":
            return _of_data_url(url)
        if scheme == "file":
            return read_file(allowed_path(url, self._folder))
        if scheme is None:
            raise RequestError(
                f"{brief(url)} is not a URL; send data:image/png;base64,... or, in Python, a Path or a PIL image"
            )
        from .fetch import fetch  # ssl is slow to import

        start = time.monotonic()
        data = fetch(url, self._hosts, MAX_BYTES, start + FETCH_SECONDS - self._seconds)
        self._seconds += time.monotonic() - start
        return data


def scheme_of(text: str) -> str | None:
    """None unless it is one that an image may have."""
    scheme, colon, _ = text.lstrip()[:6].lower().partition(":")
    return scheme if colon and scheme in ("data", "file", "http", "https") else None


def _of_data_url(url: str) -> bytes:
    """The stated type is ignored, as clients call every image a JPEG."""
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            return base64.b64decode(b"".join(data.split()) + b"==", b"-_")
    except ValueError as error:
        raise RequestError(f"its data: URL is not valid base64 ({error})") from None
    return data


def path_of(url: str) -> Path:
    """Of a file: URL."""
    try:
        parts = urlsplit(url.strip())
        if parts.netloc in ("", "localhost"):
            return Path(os.path.realpath(unquote(parts.path)))
    except ValueError:
        pass
    raise RequestError(f"{brief(url, 200)} names no file here; write file:///folder/name")


def allowed_path(url: str, folder: str | None) -> Path:
    """Links are followed first. The refusal is the same whether or not the file exists."""
    path = path_of(url)
    if not folder or not path.is_relative_to(os.path.realpath(os.path.expanduser(folder))):
        raise RequestError(
            f"{brief(url, 200)} is not opened, as it is not under allowed_local_media_path; "
            "set that to its folder, or send the image as a data: URL"
        )
    return path


def read_file(path: Path) -> bytes:
    """Up to one byte more than the limit. A pipe or a device might never end, and is refused."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                return file.read(min(status.st_size, MAX_BYTES) + 1)
        reason = "it is no ordinary file"
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise RequestError(f"can't read {brief(str(path), 200)}: {reason}")
