"""The one place where errors become HTTP responses."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from histovote.errors import DeviceError, HistovoteError, ModelError, NotFoundError
from histovote.records import Record

RETRY_SECONDS = 1

_MEANINGS = {
    400: "The request is malformed, or its body ended early.",
    401: "The service has an API key, and the request lacks it.",
    404: "There is no such model, version or alias.",
    408: "The upload stalled or took too long.",
    413: "The body is too large, or holds too many files.",
    415: "The body is compressed.",
    422: "An option is wrong, or no file was sent.",
    500: "Inference failed for a batch that held some of these tiles.",
    503: "The queue is full, or the model can't be loaded. Try again after `Retry-After` seconds.",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_SECONDS)}}


class Refusal(HistovoteError):
    """A request that the service itself turns down."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(code, message)
        self.status = status


class Cause(Record):
    code: str = Field(examples=["overloaded"])
    """Stable, for programs."""
    message: str = Field(examples=["The service is at its limit. Try again shortly."])
    """For people."""


class ErrorBody(Record):
    error: Cause


class ProtocolErrorBody(Record):
    """An error as the Open Inference Protocol writes it."""

    error: str = Field(examples=["The service is at its limit. Try again shortly."])


def as_refusal(error: Exception) -> Refusal:
    """Say in HTTP's terms what went wrong. Nothing here quotes a request's body."""
    match error:
        case Refusal():
            return error
        case NotFoundError():
            return Refusal(404, error.code, error.message)
        case ModelError() | DeviceError():
            return Refusal(503, error.code, error.message)
        case HistovoteError():
            return Refusal(422, error.code, error.message)
        case RequestValidationError():
            return Refusal(422, "bad_option", summarise(error.errors()))
        case HTTPException():
            return Refusal(error.status_code, error.detail.lower().replace(" ", "_"), f"{error.detail}. See /docs.")
    return Refusal(500, "internal_error", "The service failed. Its log has the details, under this request's id.")


def summarise(faults: Any) -> str:
    """The first of pydantic's complaints, without the value that it complains of."""
    place = ".".join(str(step)[:40] for step in faults[0]["loc"])
    return f"{place}: {faults[0]['msg']}".removeprefix(": ")


def respond(path: str, refusal: Refusal, headers: Mapping[str, str] | None = None) -> Response:
    body: Record = ErrorBody(error=Cause(code=refusal.code, message=refusal.message))
    if path == "/v2" or path.startswith("/v2/"):
        body = ProtocolErrorBody(error=refusal.message)
    return json_response(body, refusal.status, {**_HEADERS.get(refusal.status, {}), **(headers or {})})


def json_response(body: Record, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Serialise in one call, where FastAPI would first validate the record again."""
    return Response(body.__pydantic_serializer__.to_json(body), status, headers, "application/json")


def documented(*statuses: int, body: type[Record] = ErrorBody) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI entries of the errors that a route can give."""
    return {status: {"model": body, "description": _MEANINGS[status]} for status in statuses}
