"""Liveness, readiness and metrics. None of them waits for the queue."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from histovote.model.results import Identity
from histovote.names import Device
from histovote.records import Record
from histovote.service.errors import json_response, openapi_errors
from histovote.service.service import service_of

router = APIRouter(tags=["Operations"])


class Liveness(Record):
    status: Literal["live"]


class Readiness(Record):
    status: Literal["ready", "not_ready"]
    device: Device
    """Where the default model runs."""
    model: Identity
    """The version behind `/api/v1/predict`."""
    reason: str | None
    """Why the service is not ready."""


@router.get("/health/live")
async def live() -> Liveness:
    """Whether the process answers."""
    return Liveness(status="live")


@router.get(
    "/health/ready",
    response_model=Readiness,
    responses={503: {"model": Readiness, "description": "The device is lost, or the service is shutting down."}},
)
async def ready(request: Request) -> Response:
    """Whether to send work here, and the device in use."""
    service = service_of(request)
    model, reason = service.models.default, service.not_ready_reason
    body = Readiness(
        status="not_ready" if reason else "ready", device=model.device, model=model.identity, reason=reason
    )
    return json_response(body, 503 if reason else 200)


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"description": "Prometheus's text format.", "content": {"text/plain": {}}}, **openapi_errors(401)},
)
async def metrics(request: Request) -> Response:
    """Requests, queue and compute time, batch sizes, verdicts and classes."""
    return Response(await service_of(request).metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
