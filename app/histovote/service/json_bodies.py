"""Every body of JSON is parsed here. Pydantic alone would list every fault of a body, at over 1 kB for each."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Annotated, Any, TypeVar, get_origin

from pydantic import FailFast, TypeAdapter, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from histovote.service.errors import HttpError, summarise
from histovote.service.service import service_of
from histovote.service.uploads import read_body

Parsed = TypeVar("Parsed")

MAX_LISTS = 750_000
"""Parsed, JSON takes many times its text's memory, and parsing holds up every other thread. Nesting costs most."""
_MAX_RECORD_KEYS = 10_000
_QUICK_BYTES = 16_384
_PARSER = ThreadPoolExecutor(1, "histovote-json")


async def read_json(request: Request, kind: type[Parsed], code: str, advice: str, most_mb: int = 1) -> Parsed:
    """A request's body as `kind`, or else a 422 with this code and advice."""
    service = service_of(request)
    with service.admit(request) as reservation:
        body = await read_body(request, reservation, service.settings, most_mb)
        try:
            return await in_turn(len(body), lambda: parse_json(body, kind))
        except ValueError as error:
            raise HttpError(422, code, f"{advice} {error}.") from None


async def in_turn(length: int, parse: Callable[[], Parsed]) -> Parsed:
    """Parse long texts one at a time, and off the event loop."""
    return parse() if length <= _QUICK_BYTES else await asyncio.get_running_loop().run_in_executor(_PARSER, parse)


def parse_json(text: bytes, kind: type[Parsed]) -> Parsed:
    """Raises ValueError with the first fault. `kind` is a flat dict or list, or a record whose lists have limits."""
    if text.count(b"[") + text.count(b"{") > MAX_LISTS:
        raise HttpError(413, "body_too_large", f"The JSON nests over {MAX_LISTS:,} lists. Send flat or binary data.")
    if not get_origin(kind) and text.count(b":") > _MAX_RECORD_KEYS:
        raise HttpError(413, "body_too_large", f"The JSON has over {_MAX_RECORD_KEYS:,} keys.")
    try:
        parsed: Parsed = _adapter(kind).validate_python(from_json(text))  # type: ignore[arg-type]
    except ValidationError as error:
        raise ValueError(summarise(error.errors(include_input=False))) from None
    except ValueError as error:
        raise ValueError(f"The body is not JSON ({error})") from None
    return parsed


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, FailFast()] if get_origin(kind) else kind)
