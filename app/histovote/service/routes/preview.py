"""An uploaded image as a PNG, so that a browser can show whatever a model can read."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from histovote.imaging.picture import Header
from histovote.imaging.preview import MAX_SIDE, png_bytes, shrink
from histovote.imaging.windows import Windows, cut_windows
from histovote.runtime.work import PreparedImage, Queue, Stage
from histovote.service.admission import Reservation
from histovote.service.errors import ErrorBody, HttpError, openapi_errors
from histovote.service.service import service_of
from histovote.service.settings import Settings
from histovote.service.uploads import FIELD, UPLOADS_OPENAPI, Upload, read_uploads, while_connected

router = APIRouter(prefix="/api/v1", tags=["Explain"])

NO_NETWORK = Stage(lambda tiles: tiles)
"""A preview goes through the pipeline for its limits on the large images that are held in memory."""

PNG_CONTENT = {"image/png": {"schema": {"type": "string", "format": "binary"}}}
ONE_UPLOAD_OPENAPI = deepcopy(UPLOADS_OPENAPI)
ONE_UPLOAD_OPENAPI["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"][FIELD]["maxItems"] = 1


async def read_one_upload(request: Request, reservation: Reservation, settings: Settings) -> Upload:
    first, *others = await read_uploads(request, reservation, settings)
    if others:
        raise HttpError(422, "one_image", f"This route takes one image a request, not {len(others) + 1:,}.")
    return first


@router.post(
    "/preview",
    summary="Show an image as models read it",
    openapi_extra=ONE_UPLOAD_OPENAPI,
    response_class=Response,
    responses={
        200: {"description": "The image. `X-Width` and `X-Height` give its own size.", "content": PNG_CONTENT},
        **openapi_errors(400, 401, 408, 413, 415, 503),
        422: {"model": ErrorBody, "description": "The image can't be read, or an option is wrong."},
    },
)
async def preview(
    request: Request,
    side: Annotated[int, Query(ge=16, le=MAX_SIDE, description="A longer side is reduced to this.")] = MAX_SIDE,
) -> Response:
    """Send one image of any format that can be classified. It comes back upright, in 8-bit RGB."""
    service = service_of(request)
    with service.admit(request) as reservation:
        upload = await read_one_upload(request, reservation, service.settings)
        reservation.add_images(1)
        async with while_connected(request):
            outcome = await service.run(Queue(NO_NETWORK), [upload], _decode, partial(_draw, side), reservation)
    return outcome.only()


def _decode(_: int, header: Header) -> Windows:
    return cut_windows(header.decode(), 1, None)


def _draw(side: int, images: Sequence[PreparedImage], _: object) -> list[Response]:
    pixels = images[0].windows.pixels
    size = {"X-Width": str(pixels.shape[1]), "X-Height": str(pixels.shape[0])}
    return [Response(png_bytes(shrink(pixels, side)), headers=size, media_type="image/png")]
