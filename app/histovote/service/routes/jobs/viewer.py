"""What a viewer needs of a slide: its Deep Zoom image, and the answers so far."""

from typing import Annotated, Any

import numpy as np
from fastapi import Query, Request, Response
from pydantic import Field

from histovote.model.ood import SENTENCES
from histovote.model.results import Identity
from histovote.records import Record
from histovote.service.errors import json_response
from histovote.service.jobs.open_slides import layout_of
from histovote.service.jobs.runner import changed_tiles
from histovote.service.routes.jobs import Offset, OfModel, SlideId, Store, new_router
from histovote.slides.deep_zoom import descriptor
from histovote.slides.outputs.summary import TileAnswers
from histovote.slides.stored_scan import StoredScan

router = new_router("Slide viewer")

MAX_ROWS = 50_000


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


@router.get("/slides/{id}/answers", response_model=Answers)
def read_tile_answers(workspace: Store, id: SlideId, start: Offset = 0, model: OfModel = None) -> Response:
    """Up to 50,000 of the tiles that have an answer. Ask again from `stop`, or from 0 if `revision` has grown."""
    with workspace.db.reading():
        (slide, result), shown = workspace.find(id, model), workspace.find(id)[1]
    plan, columns = result.plan, {}
    with StoredScan(workspace.scan_path(result)) as stored:
        if found := stored.answers(plan.key, start):
            found = found[:MAX_ROWS]
            x, y, *_ = stored.boxes[start : start + len(found.labels)].T.tolist()
            columns = {"x": x, "y": y} | _columns(found, start)
        answers = Answers(
            # No label may be given by the numbers of other tiles than those that are shown.
            revision=slide.revision if plan.scan_file == shown.plan.scan_file else 0,
            model=plan.model,
            classes=plan.classes,
            total=stored.layout.tiles if stored.layout else None,
            start=start,
            stop=start + len(columns.get("label", ())),
            **columns,
        )
    return json_response(answers)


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


@router.get("/slides/{id}/slide.dzi", response_class=Response, responses={200: {"content": {"application/xml": {}}}})
def deep_zoom_descriptor(workspace: Store, id: SlideId) -> Response:
    """The slide as a Deep Zoom image, from when it has a `size`."""
    return Response(descriptor(layout_of(workspace, workspace.find(id)[1]).geometry.size), media_type="application/xml")


@router.get(
    "/slides/{id}/slide_files/{level}/{column}_{row}.jpeg",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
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
