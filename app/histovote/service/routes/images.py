"""The routes that take images: to classify, explain, embed or preview them."""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError
from pydantic_core import to_json

from histovote.embedding.embedder import Embedder
from histovote.imaging.picture import Header
from histovote.imaging.preview import MAX_SIDE, png_bytes, shrink
from histovote.imaging.windows import Windows, cut_windows
from histovote.model.answers import with_failures
from histovote.model.explain import Evidence, Explanation, check_choice, check_size
from histovote.model.model import Model
from histovote.model.results import Failure, Prediction, Result, columns, rows
from histovote.names import DEFAULT_ENCODER, FusionRule, Precision
from histovote.records import Record
from histovote.runtime.work import PreparedImage
from histovote.service.errors import ErrorBody
from histovote.service.model_cache import EncoderName
from histovote.service.routes import files_body, gives, new_router
from histovote.service.service import NO_NETWORK, Admitted, Mpp, Options, Ref, read_json, service_of
from histovote.spreadsheet import csv_text

router = new_router()

_GRID_BYTES, _BYTES_PER_NUMBER = 2000, 64
"""About what one window of a grid, and one number of an embedding, hold until the answer is sent."""

_ALL_FAILED = "Every file failed, an option is wrong, or no file came."
_VOTE = {"label": "tumor", "probabilities": {"tumor": 0.97, "stroma": 0.03}}
_EXAMPLE = {
    "model": {"name": "example", "version": 1, "digest": f"sha256:{'0' * 64}"},
    "fusion": "product",
    "results": [
        {"index": 0, "source": "a.tif", "status": "ok", "verdict": "confident", **_VOTE, "plausible": ["tumor"]},
        {"index": 1, "source": "b.txt", "status": "error", "error": {"code": "not_an_image", "message": "..."}},
    ],
}
_PARAMETERS = [
    {"name": name, "in": "query", "required": False, "schema": schema, "description": schema["description"]}
    for name, schema in Options.model_json_schema()["properties"].items()
]
_PREDICT: dict[str, Any] = {
    "tags": ["Classify"],
    "description": "Send one or many images in the multipart field `files`, or one image as the body. "
    "Results keep the order of the files, and a file that can't be used gets an `error` in its own result.",
    "openapi_extra": {**files_body(), "parameters": _PARAMETERS},
    "response_model": Prediction,
    "responses": {
        200: {"description": "At least one file was usable.", "content": {"application/json": {"example": _EXAMPLE}}},
        422: {"model": Prediction | ErrorBody, "description": _ALL_FAILED},
    },
}
_EXPLAIN: dict[str, Any] = {
    "tags": ["Explain"],
    "description": "Send one image, in the multipart field `files` or as the body. The answer has a Grad-CAM map for "
    "each member and a fused one. A PNG has the headers `X-Label` (its class, percent-encoded) and `X-Verdict`.",
    "openapi_extra": files_body(1),
    "response_model": Explanation,
    "responses": gives("image/png"),
}


@router.post("/predict", summary="Classify images with the default model", **_PREDICT)
async def predict(request: Request) -> Response:
    return await predict_with(request, service_of(request).models.default_ref)


@router.post("/models/{ref}/predict", summary="Classify images with a named model", **_PREDICT)
async def predict_with(request: Request, ref: Ref) -> Response:
    try:  # FastAPI would take several times as long to read the options.
        options = Options.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("query", *each["loc"])} for each in error.errors()]) from None

    def prepare(header: Header) -> Windows:
        windows = model.prepare(header, options.mpp)
        if options.grid:
            admitted.add_bytes(len(windows) * _GRID_BYTES)
        return windows

    with Admitted(request) as admitted:
        uploads = await admitted.uploads()
        model: Model = await admitted.model(ref)
        finish = model.result_builder(options.fusion, options.grid)
        outcome = await admitted.run(model.stage(options.cascade), uploads, prepare, finish, model.card)
    metrics, results = service_of(request).metrics, with_failures(outcome)
    metrics.count_answers(model.card, [each["verdict"] for each in results], [each["label"] for each in results])
    metrics.count_image_errors(error.code for _, error in outcome.errors.values())
    prediction = {"model": model.identity, "fusion": model.rule(options.fusion), "results": results}
    return Response(to_json(prediction), 200 if outcome.numbers else 422, media_type="application/json")


class _HeldResult(Result):
    """What a row needs of a result. One that has not come yet is `waiting`."""

    status: Literal["ok", "error", "waiting"]  # type: ignore[assignment]
    plausible: Annotated[list[str], Field(fail_fast=True)] | None = None
    members: None = None
    fused: None = None
    grid: None = None


