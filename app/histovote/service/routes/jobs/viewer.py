"""What a viewer needs of a slide: its Deep Zoom image, and the answers so far."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import numpy as np
from fastapi import Query, Request, Response
from pydantic import Field

from histovote.model.ood import SENTENCES
from histovote.model.results import Identity
from histovote.records import Record
from histovote.runtime.threads import pool
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Result
from histovote.service.jobs.runner import changed_tiles
from histovote.service.jobs.workspace import Workspace
from histovote.service.routes import gives, new_router
from histovote.service.routes.jobs import Offset, OfModel, SlideId, Store
from histovote.slides.deep_zoom import DeepZoom, descriptor
from histovote.slides.errors import reading
from histovote.slides.outputs.summary import TileAnswers
from histovote.slides.readers.open import open_slide
from histovote.slides.stored_scan import Layout, StoredScan

router = new_router(tag="Slide viewer")

MAX_ROWS = 50_000
_MOST_OPEN = 3
"""Each has a cache of decoded pixels."""
_IDLE_SECONDS = 60


_Reader = Callable[[tuple[int, int, int]], bytes | None]
"""Gives the JPEG at a level, column and row, or None once the slide has changed."""


class Answers(Record):
    """Columns for the tiles numbered from `start` up to `stop`. A tile keeps its number when the model changes."""

    revision: int
    model: Identity
    classes: list[str]
    total: int | None
    start: int
    stop: int
    x: list[int] = Field(default_factory=list)
    y: list[int] = Field(default_factory=list)
    """Each tile's corner, in the pixels of the largest Deep Zoom level."""
    label: list[int] = Field(default_factory=list)
    """A place in `classes`, or -1 for a rejected tile."""
    verdict: list[int] = Field(default_factory=list)
    """0 is confident, 1 uncertain and 2 rejected."""
    probability: list[float] = Field(default_factory=list)
    plausible: dict[int, list[int]] = Field(default_factory=dict)
    """For each uncertain tile, the classes that it may be of, likeliest first."""
    reason: dict[int, str] = Field(default_factory=dict)
    """For each tile that is rejected, or is uncertain for a reason beyond its probabilities."""


class TileNumbers(Record):
    tiles: list[int]


@router.get("/slides/{id}/answers")
def read_tile_answers(workspace: Store, id: SlideId, start: Offset = 0, model: OfModel = None) -> Answers:
    """Up to 50,000 of the tiles that have an answer. Ask again from `stop`, or from 0 if `revision` has grown."""
    with workspace.db.reading():
        (slide, result), shown = workspace.find(id, model), workspace.find(id)[1]
    plan, columns = result.plan, {}
    with StoredScan(workspace.scan_path(result)) as stored:
        if found := stored.answers(plan.key, start):
            found = found[:MAX_ROWS]
            x, y, *_ = stored.boxes[start : start + len(found.labels)].T.tolist()
            columns = {"x": x, "y": y} | _columns(found, start)
        return Answers(
            # No label may be given by the numbers of other tiles than those that are shown.
            revision=slide.revision if plan.scan_file == shown.plan.scan_file else 0,
            model=plan.model,
            classes=plan.classes,
            total=stored.layout.tiles if stored.layout else None,
            start=start,
            stop=start + len(columns.get("label", ())),
            **columns,
        )


@router.get("/slides/{id}/uncertain")
def least_certain_tiles(
    workspace: Store, id: SlideId, limit: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 100, model: OfModel = None
) -> TileNumbers:
    """The tiles whose likeliest class has the lowest probability, lowest first. Rejected tiles are left out."""
    result = workspace.find(id, model)[1]
    with StoredScan(workspace.scan_path(result)) as stored:
        answers = stored.answers(result.plan.key) or TileAnswers.empty(0, 1)
    order = np.argsort(answers.probabilities.max(1), stable=True)
    return TileNumbers(tiles=order[answers.labels[order] >= 0][:limit].tolist())


@router.get("/slides/{id}/changed")
def list_changed_tiles(workspace: Store, id: SlideId, before: str, model: OfModel = None) -> TileNumbers:
    """The tiles that have another class than under the version `before`."""
    return TileNumbers(tiles=changed_tiles(workspace, workspace.find(id, model)[1], workspace.find(id, before)[1].plan))


