"""Reading a request's body, into memory only and within the limits."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import multipart
from starlette.requests import Request

from histovote.service.admission import Reservation
from histovote.service.errors import HttpError
from histovote.service.settings import MB, Settings

FIELD = "files"
STALL_SECONDS = 15
CLIENT_GONE = 499
"""The status that logs and metrics give a request whose client has left, as nginx does."""

_FILE = {"type": "string", "format": "binary"}
UPLOADS_OPENAPI: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "properties": {FIELD: {"type": "array", "items": _FILE, "minItems": 1}},
                    "required": [FIELD],
                    "additionalProperties": False,
                }
            },
            "application/octet-stream": {"schema": _FILE},
        },
    }
}
"""The `openapi_extra` of a route that calls `read_uploads`."""


class Upload(NamedTuple):
    name: str | None
    data: bytes


def declared_length(request: Request, settings: Settings) -> int:
    """The length that a request gives for its body (0 if it gives none), refused at once if it is past the limit."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "compressed_body", "The service takes no Content-Encoding. Send the body uncompressed.")
    length = int(request.headers.get("content-length", 0))
    _check_size(length, settings)
    return length


async def read_body(request: Request, reservation: Reservation, settings: Settings) -> bytes:
    body = io.BytesIO()
    await _receive(request, reservation, settings, body.write)
    return body.getvalue()


async def read_uploads(request: Request, reservation: Reservation, settings: Settings) -> list[Upload]:
    """The files of a multipart body, or any other body as one file."""
    kind, options = multipart.parse_options_header(request.headers.get("content-type", ""))
    if kind == "multipart/form-data":
        uploads = await _read_form(request, reservation, settings, options.get("boundary", ""))
    else:
        data = await read_body(request, reservation, settings)
        uploads = [Upload(None, data)] if data or kind else []
    if not uploads:
        raise HttpError(422, "no_files", f"Send images in the multipart field `{FIELD}`, or one image as the body.")
    return uploads


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Cancel the block if the client leaves. The body must have been read."""

    async def watch() -> None:
        await request.receive()
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise HttpError(CLIENT_GONE, "client_gone", "The client left before its answer was ready.") from None


def ended_early() -> HttpError:
    return HttpError(400, "incomplete_body", "The body ended early, so none of it was used.")


async def _read_form(request: Request, reservation: Reservation, settings: Settings, boundary: str) -> list[Upload]:
    uploads: list[Upload] = []
    name, part = "", io.BytesIO()

    def feed(chunk: bytes) -> None:
        nonlocal name, part
        for event in parser.parse(chunk):
            if isinstance(event, multipart.MultipartSegment):
                _check_part(event, len(uploads), settings)
                name, part = (event.filename or "").encode("latin-1").decode(errors="backslashreplace"), io.BytesIO()
            elif event is None:
                uploads.append(Upload(name or None, part.getvalue()))
            else:
                part.write(event)

    try:
        # Latin-1 keeps a name's bytes as they came. As UTF-8, one name in a Windows code page would fail every file.
        parser = multipart.PushMultipartParser(boundary, header_charset="latin-1")
        await _receive(request, reservation, settings, feed)
    except multipart.MultipartError as error:
        raise HttpError(400, "bad_multipart", f"The multipart body is malformed: {error.args[0]}.") from None
    try:
        parser.close()
    except multipart.MultipartError:
        raise ended_early() from None
    return uploads


async def _receive(
    request: Request, reservation: Reservation, settings: Settings, feed: Callable[[bytes], object]
) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + settings.upload_timeout
    size, more = 0, True
    try:
        async with asyncio.timeout(None) as timer:
            while more:
                timer.reschedule(min(deadline, loop.time() + STALL_SECONDS))
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ended_early()
                more = message.get("more_body", False)
                if chunk := message.get("body", b""):
                    size += len(chunk)
                    _check_size(size, settings)
                    reservation.add_bytes(len(chunk))
                    feed(chunk)
    except TimeoutError:
        raise HttpError(
            408,
            "upload_timeout",
            f"An upload must end within {settings.upload_timeout:g} s (--upload-timeout), "
            f"and never pause for {STALL_SECONDS} s.",
        ) from None


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_mb * MB:
        raise HttpError(
            413,
            "body_too_large",
            f"The body is over {settings.max_body_mb:,} MB (--max-body-mb). Send fewer files in each request, "
            "or use `histovote slide` for a whole slide.",
        )


def _check_part(part: multipart.MultipartSegment, earlier: int, settings: Settings) -> None:
    # To skip a stray field would drop a file, or an option such as the mpp, without a word.
    if part.name != FIELD:
        raise HttpError(
            422, "unknown_field", f"The only form field is `{FIELD}`. Options go in the query, as in ?mpp=0.25."
        )
    if earlier == settings.max_files:
        raise too_many_files(settings.max_files)


def too_many_files(limit: int) -> HttpError:
    return HttpError(413, "too_many_files", f"A request may hold {limit:,} images (--max-files).")
