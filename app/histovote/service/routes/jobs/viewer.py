"""What a viewer needs of a slide: its Deep Zoom image, and the answers so far."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from fastapi import Query, Response
from pydantic import Field

from histovote.model.ood.reasons import REASONS
from histovote.model.results import Identity
from histovote.records import Record
from histovote.service.errors import HttpError, json_response
from histovote.service.jobs.slides.records import Layout, SlideJob
from histovote.service.jobs.slides.row_file import Rows
from histovote.service.jobs.slides.tables import read_answers
from histovote.service.jobs.workspace import DamagedJobError
from histovote.service.routes.jobs.dependencies import Jobs, SlideId, Viewed, new_router
from histovote.slides.deep_zoom import descriptor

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
    """For each rejected tile."""


class TileNumbers(Record):
    tiles: list[int]


@router.get("/slides/{id}/answers", response_model=Answers)
def read_tile_answers(jobs: Jobs, id: SlideId, start: Annotated[int, Query(ge=0, le=2**31)] = 0) -> Response:
    """Up to 50,000 of the tiles that have an answer. Ask again from `stop`, or from 0 if `revision` has grown."""
    job = jobs.get(id)
    files, rows, columns = jobs.files(job), np.empty(0), {}
    with suppress(DamagedJobError):  # There are no answers yet, or they have just started over.
        rows = files.answers.read(start, MAX_ROWS)
    if job.layout and len(rows):
        columns = _columns(rows, files.corners.read_whole(job.layout.tiles)[start : start + len(rows)], start)
    answers = Answers(
        revision=job.revision,
        model=job.plan.model,
        classes=job.plan.classes,
        total=job.layout.tiles if job.layout else None,
        start=start,
        stop=start + len(columns.get("label", ())),
        **columns,
    )
    return json_response(answers)


@router.get("/slides/{id}/uncertain")
def least_certain_tiles(jobs: Jobs, id: SlideId, limit: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 100) -> TileNumbers:
    """The tiles whose likeliest class has the lowest probability, lowest first. Rejected tiles are left out."""
    job = jobs.get(id)
    answers = read_answers(jobs.files(job).answers, len(job.plan.classes))
    order = np.argsort(answers.probabilities.max(1), stable=True)
    return TileNumbers(tiles=order[answers.labels[order] >= 0][:limit].tolist())


@router.get("/slides/{id}/slide.dzi", response_class=Response, responses={200: {"content": {"application/xml": {}}}})
def deep_zoom_descriptor(jobs: Jobs, id: SlideId) -> Response:
    """The slide as a Deep Zoom image, from when its job has a `size`."""
    return Response(descriptor(_layout(jobs.get(id)).size), media_type="application/xml")


@router.get(
    "/slides/{id}/slide_files/{level}/{column}_{row}.jpeg",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
async def deep_zoom_tile(jobs: Jobs, viewed: Viewed, id: SlideId, level: int, column: int, row: int) -> Response:
    _layout(job := await asyncio.to_thread(jobs.get, id))
    jpeg = await asyncio.to_thread((await viewed.get(job)).jpeg, level, column, row)
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


def _layout(job: SlideJob) -> Layout:
    if not job.layout:
        raise HttpError(409, "not_open", f"The job is {job.state}, and its slide has not been opened.")
    return job.layout


def _columns(rows: Rows, corners: Rows, start: int) -> dict[str, Any]:
    rejected, uncertain = np.flatnonzero(rows["rejections"]), np.flatnonzero(rows["uncertain"])
    plausible, sentences = rows["plausible"][uncertain], list(REASONS.values())
    ranked = np.argsort(-np.where(plausible, rows["probabilities"][uncertain], -1), stable=True).tolist()
    return {
        "x": corners["x"].tolist(),
        "y": corners["y"].tolist(),
        "label": rows["labels"].tolist(),
        "verdict": np.where(rows["rejections"], 2, rows["uncertain"]).tolist(),
        "probability": np.where(rows["rejections"], 0, rows["probabilities"].max(1)).astype(float).round(3).tolist(),
        "plausible": {
            tile: classes[:count]
            for tile, classes, count in zip((uncertain + start).tolist(), ranked, plausible.sum(1), strict=True)
        },
        "reason": {start + row: sentences[rows["rejections"][row]] for row in rejected.tolist()},
    }
