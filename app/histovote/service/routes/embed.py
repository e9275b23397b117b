"""Embedding uploaded images."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from histovote.model.results import Failure
from histovote.names import DEFAULT_ENCODER, Precision
from histovote.records import Record
from histovote.runtime.work import Queue
from histovote.service.errors import ErrorBody, openapi_errors
from histovote.service.middleware import add_log_fields
from histovote.service.service import service_of
from histovote.service.uploads import UPLOADS_OPENAPI, read_uploads, while_connected

router = APIRouter(prefix="/api/v1", tags=["Embed"])

_BYTES_PER_NUMBER = 64
"""About what one number of an embedding holds until the answer is sent."""


class EmbedOptions(Record):
    encoder: str = Field(default=DEFAULT_ENCODER, description="The name of an encoder in the registry.")


class EncoderIdentity(Record):
    """The encoder that answered."""

    name: str
    digest: str
    precision: Precision


class EmbeddingResult(Record):
    """The answer for one image. A key that does not apply is null."""

    index: int
    """The image's place among those sent, from 0."""
    source: str | None
    """Its file's name, where it has one."""
    status: Literal["ok", "error"]
    embedding: list[float] | None = None
    """Of the whole image, resized to the encoder's input."""
    error: Failure | None = None


class Embeddings(Record):
    """The answers to one request, in the order of its files."""

    encoder: EncoderIdentity
    results: list[EmbeddingResult]


@router.post(
    "/embed",
    summary="Embed images with an encoder",
    description="Send images as to `/api/v1/predict`. A file that can't be used gets an `error` in its own result.",
    openapi_extra=UPLOADS_OPENAPI,
    response_model=Embeddings,
    responses={
        200: {"description": "At least one file was embedded."},
        **openapi_errors(400, 401, 404, 408, 413, 415, 500, 503),
        422: {
            "model": Embeddings | ErrorBody,
            "description": "Every file failed, an option is wrong, or no file came.",
        },
    },
)
async def embed(request: Request, options: Annotated[EmbedOptions, Query()]) -> Response:
    service = service_of(request)
    with service.admit(request) as reservation:
        uploads = await read_uploads(request, reservation, service.settings)
        reservation.add_images(len(uploads))
        async with service.models.use_encoder(options.encoder) as embedder, while_connected(request):
            add_log_fields(request.scope, encoder=embedder.name, images=len(uploads))
            reservation.add_bytes(len(uploads) * embedder.embedding_size * _BYTES_PER_NUMBER)
            queue = Queue(embedder.stage())
            outcome = await service.run(queue, uploads, embedder.prepare, embedder.finish, reservation)
    results = [
        EmbeddingResult(index=number, source=uploads[number][0], status="ok", embedding=outcome.rows[row].tolist())
        for row, number in enumerate(outcome.numbers)
    ] + [
        EmbeddingResult(index=number, source=name, status="error", error=Failure(code=each.code, message=each.message))
        for number, (name, each) in outcome.errors.items()
    ]
    identity = EncoderIdentity(name=embedder.name, digest=embedder.digest, precision=embedder.precision)
    answer = Embeddings(encoder=identity, results=sorted(results, key=lambda result: result.index))
    return Response(answer.model_dump_json(), 200 if outcome.numbers else 422, media_type="application/json")
