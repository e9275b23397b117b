"""Reading a request's body, into memory only and within the limits."""

import asyncio
import io
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from histovote.service.admission import Reservation
from histovote.service.errors import HttpError
from histovote.service.settings import MB, Settings

FIELD = "files"
STALL_SECONDS = 15
CLIENT_GONE = 499
"""The status that logs and metrics give a request whose client has left, as nginx does."""

_WATCH_AFTER_SECONDS = 0.05
"""Most requests end sooner, and are spared the task that watches for the client to leave."""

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


def stated_length(request: Request) -> int:
    """The length that a request gives for its body, or 0."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "compressed_body", "The service takes no Content-Encoding. Send the body uncompressed.")
    return int(request.headers.get("content-length", 0))


async def read_chunks(
    request: Request, settings: Settings, most: int, too_large: HttpError, slowest: float = math.inf
) -> AsyncIterator[bytes]:
    """A body of up to `most` bytes, as it arrives. Every `slowest` bytes add a second to --upload-timeout."""
    if stated_length(request) > most:
        raise too_large
    loop, size, more = asyncio.get_running_loop(), 0, True
    deadline = loop.time() + settings.upload_timeout
    while more:
        try:
            async with asyncio.timeout_at(min(deadline + size / slowest, loop.time() + STALL_SECONDS)):
                message = await request.receive()
        except TimeoutError:
            pace = f"end within {settings.upload_timeout:g} s (--upload-timeout)"
            pace = pace if slowest == math.inf else f"arrive at {slowest / 1000:g} kB a second or more"
            raise HttpError(
                408, "upload_timeout", f"An upload must {pace}, and never pause for {STALL_SECONDS} s."
            ) from None
        if message["type"] == "http.disconnect":
            raise ended_early()
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(chunk)) > most:
            raise too_large
        yield chunk


async def read_body(
    request: Request, reservation: Reservation, settings: Settings, most_mb: int | None = None
) -> bytes:
    body = io.BytesIO()
    await _feed(request, reservation, settings, body.write, most_mb)
    return body.getvalue()


async def read_uploads(request: Request, reservation: Reservation, settings: Settings) -> list[Upload]:
    """The files of a multipart body, or any other body as one file."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind == b"multipart/form-data":
        uploads = await _read_form(request, reservation, settings, options.get(b"boundary", b""))
    else:
        data = await read_body(request, reservation, settings)
        uploads = [Upload(None, data)] if data or kind else []
    if not uploads:
        raise HttpError(422, "no_files", f"Send images in the multipart field `{FIELD}`, or one image as the body.")
    return uploads


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Cancel the block if the client leaves. The body must have been read."""

    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        await request.receive()
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            loop = asyncio.get_running_loop()
            timer = loop.call_later(_WATCH_AFTER_SECONDS, lambda: watchers.append(loop.create_task(watch())))
            try:
                yield
            finally:
                timer.cancel()
                for watcher in watchers:
                    watcher.cancel()
    except TimeoutError:
        raise HttpError(CLIENT_GONE, "client_gone", "The client left before its answer was ready.") from None


def ended_early() -> HttpError:
    return HttpError(400, "incomplete_body", "The body ended early, so none of it was used.")


class Form:
    """Collects the files from the multipart parser's callbacks."""

    fields: tuple[str, ...] = (FIELD,)

    def __init__(self, max_files: int) -> None:
        self.uploads: list[Upload] = []
        self.complete = False
        self._max_files = max_files
        self.field = ""
        self.name: str | None = None
        """These two are of the part that is being read."""
        self._header = self._value = self._disposition = b""
        self.data = io.BytesIO()

    def parser(self, boundary: bytes) -> MultipartParser:
        if not boundary:
            raise bad_form("its Content-Type gives no boundary")
        callbacks: Any = {name: getattr(self, name) for name in _CALLBACKS}
        return MultipartParser(boundary, callbacks)

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def on_headers_finished(self) -> None:
        kind, options = parse_options_header(self._disposition)
        if kind != b"form-data":
            raise bad_form("a part has no Content-Disposition of form-data")
        # To skip a stray field would drop a file, or an option such as the mpp, with no error.
        self.field = options.get(b"name", b"").decode("latin-1")
        if self.field not in self.fields:
            known = "` or `".join(self.fields)
            raise HttpError(
                422, "unknown_field", f"The only form field is `{known}`. Options go in the query, as in ?mpp=0.25."
            )
        if len(self.uploads) == self._max_files:
            raise too_many_files(self._max_files)
        # A name may be in a Windows code page.
        self.name = options.get(b"filename", b"").decode(errors="backslashreplace") or None
        self._disposition, self.data = b"", io.BytesIO()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.data.write(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        self.uploads.append(Upload(self.name, self.data.getvalue()))

    def on_end(self) -> None:
        self.complete = True


_CALLBACKS = [name for name in vars(Form) if name.startswith("on_")]


async def _read_form(request: Request, reservation: Reservation, settings: Settings, boundary: bytes) -> list[Upload]:
    form = Form(settings.max_files)
    try:
        parser = form.parser(boundary)
        await _feed(request, reservation, settings, parser.write)
        parser.finalize()
    except FormParserError:
        # The parser's own message may quote the body.
        raise bad_form("a boundary or a part's header is wrong") from None
    if not form.complete:
        raise ended_early()
    return form.uploads


def bad_form(cause: str) -> HttpError:
    return HttpError(400, "bad_multipart", f"The multipart body is malformed: {cause}.")


async def _feed(
    request: Request,
    reservation: Reservation,
    settings: Settings,
    write: Callable[[bytes], object],
    most_mb: int | None = None,
) -> None:
    most_mb = min(most_mb or settings.max_body_mb, settings.max_body_mb)
    async for chunk in read_chunks(request, settings, most_mb * MB, body_too_large(most_mb, settings)):
        reservation.add_bytes(len(chunk))
        write(chunk)


def body_too_large(most_mb: int, settings: Settings) -> HttpError:
    advice = " (--max-body-mb). Send fewer files in each request, or send a whole slide to /api/v1/slides"
    return HttpError(
        413, "body_too_large", f"The body is over {most_mb:,} MB{advice * (most_mb == settings.max_body_mb)}."
    )


def too_many_files(limit: int) -> HttpError:
    return HttpError(413, "too_many_files", f"A request may hold {limit:,} images (--max-files).")
