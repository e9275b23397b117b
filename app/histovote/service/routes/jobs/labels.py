"""Labelling tiles and images, and exporting the labels."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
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
from histovote.records import Record
from histovote.runtime.work import PreparedImage
from histovote.service.jobs.labels import Labels, class_for
from histovote.service.jobs.records import Label
from histovote.service.routes.jobs.dependencies import (
    FILE_BODY,
    Limit,
    Offset,
    SlideId,
    Store,
    attachment,
    json_body,
    new_router,
)
from histovote.service.service import NO_NETWORK, Admitted, Mpp, read_json, service_of
from histovote.service.settings import MB
from histovote.service.uploads import BINARY

router = new_router("Corrections")

_Changes = dict[int, str | None]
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
def list_labels(slides: Store) -> AllLabels:
    labels, of_slides = slides.db.select(Label), defaultdict[str, dict[int, str]](dict)
    for label in labels:
        if label.slide:
            of_slides[label.slide][label.tile] = label.label
    images = {each.id: each.label for each in labels if not each.slide}
    return AllLabels(slides=of_slides, images=images, counts=Counter(each.label for each in labels))


@router.patch("/slides/{id}/labels", **json_body(_Changes))
async def label_tiles(request: Request, slides: Store, id: SlideId, revision: int = 1) -> Undo:
    """Send a class for each tile number, such as `{"12": "tumor", "13": null}`. `null` removes a label.

    `revision` is that of the answers which gave the numbers. It is needed once a slide has been cut into other tiles.
    """
    changes = await read_json(request, _Changes, "bad_labels", "Send a class for each tile number.", _CHANGES_MB)
    if len(changes) > _MOST_CHANGES:
        raise InputError("bad_labels", f"Send at most {_MOST_CHANGES:,} labels in each request.")
    return Undo(previous=await asyncio.to_thread(Labels(slides).change_tiles, id, changes, revision))


@router.post("/labels/images", **FILE_BODY)
async def label_image(request: Request, slides: Store, options: Annotated[ImageOptions, Query()]) -> LabelledImage:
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
        async with admitted.model(options.model or service.models.default_ref) as model:
            name = class_for(options.label, model.classes)
            png = (await admitted.run(NO_NETWORK, [upload], prepare, _encode)).only()
        label = Label(id="", label=name, name=options.name, mpp=options.mpp, own_mpp=own_mpp)
        image, previous = await asyncio.to_thread(Labels(slides).label_image, upload.data, png, label)
    return LabelledImage(image=image, label=name, previous=previous)


@router.get("/labels/images")
def list_labelled_images(slides: Store, offset: Offset = 0, limit: Limit = 100) -> ImageList:
    """Newest first. The labels that were kept of deleted slides are among them."""
    images = slides.db.select(Label, "slide IS NULL", order="DESC", limit=limit, offset=offset)
    return ImageList(images=images, total=slides.db.count(Label, "slide IS NULL"))


@router.patch("/labels/images", status_code=204, response_class=Response, **json_body(ImageChanges))
async def change_labelled_images(request: Request, slides: Store) -> None:
    """Give some labelled images another class, or correct their scale."""
    asked = await read_json(request, ImageChanges, "bad_labels", "Send `images`, and their `label` or `mpp`.")
    changes = asked.model_dump(include={"mpp"}, exclude_unset=True)
    if asked.label is not None:
        changes["label"] = class_for(asked.label, service_of(request).models.default.classes)

    def change() -> None:
        with slides.db.changing():
            for image in asked.images:
                slides.db.save(Labels(slides).image(image), **changes)

    await asyncio.to_thread(change)


@router.get("/labels/images/{image}", response_class=Response, responses={200: {"content": {"image/png": BINARY}}})
def read_labelled_image(slides: Store, image: str) -> Response:
    return Response(Labels(slides).png(Labels(slides).image(image)), media_type="image/png")


@router.delete("/labels/images/{image}", status_code=204, response_class=Response)
def delete_image_label(slides: Store, image: str) -> None:
    """Remove the label, and the image's pixels."""
    slides.db.delete(Labels(slides).image(image))


@router.get("/labels.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_labels(slides: Store) -> Response:
    """The table alone. `labels.zip` also has the tiles that it names."""
    Labels(slides).keep_pixels()
    return Response(Labels(slides).export_csv(), media_type="text/csv", headers=attachment("labels.csv"))


@router.get("/labels.zip", response_class=Response, responses={200: {"content": {"application/zip": {}}}})
def export_labelled_tiles(slides: Store) -> Response:
    """`labels.csv` and its tiles. Unpacked, it is data for `histovote train`."""
    Labels(slides).keep_pixels()
    # It is whole before it is sent, so no change can cut it short, and no slow client holds up a change.
    file = SpooledTemporaryFile(32 * MB, dir=str(slides.workspace.scratch()))  # noqa: SIM115
    Labels(slides).export_zip(file)

    def pieces() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(lambda: file.read(MB), b"")

    headers = attachment("labels.zip") | {"Content-Length": str(file.tell())}
    return StreamingResponse(pieces(), media_type="application/zip", headers=headers)


def _encode(images: Sequence[PreparedImage], _: object) -> list[bytes]:
    return [png_bytes(Image.fromarray(each.windows.pixels)) for each in images]
