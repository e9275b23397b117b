"""The examples on the OpenAPI page. The answer is from a made-up model of three classes and two members."""

import base64
import io
from typing import Any

from PIL import Image

from histovote.errors import InputError
from histovote.model.results import Identity, MemberVote, Prediction, Result, Scale, Vote, failed


def _vote(tumor: float, stroma: float, lympho: float) -> Vote:
    return Vote(label="tumor", probabilities={"tumor": tumor, "stroma": stroma, "lympho": lympho})


def _member(tumor: float, stroma: float, lympho: float) -> MemberVote:
    return MemberVote(abstained=False, **dict(_vote(tumor, stroma, lympho)))


def _blank_png() -> str:
    file = io.BytesIO()
    Image.new("P", (512, 512), (242, 240, 244)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


INFER_REQUEST = {"inputs": [{"name": "images", "datatype": "BYTES", "shape": [1], "data": [_blank_png()]}]}
"""One blank image, which a model of any tile size can answer."""

PREDICTION: dict[str, Any] = Prediction(
    model=Identity(name="example", version=1, digest=f"sha256:{'0' * 64}"),
    fusion="product",
    results=[
        Result(
            index=0,
            source="a.tif",
            status="ok",
            verdict="confident",
            label="tumor",
            probabilities=_vote(0.97, 0.02, 0.01).probabilities,
            plausible=["tumor"],
            members={"mobilenetv2": _member(0.9, 0.06, 0.04), "densenet121": _member(0.94, 0.04, 0.02)},
            fused={"product": _vote(0.996, 0.003, 0.001), "mean": _vote(0.92, 0.05, 0.03), "majority": _vote(1, 0, 0)},
            scale=Scale(mpp=0.495, source="assumed", windows=1),
        ),
        failed(1, "b.txt", InputError("not_an_image", "The file is not an image.")),
    ],
).model_dump(mode="json")
