"""Correcting a model: labelling tiles and images, training versions from the labels, and promoting one."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from tempfile import SpooledTemporaryFile
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from PIL import Image
from pydantic import Field

from histovote.errors import InputError
from histovote.imaging.picture import Header
from histovote.imaging.preview import png_bytes
from histovote.imaging.windows import Windows
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.records import Record
from histovote.registry import Version
from histovote.runtime.work import PreparedImage
from histovote.service.errors import HttpError
from histovote.service.jobs import labels
from histovote.service.jobs.records import Label, Plan, Round
from histovote.service.jobs.training import cancel_round, latest_round, remove_trained, start_round
from histovote.service.jobs.workspace import Workspace
from histovote.service.monitoring import log
from histovote.service.registry import Promotion, identity_of, ref_of
from histovote.service.routes import files_body, gives, new_router
from histovote.service.routes.jobs import Limit, Offset, SlideId, Store, attachment, json_body
from histovote.service.service import NO_NETWORK, Admitted, Mpp, Service, read_json, service_of
from histovote.service.settings import MB

router = new_router(tag="Corrections")

_CHANGES_MB = 16
_MOST_CHANGES = 50_000


class AllLabels(Record):
    slides: dict[str, dict[int, str]]
    """By slide id, and then by tile number."""
    images: dict[str, str]
    """By the SHA-256 of the image's file."""
    counts: dict[str, int]


class Undo(Record):
    previous: dict[int, str | None]
    """Send this as the next change to undo this one."""


class ImageOptions(Record):
    label: str
    """One of the model's classes, or a new one."""
    mpp: Mpp | None = None
    """The image's micrometres per pixel, in place of what its file says."""
    model: str | None = None
    """The model that the label is for, if not the default one."""
    name: str = Field(default="", max_length=255)
    """What lists call the image."""


class ImageChanges(Record):
    images: list[str] = Field(max_length=10_000, fail_fast=True)
    label: str | None = None
    mpp: Mpp | None = None
    """`null` goes back to what each file said."""


class LabelledImage(Record):
    image: str
    label: str
    previous: str | None


class ImageList(Record):
    images: list[Label]
    total: int


@router.get("/labels")
def list_labels(workspace: Store) -> AllLabels:
    found, of_slides = workspace.db.select(Label), defaultdict[str, dict[int, str]](dict)
    for label in found:
        if label.slide:
            of_slides[label.slide][label.tile] = label.label
    images = {each.id: each.label for each in found if not each.slide}
    return AllLabels(slides=of_slides, images=images, counts=Counter(each.label for each in found))


@router.patch("/slides/{id}/labels", openapi_extra=json_body(labels.Changes))
async def label_tiles(request: Request, workspace: Store, id: SlideId, revision: int = 1) -> Undo:
    """Send a class for each tile number, such as `{"12": "tumor", "13": null}`. `null` removes a label.

    `revision` is that of the answers which gave the numbers. It is needed once a slide has been cut into other tiles.
    """
    changes = await read_json(request, labels.Changes, "bad_labels", "Send a class for each tile number.", _CHANGES_MB)
    if len(changes) > _MOST_CHANGES:
        raise InputError("bad_labels", f"Send at most {_MOST_CHANGES:,} labels in each request.")
    return Undo(previous=await asyncio.to_thread(labels.change_tiles, workspace, id, changes, revision))


@router.post("/labels/images", openapi_extra=files_body(1))
async def label_image(request: Request, workspace: Store, options: Annotated[ImageOptions, Query()]) -> LabelledImage:
    """Send one image, in the multipart field `files` or as the body. Its pixels are kept until its label is deleted."""
    service, own_mpp = service_of(request), None

    def prepare(header: Header) -> Windows:
        nonlocal own_mpp
        windows = model.prepare(header, options.mpp)
        with suppress(InputError):  # The file's scale may be corrupt.
            own_mpp = header.mpp if options.mpp else windows.mpp
        return replace(windows, tops=windows.tops[:1], lefts=windows.lefts[:1])

    with Admitted(request) as admitted:
        upload = await admitted.upload()
        model: Model = await admitted.model(options.model or service.models.default_ref)
        name = labels.class_for(options.label, model.classes)
        png = (await admitted.run(NO_NETWORK, [upload], prepare, _encode)).only()
        label = Label(id="", label=name, name=options.name, mpp=options.mpp, own_mpp=own_mpp)
        image, previous = await asyncio.to_thread(labels.add_image, workspace, upload.data, png, label)
    return LabelledImage(image=image, label=name, previous=previous)


@router.get("/labels/images")
def list_labelled_images(workspace: Store, offset: Offset = 0, limit: Limit = 100) -> ImageList:
    """Newest first. The labels that were kept of deleted slides are among them."""
    images = workspace.db.select(Label, "slide IS NULL", order="DESC", limit=limit, offset=offset)
    return ImageList(images=images, total=workspace.db.count(Label, "slide IS NULL"))


@router.patch("/labels/images", status_code=204, response_class=Response, openapi_extra=json_body(ImageChanges))
async def change_labelled_images(request: Request, workspace: Store) -> None:
    """Give some labelled images another class, or correct their scale."""
    asked = await read_json(request, ImageChanges, "bad_labels", "Send `images`, and their `label` or `mpp`.")
    changes = asked.model_dump(include={"mpp"}, exclude_unset=True)
    if asked.label is not None:
        changes["label"] = labels.class_for(asked.label, service_of(request).models.default.classes)

    def change() -> None:
        with workspace.db.changing():
            for image in asked.images:
                workspace.db.save(labels.image_label(workspace.db, image), **changes)

    await asyncio.to_thread(change)


