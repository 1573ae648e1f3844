"""The JSON body of error responses, and the HTTP status of each exception type."""

import errno
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.client_wording import for_clients
from offline_rl_api.exceptions import Busy, Conflict

_ERROR_CODES = {
    400: "malformed",
    401: "unauthorized",
    403: "not_allowed",
    404: "not_found",
    405: "wrong_method",
    409: "conflict",
    413: "too_large",
    422: "invalid",
    429: "busy",
    500: "internal",
    503: "unavailable",
    507: "no_room",
}
_STATUSES = {
    orl.NotFound: 404,
    orl.NotAllowed: 403,
    orl.InUse: 409,
    Conflict: 409,
    orl.InputError: 422,
    orl.OfflineRLError: 503,
}
_MAX_MESSAGE_LENGTH = 4000


class Problem(BaseModel):
    code: str
    message: str
    cures: list[dict[str, Any]] | None = None
    """Options that would cure it, each entry an alternative. A value is null where only the client can know it."""


class ErrorBody(BaseModel):
    error: Problem


def as_http_error(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, RequestValidationError):
        return _from_validation_errors(error.errors())
    if isinstance(error, Busy):
        return HTTPException(429, str(error), {"Retry-After": "10"})
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HTTPException(507, "The server's disk is full.")
    for error_type, status in _STATUSES.items():
        if isinstance(error, error_type):
            return HTTPException(status, str(error))
    return HTTPException(500, "The server failed. Its log has the cause.")


def cures_of(message: str | None) -> list[dict[str, Any]]:
    return [cure.as_json() for cure in hosting.cures_in(message or "")]


def error_body(http_error: HTTPException) -> ErrorBody:
    # A message may quote the request, and a lone surrogate cannot be encoded as UTF-8.
    message = for_clients(http_error.detail)[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    code = _ERROR_CODES.get(http_error.status_code) or HTTPStatus(http_error.status_code).name.lower()
    return ErrorBody(error=Problem(code=code, message=message, cures=cures_of(message) or None))


def _from_validation_errors(problems: Sequence[Mapping[str, Any]]) -> HTTPException:
    lines = []
    status = 422
    for problem in problems:
        cause = problem.get("ctx", {}).get("error")
        if problem["type"] == "json_invalid":
            return HTTPException(400, f"The body is not JSON: {cause}.")
        if isinstance(problem.get("input"), bytes):
            return HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
        if isinstance(cause, orl.NotAllowed):
            status = 403
        key = ".".join(map(str, problem["loc"][1:] or problem["loc"]))
        lines.append(f"{key}: {cause or hosting.problem_text(problem)}")
    return HTTPException(status, "\n".join(lines))
