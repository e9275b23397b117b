"""Telling a file's true scale from a screen or print resolution."""

import math
from copy import copy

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
