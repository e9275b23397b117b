"""The output tensors of the Open Inference Protocol: which a model has, and writing them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fastapi import Response
from pydantic_core import to_json

from histovote.arrays import Floats
from histovote.model.card import Card
from histovote.model.regions import answer_images
from histovote.model.scores import Scores
from histovote.names import FusionRule
from histovote.runtime.work import PreparedImage
from histovote.service.routes.v2.tensors import LENGTH_HEADER, InferRequest, RequestParameters, bad_request

TEXT_OUTPUTS = ("label", "verdict", "reason")
_MEMBER = "probabilities_"

Columns = dict[str, Any]
"""Each output by its name: an array of probabilities, or a list of strings."""


@dataclass(frozen=True)
class ColumnBuilder:
    """The pipeline's last step for `/v2`. Requests whose builders are equal share a call."""

    digest: str
    rule: FusionRule
    card: Card = field(compare=False)

    def __call__(self, images: Sequence[PreparedImage], scores: Scores) -> Columns:
        card = self.card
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


def output_names(card: Card, cascade: bool) -> list[str]:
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
    head = to_json(
        {
            "model_name": builder.card.name,
            "model_version": str(builder.card.version),
            "id": id or "",
            "parameters": {"digest": builder.digest, "fusion": builder.rule},
            "outputs": [tensor for tensor, _ in outputs],
        }
    )
    if not any(wanted.values()):
        return Response(head, media_type="application/json")
    body = b"".join([head, *(raw for _, raw in outputs)])
    return Response(body, headers={LENGTH_HEADER: str(len(head))}, media_type="application/octet-stream")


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
