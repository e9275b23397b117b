"""Evidence maps for an uploaded image."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from histovote.imaging.preview import png_bytes
from histovote.model.explain.maps import Evidence, Explanation, check_choice, check_size
from histovote.names import FusionRule
from histovote.records import Record
from histovote.runtime.work import Queue
from histovote.service.errors import ErrorBody, json_response, openapi_errors
from histovote.service.options import Mpp
from histovote.service.routes.predict import Ref
from histovote.service.routes.preview import ONE_UPLOAD_OPENAPI, PNG_CONTENT, read_one_upload
from histovote.service.service import service_of

router = APIRouter(prefix="/api/v1", tags=["Explain"])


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
        upload = await read_one_upload(request, reservation, service.settings)
        async with service.use_model(request, reservation, ref, 1) as model:
            check_choice(model.card, question.label, question.member)
            queue = Queue(model.maps_stage(), on_batch=partial(service.metrics.count_batch, model.card))
            builder = model.evidence_builder(question.label, question.fusion)
            outcome = await service.run(
                queue, [upload], lambda _, image: check_size(model.prepare(image, question.mpp)), builder, reservation
            )
            return await asyncio.to_thread(_respond, outcome.only(), question)


def _respond(evidence: Evidence, question: Question) -> Response:
    if question.format == "json":
        return json_response(evidence.record())
    headers = {"X-Label": quote(evidence.label, safe=""), "X-Verdict": str(evidence.result.verdict)}
    return Response(png_bytes(evidence.overlay(question.member)), headers=headers, media_type="image/png")