@router.get("/slides/{id}/slide.dzi", response_class=Response, responses=gives("application/xml"))
def deep_zoom_descriptor(workspace: Store, id: SlideId) -> Response:
    """The slide as a Deep Zoom image, from when it has a `size`."""
    return Response(descriptor(_layout(workspace, workspace.find(id)[1]).geometry.size), media_type="application/xml")


@router.get(
    "/slides/{id}/slide_files/{level}/{column}_{row}.jpeg", response_class=Response, responses=gives("image/jpeg")
)
async def deep_zoom_tile(request: Request, id: SlideId, level: int, column: int, row: int) -> Response:
    jpeg = await request.app.state.open_slides.jpeg(id, (level, column, row))
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


def _columns(answers: TileAnswers, start: int) -> dict[str, Any]:
    rejected, uncertain = answers.labels < 0, np.flatnonzero(answers.uncertain)
    plausible = answers.plausible[uncertain]
    ranked = np.argsort(-np.where(plausible, answers.probabilities[uncertain], -1), stable=True).tolist()
    return {
        "label": answers.labels.tolist(),
        "verdict": np.where(rejected, 2, answers.uncertain).tolist(),
        "probability": np.where(rejected, 0, answers.probabilities.max(1)).astype(float).round(3).tolist(),
        "plausible": {
            tile: classes[:count]
            for tile, classes, count in zip((uncertain + start).tolist(), ranked, plausible.sum(1), strict=True)
        },
        "reason": {tile: SENTENCES[code] for tile, code in enumerate(answers.reasons.tolist(), start) if code},
    }


class OpenSlides:
    """The slides that are being viewed, which stay open since opening is slow. Used from the event loop alone."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._open: dict[str, tuple[asyncio.Future[_Reader], asyncio.TimerHandle]] = {}
        """The least recently used first."""

    async def jpeg(self, id: str, place: tuple[int, int, int]) -> bytes:
        """A slide that has changed is checked and opened again, so that other pixels are never shown under the map."""
        # A scan gives way between its batches to what waits for the shared pool, but not to other threads.
        while not (jpeg := await asyncio.wrap_future(pool().submit(await self._reader(id), place))):
            self.forget(id)
        return jpeg

    async def _reader(self, id: str) -> _Reader:
        loop = asyncio.get_running_loop()
        opening = self.forget(id) or loop.run_in_executor(None, _open, self._workspace, id)
        if len(self._open) == _MOST_OPEN:
            self.forget(next(iter(self._open)))
        self._open[id] = opening, loop.call_later(_IDLE_SECONDS, self.forget, id)
        try:
            return await asyncio.shield(opening)
        except Exception:
            self.forget(id)
            raise

    def forget(self, id: str) -> asyncio.Future[_Reader] | None:
        """The slide is closed when its last reader has finished."""
        opening, timer = self._open.pop(id, (None, None))
        if timer:
            timer.cancel()
        return opening


def _layout(workspace: Workspace, result: Result) -> Layout:
    if not (layout := workspace.progress(result)[0]):
        raise HttpError(409, "not_open", f"The job is {result.state}, and its slide has not been opened.")
    return layout


def _open(workspace: Workspace, id: str) -> _Reader:
    record, result = workspace.find(id)
    path, folder = workspace.slide_path(record.file_id, record.name, record.uploaded), workspace.folder(id)

    def stamp() -> object:
        """Far quicker than reading the records for each tile. A slide's folder goes when any process deletes it."""
        with suppress(OSError):
            return (now := path.stat()).st_ino, now.st_mtime_ns, now.st_ctime_ns, now.st_size, folder.exists()
        return None

    first, scene, scan = stamp(), workspace.scene(record, _layout(workspace, result)), result.plan.settings
    with StoredScan(workspace.scan_path(result)) as stored, ExitStack() as opened, reading():
        slide = opened.enter_context(open_slide(scene.path, scan.mpp, scan.tile_mpp, scene.number))
        zoom = DeepZoom(slide, stored.tissue.overview)
        weakref.finalize(zoom, opened.pop_all().close)
    return lambda place: zoom.jpeg(*place) if stamp() == first else None
