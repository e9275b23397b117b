"""The Open Inference Protocol, for the clients of Triton, KServe and MLServer, in JSON and with binary tensors.

A binary body is a JSON object whose length is in a header, followed by each tensor's bytes in turn. There, each
element of a BYTES tensor follows its length, a little-endian uint32.
"""

import asyncio
import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Path, Request, Response
from PIL import Image
from pydantic import ConfigDict, Field
from pydantic_core import to_json

from histovote.arrays import Floats, Pixels
from histovote.imaging.preview import png_bytes
from histovote.model.answers import answer_images
from histovote.model.card import Card
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.names import FusionRule
from histovote.records import Record
from histovote.runtime.work import PreparedImage
from histovote.service.errors import HttpError, ProtocolErrorBody
from histovote.service.routes import BINARY, gives, new_router
from histovote.service.service import Admitted, Options, Ref, service_of
from histovote.service.settings import MB
from histovote.service.uploads import in_turn, parse_json, too_many_files

LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_JSON_BYTES = 32 * MB
_BYTES = "application/octet-stream"

Size = Annotated[int, Field(ge=0, strict=True)]


class _Parameters(Record):
    """Keys that standard clients add are taken, and not used. Any other is refused: it may be a misspelt mpp."""

    model_config = ConfigDict(strict=True)

    content_type: Any = None
    headers: Any = None


class RequestParameters(Options, _Parameters):
    binary_data_output: bool = False
    priority: Any = None
    timeout: Any = None
    sequence_id: Any = None
    sequence_start: Any = None
    sequence_end: Any = None


class TensorParameters(_Parameters):
    binary_data_size: Size | None = None


class OutputParameters(_Parameters):
    binary_data: bool | None = None
    classification: Annotated[int, Field(ge=0, le=0)] = 0
    """Triton's classification extension is not offered. Ask for `label`."""


class Tensor(Record):
    name: str
    datatype: Literal["UINT8", "FP32", "BYTES"]
    shape: list[Size] = Field(max_length=4)
    parameters: TensorParameters | None = None
    data: Any = None
    """Row-major, flat or nested. Encoded images are base64 here, and raw in a binary body."""


class RequestedOutput(Record):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(Record):
    id: str | None = Field(default=None, max_length=256)
    parameters: RequestParameters | None = None
    inputs: list[Tensor] = Field(min_length=1, max_length=1)
    """Either `tiles` (UINT8) or `images` (BYTES)."""
    outputs: list[RequestedOutput] | None = Field(default=None, max_length=256)
    model_name: Any = None
    """KServe's client repeats this and the version here. The path decides."""
    model_version: Any = None


class InferResponse(Record):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, str]
    """The version's `digest`, and the `fusion` rule."""
    outputs: list[Tensor]


def bad_request(message: str) -> HttpError:
    return HttpError(400, "bad_tensor", message)


def json_length(body: bytes, header: str | None) -> int:
    """How much of a body is JSON."""
    if header is not None and not (header.isdecimal() and len(header) < 12 and int(header) <= len(body)):
        raise bad_request(f"{LENGTH_HEADER} must be a number of bytes, and no more than the body's {len(body):,}.")
    length = len(body) if header is None else int(header)
    if length > MAX_JSON_BYTES:
        raise HttpError(413, "body_too_large", f"The JSON is over {MAX_JSON_BYTES // MB} MB. Send binary tensors.")
    return length


def read_request(body: bytes, length: int, max_images: int) -> tuple[InferRequest, Pixels | list[bytes]]:
    """A request without its data, and its tiles or its encoded images."""
    try:
        request = parse_json(body[:length], InferRequest)
    except ValueError as error:
        advice = f" A binary body needs {LENGTH_HEADER}." * ("not JSON" in str(error))
        raise bad_request(f"Not an inference request: {error}.{advice}") from None
    tensor, binary = request.inputs[0], memoryview(body)[length:]
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (size is None) == (tensor.data is None):
        raise bad_request("The input needs either `data` or the parameter `binary_data_size`.")
    if (size or 0) != len(binary):
        raise bad_request(f"{len(binary):,} bytes follow the JSON, which is not the input's `binary_data_size`.")
    if (tensor.name, tensor.datatype) not in {("tiles", "UINT8"), ("images", "BYTES")}:
        raise bad_request("The input must be `tiles` (UINT8) or `images` (BYTES).")
    if not tensor.shape or not all(tensor.shape):
        raise bad_request("The input's shape is empty.")
    if tensor.shape[0] > max_images:
        raise too_many_files(max_images)
    images = _read_tiles(tensor, binary) if tensor.name == "tiles" else _read_images(tensor, binary)
    return request.model_copy(update={"inputs": []}), images


