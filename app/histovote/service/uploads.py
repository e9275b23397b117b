"""Reading a request's body, into memory only and within the limits: as it arrives, as a form, or as JSON."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache
from math import inf
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_origin

from pydantic import FailFast, TypeAdapter, ValidationError
from pydantic_core import from_json
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, MultipartState, parse_options_header
from starlette.requests import Request

from histovote.service.errors import HttpError, summarise

FIELD = "files"
STALL_SECONDS = 15
MAX_LISTS = 750_000
"""Parsed, JSON takes many times its text's memory, and parsing holds up every other thread. Nesting costs most."""

_MAX_RECORD_KEYS = 10_000
_QUICK_BYTES = 16_384
_PARSER = ThreadPoolExecutor(1, "histovote-json")

Parsed = TypeVar("Parsed")


class Upload(NamedTuple):
    name: str | None
    data: bytes


class Part(NamedTuple):
    field: str
    name: str | None


class Body:
    """A request's body of up to `most` bytes. Every `slowest` bytes that arrive add a second to its `timeout`."""

    def __init__(self, request: Request, most: int, too_large: HttpError, timeout: float, slowest: float = inf) -> None:
        self._request, self._most, self._too_large = request, most, too_large
        self._timeout, self._slowest = timeout, slowest
        self.kind, self._options = parse_options_header(request.headers.get("content-type"))
        self.is_form = self.kind == b"multipart/form-data"
        self.length = int(request.headers.get("content-length", 0))
        """As it is stated, or 0."""
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise HttpError(415, "compressed_body", "The service takes no Content-Encoding. Send it uncompressed.")
        if self.length > most:
            raise too_large

    async def chunks(self) -> AsyncIterator[bytes]:
        loop, size, more = asyncio.get_running_loop(), 0, True
        deadline = loop.time() + self._timeout
        while more:
            try:
                async with asyncio.timeout_at(min(deadline + size / self._slowest, loop.time() + STALL_SECONDS)):
                    message = await self._request.receive()
            except TimeoutError:
                pace = f"end within {self._timeout:g} s (--upload-timeout)"
                pace = pace if self._slowest == inf else f"arrive at {self._slowest / 1000:g} kB a second or more"
                rule = f"An upload must {pace}, and never pause for {STALL_SECONDS} s."
                raise HttpError(408, "upload_timeout", rule) from None
            if message["type"] == "http.disconnect":
                raise ended_early()
            chunk, more = message.get("body", b""), message.get("more_body", False)
            if (size := size + len(chunk)) > self._most:
                raise copy(self._too_large)  # This one's traceback would hold the body in a cycle.
            yield chunk

    async def parts(self, *fields: str) -> AsyncIterator[Part | memoryview]:
        """Each part of a form as it arrives, followed by the pieces of its data."""
        found: list[Part | memoryview] = []
        name, value, headers = bytearray(), bytearray(), dict[bytes, bytes]()

        def end_header() -> None:
            headers[bytes(name).lower()] = bytes(value)
            name.clear()
            value.clear()

        callbacks: Any = {
            "on_header_field": lambda data, start, end: name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: value.extend(data[start:end]),
            "on_header_end": end_header,
            "on_headers_finished": lambda: found.append(_part(headers.pop(b"content-disposition", None), fields)),
            "on_part_data": lambda data, start, end: found.append(memoryview(data)[start:end]),
        }
        if not (boundary := self._options.get(b"boundary")):
            raise _bad_form("its Content-Type gives no boundary")
        try:
            parser = MultipartParser(boundary, callbacks)
            async for chunk in self.chunks():
                parser.write(chunk)
                for each in found:
                    yield each
                found.clear()
        except FormParserError:  # Its own message may quote the body.
            raise _bad_form("a boundary or a part's header is wrong") from None
        if parser.state != MultipartState.END:
            raise ended_early()


def _part(disposition: bytes | None, fields: Sequence[str]) -> Part:
    kind, options = parse_options_header(disposition)
    if kind != b"form-data":
        raise _bad_form("a part has no Content-Disposition of form-data")
    # To skip a stray field would drop a file, or an option such as the mpp, with no error.
    if (field := options.get(b"name", b"").decode("latin-1")) not in fields:
        advice = f"The only form field is `{'` or `'.join(fields)}`. Options go in the query, as in ?mpp=0.25."
        raise HttpError(422, "unknown_field", advice)
    # A name may be in a Windows code page.
    return Part(field, options.get(b"filename", b"").decode(errors="backslashreplace") or None)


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
