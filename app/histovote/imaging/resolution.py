"""Telling a file's true scale from a screen or print resolution."""

import math
from dataclasses import dataclass

from histovote.errors import InputError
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


@dataclass(frozen=True)
class BadScale:
    """Why a file's scale can't be used. It is an error only if the user gives no mpp."""

    code: str
    message: str


Scale = float | BadScale | None
"""What a file says of its micrometres per pixel."""


def to_mpp(scale: Scale) -> float | None:
    if isinstance(scale, BadScale):
        raise InputError(scale.code, scale.message)
    return scale


def stated_mpp(across: float, down: float) -> Scale:
    """The mpp from a field that means pixel size. Converters copy print resolutions even into those."""
    if not (MIN_MPP <= across < math.inf and MIN_MPP <= down < math.inf):
        return None
    dpi = INCH / across
    if round(dpi) in _USUAL_DPI and abs(dpi - round(dpi)) < 0.1:
        return None
    if abs(across / down - 1) > _SQUARE:
        return BadScale(
            "non_square_pixels",
            f"The image's pixels are not square: {across:.3g} x {down:.3g} micrometres. Resample it to one scale, "
            "or if the file is wrong, give the right mpp.",
        )
    return (across + down) / 2


def density_mpp(across: float, down: float, unit: float = INCH) -> Scale:
    """The mpp from pixels per `unit` micrometres, a field that most programs fill with a default."""
    if not (across * MAX_MPP >= unit > 0 and down * MAX_MPP >= unit):
        return None
    return stated_mpp(unit / across, unit / down)
