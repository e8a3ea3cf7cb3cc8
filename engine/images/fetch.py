"""Fetches an image from a host that the operator has listed, within limits on redirects, bytes and time."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Collection
from urllib.parse import quote, urljoin, urlsplit

from ...model.base.errors import RequestError, brief

MAX_REDIRECTS = 3
_REDIRECTS = 301, 302, 303, 307, 308
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def fetch(url: str, hosts: Collection[str], most_bytes: int, deadline: float) -> bytes:
    """Returns up to one byte more than `most_bytes`. `deadline` is on the monotonic clock."""
    try:
        for _ in range(1 + MAX_REDIRECTS):
            answer = _get(url, hosts, most_bytes, deadline)
            if isinstance(answer, bytes):
                return answer
            url = urljoin(url, answer)
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = "it took too long" if time.monotonic() >= deadline else str(error) or type(error).__name__
        raise RequestError(f"can't fetch {brief(url, 200)}: {reason}") from None
    raise RequestError(f"can't fetch {brief(url, 200)}: it is beyond the limit of {MAX_REDIRECTS} redirects")


def _get(url: str, hosts: Collection[str], most_bytes: int, deadline: float) -> bytes | str:
    """The body, or the place that it redirects to. It connects to the very name that it has checked."""
    parts = urlsplit(url)
    if parts.scheme not in _CONNECTIONS or not parts.hostname or parts.hostname not in hosts:
        raise RequestError(
            f"{brief(url, 200)} is not fetched, as its host is not in allowed_media_domains; "
            "list it there, or send the image as a data: URL"
        )
    kind = _CONNECTIONS[parts.scheme]
    connection = kind(parts.hostname, parts.port or kind.default_port, timeout=_seconds_until(deadline))
    with contextlib.closing(connection):
        connection.connect()
        # A timeout starts again with each byte, so a host that drips them is cut off from another thread.
        alarm = threading.Timer(_seconds_until(deadline), _hang_up, [connection.sock])
        alarm.start()
        try:
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", quote(target, "!$%&'()*+,/:;=?@[]"), headers={"User-Agent": "headrace"})
            with connection.getresponse() as response:
                if response.status in _REDIRECTS and (location := response.getheader("Location")):
                    return location
                if response.status != 200:
                    raise OSError(f"its host answered {response.status}")
                data = response.read(most_bytes + 1)
        finally:
            alarm.cancel()
    _seconds_until(deadline)
    return data


def _seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
