"""Errors in OpenAI's shape."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from ...model.base.errors import HeadraceError
from ..openai.responses import error_code

log = logging.getLogger("headrace")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        self.status = status
        self._headers = headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HeadraceError):
        return Refusal(400, error_code(error), str(error))
    log.error("A request failed", exc_info=error)
    return Refusal(500, "internal_error", "the request failed; the server's log has the cause")


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, as a message may quote half of a surrogate pair."""
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")