@router.get("/labels/images/{image}", response_class=Response, responses=gives("image/png"))
def read_labelled_image(workspace: Store, image: str) -> Response:
    return Response(labels.png_of(workspace.db, labels.image_label(workspace.db, image)), media_type="image/png")


@router.delete("/labels/images/{image}", status_code=204, response_class=Response)
def delete_image_label(workspace: Store, image: str) -> None:
    """Remove the label, and the image's pixels."""
    workspace.db.delete(labels.image_label(workspace.db, image))


@router.get("/labels.csv", response_class=Response, responses=gives("text/csv"))
def export_labels(workspace: Store) -> Response:
    """The table alone. `labels.zip` also has the tiles that it names."""
    labels.keep_pixels(workspace)
    return Response(labels.export_csv(workspace.db), media_type="text/csv", headers=attachment("labels.csv"))


@router.get("/labels.zip", response_class=Response, responses=gives("application/zip"))
def export_labelled_tiles(workspace: Store) -> Response:
    """`labels.csv` and its tiles. Unpacked, it is data for `histovote train`."""
    labels.keep_pixels(workspace)
    # It is whole before it is sent, so no change can cut it short, and no slow client holds up a change.
    file = SpooledTemporaryFile(32 * MB, dir=str(workspace.scratch()))  # noqa: SIM115
    with workspace.writing():
        labels.export_zip(workspace.db, file)

    def pieces() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(lambda: file.read(MB), b"")

    headers = attachment("labels.zip") | {"Content-Length": str(file.tell())}
    return StreamingResponse(pieces(), media_type="application/zip", headers=headers)


def _encode(images: Sequence[PreparedImage], _: object) -> list[bytes]:
    return [png_bytes(Image.fromarray(each.windows.pixels)) for each in images]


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
def start_training(request: Request, workspace: Store, options: Annotated[TrainingOptions, Query()]) -> Round:
    """Publish a corrected version in the workspace. Each labelled slide gets its result beside the one it shows."""
    registry, of_slide = workspace.registry, options.slide and ref_of(workspace.find(options.slide)[1].plan.model)
    version = registry.resolve(options.model or of_slide or service_of(request).models.default_ref)
    return start_round(workspace, registry.base_of(version), options.slide)


@router.get("/training")
def read_training(workspace: Store) -> Latest:
    """The latest round of training: its progress, and then what it changed."""
    return Latest(training=latest_round(workspace.db))


@router.post("/training/cancel")
def cancel_training(workspace: Store) -> Latest:
    """Stop training, or the redrawing that follows it."""
    cancel_round(workspace)
    return read_training(workspace)


@router.get("/versions")
def list_versions(request: Request, workspace: Store) -> VersionList:
    """The service's --model, the default, and the versions that were trained here with their bases."""
    service, registry = service_of(request), workspace.registry
    default, trained = service.models.default.identity, [*map(registry.versions, registry.trained_names())]
    versions = [version for each in trained for version in each]
    others = [registry.resolve(service.settings.ref), registry.find(default), *map(registry.base_of, versions)]
    rounds = {each.model: each for each in workspace.db.select(Round)}
    shown = Counter(each.plan.model for each in workspace.shown())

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
def remove_version(request: Request, workspace: Store, ref: str) -> None:
    """Remove a version that was trained here. The slides that show it go back to an earlier result."""
    version = workspace.registry.resolve(ref)
    with workspace.db.changing():
        removable = {each.ref for each in list_versions(request, workspace).versions if each.removable}
        if str(version) not in removable - {workspace.registry.promoted()}:
            raise HttpError(409, "version_in_use", f"{version} is the default, or was not trained in this workspace.")
        remove_trained(workspace, version)


@router.post("/versions/{ref}/show", status_code=202, response_class=Response)
def show_version(workspace: Store, ref: str) -> None:
    """Have every slide of the same base model show this version. Asking for another stops the redrawing."""
    registry = workspace.registry
    wanted = identity_of(version := registry.resolve(ref))
    with workspace.db.changing():
        base = registry.base_of(version).card()
        for shown in workspace.shown():
            if shown.plan.is_like(base) and shown.plan.model != wanted and not shown.error:
                workspace.show(shown.slide, Plan.of(registry, version, shown.plan.options))


@router.get("/promotion")
def read_promotion(workspace: Store) -> Promoted:
    return Promoted(model=workspace.registry.promoted())


@router.put("/promotion")
async def promote(request: Request, workspace: Store, model: str) -> Promoted:
    """Make a version, such as `name@3`, the default, also after a restart."""
    service = service_of(request)
    return await _switch(service, workspace, await service.resolve(model))


@router.delete("/promotion")
async def take_back_promotion(request: Request, workspace: Store) -> Promoted:
    """Make the service's --model the default again."""
    return await _switch(service_of(request), workspace, None)


async def _switch(service: Service, workspace: Workspace, version: Version | None) -> Promoted:
    promotion = Promotion(model=str(version) if version else None, instead_of=service.settings.ref)
    await service.models.load(wanted := promotion.model or service.settings.ref)  # One that can't be loaded is refused.
    await asyncio.to_thread(workspace.db.save, promotion)
    await service.models.follow_promotion()
    # Pages that saw the first change before the switch see this one too.
    await asyncio.to_thread(workspace.db.touch)
    log("promoted", model=wanted)
    return Promoted(model=promotion.model)
