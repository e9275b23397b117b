"""Sending slides, following their jobs, and fetching their files."""

import asyncio
import os
from datetime import datetime
from typing import Annotated, Any

from fastapi import Path, Query, Request, Response
from fastapi.responses import FileResponse

from histovote.colours import class_colours
from histovote.errors import HistovoteError
from histovote.model.results import Identity
from histovote.records import Record
from histovote.safe_paths import valid_utf8
from histovote.service.errors import Cause, HttpError, openapi_errors
from histovote.service.jobs.slides.records import Plan, SlideJob, State, scene_ids
from histovote.service.jobs.slides.store import SlideJobs
from histovote.service.jobs.slides.upload import add_by_path, receive_slide
from histovote.service.jobs.workspace import DamagedJobError
from histovote.service.middleware import add_log_fields
from histovote.service.models.registry import ref_of
from histovote.service.options import Mpp, Options
from histovote.service.routes.jobs.dependencies import Jobs, SlideId, Viewed, new_router
from histovote.service.routes.models import resolve_version
from histovote.service.service import service_of
from histovote.service.settings import MB
from histovote.slides.errors import reading
from histovote.slides.outputs.folder import SUMMARY, read_record
from histovote.slides.outputs.summary import Summary
from histovote.slides.readers.find import is_slide

router = new_router("Slides")

_TYPES = {
    "tiles.csv": "text/csv",
    "tiles.geojson": "application/geo+json",
    "map.png": "image/png",
    "summary.json": "application/json",
}
_NO_CACHE = {"Cache-Control": "private, no-cache"}
_FORM = {"type": "object", "properties": {"file": {"type": "string", "format": "binary"}}}


class ScanOptions(Options):
    """As for `predict`. `grid` changes nothing, since every tile gets an answer."""

    model: str | None = None
    """`name`, `name@3` or `name@alias`."""
    tile_mpp: Mpp | None = None
    """The scale of the model's tiles, for a model that doesn't know its own."""


class NewSlideOptions(ScanOptions):
    path: str | None = None
    """A slide below the service's --slides folder, in place of an upload."""


class TileCount(Record):
    done: int
    total: int | None
    """None until the slide's tissue has been found."""


class SlideStatus(Record):
    id: str
    name: str
    created: datetime
    state: State
    error: Cause | None
    progress: TileCount
    model: Identity
    classes: list[str]
    colours: list[str]
    size: tuple[int, int] | None
    """The slide's width and height, in pixels."""
    mpp: tuple[float, float] | None
    tile: tuple[int, int] | None
    """A tile's width and height, in the slide's pixels."""
    revision: int
    """Grows whenever the answers start over."""
    scenes: list[str]
    """The ids of the jobs that its file was given, one for each scene."""
    summary: Summary | None


class SlideList(Record):
    slides: list[SlideStatus]
    """Newest first."""
    folder: bool
    """Whether the service has a --slides folder."""
    used_mb: int
    limit_mb: int
    max_slide_mb: int


class FolderList(Record):
    folders: list[str]
    files: list[str]


