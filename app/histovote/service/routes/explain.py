"""Evidence maps for an uploaded image."""

import asyncio
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from histovote.imaging.preview import png_bytes
from histovote.model.describe import Prepared
from histovote.model.explain.maps import Explanation, Part, check_choice, check_size, gather
from histovote.model.model import Model
from histovote.names import FusionRule
from histovote.records import Record
from histovote.runtime.threads import pool
from histovote.service.batcher import MAX_BATCH
from histovote.service.errors import ErrorBody, json_response, openapi_errors
from histovote.service.images import Mpp
from histovote.service.routes.predict import Ref
from histovote.service.routes.preview import ONE_UPLOAD_OPENAPI, PNG_CONTENT, read_one_upload
from histovote.service.service import Service, service_of

router = APIRouter(prefix="/api/v1", tags=["Explain"])

Answer = TypeVar("Answer")


class Question(Record):
    """Which maps a request wants, and in what form."""

    label: str | None = None
    """The class to explain. By default, the image's likeliest."""
    format: Literal["json", "png"] = "json"
    """Every map as numbers, or one painted over the image."""
    member: str | None = None
    """Whose map the PNG shows. By default, the fused one."""
    fusion: FusionRule | None = None
    """The rule that gives the result, and so the likeliest class. By default, the model's own."""
    mpp: Mpp | None = None
    """The image's micrometres per pixel, in place of what its file says."""


_OPERATION: dict[str, Any] = {
    "description": "Send one image, in the multipart field `files` or as the body. "
    "The answer has a Grad-CAM map for each member and a fused one.",
    "openapi_extra": ONE_UPLOAD_OPENAPI,
    "response_model": Explanation,
    "responses": {
        200: {
            "description": "The maps. A PNG has the headers `X-Label` (its class, percent-encoded) and `X-Verdict`.",
            "content": PNG_CONTENT,
        },
        **openapi_errors(400, 401, 404, 408, 413, 415, 500, 503),
        422: {"model": ErrorBody, "description": "The image can't be used, an option is wrong, or there is no map."},
    },
}


@router.post("/explain", summary="Map the evidence with the default model", **_OPERATION)
async def explain(request: Request, question: Annotated[Question, Query()]) -> Response:
    return await explain_with(request, service_of(request).models.default_ref, question)


@router.post("/models/{ref}/explain", summary="Map the evidence with a named model", **_OPERATION)
async def explain_with(request: Request, ref: Ref, question: Annotated[Question, Query()]) -> Response:
    service = service_of(request)
    with service.admit(request) as reservation:
        name, data = await read_one_upload(request, reservation, service.settings)
        async with service.use_model(request, reservation, ref, 1) as model:
            check_choice(model.card, question.label, question.member)
            async with service.regions.decode(data, reservation) as picture:
                image = Prepared(0, name, model.prepare(picture, question.mpp))
                check_size(image)
                reservation.add_windows(len(image.windows) - 1)
                # A batch at a time, so that other requests get their turns, and a client that leaves ends the work.
                starts = range(0, len(image.windows), MAX_BATCH[model.device])
                parts = [await _on_pool(_score, service, model, image, start) for start in starts]
                return await _on_pool(_answer, model, image, parts, question)


def _score(service: Service, model: Model, image: Prepared, start: int) -> Part:
    tiles = image.windows.tiles(start, start + MAX_BATCH[model.device])
    started = time.perf_counter()
    try:
        part = model.score_with_maps(tiles)
    except Exception:
        service.needs_self_test = True
        raise
    service.metrics.count_batch(model.card, len(tiles), time.perf_counter() - started)
    return part


def _answer(model: Model, image: Prepared, parts: list[Part], question: Question) -> Response:
    evidence = gather(model, image, parts, question.label, model.rule(question.fusion))
    if question.format == "json":
        return json_response(evidence.record())
    headers = {"X-Label": quote(evidence.label, safe=""), "X-Verdict": str(evidence.result.verdict)}
    return Response(png_bytes(evidence.overlay(question.member)), headers=headers, media_type="image/png")


async def _on_pool(function: Callable[..., Answer], *arguments: object) -> Answer:
    work = asyncio.get_running_loop().run_in_executor(pool(), function, *arguments)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        # The model and the request's place in the queue must be held until no thread is using them.
        await asyncio.wait([work])
        raise
