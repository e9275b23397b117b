"""The web page: its files, and the facts that it shares with the rest of histovote."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from histovote.colours import REJECTED, class_colours
from histovote.imaging.files import IMAGE_SUFFIXES, SYSTEM_FOLDERS
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.model.explain.overlay import RAMP, STRENGTH
from histovote.names import FUSION_RULES
from histovote.service.access import STATIC
from histovote.service.service import service_of
from histovote.service.settings import MB

router = APIRouter(include_in_schema=False)

# Not `mimetypes`: on Windows it reads the registry, where .js is often text/plain, and browsers then refuse modules.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
# A report is foreign HTML with inline styles. Framed inside report.html it inherits this policy, and not the page's.
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'self'"
)


@cache
def _files() -> dict[str, bytes]:
    folder = files("histovote.service") / "page"
    return {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _TYPES}


@router.get("/")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/favicon.ico")
async def favicon() -> Response:
    return await page_file("icon.svg")


@router.get(f"{STATIC}page/{{name}}")
async def page_file(name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    headers = {
        "Content-Security-Policy": _REPORT_POLICY if name == "report.html" else _POLICY,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
        "X-DNS-Prefetch-Control": "off",
    }
    return Response(_files()[name], headers=headers, media_type=_TYPES[PurePath(name).suffix])


@router.get("/api/v1/page")
async def page_facts(request: Request) -> dict[str, Any]:
    """Limits, colours and names that the page would otherwise have to repeat. No other client should rely on them."""
    settings = service_of(request).settings
    return {
        "maxFiles": settings.max_files,
        "maxBytes": settings.max_body_mb * MB,
        "mppRange": [MIN_MPP, MAX_MPP],
        "rules": FUSION_RULES,
        "suffixes": sorted(IMAGE_SUFFIXES),
        "systemFolders": sorted(SYSTEM_FOLDERS),
        "classColours": class_colours(256),
        "rejectedColour": REJECTED,
        "ramp": RAMP.tolist(),
        "evidenceOpacity": STRENGTH,
    }
