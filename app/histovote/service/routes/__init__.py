"""The routes, in a module for each group, and how they describe themselves in `/docs`."""

from typing import Any

from fastapi import APIRouter

from histovote.records import Record
from histovote.service.errors import ErrorBody
from histovote.service.uploads import FIELD

BINARY = {"schema": {"type": "string", "format": "binary"}}


def new_router(prefix: str = "/api/v1", tag: str | None = None, errors: type[Record] = ErrorBody) -> APIRouter:
    responses: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": errors, "description": "The request can't be used, and the message says why."},
        "5XX": {"model": errors, "description": "The service failed, or is full. A 503 has `Retry-After`."},
    }
    return APIRouter(
        prefix=prefix,
        tags=[tag] if tag else None,
        responses=responses,
        generate_unique_id_function=lambda route: route.name,
    )


def files_body(most: int | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads uploads."""
    files = {"type": "array", "items": BINARY["schema"], "minItems": 1} | ({"maxItems": most} if most else {})
    form = {"type": "object", "properties": {FIELD: files}, "required": [FIELD], "additionalProperties": False}
    content = {"multipart/form-data": {"schema": form}, "application/octet-stream": BINARY}
    return {"requestBody": {"required": True, "content": content}}


def gives(media_type: str) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that answers with a file."""
    return {200: {"content": {media_type: BINARY}}}
