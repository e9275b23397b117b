"""A decoded image, and the limits on its size."""

from dataclasses import dataclass

from histovote.arrays import Pixels
from histovote.errors import InputError

MAX_PIXELS = 50_000_000
MIN_SIDE = 16


@dataclass(frozen=True)
class Picture:
    """RGB pixels, and their scale if the file states one."""

    pixels: Pixels
    mpp: float | None = None


def check_size(height: int, width: int) -> None:
    """Refuse an image that is too large to decode or too small to show tissue."""
    if height * width > MAX_PIXELS:
        raise InputError(
            "too_large",
            f"The image is too large: {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS // 10**6} "
            "megapixels. Crop it, or use `histovote slide` for a whole slide.",
        )
    if min(height, width) < MIN_SIDE:
        raise InputError(
            "too_small", f"The image is too small: {width} x {height} pixels, and each side needs {MIN_SIDE} or more."
        )
