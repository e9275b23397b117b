"""Training versions from the labels, comparing them, promoting one to be the default, and removing them."""

import asyncio
from collections import Counter
from datetime import datetime
from typing import Annotated

from fastapi import Query, Request, Response

from histovote.model.results import Identity
from histovote.records import Record
from histovote.registry import Version
from histovote.service.errors import HttpError
from histovote.service.jobs.records import Plan, Round
from histovote.service.jobs.rounds import Rounds
from histovote.service.jobs.slides import Slides
from histovote.service.monitoring import log
from histovote.service.registry import Promotion, identity_of, ref_of
from histovote.service.routes.jobs.dependencies import Store, new_router
from histovote.service.service import Service, service_of

router = new_router("Corrections")

_SWITCH_SECONDS = 30


class TrainingOptions(Record):
    model: str | None = None
    """The model to correct. By default, that of `slide`, or else the service's."""
    slide: str | None = None
    """A slide that is redrawn first, and then shows the new version."""


class Latest(Record):
    training: Round | None


class Promoted(Record):
    model: str | None
    """The version that answers in place of the service's --model."""


class ListedVersion(Record):
    ref: str
    model: Identity
    classes: list[str]
    created: datetime | None
    default: bool
    """Whether it answers the requests that name no model."""
    removable: bool
    slides: int
    """How many show its result."""
    training: Round | None


class VersionList(Record):
    versions: list[ListedVersion]


@router.post("/training", status_code=202)
def start_training(request: Request, slides: Store, options: Annotated[TrainingOptions, Query()]) -> Round:
    """Publish a corrected version in the workspace. Each labelled slide gets its result beside the one it shows."""
    registry, of_slide = slides.workspace.registry, options.slide and ref_of(slides.find(options.slide)[1].plan.model)
    version = registry.resolve(options.model or of_slide or service_of(request).models.default_ref)
    return Rounds(slides).start(registry.base_of(version), options.slide)


@router.get("/training")
def read_training(slides: Store) -> Latest:
    """The latest round of training: its progress, and then what it changed."""
    return Latest(training=Rounds(slides).latest())


@router.post("/training/cancel")
def cancel_training(slides: Store) -> Latest:
    """Stop training, or the redrawing that follows it."""
    Rounds(slides).cancel()
    return read_training(slides)


@router.get("/versions")
def list_versions(request: Request, slides: Store) -> VersionList:
    """The service's --model, the default, and the versions that were trained here with their bases."""
    service, registry = service_of(request), slides.workspace.registry
    default, trained = service.models.default.identity, [*map(registry.versions, registry.trained_names())]
    versions = [version for each in trained for version in each]
    others = [registry.resolve(service.settings.ref), registry.find(default), *map(registry.base_of, versions)]
    rounds = {each.model: each for each in slides.db.select(Round)}
    shown = Counter(each.plan.model for each in slides.shown())

    def listed(version: Version) -> ListedVersion:
        card, model = version.card(), identity_of(version)
        return ListedVersion(
            ref=str(version),
            model=model,
            classes=card.classes,
            created=card.created,
            default=model == default,
            removable=version in versions and version not in others[:2],
            slides=shown[model],
            training=rounds.get(model),
        )

    ordered = dict.fromkeys([*(each for each in others if each not in versions), *versions])
    return VersionList(versions=[*map(listed, ordered)])


@router.delete("/versions/{ref}", status_code=204, response_class=Response)
def remove_version(request: Request, slides: Store, ref: str) -> None:
    """Remove a version that was trained here. The slides that show it go back to an earlier result."""
    version = slides.workspace.registry.resolve(ref)
    with slides.db.changing():
        removable = {each.ref for each in list_versions(request, slides).versions if each.removable}
        if str(version) not in removable - {slides.workspace.registry.promoted()}:
            raise HttpError(409, "version_in_use", f"{version} is the default, or was not trained in this workspace.")
        Rounds(slides).remove_version(version)


@router.post("/versions/{ref}/show", status_code=202, response_class=Response)
def show_version(slides: Store, ref: str) -> None:
    """Have every slide of the same base model show this version. Asking for another stops the redrawing."""
    registry = slides.workspace.registry
    wanted = identity_of(version := registry.resolve(ref))
    with slides.db.changing():
        base = registry.base_of(version).card()
        for shown in slides.shown():
            if shown.plan.is_like(base) and shown.plan.model != wanted and not shown.error:
                slides.show(shown.slide, Plan.of(registry, version, shown.plan.options))


@router.get("/promotion")
def read_promotion(slides: Store) -> Promoted:
    return Promoted(model=slides.workspace.registry.promoted())


@router.put("/promotion")
async def promote(request: Request, slides: Store, model: Annotated[str, Query(description="`name@3`.")]) -> Promoted:
    """Make a version the default, also after a restart."""
    service = service_of(request)
    return await _switch(service, slides, await service.resolve(model))


@router.delete("/promotion")
async def take_back_promotion(request: Request, slides: Store) -> Promoted:
    """Make the service's --model the default again."""
    return await _switch(service_of(request), slides, None)


async def _switch(service: Service, slides: Slides, version: Version | None) -> Promoted:
    """The model cache follows the workspace as it does the registry. This answers once it has."""
    promotion = Promotion(model=str(version) if version else None, instead_of=service.settings.ref)
    async with service.models.use(wanted := promotion.model or service.settings.ref):
        await asyncio.to_thread(slides.db.save, promotion)
        try:
            async with asyncio.timeout(_SWITCH_SECONDS + service.settings.poll_interval):
                while service.models.default_ref != wanted:
                    await asyncio.sleep(0.02)
        except TimeoutError:
            raise HttpError(503, "not_switched", f"{wanted} is not yet the default. The log says why.") from None
    # Pages that saw the first change before the switch see this one too.
    await asyncio.to_thread(slides.db.touch)
    log("promoted", model=wanted)
    return Promoted(model=promotion.model)
