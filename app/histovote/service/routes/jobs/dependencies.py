"""What these routes share."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request

from histovote.service.errors import openapi_errors
from histovote.service.jobs.slides.open_slides import OpenSlides
from histovote.service.jobs.slides.store import SlideJobs
from histovote.service.jobs.workspace import Workspace
from histovote.service.service import service_of


async def _jobs(request: Request) -> SlideJobs:
    return SlideJobs(Workspace.of(service_of(request).settings))


Jobs = Annotated[SlideJobs, Depends(_jobs)]
SlideId = Annotated[str, Path(description="The `id` of a slide job.")]


async def _open_slides(request: Request, jobs: Jobs) -> OpenSlides:
    state = request.app.state
    if not hasattr(state, "open_slides"):
        state.open_slides = OpenSlides(jobs)
    slides: OpenSlides = state.open_slides
    return slides


Viewed = Annotated[OpenSlides, Depends(_open_slides)]


def new_router(tag: str) -> APIRouter:
    errors = openapi_errors(401, 404, 409, 422, 503, 507)
    return APIRouter(prefix="/api/v1", tags=[tag], responses=errors)
