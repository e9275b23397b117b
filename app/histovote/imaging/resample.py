"""Resizing, the same for training, serving and slides, and the range of a valid mpp."""

from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import UsageError

MIN_MPP = 0.01
MAX_MPP = 20.0
"""Light microscopy lies between these. The finest usual print resolution, 1,200 dpi, is 21 mpp."""


def check_mpp(value: float) -> float:
    """Return an mpp that a user gave, or raise if no microscope could have it."""
    if not isinstance(value, Real) or not MIN_MPP <= value <= MAX_MPP:
        shown = f"{value:g}" if isinstance(value, Real) else repr(value)
        raise UsageError(
            "bad_mpp",
            f"mpp must be between {MIN_MPP:g} and {MAX_MPP:g} micrometres per pixel, not {shown}. "
            "A 20x scan is about 0.5, and a 40x scan about 0.25.",
        )
    return value


def given_mpp(images: Any, mpp: float | None) -> float | None:
    """The caller's `mpp`, or else the one in a data frame's column of that name."""
    if mpp is None and "mpp" in getattr(images, "columns", ()) and images["mpp"].notna().any():
        if images["mpp"].nunique(dropna=False) > 1:
            raise UsageError(
                "bad_mpp",
                "The column mpp has several values, and one call takes one scale. Give the rows of each scale in "
                "turn, or only the paths to go by the files' own scales.",
            )
        mpp = images["mpp"].tolist()[0]
    return None if mpp is None else check_mpp(mpp)


def resize(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize one RGB image, bicubic and antialiased. An image of that size already is returned as it is."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3.0))
