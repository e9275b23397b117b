"""Reading a request's body, into memory only and within the limits: as it arrives, as a form, or as JSON."""

import asyncio
import io
import math
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_origin

from pydantic import FailFast, TypeAdapter, ValidationError
from pydantic_core import from_json
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from histovote.service.errors import HttpError, summarise
from histovote.service.settings import Settings

FIELD = "files"
STALL_SECONDS = 15
MAX_LISTS = 750_000
"""Parsed, JSON takes many times its text's memory, and parsing holds up every other thread. Nesting costs most."""

_MAX_RECORD_KEYS = 10_000
_QUICK_BYTES = 16_384
_PARSER = ThreadPoolExecutor(1, "histovote-json")

Parsed = TypeVar("Parsed")

BINARY = {"schema": {"type": "string", "format": "binary"}}


def files_body(most: int | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads uploads."""
    files = {"type": "array", "items": BINARY["schema"], "minItems": 1} | ({"maxItems": most} if most else {})
    form = {"type": "object", "properties": {FIELD: files}, "required": [FIELD], "additionalProperties": False}
    content = {"multipart/form-data": {"schema": form}, "application/octet-stream": BINARY}
    return {"requestBody": {"required": True, "content": content}}


class Upload(NamedTuple):
    name: str | None
    data: bytes


def stated_length(request: Request) -> int:
    """The length that a request gives for its body, or 0."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "compressed_body", "The service takes no Content-Encoding. Send the body uncompressed.")
    return int(request.headers.get("content-length", 0))


async def read_chunks(
    request: Request, settings: Settings, most: int, too_large: Callable[[], HttpError], slowest: float = math.inf
) -> AsyncIterator[bytes]:
    """A body of up to `most` bytes, as it arrives. Every `slowest` bytes add a second to --upload-timeout."""
    if stated_length(request) > most:
        raise too_large()
    loop, size, more = asyncio.get_running_loop(), 0, True
    deadline = loop.time() + settings.upload_timeout
    while more:
        try:
            async with asyncio.timeout_at(min(deadline + size / slowest, loop.time() + STALL_SECONDS)):
                message = await request.receive()
        except TimeoutError:
            pace = f"end within {settings.upload_timeout:g} s (--upload-timeout)"
            pace = pace if slowest == math.inf else f"arrive at {slowest / 1000:g} kB a second or more"
            rule = f"An upload must {pace}, and never pause for {STALL_SECONDS} s."
            raise HttpError(408, "upload_timeout", rule) from None
        if message["type"] == "http.disconnect":
            raise ended_early()
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(chunk)) > most:
            raise too_large()
        yield chunk


class Form:
    """Collects the files from the multipart parser's callbacks."""

    fields: tuple[str, ...] = (FIELD,)

    def __init__(self, max_files: int) -> None:
        self.uploads: list[Upload] = []
        self._max_files, self._complete = max_files, False
        self.field = ""
        self.name: str | None = None
        """These two are of the part that is being read."""
        self._header = self._value = self._disposition = b""
        self.data = io.BytesIO()

    @contextmanager
    def parsing(self, boundary: bytes | None) -> Iterator[Callable[[bytes], object]]:
        """Gives the function to which the block must write the whole body."""
        if not boundary:
            raise _bad_form("its Content-Type gives no boundary")
        callbacks: Any = {name: getattr(self, name) for name in vars(Form) if name.startswith("on_")}
        try:
            yield MultipartParser(boundary, callbacks).write
        except FormParserError:  # Its own message may quote the body.
            raise _bad_form("a boundary or a part's header is wrong") from None
        if not self._complete:
            raise ended_early()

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
            raise _bad_form("a part has no Content-Disposition of form-data")
        # To skip a stray field would drop a file, or an option such as the mpp, with no error.
        self.field = options.get(b"name", b"").decode("latin-1")
        if self.field not in self.fields:
            advice = f"The only form field is `{'` or `'.join(self.fields)}`. Options go in the query, as in ?mpp=0.25."
            raise HttpError(422, "unknown_field", advice)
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
        self._complete = True


async def in_turn(length: int, parse: Callable[[], Parsed]) -> Parsed:
    """Parse long texts one at a time, and off the event loop."""
    return parse() if length <= _QUICK_BYTES else await asyncio.get_running_loop().run_in_executor(_PARSER, parse)


def parse_json(text: bytes, kind: type[Parsed]) -> Parsed:
    """Raises ValueError with the first fault. Pydantic alone would list every fault, at over 1 kB for each.

    `kind` is a flat dict or list, or a record whose lists have limits.
    """
    if text.count(b"[") + text.count(b"{") > MAX_LISTS:
        raise HttpError(413, "body_too_large", f"The JSON nests over {MAX_LISTS:,} lists. Send flat or binary data.")
    if not get_origin(kind) and text.count(b":") > _MAX_RECORD_KEYS:
        raise HttpError(413, "body_too_large", f"The JSON has over {_MAX_RECORD_KEYS:,} keys.")
    try:
        return cast(Parsed, _adapter(cast(Any, kind)).validate_python(from_json(text)))
    except ValidationError as error:
        raise ValueError(summarise(error.errors(include_input=False))) from None
    except ValueError as error:
        raise ValueError(f"The body is not JSON ({error})") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, FailFast()] if get_origin(kind) else kind)


def _bad_form(cause: str) -> HttpError:
    return HttpError(400, "bad_multipart", f"The multipart body is malformed: {cause}.")


def ended_early() -> HttpError:
    return HttpError(400, "incomplete_body", "The body ended early, so none of it was used.")


def too_many_files(limit: int) -> HttpError:
    return HttpError(413, "too_many_files", f"A request may hold {limit:,} images (--max-files).")
