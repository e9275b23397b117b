"""An uploaded image as a PNG, so that a browser can show whatever a model can read."""

import asyncio
from copy import deepcopy
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from histovote.imaging.preview import MAX_SIDE, png_bytes, shrink
from histovote.service.admission import Reservation
from histovote.service.errors import ErrorBody, HttpError, openapi_errors
from histovote.service.service import service_of
from histovote.service.settings import Settings
from histovote.service.uploads import FIELD, UPLOADS_OPENAPI, Upload, read_uploads, while_connected

router = APIRouter(prefix="/api/v1", tags=["Explain"])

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
        async with while_connected(request), service.regions.decode(upload.data, reservation) as picture:
            png = await asyncio.to_thread(lambda: png_bytes(shrink(picture.pixels, side)))
    height, width = picture.pixels.shape[:2]
    return Response(png, headers={"X-Width": str(width), "X-Height": str(height)}, media_type="image/png")
