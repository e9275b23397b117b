"""Annotations, patients and ratios, and the tables that follow from them."""

import asyncio
import pathlib
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field

from histovote.errors import NotFoundError
from histovote.records import Record
from histovote.service.jobs.records import Result, Slide
from histovote.service.jobs.workspace import Workspace
from histovote.service.routes import files_body, gives, new_router
from histovote.service.routes.jobs import OfModel, SlideId, Store, attachment, json_body, with_upload
from histovote.service.routes.jobs.slides import SlideStatus, status
from histovote.service.service import read_json, service_of
from histovote.slide_models.summary import SlideSummary
from histovote.slides.annotations import check_on_slide, read_areas
from histovote.slides.cohort.tables import Study, Tables, make_tables
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.folder import POOLED
from histovote.slides.outputs.summary import SlideFailure

router = new_router(tag="Annotations, patients and ratios")

OneSlide = Annotated[str | None, Query(description="The `id` of the one slide whose rows are wanted.")]


class StudyChanges(Record):
    patients: dict[str, Annotated[str, Field(min_length=1, max_length=200)] | None] = Field(default_factory=dict)
    """By a slide's name. The others stay, and `null` removes one."""
    ratios: list[Annotated[str, Field(max_length=1000)]] | None = Field(default=None, max_length=100)
    """Each as `NAME=A/(A+B)`, and perhaps ` in ZONE`. They replace the earlier ones."""
    zones: list[Annotated[str, Field(max_length=1000)]] | None = Field(default=None, max_length=10)
    """Each as `CLASS` for its bed, or `NAME=CLASS:FROM..TO` for a band, in µm. They replace the earlier ones."""
    hotspot: float | None = None
    """The diameter in µm of the field in which each ratio's highest value is found."""
    min_ratio_area: float | None = Field(default=None, ge=0)
    """In mm². A ratio with a smaller denominator is left empty."""


@router.put("/slides/{id}/annotations", status_code=202, openapi_extra=files_body(1))
async def annotate_slide(request: Request, workspace: Store, id: SlideId) -> SlideStatus:
    """Send QuPath's GeoJSON, or ASAP's or Aperio's XML. Results are then of that tissue, with no new scan."""

    def annotate(file: pathlib.Path) -> SlideStatus:
        layout = workspace.progress(workspace.find(id)[1])[0]
        area = read_areas(file, layout.geometry.origin if layout else (0, 0)).area
        if layout:
            check_on_slide(area, layout.geometry.size)
        workspace.annotate(id, file)
        return status(workspace, id)

    return await with_upload(request, workspace, annotate)


@router.get("/slides/{id}/annotations", response_class=FileResponse)
def read_annotations(workspace: Store, id: SlideId) -> Response:
    if not (sha256 := workspace.find(id)[0].annotations):
        raise NotFoundError("no_annotations", "The slide has no annotations.")
    return FileResponse(workspace.annotations_path(id, sha256), media_type="text/plain")


@router.delete("/slides/{id}/annotations", status_code=202)
def remove_annotations(workspace: Store, id: SlideId) -> SlideStatus:
    workspace.annotate(id, None)
    return status(workspace, id)


@router.get("/study")
def read_study(workspace: Store) -> Study:
    """Each slide's patient, and the ratios and zones."""
    return workspace.study()


@router.patch("/study", openapi_extra=json_body(StudyChanges))
async def change_study(request: Request, workspace: Store) -> Study:
    changes = await read_json(
        request, StudyChanges, "bad_study", "Send patients, ratios, zones, hotspot or min_ratio_area."
    )
    classes = set(service_of(request).models.default.classes)

    def change() -> Study:
        classes.update(name for each in workspace.db.select(Result) for name in each.plan.classes)
        given = {name: value for name, value in changes if name != "patients" and value is not None}
        parsed = Study.of(classes=sorted(classes), earlier=workspace.study(), **given)
        named = {name: getattr(parsed, name) for name in changes.model_fields_set}
        with workspace.db.changing():
            patients = workspace.study().patients | changes.patients
            return workspace.change_study(named | {"patients": {name: each for name, each in patients.items() if each}})

    return await asyncio.to_thread(change)


@router.put("/study/patients", openapi_extra=files_body(1))
async def replace_patients(request: Request, workspace: Store) -> Study:
    """Send a CSV or a workbook with the columns `slide` and `patient`."""
    study = await with_upload(request, workspace, lambda file: Study.of(patients=file))
    return await asyncio.to_thread(workspace.change_study, {"patients": study.patients, "columns": study.columns})


@router.get("/cohort")
def read_cohort(workspace: Store, slide: OneSlide = None, model: OfModel = None) -> dict[str, Any]:
    """The `columns` and `rows` of the tables of `slides`, `annotations` and `patients`, and `warnings`."""
    tables = _tables(workspace, slide, model)
    parts = {name: vars(getattr(tables, name)) for name in ("slides", "annotations", "patients")}
    return parts | {"warnings": tables.warnings}


@router.get("/cohort{table}csv", response_class=Response, responses=gives("text/csv"))
def export_cohort(
    workspace: Store, table: Literal[".", ".annotations.", ".patients."], slide: OneSlide = None, model: OfModel = None
) -> Response:
    """`cohort.csv`, `cohort.annotations.csv` or `cohort.patients.csv`, as `histovote slide` writes them."""
    text = getattr(_tables(workspace, slide, model), table.strip(".") or "slides").csv()
    return Response(text, media_type="text/csv", headers=attachment(f"cohort{table}csv"))


def _tables(workspace: Workspace, only: str | None, model: str | None) -> Tables:
    """A slide with no result yet is in them too, so that its patient is known to lack it."""
    summaries: dict[str, Any] = {}
    failures, folders, chosen = {}, {}, [workspace.find(only)[0]] if only else workspace.db.select(Slide)
    ref, stems = model and str(workspace.registry.resolve(model)), Counter(each.stem for each in chosen)
    for slide in chosen:
        name, cause = slide.stem if stems[slide.stem] == 1 else f"{slide.stem}-{slide.id}", None
        with suppress(NotFoundError):
            result = workspace.find(slide.id, ref)[1]
            if summary := workspace.summary(slide, result):
                summaries[name], folders[name] = summary, workspace.folder(result.id) / (slide.stem + POOLED)
                continue
            cause = result.error
        code, message = (cause.code, cause.message) if cause else ("not_done", "It has no such result yet.")
        failures[name] = SlideFailure(slide=SlideFile(path=slide.name, scene=slide.scene), code=code, message=message)
    # A table holds one kind of result: that of the newest slide that has one.
    newest = next(reversed(summaries.values()), None)
    for name in [name for name, each in summaries.items() if type(each) is not type(newest)]:
        message = "It shows the result of another kind of model. Name the `model` whose table is wanted."
        failures[name] = SlideFailure(slide=summaries.pop(name).slide, code="other_kind", message=message)
    if isinstance(newest, SlideSummary):
        from histovote.slide_models import answers

        loaded = workspace.registry.find(newest.model).open_slide_model()
        return answers.make_tables(summaries, failures, workspace.study(), loaded, lambda name: np.load(folders[name]))
    return make_tables(summaries, failures, workspace.study())
