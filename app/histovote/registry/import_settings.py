"""The settings of an import, which an ONNX file doesn't hold: its classes and its preprocessing."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import UsageError

Triple = tuple[float, float, float]
ScoreKind = Literal["logits", "probabilities"]


@dataclass(frozen=True)
class Preprocessing:
    """The network sees `(pixel / divisor - mean) / std`. `mean` and `std` are in its own channel order."""

    divisor: float = 255
    mean: Triple = (0, 0, 0)
    std: Triple = (1, 1, 1)
    bgr: bool = False

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise UsageError("bad_preprocessing", "--mean needs finite numbers, and --std positive ones.")
        if self.divisor == 255 and max(*self.mean, *self.std) > 1:
            raise UsageError(
                "bad_preprocessing",
                "--mean and --std apply to pixels in 0..1, but these are above 1. For 0..255, add --preprocess raw.",
            )

    def apply(self, tiles: Pixels) -> Floats:
        """What the network sees, with the channels last."""
        pixels: Floats = (tiles[..., :: -1 if self.bgr else 1] / self.divisor - np.array(self.mean)) / self.std
        return pixels


PREPROCESSING = {
    "imagenet": Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "unit": Preprocessing(),
    "signed": Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
    "raw": Preprocessing(divisor=1),
    "caffe": Preprocessing(divisor=1, mean=(103.939, 116.779, 123.68), bgr=True),
}


@dataclass(frozen=True)
class ImportSettings:
    classes: tuple[str, ...]
    """In the order of the network's outputs."""
    preprocessing: Preprocessing | None = None
    """Needed unless the network takes uint8."""
    tile_size: int | None = None
    """Needed where the network takes any size."""
    mpp: float | None = None
    output: str | None = None
    """Needed where several outputs have one number for each class."""
    scores: ScoreKind | None = None
    """Needed where the numbers could be either."""

    def __post_init__(self) -> None:
        distinct = {name.casefold() for name in self.classes}
        if len(self.classes) < 2 or len(distinct) < len(self.classes) or "" in distinct:
            raise UsageError("bad_classes", f"--classes needs two or more different names, not {list(self.classes)}.")
