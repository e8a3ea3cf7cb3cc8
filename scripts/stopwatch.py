"""How long the user has waited: since the command began, or since they last sent a text."""

import time

_start = time.monotonic()


def restart() -> None:
    global _start
    _start = time.monotonic()


def seconds() -> float:
    return time.monotonic() - _start
