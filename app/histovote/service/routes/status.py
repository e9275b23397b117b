"""What the service says of itself: its models with their cards and reports, its health and its metrics."""

import asyncio
from contextlib import suppress
from typing import Literal

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field

from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.files import hash_file
from histovote.model.card import Card, SlideCard
from histovote.model.results import Identity
from histovote.names import Device
from histovote.records import Record
from histovote.registry import Registry, Version
from histovote.service.errors import without_folders
from histovote.service.routes import new_router
from histovote.service.service import Ref, service_of

router = new_router("")

# An imported version's report is foreign HTML. In a sandbox it has an origin of its own, so no way to the API or its
# key, and it can't run a script, send a form, redirect or fetch anything.
_SANDBOX = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "font-src data:; base-uri 'none'; form-action 'none'",
    "Referrer-Policy": "no-referrer",
    "X-DNS-Prefetch-Control": "off",
}


class Entry(Record):
    """One model of the registry."""

    name: str = Field(examples=["kather-crc"])
    versions: list[int] = Field(default_factory=list, examples=[[1, 2]])
    aliases: dict[str, int] = Field(default_factory=dict, examples=[{"default": 1}])
    bundled: bool = False
    kind: Literal["tiles", "slide"] = "tiles"
    """`slide` if its default version is a slide model, which only the routes for slides take."""
    error: str | None = Field(default=None, examples=[None])
    """Why its folder can't be read."""


class Served(Record):
    """A ref that has a version loaded."""

    ref: str = Field(examples=["kather-crc"])
    name: str = Field(examples=["kather-crc"])
    version: int = Field(examples=[1])
    stale: str | None = Field(examples=[None])
    """Why this is not the version that the registry now gives for the ref."""


class Listing(Record):
    default: str = Field(examples=["kather-crc"])
    """The ref behind `/api/v1/predict`."""
    models: list[Entry]
    serving: list[Served]


class CardAndDigest(Card):
    digest: str
    """The hash of the card, as every answer of this version gives it."""


class SlideCardAndDigest(SlideCard):
    digest: str


@router.get("/api/v1/models", tags=["Models"])
async def list_models(request: Request) -> Listing:
    """The registry's models, and the versions that are loaded."""
    service = service_of(request)
    entries = await asyncio.to_thread(lambda: [_entry(service.registry, name) for name in service.registry.names()])
    stale = {ref: without_folders(why, service.registry.root) for ref, why in service.models.stale.items()}
    serving = [
        Served(ref=ref, name=version.name, version=version.number, stale=stale.get(ref))
        for ref, version in service.models.serving().items()
    ]
    return Listing(default=service.models.default_ref, models=entries, serving=serving)


@router.get("/api/v1/models/{ref}", tags=["Models"])
async def read_card(request: Request, ref: Ref) -> CardAndDigest | SlideCardAndDigest:
    """The card of the version that answers for this ref. Asking does not load it."""
    version = await service_of(request).resolve(ref)
    card, digest = await asyncio.to_thread(lambda: (version.any_card(), version.digest()))
    kind = SlideCardAndDigest if isinstance(card, SlideCard) else CardAndDigest
    return kind(**dict(card), digest=digest)


@router.get("/api/v1/models/{ref}/report", response_class=Response, tags=["Models"])
async def read_report(request: Request, ref: Ref) -> Response:
    """The evaluation report that was published with the version, as HTML."""
    version = await service_of(request).resolve(ref)
    return HTMLResponse(await asyncio.to_thread(_report, version), headers=_SANDBOX)


def _entry(registry: Registry, name: str) -> Entry:
    try:
        versions = [version.number for version in registry.versions(name)]
        entry = Entry(name=name, versions=versions, aliases=registry.aliases(name), bundled=registry.is_bundled(name))
        with suppress(HistovoteError):  # A damaged card is reported to whoever asks for that version.
            if registry.resolve(name).is_slide_model:
                return entry.model_copy(update={"kind": "slide"})
        return entry
    except HistovoteError as error:
        return Entry(name=name, error=error.message)


def _report(version: Version) -> bytes:
    # These are slow to import, and few services need them.
    from histovote.evaluation.report import REPORT_FOLDER, stored_page

    card, folder = version.any_card(), version.folder / REPORT_FOLDER
    if f"{REPORT_FOLDER}/report.html" not in card.files:
        raise NotFoundError("no_report", f"{version} was published without a report. `histovote evaluate` makes one.")
    try:
        # This also keeps a link in the version's folder from exposing some other file.
        for file in [folder / "report.html", *folder.glob("report.json")]:
            if hash_file(file) != card.files.get(f"{REPORT_FOLDER}/{file.name}"):
                raise ModelError("corrupt_file", f"The report of {version} does not match its hash in the card.")
        return stored_page(folder, card) if isinstance(card, Card) else (folder / "report.html").read_bytes()
    except OSError as error:
        raise ModelError("missing_file", f"The report of {version} can't be read: {error.strerror}.") from error


class Readiness(Record):
    status: Literal["ready", "not_ready"]
    device: Device
    """Where the default model runs."""
    model: Identity
    """The version behind `/api/v1/predict`."""
    reason: str | None
    """Why the service is not ready: the device is lost, or it is shutting down."""


@router.get("/health/live", tags=["Operations"])
async def live() -> dict[str, str]:
    """Whether the process answers."""
    return {"status": "live"}


@router.get("/health/ready", tags=["Operations"], responses={503: {"model": Readiness}})
async def ready(request: Request, response: Response) -> Readiness:
    """Whether to send work here, and the device in use."""
    service = service_of(request)
    model, reason = service.models.default, service.not_ready_reason
    response.status_code = 503 if reason else 200
    return Readiness(
        status="not_ready" if reason else "ready", device=model.device, model=model.identity, reason=reason
    )


@router.get("/metrics", tags=["Operations"], response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Requests, queue and compute time, batch sizes, verdicts and classes, in Prometheus's text format."""
    return Response(await service_of(request).metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