@router.post(
    "/slides",
    status_code=202,
    responses=openapi_errors(400, 408, 413, 415),
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def add_slide(request: Request, jobs: Jobs, options: Annotated[NewSlideOptions, Query()]) -> SlideStatus:
    """Send a slide in the multipart field `file`, or give its `path`. A file of several scenes gets a job for each."""
    service = service_of(request)
    version = await resolve_version(service, options.model or service.models.default_ref)
    chosen = options.mpp, options.tile_mpp, options.fusion, options.cascade
    plan = await asyncio.to_thread(Plan.of, jobs.workspace.registry, version, *chosen)
    if options.path is None:
        job = await receive_slide(request, jobs, service.settings, plan)
    elif request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HttpError(422, "one_slide", "Send a file or give a path, not both.")
    else:
        job = await asyncio.to_thread(add_by_path, jobs, options.path, plan)
    add_log_fields(request.scope, slide=job.id, model=str(version))
    return _status(jobs, job)


@router.get("/slides")
def list_slides(request: Request, jobs: Jobs) -> SlideList:
    """Every job, and the room that is left."""
    workspace = jobs.workspace
    return SlideList(
        slides=[_status(jobs, job) for job in sorted(jobs.all(), key=lambda job: job.created, reverse=True)],
        folder=workspace.slide_folder is not None,
        used_mb=round(workspace.used_bytes() / MB),
        limit_mb=workspace.limit_mb,
        max_slide_mb=service_of(request).settings.max_slide_mb,
    )


@router.get("/slide-folder")
def list_slide_folder(jobs: Jobs, path: str = "") -> FolderList:
    """The folders and slides in one folder below --slides, each as its `path`."""
    root, folder = jobs.below_slide_folder(""), jobs.below_slide_folder(path)
    found: dict[str, Any] = {"folders": [], "files": []}
    with reading():
        names = sorted(name for name in os.listdir(folder) if name[0] != "." and valid_utf8(name) == name)  # noqa: PTH208
    for relative in ((folder / name).relative_to(root).as_posix() for name in names):
        try:
            entry = jobs.below_slide_folder(relative)
        except HistovoteError:
            continue
        if entry.is_dir() or is_slide(entry):
            found["folders" if entry.is_dir() else "files"].append(relative)
    return FolderList(**found)


@router.get("/slides/{id}")
def read_slide(jobs: Jobs, id: SlideId) -> SlideStatus:
    """A job's state and progress, and its summary once it is done."""
    return _status(jobs, jobs.get(id))


@router.delete("/slides/{id}", status_code=204, response_class=Response)
async def delete_slide(jobs: Jobs, viewed: Viewed, id: SlideId) -> None:
    """Stop the job, and remove its upload, results and labels. A file below --slides is left alone."""
    viewed.forget(id)
    await asyncio.to_thread(jobs.delete, id)


@router.post("/slides/{id}/cancel")
def cancel_scan(jobs: Jobs, id: SlideId) -> SlideStatus:
    """Stop the job, and keep its slide and the answers so far. It ends as `failed`, with the code `cancelled`."""
    return _status(jobs, jobs.cancel(id))


@router.post("/slides/{id}/scan", status_code=202)
async def scan_again(
    request: Request, jobs: Jobs, id: SlideId, options: Annotated[ScanOptions, Query()]
) -> SlideStatus:
    """Go on with a job, or change its model or options. Stored embeddings are used where they can be."""
    earlier = (await asyncio.to_thread(jobs.get, id)).plan
    version = await resolve_version(service_of(request), options.model or ref_of(earlier.model))

    def queue() -> SlideStatus:
        registry, settings = jobs.workspace.registry, earlier.settings
        related = registry.base_of(version).digest() == earlier.base.digest
        plan = Plan.of(
            registry,
            version,
            options.mpp or settings.mpp,
            options.tile_mpp or (settings.tile_mpp if related else None),
            options.fusion or (settings.fusion if related else None),
            options.cascade if "cascade" in request.query_params else settings.cascade,
        )
        return _status(jobs, jobs.scan_again(id, plan))

    return await asyncio.to_thread(queue)


@router.get("/slides/{id}/{file}", response_class=FileResponse)
def read_slide_file(
    jobs: Jobs, id: SlideId, file: Annotated[str, Path(json_schema_extra={"enum": [*_TYPES]})]
) -> Response:
    """One of the files that `histovote slide` writes, once the job is done."""
    if file not in _TYPES:
        raise HttpError(404, "not_found", f"A slide's files are {', '.join(_TYPES)}.")
    if (job := jobs.get(id)).state != "done":
        raise HttpError(409, "not_done", f"The job is {job.state}. Its files are there once it is done.")
    if not (path := jobs.files(job).results / f"{job.stem}.{file}").is_file():
        raise DamagedJobError(jobs.files(job).results, f"To write its files again, POST slides/{id}/scan.")
    return FileResponse(path, media_type=_TYPES[file], filename=path.name, headers=_NO_CACHE)


def _status(jobs: SlideJobs, job: SlideJob) -> SlideStatus:
    files, layout = jobs.files(job), job.layout
    return SlideStatus(
        id=job.id,
        name=f"{job.name}, scene {job.scene}" if job.scene else job.name,
        created=job.created,
        state=job.state,
        error=job.error,
        progress=TileCount(done=len(files.answers), total=layout.tiles if layout else None),
        model=job.plan.model,
        classes=job.plan.classes,
        colours=["#" + bytes(colour).hex() for colour in class_colours(len(job.plan.classes))],
        size=layout.size if layout else None,
        mpp=layout.mpp if layout else None,
        tile=layout.tile if layout else None,
        revision=job.revision,
        scenes=scene_ids(job.file_id, job.scenes),
        summary=read_record(files.results / (job.stem + SUMMARY), Summary) if job.state == "done" else None,
    )
