"""An image before and after decoding, its orientation, and the limits on its size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.errors import decoding_error
from histovote.imaging.resolution import Scale, square_mpp

MAX_PIXELS = 50_000_000
MIN_SIDE = 16


@dataclass(frozen=True)
class Picture:
    """RGB pixels, and their scale if the file states one."""

    pixels: Pixels
    mpp: float | None = None


@dataclass(eq=False)
class Header:
    """What is known of an image before any pixel is decoded, and the way to decode them."""

    stored_height: int
    stored_width: int
    load: Callable[[], Pixels]
    scale: Scale = None
    orientation: int = 1
    format: str = "image"
    file: BinaryIO | None = None
    """If decoding fails, the end of this file shows whether it was truncated."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the decoded image."""
        stored = self.stored_height, self.stored_width
        return stored[::-1] if is_transposed(self.orientation) else stored

    @property
    def pixel_count(self) -> int:
        return self.stored_height * self.stored_width

    @property
    def mpp(self) -> float | None:
        return square_mpp(self.scale)

    def decode(self, mpp: float | None = None) -> Picture:
        """Decode to upright 8-bit RGB, or raise an InputError that names the cause. `mpp` replaces the file's own."""
        mpp = mpp or self.mpp
        try:
            return Picture(upright(self.load(), self.orientation), mpp)
        except InputError:
            raise
        except Exception as error:  # Decoders raise every type there is.
            raise decoding_error(self.format, error, self.file) from error


def is_transposed(orientation: int) -> bool:
    """Whether a TIFF or Exif orientation swaps height and width."""
    return orientation in (5, 6, 7, 8)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Turn pixels as viewers do, so that windows and evidence maps lie where the user sees them."""
    if is_transposed(orientation):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def check_size(height: int, width: int, max_pixels: int) -> None:
    """Refuse an image that is too large to decode or too small to show tissue."""
    if height * width > max_pixels:
        raise InputError(
            "too_large",
            f"The image is too large: {width:,} x {height:,} pixels, and the limit is {max_pixels / 10**6:g} "
            "megapixels. Crop it, or if it is a whole slide, use `histovote slide`.",
        )
    if min(height, width) < MIN_SIDE:
        raise InputError(
            "too_small", f"The image is too small: {width} x {height} pixels, and each side needs {MIN_SIDE} or more."
        )


def max_bytes(max_pixels: int) -> int:
    """The limit on a file that is read whole, and on samples as stored: float32 RGB of the largest size."""
    return 12 * max(max_pixels, MAX_PIXELS)


def check_bytes(count: int, max_pixels: int) -> None:
    """Refuse an image that would take too much memory, though its pixels are few enough."""
    if count > (limit := max_bytes(max_pixels)):
        raise InputError(
            "too_large",
            f"The image is too large: it takes over {limit // 10**6} MB. Crop it, or save it as 8-bit RGB.",
        )