def _read_tiles(tensor: Tensor, binary: memoryview) -> Pixels:
    try:
        values = np.frombuffer(binary if tensor.data is None else bytes(_flatten(tensor)), np.uint8)
    except (TypeError, ValueError):
        raise bad_request("The data of `tiles` must be whole numbers from 0 to 255.") from None
    if len(values) != math.prod(tensor.shape):
        raise bad_request(f"`tiles` has {len(values):,} values, which don't fill its shape.")
    return values.reshape(tensor.shape)


def _read_images(tensor: Tensor, binary: memoryview) -> list[bytes]:
    count = tensor.shape[0]
    if math.prod(tensor.shape) != count:
        raise bad_request("The shape of `images` must be [N] or [N, 1].")
    images: list[bytes] = []
    if tensor.data is None:
        while len(images) < count and len(binary) >= (end := 4 + int.from_bytes(binary[:4], "little")):
            images.append(bytes(binary[4:end]))
            binary = binary[end:]
    else:
        try:
            images = [base64.b64decode(text, validate=True) for text in _flatten(tensor)[: count + 1]]
        except (TypeError, ValueError):
            raise bad_request("In JSON, each of `images` must be a base64 string.") from None
    if len(images) != count or len(binary):
        raise bad_request(f"The data of `images` does not hold the {count:,} elements of its shape.")
    return images


def _flatten(tensor: Tensor) -> list[Any]:
    if not isinstance(data := tensor.data, list):
        raise TypeError
    for _ in tensor.shape[1:]:
        if data and all(isinstance(row, list) for row in data):
            data = list(chain.from_iterable(data))
    return data


TEXT_OUTPUTS = ("label", "verdict", "reason")
_MEMBER = "probabilities_"

Columns = dict[str, Any]
"""Each output by its name: an array of probabilities, or a list of strings."""


@dataclass(frozen=True)
class ColumnBuilder:
    """The pipeline's last step for `/v2`. Requests whose builders are equal share a call."""

    model: Model
    rule: FusionRule

    def __call__(self, images: Sequence[PreparedImage], scores: Scores) -> Columns:
        card = self.model.card
        answers = answer_images(card, [image.windows for image in images], scores, self.rule)
        verdicts = answers.verdicts.tolist()
        labels = zip(answers.labels.tolist(), verdicts, strict=True)
        return {
            "probabilities": answers.probabilities,
            **{_MEMBER + member.name: answers.raw[:, number] for number, member in enumerate(card.members)},
            "label": ["" if verdict in ("mixed", "rejected") else card.classes[label] for label, verdict in labels],
            "verdict": verdicts,
            "reason": [reason or "" for reason in answers.reasons],
        }


def output_names(card: Card, cascade: bool = False) -> list[str]:
    """The cascade leaves most members with no answer, so it offers none of theirs."""
    return ["probabilities", *(_MEMBER + member.name for member in card.members if not cascade), *TEXT_OUTPUTS]


def wanted_outputs(asked: InferRequest, options: RequestParameters, card: Card) -> dict[str, bool]:
    """Each output to send, and whether to send it as binary."""
    offered = output_names(card, options.cascade)
    if not asked.outputs:
        return dict.fromkeys(offered, options.binary_data_output)
    wanted = {}
    for output in asked.outputs:
        if output.name not in offered:
            raise bad_request(f"The outputs{' in the cascade' * options.cascade} are {', '.join(offered)}.")
        binary = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = options.binary_data_output if binary is None else binary
    return wanted


def write_response(builder: ColumnBuilder, id: str | None, wanted: dict[str, bool], columns: Columns) -> Response:
    """An `InferResponse`, and after it the bytes of any binary outputs."""
    outputs = [_write_tensor(name, columns[name], binary) for name, binary in wanted.items()]
    model = {"model_name": builder.model.card.name, "model_version": str(builder.model.card.version)}
    parameters = {"digest": builder.model.digest, "fusion": builder.rule}
    head = to_json({**model, "id": id or "", "parameters": parameters, "outputs": [tensor for tensor, _ in outputs]})
    if not any(wanted.values()):
        return Response(head, media_type="application/json")
    body = b"".join([head, *(raw for _, raw in outputs)])
    return Response(body, headers={LENGTH_HEADER: str(len(head))}, media_type=_BYTES)


def _write_tensor(name: str, values: Floats | list[str], binary: bool) -> tuple[dict[str, object], bytes]:
    """An output's entry in the JSON, and its bytes if they are to follow."""
    tensor: dict[str, object]
    if isinstance(values, np.ndarray):
        tensor, raw = {"name": name, "datatype": "FP32", "shape": values.shape}, values.astype("<f4").tobytes()
    else:
        tensor = {"name": name, "datatype": "BYTES", "shape": [len(values)]}
        raw = b"".join([len(text).to_bytes(4, "little") + text for text in map(str.encode, values)])
    if binary:
        return tensor | {"parameters": {"binary_data_size": len(raw)}}, raw
    return tensor | {"data": values.ravel().tolist() if isinstance(values, np.ndarray) else values}, b""


