"""The errors that bad input raises. Each message names the cause and the fix."""

from collections.abc import Mapping
from typing import Any

import pydantic


class HeadraceError(ValueError):
    """The base of every error that headrace raises for bad input."""


class CheckpointError(HeadraceError):
    """A model's files are missing or damaged, or describe something that headrace doesn't implement."""


class OptionError(HeadraceError):
    """A setting is unknown, out of range or in conflict with another."""


class RequestError(HeadraceError):
    """A prompt or conversation can't be run."""


class ContextLengthError(RequestError):
    """A prompt is too long. Clients know it by OpenAI's code and words, and then shorten their history."""

    def __init__(self, message: str, limit: int | None = None) -> None:
        if limit is not None:
            message = f"This model's maximum context length is {limit} tokens. However, {message}"
        super().__init__(message)


class BatchError(HeadraceError):
    """A batch job can't start or go on, because of its input or output as a whole."""


class NotEnoughMemoryError(HeadraceError):
    """The weights or the cache don't fit on the device."""


def brief(value: object, limit: int = 60) -> str:
    """`value` as a message can quote it."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def explain(error: pydantic.ValidationError) -> str:
    """The first problem that pydantic found, on one line."""
    return problems(error)[0]


def problems(error: pydantic.ValidationError) -> list[str]:
    """The first for each field."""
    first = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
    return [_described(first[field]) for field in dict.fromkeys(problem["loc"][:1] for problem in error.errors())]


def _described(problem: Mapping[str, Any]) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{name} is missing"
    if problem["type"] == "bool_type":
        message = "it must be true or false"
    if not name:
        return message
    return f"{name}={brief(problem['input'])}: {message[0].lower()}{message[1:]}"