class _CsvRequest(Record):
    classes: list[str] = Field(max_length=1000, fail_fast=True)
    results: list[_HeldResult] = Field(max_length=200, fail_fast=True)
    header: bool = True


@router.post("/csv", include_in_schema=False)
async def results_as_csv(request: Request) -> Response:
    """For the page: results that it holds, as the rows of `histovote predict --format csv`."""
    wanted = await read_json(request, _CsvRequest, "bad_results", "Send `classes` and `results`.")
    header = columns(wanted.classes)
    table = [row for result in wanted.results for row in rows(result, header)]
    return Response(csv_text([header, *table] if wanted.header else table), media_type="text/csv")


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


@router.post("/explain", summary="Map the evidence with the default model", **_EXPLAIN)
async def explain(request: Request, question: Annotated[Question, Query()]) -> Response:
    return await explain_with(request, service_of(request).models.default_ref, question)


@router.post("/models/{ref}/explain", summary="Map the evidence with a named model", **_EXPLAIN)
async def explain_with(request: Request, ref: Ref, question: Annotated[Question, Query()]) -> Response:
    def prepare(header: Header) -> Windows:
        return check_size(model.prepare(header, question.mpp))

    with Admitted(request) as admitted:
        upload = await admitted.upload()
        model: Model = await admitted.model(ref)
        check_choice(model.card, question.label, question.member)
        finish = model.evidence_builder(question.label, question.fusion)
        outcome = await admitted.run(model.maps_stage(), [upload], prepare, finish, model.card)
        return await asyncio.to_thread(_respond, outcome.only(), question)


def _respond(evidence: Evidence, question: Question) -> Response:
    if question.format == "json":
        return Response(evidence.record().model_dump_json(), media_type="application/json")
    headers = {"X-Label": quote(evidence.label, safe=""), "X-Verdict": str(evidence.result.verdict)}
    return Response(png_bytes(evidence.overlay(question.member)), headers=headers, media_type="image/png")


@router.post(
    "/preview",
    tags=["Explain"],
    summary="Show an image as models read it",
    openapi_extra=files_body(1),
    response_class=Response,
    responses=gives("image/png"),
)
async def preview(request: Request, side: Annotated[int, Query(ge=16, le=MAX_SIDE)] = MAX_SIDE) -> Response:
    """Send one image of any format that can be classified. It comes back upright, in 8-bit RGB.

    A longer side than `side` is reduced to it. The headers `X-Width` and `X-Height` give the image's own size, and
    `X-SHA256` the file's hash.
    """

    def draw(images: Sequence[PreparedImage], _: object) -> list[Response]:
        pixels = images[0].windows.pixels
        headers = {"X-Width": str(pixels.shape[1]), "X-Height": str(pixels.shape[0])}
        headers["X-SHA256"] = hashlib.sha256(upload.data).hexdigest()  # A page can't hash a file over plain HTTP.
        return [Response(png_bytes(shrink(pixels, side)), headers=headers, media_type="image/png")]

    with Admitted(request) as admitted:
        upload = await admitted.upload()
        outcome = await admitted.run(NO_NETWORK, [upload], lambda header: cut_windows(header.decode(), 1, None), draw)
        return outcome.only()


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
    tags=["Embed"],
    summary="Embed images with an encoder",
    openapi_extra=files_body(),
    responses={422: {"model": Embeddings | ErrorBody, "description": _ALL_FAILED}},
)
async def embed(request: Request, response: Response, options: Annotated[EmbedOptions, Query()]) -> Embeddings:
    """Send images as to `/api/v1/predict`. A file that can't be used gets an `error` in its own result."""
    with Admitted(request) as admitted:
        uploads = await admitted.uploads()
        embedder: Embedder = await admitted.model(EncoderName(options.encoder))
        admitted.add_bytes(len(uploads) * embedder.embedding_size * _BYTES_PER_NUMBER)
        outcome = await admitted.run(embedder.stage(), uploads, partial(embedder.prepare, 0), embedder.finish)
    results = [
        EmbeddingResult(index=number, source=uploads[number][0], status="ok", embedding=outcome.rows[row].tolist())
        for row, number in enumerate(outcome.numbers)
    ] + [
        EmbeddingResult(index=number, source=name, status="error", error=Failure(code=each.code, message=each.message))
        for number, (name, each) in outcome.errors.items()
    ]
    identity = EncoderIdentity(name=embedder.name, digest=embedder.digest, precision=embedder.precision)
    response.status_code = 200 if outcome.numbers else 422
    return Embeddings(encoder=identity, results=sorted(results, key=lambda result: result.index))