router = new_router("/v2", "Open Inference Protocol", ProtocolErrorBody)

Selector = Annotated[str, Path(description="A version's number, or an alias.")]

_BLANK = base64.b64encode(png_bytes(Image.new("RGB", (512, 512), (242, 240, 244)))).decode()
_JSON = {
    "schema": {"$ref": "#/components/schemas/InferRequest"},
    "example": {"inputs": [{"name": "images", "datatype": "BYTES", "shape": [1], "data": [_BLANK]}]},
}
"""Its example is one blank image, which a model of any tile size can answer."""
_INFER: dict[str, Any] = {
    "description": f"With binary tensors, the header `{LENGTH_HEADER}` gives the length of the JSON. "
    "An image that can't be used fails the request.",
    "response_model": InferResponse,
    "responses": gives(_BYTES),
    "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": _JSON, _BYTES: BINARY}}},
}


@router.get("")
async def server_metadata(request: Request) -> dict[str, Any]:
    return {"name": "histovote", "version": request.app.version, "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def server_ready(request: Request) -> dict[str, bool]:
    if reason := service_of(request).not_ready_reason:
        raise HttpError(503, "not_ready", reason)
    return {"live": True, "ready": True}


@router.get("/models/{ref}")
async def model_metadata(request: Request, ref: Ref) -> dict[str, Any]:
    """A request sends one of the `inputs`. `classes` gives the order of the probabilities."""
    service = service_of(request)
    version = await service.resolve(ref)
    card, versions = await asyncio.to_thread(lambda: (version.card(), service.registry.versions(version.name)))
    text, numbers = {"datatype": "BYTES", "shape": [-1]}, {"datatype": "FP32", "shape": [-1, len(card.classes)]}
    tiles = {"datatype": "UINT8", "shape": [-1, card.tile_size, card.tile_size, 3]}
    return {
        "name": card.name,
        "versions": [str(each.number) for each in versions],
        "platform": "ensemble",
        "inputs": [{"name": "tiles", **tiles}, {"name": "images", **text}],
        "outputs": [{"name": name, **(text if name in TEXT_OUTPUTS else numbers)} for name in output_names(card)],
        "classes": card.classes,
    }


@router.get("/models/{name}/versions/{version}")
async def version_metadata(request: Request, name: str, version: Selector) -> dict[str, Any]:
    return await model_metadata(request, f"{name}@{version}")


@router.get("/models/{ref}/ready")
async def model_ready(request: Request, ref: Ref) -> dict[str, str | bool]:
    """Loads the model if need be, so this also warms one before its first request."""
    await server_ready(request)
    await service_of(request).models.load(ref)
    return {"name": (await service_of(request).resolve(ref)).name, "ready": True}


@router.get("/models/{name}/versions/{version}/ready")
async def version_ready(request: Request, name: str, version: Selector) -> dict[str, str | bool]:
    return await model_ready(request, f"{name}@{version}")


@router.post("/models/{ref}/infer", **_INFER)
async def model_infer(request: Request, ref: Ref) -> Response:
    service = service_of(request)
    if request.scope["query_string"] and (misplaced := request.query_params.keys() & Options.model_fields):
        raise bad_request(f"`{min(misplaced)}` goes in the request's `parameters`, not in the query.")
    with Admitted(request) as admitted:
        body = await admitted.body()
        length = json_length(body, request.headers.get(LENGTH_HEADER))
        asked, images = await in_turn(length, partial(read_request, body, length, service.settings.max_files))
        del body  # Encoded images are copies.
        admitted.add_work(len(images))
        options, inputs = asked.parameters or RequestParameters(), [(None, image) for image in images]
        model: Model = await admitted.model(ref)
        wanted, side = wanted_outputs(asked, options, model.card), model.card.tile_size
        if isinstance(images, np.ndarray) and images.shape[1:] != (side, side, 3):
            rule = f"The shape of `tiles` must be [N, {side}, {side}, 3], not {list(images.shape)}."
            raise bad_request(f"{rule} For other sizes, send encoded files as `images`.")
        builder = ColumnBuilder(model, model.rule(options.fusion))
        stage, prepare = model.stage(options.cascade), partial(model.prepare, mpp=options.mpp)
        outcome = await admitted.run(stage, inputs, prepare, builder, model.card)
    # A tensor has no place for an error, and a row of zeros would read as the first class.
    if outcome.errors:
        service.metrics.count_image_errors(error.code for _, error in outcome.errors.values())
        _, error = outcome.errors[number := min(outcome.errors)]
        raise HttpError(400, error.code, f"Element {number}: {error.message}")
    service.metrics.count_answers(model.card, outcome.rows["verdict"], outcome.rows["label"])
    return write_response(builder, asked.id, wanted, outcome.rows)


@router.post("/models/{name}/versions/{version}/infer", **_INFER)
async def version_infer(request: Request, name: str, version: Selector) -> Response:
    return await model_infer(request, f"{name}@{version}")
