"""Sending slides, following their scans, choosing among their results, and fetching their files."""

import asyncio
import os
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from fastapi.responses import FileResponse

from histovote.colours import class_colours
from histovote.errors import HistovoteError, NotFoundError
from histovote.model.results import Identity
from histovote.records import Record
from histovote.safe_paths import valid_utf8
from histovote.service.errors import Cause, HttpError
from histovote.service.jobs.records import Label, Plan, Slide, SlideOptions, State, scene_ids
from histovote.service.jobs.upload import add_by_path, receive_slide
from histovote.service.jobs.workspace import Workspace
from histovote.service.middleware import add_log_fields
from histovote.service.registry import ref_of
from histovote.service.routes import BINARY, new_router
from histovote.service.routes.jobs import Limit, Offset, OfModel, SlideId, Store
from histovote.service.service import service_of
from histovote.service.settings import MB
from histovote.slide_models.summary import SlideSummary
from histovote.slides.errors import reading
from histovote.slides.outputs.summary import Summary
from histovote.slides.readers.find import is_slide

router = new_router(tag="Slides")

_TYPES = {".csv": "text/csv", ".geojson": "application/geo+json"}
_FORM = {"schema": {"type": "object", "properties": {"file": BINARY["schema"]}}}


class ScanOptions(SlideOptions):
    model: str | None = None
    """`name`, `name@3` or `name@alias`."""


class NewSlideOptions(ScanOptions):
    path: str | None = None
    """A slide below the service's --slides folder, in place of an upload."""


class TileCount(Record):
    done: int
    total: int | None
    """None until the slide's tissue has been found."""


class ResultState(Record):
    model: Identity
    state: State
    error: Cause | None


class SlideStatus(ResultState):
    """A slide with one of its results."""

    id: str
    name: str
    created: datetime
    progress: TileCount
    classes: list[str]
    colours: list[str]
    options: dict[str, Any]
    """Those that were given for this slide."""
    size: tuple[int, int] | None = None
    """The slide's width and height, in pixels."""
    mpp: tuple[float, float] | None = None
    tile: tuple[int, int] | None = None
    """A tile's width and height, in the slide's pixels."""
    revision: int
    """Grows whenever other answers are shown."""
    scenes: list[str]
    """The ids of its file's scenes."""
    labels: int
    annotated: bool
    summary: Summary | SlideSummary | None
    warnings: list[str]
    files: list[str]
    results: list[ResultState]
    """Oldest first."""
    file_error: Cause | None = None
    """Why its file can't be read any more. Lists leave this out."""


class SlideList(Record):
    slides: list[SlideStatus]
    """Newest first."""
    total: int
    folder: bool
    """Whether the service has a --slides folder."""
    used_mb: int
    limit_mb: int
    max_slide_mb: int


class FolderList(Record):
    folders: list[str]
    files: list[str]


@router.get("/revision")
def read_revision(workspace: Store) -> dict[str, int]:
    """A number that grows with every change to the workspace, but for a scan's progress."""
    return {"revision": workspace.db.revision()}


@router.post("/slides", status_code=202, openapi_extra={"requestBody": {"content": {"multipart/form-data": _FORM}}})
async def add_slide(request: Request, workspace: Store, options: Annotated[NewSlideOptions, Query()]) -> SlideStatus:
    """Send a slide in the multipart field `file`, or give its `path`. Each scene of a file becomes a slide.

    For a slide model it may also be an HDF5 file of features, and the `summary` is the slide's answer.
    """
    service = service_of(request)
    version = await service.resolve(options.model or service.models.default_ref)
    plan = await asyncio.to_thread(Plan.of, workspace.registry, version, _named(request, options))
    if options.path is None:
        id = await receive_slide(request, workspace, service.settings, plan)
    elif request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HttpError(422, "one_slide", "Send a file or give a path, not both.")
    else:
        id = await asyncio.to_thread(add_by_path, workspace, options.path, plan)
    add_log_fields(request.scope, slide=id, model=str(version))
    return await asyncio.to_thread(status, workspace, id)


@router.get("/slides")
def list_slides(request: Request, workspace: Store, offset: Offset = 0, limit: Limit = 100) -> SlideList:
    """One page of the slides, and the room that is left."""
    listed = []
    for slide in workspace.db.select(Slide, order="DESC", limit=limit, offset=offset):
        with suppress(NotFoundError):
            listed.append(status(workspace, slide.id))
    return SlideList(
        slides=listed,
        total=workspace.db.count(Slide),
        folder=workspace.slide_folder is not None,
        used_mb=round(workspace.used_bytes() / MB),
        limit_mb=workspace.limit_mb,
        max_slide_mb=service_of(request).settings.max_slide_mb,
    )


