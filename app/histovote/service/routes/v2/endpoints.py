"""The Open Inference Protocol, for the clients of Triton, KServe and MLServer."""

import asyncio
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Path, Request, Response

from histovote.arrays import Pixels
from histovote.model.card import Card
from histovote.records import Record
from histovote.runtime.work import Queue
from histovote.service.errors import HttpError, ProtocolErrorBody, openapi_errors
from histovote.service.json_bodies import in_turn
from histovote.service.options import Options
from histovote.service.routes.examples import INFER_REQUEST
from histovote.service.routes.models import resolve_version
from histovote.service.routes.predict import Ref
from histovote.service.routes.v2 import tensors
from histovote.service.routes.v2.outputs import (
    TEXT_OUTPUTS,
    ColumnBuilder,
    output_names,
    wanted_outputs,
    write_response,
)
from histovote.service.routes.v2.tensors import Datatype, InferResponse, RequestParameters, bad_request
from histovote.service.service import service_of
from histovote.service.uploads import read_body

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

Selector = Annotated[str, Path(description="A version's number, or an alias.")]

_LOOK_UP = openapi_errors(401, 404, 422, 503, body=ProtocolErrorBody)
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_INFER: dict[str, Any] = {
    "description": f"With binary tensors, the header `{tensors.LENGTH_HEADER}` gives the length of the JSON. "
    "An image that can't be used fails the request.",
    "response_model": InferResponse,
    "responses": {
        200: {"content": _BINARY},
        **_LOOK_UP,
        **openapi_errors(400, 408, 413, 415, 500, body=ProtocolErrorBody),
    },
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": {"$ref": "#/components/schemas/InferRequest"}, "example": INFER_REQUEST},
                **_BINARY,
            },
        }
    },
}


class ServerMetadata(Record):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Record):
    name: str
    datatype: Datatype
    shape: list[int]


class ModelMetadata(Record):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    """A request sends one of these."""
    outputs: list[TensorMetadata]
    classes: list[str]
    """The order of the probabilities."""


@router.get("", responses=openapi_errors(401, body=ProtocolErrorBody))
async def server_metadata(request: Request) -> ServerMetadata:
    return ServerMetadata(name="histovote", version=request.app.version, extensions=["binary_tensor_data"])


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready", responses=openapi_errors(503, body=ProtocolErrorBody))
async def server_ready(request: Request) -> dict[str, bool]:
    if reason := service_of(request).not_ready_reason:
        raise HttpError(503, "not_ready", reason)
    return {"live": True, "ready": True}


@router.get("/models/{ref}", responses=_LOOK_UP)
async def model_metadata(request: Request, ref: Ref) -> ModelMetadata:
    service = service_of(request)
    version = await resolve_version(service, ref)
    card, versions = await asyncio.to_thread(lambda: (version.card(), service.registry.versions(version.name)))
    return ModelMetadata(
        name=card.name,
        versions=[str(each.number) for each in versions],
        platform="ensemble",
        inputs=[
            TensorMetadata(name="tiles", datatype="UINT8", shape=[-1, card.tile_size, card.tile_size, 3]),
            TensorMetadata(name="images", datatype="BYTES", shape=[-1]),
        ],
        outputs=[
            TensorMetadata(name=name, datatype="BYTES", shape=[-1])
            if name in TEXT_OUTPUTS
            else TensorMetadata(name=name, datatype="FP32", shape=[-1, len(card.classes)])
            for name in output_names(card, cascade=False)
        ],
        classes=card.classes,
    )


@router.get("/models/{name}/versions/{version}", responses=_LOOK_UP)
async def version_metadata(request: Request, name: str, version: Selector) -> ModelMetadata:
    return await model_metadata(request, f"{name}@{version}")


@router.get("/models/{ref}/ready", responses=_LOOK_UP)
async def model_ready(request: Request, ref: Ref) -> dict[str, str | bool]:
    """Loads the model if need be, so this also warms one before its first request."""
    await server_ready(request)
    async with service_of(request).models.use(ref) as model:
        return {"name": model.card.name, "ready": True}


@router.get("/models/{name}/versions/{version}/ready", responses=_LOOK_UP)
async def version_ready(request: Request, name: str, version: Selector) -> dict[str, str | bool]:
    return await model_ready(request, f"{name}@{version}")


@router.post("/models/{ref}/infer", **_INFER)
async def model_infer(request: Request, ref: Ref) -> Response:
    service = service_of(request)
    if request.scope["query_string"] and (misplaced := request.query_params.keys() & Options.model_fields):
        raise bad_request(f"`{min(misplaced)}` goes in the request's `parameters`, not in the query.")
    with service.admit(request) as reservation:
        body = await read_body(request, reservation, service.settings)
        length = tensors.json_length(body, request.headers.get(tensors.LENGTH_HEADER))
        asked, images = await in_turn(length, partial(tensors.read_request, body, length, service.settings.max_files))
        del body  # Encoded images are copies.
        options = asked.parameters or RequestParameters()
        async with service.use_model(request, reservation, ref, len(images)) as model:
            wanted = wanted_outputs(asked, options, model.card)
            _check_tiles(images, model.card)
            builder = ColumnBuilder(model.digest, model.rule(options.fusion), model.card)
            outcome = await service.run(
                Queue(model.stage(options.cascade), on_batch=partial(service.metrics.count_batch, model.card)),
                [(None, image) for image in images],
                lambda _, header: model.prepare(header, options.mpp),
                builder,
                reservation,
            )
    # A tensor has no place for an error, and a row of zeros would read as the first class.
    if outcome.errors:
        service.metrics.count_image_errors(error.code for _, error in outcome.errors.values())
        _, error = outcome.errors[number := min(outcome.errors)]
        raise HttpError(400, error.code, f"Element {number}: {error.message}")
    service.metrics.count_answers(builder.card, outcome.rows["verdict"], outcome.rows["label"])
    return write_response(builder, asked.id, wanted, outcome.rows)


@router.post("/models/{name}/versions/{version}/infer", **_INFER)
async def version_infer(request: Request, name: str, version: Selector) -> Response:
    return await model_infer(request, f"{name}@{version}")


def _check_tiles(images: Pixels | list[bytes], card: Card) -> None:
    side = card.tile_size
    if isinstance(images, np.ndarray) and images.shape[1:] != (side, side, 3):
        raise bad_request(
            f"The shape of `tiles` must be [N, {side}, {side}, 3], not {list(images.shape)}. "
            "For other sizes, send encoded files as `images`."
        )
