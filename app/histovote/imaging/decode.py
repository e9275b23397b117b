"""Reading an image, whatever form it comes in."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from histovote.errors import InputError
from histovote.imaging.files import IMAGE_SUFFIXES
from histovote.imaging.picture import MAX_PIXELS, Picture, check_size

__all__ = ["IMAGE_SUFFIXES", "MAX_PIXELS", "Picture", "Source", "peek_size", "read_image"]

Source = bytes | str | os.PathLike[str] | Image.Image | np.ndarray


def read_image(source: Source) -> Picture:
    """Decode a source to RGB pixels, or raise an InputError that names the cause."""
    if isinstance(source, np.ndarray):
        return Picture(source)
    try:
        if not isinstance(source, Image.Image):
            source = Image.open(io.BytesIO(source) if isinstance(source, bytes) else Path(source))
        check_size(source.height, source.width)
        return Picture(np.asarray(source.convert("RGB")))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError("not_an_image", "The file is not an image.") from error


def peek_size(data: bytes) -> tuple[int, int]:
    """The height and width of an encoded image, from its header alone."""
    try:
        image = Image.open(io.BytesIO(data))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError("not_an_image", "The file is not an image.") from error
    check_size(image.height, image.width)
    return image.height, image.width
