"""What the two kinds of source, ONNX and PyTorch, have in common."""

import math
from dataclasses import dataclass

from histovote.arrays import Floats, Pixels

FLOAT32_GRAPH = "float32.onnx"
FLOAT32_WEIGHTS = "float32.weights"


@dataclass(frozen=True)
class Conversion:
    """What converting a source to float32 leaves for the checks."""

    source: str
    description: str
    licence: str | None
    tiles: Pixels
    """The self-test tiles, and then any real ones."""
    embeddings: Floats
    """What the source itself gave for them."""


def count_prefix_tokens(tokens: int) -> int:
    """How many of a square image's tokens are not patches: the class token and the registers, which come first."""
    return tokens - math.isqrt(tokens) ** 2
