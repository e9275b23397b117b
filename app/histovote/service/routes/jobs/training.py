"""Training a version from the labels, and promoting it to be the default."""

import asyncio
from typing import Annotated

from fastapi import Query, Request

from histovote.errors import InputError
from histovote.records import Record
from histovote.registry import Version
from histovote.service.errors import HttpError
from histovote.service.jobs.corrections.labels import Labels
from histovote.service.jobs.corrections.rounds import Round, Rounds
from histovote.service.jobs.slides.store import SlideJobs, new_id
from histovote.service.models.registry import ref_of
from histovote.service.monitoring.logs import log
from histovote.service.routes.jobs.dependencies import Jobs, new_router
from histovote.service.routes.models import resolve_version
from histovote.service.service import Service, service_of

router = new_router("Corrections")

_SWITCH_SECONDS = 30


class TrainingOptions(Record):
    model: str | None = None
    """The model to correct. By default, that of `slide`, or else the service's."""
    slide: str | None = None
    """A slide to redraw first. Slides that have labels are redrawn anyway."""


class Latest(Record):
    training: Round | None


class Promotion(Record):
    model: str | None
    """The version that answers in place of the service's --model."""


@router.post("/training", status_code=202)
async def start_training(request: Request, jobs: Jobs, options: Annotated[TrainingOptions, Query()]) -> Round:
    """Publish a corrected version in the workspace, and redraw the maps with it. It does not become the default."""
    service, labels = service_of(request), Labels(jobs)
    of_slide = ref_of((await asyncio.to_thread(jobs.get, options.slide)).plan.model) if options.slide else None
    version = await resolve_version(service, options.model or of_slide or service.models.default_ref)

    def start() -> Round:
        if not labels.of_images() and not labels.of_slides():
            raise InputError("no_labels", "Nothing has a label yet. Give some tiles a class first.")
        round = Round(id=new_id(), base=str(jobs.workspace.registry.base_of(version)), slide=options.slide)
        Rounds(jobs.workspace).start(round)
        return round

    return await asyncio.to_thread(start)


@router.get("/training")
def read_training(jobs: Jobs) -> Latest:
    """The latest round of training: its progress, and then what it changed."""
    return Latest(training=Rounds(jobs.workspace).latest())


@router.get("/promotion")
def read_promotion(jobs: Jobs) -> Promotion:
    return Promotion(model=jobs.workspace.registry.promoted())


@router.put("/promotion")
async def promote(request: Request, jobs: Jobs, model: Annotated[str, Query(description="`name@3`.")]) -> Promotion:
    """Make a version answer the requests that name no model, also after a restart."""
    service = service_of(request)
    version = await resolve_version(service, model)
    async with service.models.use(str(version)):
        return await _switch(service, jobs, version)


@router.delete("/promotion")
async def take_back_promotion(request: Request, jobs: Jobs) -> Promotion:
    """Make the service's --model the default again."""
    service = service_of(request)
    async with service.models.use(service.settings.ref):
        return await _switch(service, jobs, None)


async def _switch(service: Service, jobs: SlideJobs, version: Version | None) -> Promotion:
    """The model cache follows the workspace as it does the registry. This answers once it has."""

    def save() -> None:
        with jobs.workspace.locked():
            jobs.workspace.registry.promote(version)

    await asyncio.to_thread(save)
    wanted = str(version or service.settings.ref)
    try:
        async with asyncio.timeout(_SWITCH_SECONDS + service.settings.poll_interval):
            while service.models.default_ref != wanted:
                await asyncio.sleep(0.02)
    except TimeoutError:
        raise HttpError(503, "not_switched", f"{wanted} is not yet the default. The log says why.") from None
    log("promoted", model=wanted)
    return Promotion(model=str(version) if version else None)
