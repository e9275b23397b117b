"""Classifying uploaded images."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError
from pydantic_core import to_json

from histovote.model.result_tables import columns, rows
from histovote.model.results import Prediction, Result
from histovote.records import Record
from histovote.service.errors import ErrorBody, openapi_errors
from histovote.service.json_bodies import read_json
from histovote.service.options import Options
from histovote.service.routes.examples import PREDICTION
from histovote.service.service import service_of
from histovote.service.uploads import UPLOADS_OPENAPI, read_uploads
from histovote.spreadsheet import csv_text

router = APIRouter(prefix="/api/v1", tags=["Classify"])

Ref = Annotated[str, Path(description="`name`, `name@3` or `name@alias`.")]

_PARAMETERS = [
    {"name": name, "in": "query", "required": False, "schema": schema, "description": schema["description"]}
    for name, schema in Options.model_json_schema()["properties"].items()
]

_OPERATION: dict[str, Any] = {
    "description": "Send one or many images in the multipart field `files`, or one image as the body. "
    "Results keep the order of the files, and a file that can't be used gets an `error` in its own result.",
    "openapi_extra": {**UPLOADS_OPENAPI, "parameters": _PARAMETERS},
    "response_model": Prediction,
    "responses": {
        200: {
            "description": "At least one file was classified.",
            "content": {"application/json": {"example": PREDICTION}},
        },
        **openapi_errors(400, 401, 404, 408, 413, 415, 500, 503),
        422: {
            "model": Prediction | ErrorBody,
            "description": "Every file failed, an option is wrong, or no file came.",
        },
    },
}


@router.post("/predict", summary="Classify images with the default model", **_OPERATION)
async def predict(request: Request) -> Response:
    return await predict_with(request, service_of(request).models.default_ref)


@router.post("/models/{ref}/predict", summary="Classify images with a named model", **_OPERATION)
async def predict_with(request: Request, ref: Ref) -> Response:
    service, options = service_of(request), _read_options(request)
    with service.admit(request) as reservation:
        uploads = await read_uploads(request, reservation, service.settings)
        async with service.use_model(request, reservation, ref, len(uploads)) as model:
            results = await service.classify(model, uploads, options, reservation)
    prediction = {"model": model.identity, "fusion": model.rule(options.fusion), "results": results}
    status = 200 if any(result["status"] == "ok" for result in results) else 422
    return Response(to_json(prediction), status, media_type="application/json")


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


def _read_options(request: Request) -> Options:
    """FastAPI would take a third of a small request's time on the event loop to do this."""
    try:
        return Options.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("query", *each["loc"])} for each in error.errors()]) from None
