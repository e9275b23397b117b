"""The requests of the Open Inference Protocol, in JSON and with Triton's extension for binary tensors.

A binary body is a JSON object whose length is in a header, followed by each tensor's bytes in turn. There, each
element of a BYTES tensor follows its length, a little-endian uint32.
"""

import base64
import math
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field

from histovote.arrays import Pixels
from histovote.records import Record
from histovote.service.errors import HttpError
from histovote.service.json_bodies import parse_json
from histovote.service.options import Options
from histovote.service.settings import MB
from histovote.service.uploads import too_many_files

LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_JSON_BYTES = 32 * MB

Datatype = Literal["UINT8", "FP32", "BYTES"]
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
    datatype: Datatype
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
