"""The web page: its files, and the facts that it shares with the rest of histovote."""

from functools import cache
from pathlib import Path, PurePath
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from histovote.colours import REJECTED, class_colours
from histovote.imaging.decode import OTHER_FORMATS, READABLE, SIGNATURE_BYTES
from histovote.imaging.files import FEATURE_SUFFIXES, IMAGE_SUFFIXES, SYSTEM_FOLDERS
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.model.explain import RAMP, STRENGTH
from histovote.names import FUSION_RULES
from histovote.service.middleware import STATIC, route_path
from histovote.service.service import service_of
from histovote.service.settings import MB

router = APIRouter(include_in_schema=False)

# Not `mimetypes`: on Windows it reads the registry, where .js is often text/plain, and browsers then refuse modules.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_VIEWER_STYLE = "'sha256-9xTiqzfwFaL2SGb1rmr8gysEwVVjIvqWAgmZgqFqpEE='"
"""The one inline style that OpenSeadragon adds."""
_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {_VIEWER_STYLE}; img-src 'self' blob:; "
    "connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types default"
)
# A report is foreign HTML with inline styles. Framed inside report.html it inherits this policy, and not the page's.
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'self'"
)
_SWAGGER = "api-docs/index.html"
_AT_THE_TOP = {"/": "index.html", "/docs": _SWAGGER, "/favicon.ico": "icon.svg"}
_POLICIES = {
    "report.html": _REPORT_POLICY,
    _SWAGGER: "default-src 'self' data: blob:; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'",
}


@cache
def _files() -> dict[str, bytes]:
    folder = Path(__file__).parents[1] / "page"
    found = (file for file in folder.rglob("*") if file.suffix in _TYPES)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


@router.get("/")
@router.get("/docs")
@router.get("/favicon.ico")
@router.get(f"{STATIC}page/{{name:path}}")
async def page_file(request: Request) -> Response:
    name = _AT_THE_TOP.get(route_path(request.scope)) or request.path_params["name"]
    if name not in _files():
        raise HTTPException(404)
    headers = {
        "Content-Security-Policy": _POLICIES.get(name, _POLICY),
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
        "X-DNS-Prefetch-Control": "off",
    }
    return Response(_files()[name], headers=headers, media_type=_TYPES[PurePath(name).suffix])


@router.get("/api/v1/page")
def page_facts(request: Request) -> dict[str, Any]:
    """Limits, colours and names that the page would otherwise have to repeat. No other client should rely on them."""
    # These are slow to import, and a service whose page is never opened does not need them.
    from histovote.slides.deep_zoom import OVERLAP, TILE_SIDE
    from histovote.slides.readers.find import SLIDE_SUFFIXES

    settings = service_of(request).settings
    return {
        "workspace": settings.workspace is not None,
        "maxFiles": settings.max_files,
        "maxBytes": settings.max_body_mb * MB,
        "mppRange": [MIN_MPP, MAX_MPP],
        "rules": FUSION_RULES,
        "suffixes": sorted(IMAGE_SUFFIXES),
        "slideSuffixes": sorted({*SLIDE_SUFFIXES, *FEATURE_SUFFIXES}),
        "deepZoom": {"side": TILE_SIDE, "overlap": OVERLAP},
        "signatureBytes": SIGNATURE_BYTES,
        "imageSignatures": [signature.pattern.decode() for signature in READABLE.values()],
        "otherFormats": [(signature.decode(), kind) for signature, kind in OTHER_FORMATS.items()],
        "systemFolders": sorted(SYSTEM_FOLDERS),
        "classColours": class_colours(256),
        "rejectedColour": REJECTED,
        "ramp": RAMP.tolist(),
        "evidenceOpacity": STRENGTH,
    }