@router.get("/slide-folder")
def list_slide_folder(workspace: Store, path: str = "") -> FolderList:
    """The folders and slides in one folder below --slides, each as its `path`."""
    root, folder = workspace.below_slide_folder(""), workspace.below_slide_folder(path)
    found: dict[str, Any] = {"folders": [], "files": []}
    with reading():
        names = sorted(name for name in os.listdir(folder) if name[0] != "." and valid_utf8(name) == name)  # noqa: PTH208
    for relative in ((folder / name).relative_to(root).as_posix() for name in names):
        with suppress(HistovoteError):
            if (entry := workspace.below_slide_folder(relative)).is_dir() or is_slide(entry):
                found["folders" if entry.is_dir() else "files"].append(relative)
    return FolderList(**found)


@router.get("/slides/{id}")
def read_slide(workspace: Store, id: SlideId, model: OfModel = None) -> SlideStatus:
    """A slide's state and progress, and its summary once it is done."""
    found, (slide, result) = status(workspace, id, model), workspace.find(id, model)
    try:
        workspace.scene(slide, workspace.progress(result)[0])
    except HistovoteError as error:
        return found.model_copy(update={"file_error": workspace.cause(error)})
    return found


@router.delete("/slides/{id}", status_code=204, response_class=Response)
async def delete_slide(
    request: Request, workspace: Store, id: SlideId, labels: Literal["keep", "delete"] | None = None
) -> None:
    """Stop its scan, and remove its upload and results. If it has `labels`, say what becomes of them."""
    request.app.state.open_slides.forget(id)
    await asyncio.to_thread(workspace.delete, id, labels)


@router.post("/slides/{id}/cancel")
def cancel_scan(workspace: Store, id: SlideId) -> SlideStatus:
    """Stop the scan, and keep the slide and the answers so far. It ends as `failed`, with the code `cancelled`."""
    workspace.cancel(id)
    return status(workspace, id)


@router.post("/slides/{id}/scan", status_code=202)
def scan_again(
    request: Request, workspace: Store, id: SlideId, options: Annotated[ScanOptions, Query()]
) -> SlideStatus:
    """Go on with a scan, or show another model's result, or change options. An empty one, as in `?mpp=`, is cleared.

    A result that the slide has is shown at once, and no pixels are read for one that follows from its stored scan.
    """
    registry, earlier = workspace.registry, workspace.find(id)[1].plan
    version, kept = registry.resolve(options.model or ref_of(earlier.model)), earlier.options
    if registry.base_of(version).digest() != earlier.base.digest:
        shared = {"mpp", "min_tissue"} if version.is_slide_model else {"mpp", "cascade", "min_tissue"}
        kept = {name: kept[name] for name in kept.keys() & shared}
    workspace.show(id, Plan.of(registry, version, kept | _named(request, options)))
    return status(workspace, id)


@router.get("/slides/{id}/{file}", response_class=FileResponse)
def read_slide_file(workspace: Store, id: SlideId, file: str, model: OfModel = None) -> Response:
    """One of the slide's `files`, such as `tiles.csv` or `map.png`. They are those that `histovote slide` writes."""
    slide, result = workspace.find(id, model)
    if result.state != "done":
        raise HttpError(409, "not_done", f"The job is {result.state}. Its files are there once it is done.")
    if (files := _files(slide, workspace.summary(slide, result))) and file not in files:
        raise HttpError(404, "not_found", f"The slide's files are {', '.join(files)}.")
    if not files or not (path := workspace.folder(result.id) / f"{slide.stem}.{file}").is_file():
        raise HttpError(409, "damaged_job", f"The slide has lost files. To write them again, POST slides/{id}/scan.")
    headers = {"Cache-Control": "private, no-cache"}
    return FileResponse(path, media_type=_TYPES.get(path.suffix), filename=path.name, headers=headers)


def status(workspace: Workspace, id: str, model: str | None = None) -> SlideStatus:
    slide, result = workspace.find(id, model)
    (layout, done), summary, plan = workspace.progress(result), workspace.summary(slide, result), result.plan
    return SlideStatus(
        id=id,
        name=f"{slide.name}, scene {slide.scene}" if slide.scene else slide.name,
        created=slide.created,
        model=plan.model,
        state=result.state,
        error=result.error,
        progress=TileCount(done=done, total=layout.tiles if layout else None),
        classes=plan.classes,
        colours=["#" + bytes(colour).hex() for colour in class_colours(len(plan.classes))],
        options=plan.options,
        **(layout.geometry.model_dump(include={"size", "mpp", "tile"}) if layout else {}),
        revision=slide.revision,
        scenes=scene_ids(slide.file_id, slide.scenes),
        labels=workspace.db.count(Label, "slide = ?", id),
        annotated=slide.annotations is not None,
        summary=summary,
        warnings=summary.warnings if summary else [],
        files=_files(slide, summary),
        results=[
            ResultState(model=each.plan.model, state=each.state, error=each.error) for each in workspace.results(id)
        ],
    )


def _files(slide: Slide, summary: Summary | SlideSummary | None) -> list[str]:
    return [*(name.removeprefix(f"{slide.stem}.") for name in summary.files), "summary.json"] if summary else []


def _named(request: Request, options: SlideOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in SlideOptions.model_fields if name in request.query_params}
