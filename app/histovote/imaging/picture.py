"""An image before and after decoding: its scale, its orientation, and the limits on its size."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.errors import decoding
from histovote.imaging.resample import MAX_MPP, MIN_MPP

INCH = 25_400.0

MICROMETRES = {
    **dict.fromkeys(("µm", "μm", "um", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"), 1.0),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": INCH, "inch": INCH},
}
"""The length of each unit, as OME and ImageJ spell them."""

_SCREEN_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 192, 200, 220, 240)
_PRINT_DPI = (300, 350, 360, 400, 600, 720, 1200, 1440, 2000, 2400, 2880, 3000, 3200, 3600, 4000, 4800, 6400, 9600)
_USUAL_DPI = frozenset(_SCREEN_DPI + _PRINT_DPI)
_SQUARE = 0.05


Scale = tuple[float, float] | InputError | None
"""What a file says of its micrometres per pixel, across and down, or why that can't be read. The error is raised only
if the user gives no mpp."""


def square_mpp(scale: Scale) -> float | None:
    if isinstance(scale, InputError):
        raise copy(scale)
    if scale and scale[0] != scale[1]:
        cause = f"The image's pixels are not square: {scale[0]:.3g} x {scale[1]:.3g} micrometres."
        raise InputError("non_square_pixels", cause, "mpp", "Resample it to one scale. If the file is wrong, give {}.")
    return scale[0] if scale else None


def stated_mpp(across: float, down: float) -> Scale:
    """The mpp from a field that means pixel size. Converters copy print resolutions even into those."""
    if not (MIN_MPP <= across < math.inf and MIN_MPP <= down < math.inf):
        return None
    dpi = INCH / across
    if round(dpi) in _USUAL_DPI and abs(dpi - round(dpi)) < 0.1:
        return None
    return (across, down) if abs(across / down - 1) > _SQUARE else ((across + down) / 2,) * 2


def density_mpp(across: float, down: float, unit: float = INCH) -> Scale:
    """The mpp from pixels per `unit` micrometres, a field that most programs fill with a default."""
    if not (across * MAX_MPP >= unit > 0 and down * MAX_MPP >= unit):
        return None
    return stated_mpp(unit / across, unit / down)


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
        with decoding(self.format, self.file):
            return Picture(upright(self.load(), self.orientation), mpp)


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
