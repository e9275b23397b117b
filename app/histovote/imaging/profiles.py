"""Which ICC colour profiles are applied, and converting pixels from them to sRGB.

A profile that names a colour space (Adobe RGB, Display P3, a press's inks) shows that the pixels were re-encoded, and
is undone. A scanner's calibration is not applied: training tiles and slides are read as the scanner stored them.
"""

import functools
import io

import numpy as np
from PIL import Image, ImageCms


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
