"""From samples as they are stored, of any depth, with ink, alpha or a colour profile, to 8-bit RGB.

A profile that names a colour space (Adobe RGB, Display P3, a press's inks) shows that the pixels were re-encoded, and
is undone. A scanner's calibration is not applied: training tiles and slides are read as the scanner stored them.
"""

import functools
import io
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from histovote.arrays import Flags, Pixels
from histovote.errors import InputError
from histovote.imaging import errors

Samples = NDArray[Any]
Alpha = Literal["straight", "premultiplied", "none"]

_DEPTHS = (8, 10, 12, 14, 16)
_OVERSHOOT = 1.25
"""Resampling and white balance push floats somewhat past their range."""

_BAND = 2**18
"""Pixels converted at a time, which keeps the temporary arrays small."""


def to_rgb(
    samples: Samples,
    *,
    cmyk: bool = False,
    alpha: Alpha = "straight",
    bits: int | None = None,
    profile: bytes | None = None,
) -> Pixels:
    """Convert `[H,W,C]`. A sample after the colours is `alpha`, and shows white. `bits` is a known depth."""
    colours = 4 if cmyk else 3
    if not cmyk:
        errors.check_channels(samples.shape[2] if samples.ndim == 3 else 1)
    transform = find_transform(profile, "CMYK" if cmyk else "RGB") if profile else None
    if samples.dtype == np.uint8 and samples.shape[2] == 3 and not transform and bits in (None, 8):
        return np.ascontiguousarray(samples)

    colour = samples[..., :colours]
    opacity = samples[..., colours] if samples.shape[2] > colours and alpha != "none" else None
    colour_white = full_scale(colour, bits)
    opaque = 0.0 if opacity is None else full_scale(opacity, bits)
    pixels = np.empty((*samples.shape[:2], 3), np.uint8)
    step = max(1, _BAND // samples.shape[1])
    for top in range(0, len(samples), step):
        rows = slice(top, top + step)
        band = _to_bytes(samples[rows], colour_white)
        if cmyk or transform:
            image = Image.frombytes("CMYK" if cmyk else "RGB", band.shape[1::-1], band[..., :colours].tobytes())
            band = np.asarray(transform.apply(image) if transform else image.convert("RGB"))
        # NumPy copies whole channels several times faster than runs of three bytes.
        for channel in range(3):
            pixels[rows, :, channel] = band[..., channel]
        if opacity is not None:
            _lay_on_white(pixels[rows], _to_bytes(opacity[rows], opaque), alpha)
    return pixels


def is_ycbcr(pixels: Pixels) -> bool:
    """Whether `[H,W,3]` are YCbCr. Converters leave such pixels under the label RGB, so only their values tell.

    The last two channels then stay near 128 while the first varies. In H&E, green varies most, and glass is bright.
    """
    sample = pixels[:: len(pixels) // 256 + 1, :: pixels.shape[1] // 256 + 1].reshape(-1, 3)
    luma, blue, red = sample[~is_fill(sample)].T.astype(np.float32)
    if not len(luma) or np.mean((abs(blue - 135) < 40) & (abs(red - 150) < 50)) < 0.95:
        return False
    glass = (luma > 190) & (abs(blue - 128) < 10) & (abs(red - 128) < 10)
    return bool(glass.mean() > 0.5 or luma.std() > 2 * max(blue.std(), 5))


def from_ycbcr(pixels: Pixels) -> Pixels:
    rgb = np.asarray(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))
    return np.where(is_fill(pixels)[..., None], pixels, rgb)


def is_fill(pixels: Pixels) -> Flags:
    """Which pixels are the pure white or black that stands for what a scanner skipped."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.asarray(((red & green & blue) == 255) | ((red | green | blue) == 0))


def full_scale(samples: Samples, bits: int | None) -> float:
    """The value that means white: the top of the narrowest usual range that holds every sample.

    Cameras put 10 to 14 bits in 16 and rarely say so. Brightfield images always have bright pixels, so the top shows.
    """
    if samples.dtype.kind not in "uif" or samples.dtype == np.int8:
        raise InputError("bad_pixels", f"The image's pixels are of type {samples.dtype}. Convert them to 8-bit RGB.")
    if bits or samples.dtype == np.uint8:
        return float(2 ** (bits or 8) - 1)
    low, high = float(samples.min()), float(samples.max())
    if not np.isfinite(low + high):
        raise InputError("bad_pixels", "The image has pixels that are NaN or infinite.")
    if samples.dtype.kind == "f":
        for white in (1, *(2**depth - 1 for depth in _DEPTHS)):
            if (white == 1 or white / 8 < high) and high <= white * _OVERSHOOT and low >= white * (1 - _OVERSHOOT):
                return float(white)
    elif low >= 0:
        widest = np.iinfo(samples.dtype).max
        for white in (*(2**depth - 1 for depth in _DEPTHS), widest):
            if high <= white and (white == 255 or white / 8 < high):
                return float(min(white, widest))
    raise InputError(
        "bad_pixels",
        f"The image's pixels run from {low:.4g} to {high:.4g}, which is no usual range. Give them from 0 to 1 or "
        "from 0 to 255, and not standardised: the model does its own scaling.",
    )


def _to_bytes(samples: Samples, white: float) -> NDArray[np.uint8]:
    if samples.dtype.kind == "f" or white < 255:
        return np.rint(np.clip(samples * np.float32(255 / white), 0, 255)).astype(np.uint8)
    # Dropping the low bits undoes both ways of widening a byte: by 256 and by 257.
    shift = int(white).bit_length() - 8
    return (np.minimum(samples >> shift, 255) if shift else samples).astype(np.uint8, copy=False)


def _lay_on_white(pixels: Pixels, opacity: NDArray[np.uint8], alpha: Alpha) -> None:
    if opacity.min() == 255:
        return
    cover = opacity[..., None].astype(np.uint16)
    if alpha == "premultiplied":
        pixels[:] = np.minimum(pixels + (255 - cover), 255)
    else:
        pixels[:] = 255 - ((255 - pixels) * cover + 127) // 255


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and (source.profile.device_class == "scnr" or not source.profile.is_matrix_shaper):
            return None
        flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", intent, flags=flags)
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def find_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform from "RGB" or "CMYK" pixels to sRGB. None for sRGB itself, a scanner's profile or a broken one."""
    small_enough_to_keep = len(profile) <= 2**22
    return _transform(profile, mode) if small_enough_to_keep else _transform.__wrapped__(profile, mode)


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """The many sRGB profiles differ only in rounding, which must not change an answer."""
    colours = (np.indices((4, 4, 4)).reshape(3, 8, 8).transpose(1, 2, 0) * 60 + 50).astype(np.uint8)
    return bool(np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max() <= 1)
