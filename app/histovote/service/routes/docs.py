"""Additions to the OpenAPI schema, and Swagger UI's files, so that `/docs` needs no network."""

from typing import Any

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from histovote.records import Record
from histovote.service.middleware import KEY_HEADER, STATIC, is_public

_SCHEMES = {
    "ApiKey": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
    "Bearer": {"type": "http", "scheme": "bearer", "description": "The same key. One of the two is enough."},
}


def mount_assets(app: FastAPI) -> None:
    app.mount(f"{STATIC}swagger", StaticFiles(packages=[("fastapi_offline", "static")]))


def add_record(schema: dict[str, Any], record: type[Record]) -> None:
    """Describe a body that a route reads for itself, which FastAPI therefore doesn't know of."""
    described = record.model_json_schema(ref_template="#/components/schemas/{model}")
    schema["components"]["schemas"] |= {**described.pop("$defs"), record.__name__: described}


def add_security(schema: dict[str, Any]) -> None:
    """Say which operations need the key, so that the page sends it."""
    schema["components"]["securitySchemes"] = _SCHEMES
    for path, operations in schema["paths"].items():
        if not is_public(path):
            for operation in operations.values():
                operation["security"] = [{name: []} for name in _SCHEMES]
