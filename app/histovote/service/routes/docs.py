"""The OpenAPI schema and its page, which needs no network."""

from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.staticfiles import StaticFiles

from histovote.records import Record
from histovote.service.access import KEY_HEADER, STATIC, is_public

router = APIRouter(include_in_schema=False)

_ASSETS = f"{STATIC}swagger"
_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"
_SCHEMES = {
    "ApiKey": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
    "Bearer": {"type": "http", "scheme": "bearer", "description": "The same key. One of the two is enough."},
}


def mount_assets(app: FastAPI) -> None:
    app.mount(_ASSETS, StaticFiles(packages=[("fastapi_offline", "static")]))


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


@router.get("/docs")
async def docs() -> Response:
    # Relative addresses work behind any proxy's prefix.
    page = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="histovote API",
        swagger_js_url=f".{_ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f".{_ASSETS}/swagger-ui.css",
        swagger_favicon_url="data:,",
        # Without the first, Swagger UI may send this service's address to an online validator.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True, "defaultModelsExpandDepth": 0},
    )
    page.headers["Content-Security-Policy"] = _POLICY
    return page
