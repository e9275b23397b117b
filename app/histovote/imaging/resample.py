"""Resizing, the same for training, serving and slides, and the range of a valid mpp."""

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import UsageError

MIN_MPP = 0.01
MAX_MPP = 20.0
"""Light microscopy lies between these. The finest usual print resolution, 1,200 dpi, is 21 mpp."""


def check_mpp(value: float) -> float:
    """Return an mpp that a user gave, or raise if no microscope could have it."""
    if not MIN_MPP <= value <= MAX_MPP:
        raise UsageError(
            "bad_mpp",
            f"mpp must be between {MIN_MPP:g} and {MAX_MPP:g} micrometres per pixel, not {value:g}. "
            "A 20x scan is about 0.5, and a 40x scan about 0.25.",
        )
    return value


def resize(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize one RGB image, bicubic and antialiased. An image of that size already is returned as it is."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0))
