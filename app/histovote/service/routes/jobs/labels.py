"""Labelling tiles and images, and exporting the labels."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from PIL import Image
from pydantic import TypeAdapter

from histovote.errors import HistovoteError
from histovote.imaging.picture import Header
from histovote.imaging.preview import png_bytes
from histovote.imaging.windows import Windows
from histovote.records import Record
from histovote.runtime.work import PreparedImage, Queue
from histovote.service.errors import HttpError, openapi_errors
from histovote.service.jobs.corrections.labels import ImageLabel, Labels, class_for
from histovote.service.jobs.corrections.tiles import by_slide, export_csv, export_zip, list_examples
from histovote.service.json_bodies import read_json
from histovote.service.options import Mpp
from histovote.service.routes.jobs.dependencies import Jobs, SlideId, new_router
from histovote.service.routes.preview import NO_NETWORK, ONE_UPLOAD_OPENAPI, read_one_upload
from histovote.service.service import service_of

router = new_router("Corrections")

_Changes = dict[int, str | None]
_CHANGES_MB = 16
_BODY_ERRORS = openapi_errors(400, 408, 413, 415)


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


class LabelledImage(Record):
    image: str
    label: str
    previous: str | None


@router.get("/labels")
def list_labels(jobs: Jobs) -> AllLabels:
    slides = {job.id: names for job, names in Labels(jobs).of_slides(skip_damaged=True)}
    images = {image: each.label for image, each in Labels(jobs).of_images().items()}
    counts = Counter(images.values()) + Counter(name for names in slides.values() for name in names.values())
    return AllLabels(slides=slides, images=images, counts=counts)


@router.patch(
    "/slides/{id}/labels",
    responses=_BODY_ERRORS,
    openapi_extra={"requestBody": {"content": {"application/json": {"schema": TypeAdapter(_Changes).json_schema()}}}},
)
async def label_tiles(request: Request, jobs: Jobs, id: SlideId) -> Undo:
    """Send a class for each tile number, such as `{"12": "tumor", "13": null}`. `null` removes a label."""
    changes = await read_json(request, _Changes, "bad_labels", "Send a class for each tile number.", _CHANGES_MB)
    return Undo(previous=await asyncio.to_thread(Labels(jobs).change_tiles, id, changes))


@router.post("/labels/images", responses=_BODY_ERRORS, openapi_extra=ONE_UPLOAD_OPENAPI)
async def label_image(request: Request, jobs: Jobs, options: Annotated[ImageOptions, Query()]) -> LabelledImage:
    """Send one image, in the multipart field `files` or as the body. Its pixels are kept until its label is deleted."""
    service = service_of(request)
    with service.admit(request) as reservation:
        upload = await read_one_upload(request, reservation, service.settings)
        async with service.use_model(request, reservation, options.model or service.models.default_ref, 1) as model:
            name = class_for(options.label, model.classes)

            def prepare(_: int, header: Header) -> Windows:
                windows = model.prepare(header, options.mpp)
                return replace(windows, tops=windows.tops[:1], lefts=windows.lefts[:1])

            png, mpp = (await service.run(Queue(NO_NETWORK), [upload], prepare, _encode, reservation)).only()
        label = ImageLabel(label=name, mpp=mpp)
        image, previous = await asyncio.to_thread(Labels(jobs).label_image, upload.data, png, label)
    return LabelledImage(image=image, label=name, previous=previous)


@router.delete("/labels/images/{image}", status_code=204, response_class=Response)
def delete_image_label(jobs: Jobs, image: str) -> None:
    """Remove the label, and the image's pixels."""
    Labels(jobs).remove_image(image)


@router.get("/labels.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_labels(jobs: Jobs) -> Response:
    """The table alone. `labels.zip` also has the tiles that it names."""
    return Response(export_csv(list_examples(Labels(jobs))), media_type="text/csv", headers=_download("labels.csv"))


@router.get("/labels.zip", response_class=Response, responses={200: {"content": {"application/zip": {}}}})
def export_labelled_tiles(jobs: Jobs) -> Response:
    """`labels.csv` and its tiles. Unpacked, it is data for `histovote train`."""
    examples = list_examples(Labels(jobs))
    # Once the archive has begun, a fault could only cut it short.
    for job, _ in by_slide(examples):
        if job and job.layout:
            jobs.files(job).corners.read_whole(job.layout.tiles)
            try:
                jobs.scene(job)
            except HistovoteError as error:
                message = f"The tiles of {job.name} (job {job.id}) can't be read. {error.message}"
                raise HttpError(409, error.code, jobs.workspace.for_client(message)) from None
    pieces = export_zip(Labels(jobs), examples)
    return StreamingResponse(pieces, media_type="application/zip", headers=_download("labels.zip"))


def _encode(images: Sequence[PreparedImage], _: object) -> list[tuple[bytes, float | None]]:
    return [(png_bytes(Image.fromarray(each.windows.pixels)), each.windows.mpp) for each in images]


def _download(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}
