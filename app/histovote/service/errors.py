"""The one place where errors become HTTP responses."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from histovote.errors import DeviceError, HistovoteError, ModelError, NotFoundError, as_flag
from histovote.records import Record
from histovote.registry import BUNDLED

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class HttpError(HistovoteError):
    """An error with its HTTP status."""

    def __init__(self, status: int, code: str, message: str, option: str | None = None) -> None:
        """`option` is the query's option that mends it, which `message` already names."""
        super().__init__(code, message)
        self.status, self.option = status, option
        self.args = status, code, message, option  # So that it can be pickled.

    def worded(self, spell: Callable[[str], str]) -> str:
        return self._cause


class Cause(Record):
    code: str
    """Stable, for programs."""
    message: str
    """For people."""
    option: str | None = None
    """The query's option that mends it, if one does."""


def cause_of(error: HistovoteError) -> Cause:
    """An error as a client is told it: with its option as a name in the query, not as a flag."""
    return Cause(code=error.code, message=error.worded("`{}`".format), option=error.option)


class ErrorBody(Record):
    error: Cause


class ProtocolErrorBody(Record):
    """An error as the Open Inference Protocol writes it."""

    error: str


def to_http_error(error: Exception, registry: Path) -> HttpError:
    """Say in HTTP's terms what went wrong. Nothing here quotes a request's body."""
    match error:
        case HttpError():
            return error
        case ModelError() | DeviceError():
            # Whoever runs the service must mend these, so their options stay flags.
            return HttpError(503, error.code, without_folders(error.worded(as_flag), registry))
        case HistovoteError():
            return HttpError(404 if isinstance(error, NotFoundError) else 422, **dict(cause_of(error)))
        case RequestValidationError():
            first = error.errors()[0]
            known = first["loc"][0] == "query" and len(first["loc"]) > 1 and first["type"] != "extra_forbidden"
            return HttpError(422, "bad_option", summarise([first]), first["loc"][1] if known else None)
        case HTTPException():
            return HttpError(error.status_code, error.detail.lower().replace(" ", "_"), f"{error.detail}. See /docs.")
    return HttpError(500, "internal_error", "The service failed. Its log has the details, under this request's id.")


def without_folders(message: str, *roots: Path | None) -> str:
    """For a client, a file is `lab/2/card.json`. Where the service's folders lie is only for the log."""
    for root in filter(None, (*roots, BUNDLED)):
        message = message.replace(f"{root}{os.sep}", "")
    return message


def summarise(errors: Any) -> str:
    """The first of pydantic's errors, without the value that caused it."""
    place = ".".join(str(step)[:40] for step in errors[0]["loc"])
    return f"{place}: {errors[0]['msg']}".removeprefix(": ")


def error_response(path: str, error: HttpError, headers: Mapping[str, str] | None = None) -> Response:
    body: Record = ErrorBody(error=cause_of(error))
    if path == "/v2" or path.startswith("/v2/"):
        body = ProtocolErrorBody(error=error.message)
    headers = {**_HEADERS.get(error.status, {}), **(headers or {})}
    return Response(body.model_dump_json(exclude_none=True), error.status, headers, "application/json")
