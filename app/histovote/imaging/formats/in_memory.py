"""NumPy arrays and Pillow images. A Pillow image is one that a caller passes, or holds a file's header."""

import struct

import numpy as np
from PIL import ExifTags, Image

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats.tiff_metadata import read_metadata
from histovote.imaging.picture import MIN_SIDE, Header, Scale, check_size, density_mpp
from histovote.imaging.to_rgb import Alpha, Samples, to_rgb

_Tag = ExifTags.Base
_ALPHA: dict[str, Alpha] = {"RGB": "none", "RGBX": "none", "CMYK": "none", "RGBA": "straight", "RGBa": "premultiplied"}


def pillow_header(image: Image.Image, max_pixels: int) -> Header:
    """An image keeps its file's scale only as it was opened: Pillow copies the dpi unchanged to a resized image."""
    check_size(image.height, image.width, max_pixels)
    check_colour(image)
    scale = find_scale(image) if image.format else None
    return Header(image.height, image.width, lambda: to_pixels(image), scale, find_orientation(image))


def check_colour(image: Image.Image) -> None:
    if image.mode not in ("P", "PA"):
        errors.check_channels(len(image.getbands()))


def to_pixels(image: Image.Image) -> Pixels:
    profile = image.info.get("icc_profile")
    if image.mode not in _ALPHA or "transparency" in image.info:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    # One band at a time, since Pillow holds two further copies while it makes an array.
    samples = np.empty((image.height, image.width, len(image.getbands())), np.uint8)
    step = max(1, 2**20 // image.width)
    for top in range(0, image.height, step):
        samples[top : top + step] = np.asarray(image.crop((0, top, image.width, min(top + step, image.height))))
    return to_rgb(samples, cmyk=image.mode == "CMYK", alpha=_ALPHA[image.mode], profile=profile)


def find_scale(image: Image.Image) -> Scale:
    if (tags := getattr(image, "tag_v2", None)) is not None:
        if sorted(image.size) != sorted((tags[_Tag.ImageWidth], tags[_Tag.ImageLength])):
            return None
        across, down = (float(tags.get(tag, 0)) for tag in (_Tag.XResolution, _Tag.YResolution))
        # Pillow reads text tags as Latin-1, and OME-XML is UTF-8.
        description = tags.get(_Tag.ImageDescription, "").encode("latin-1").decode(errors="replace")
        unit = tags.get(_Tag.ResolutionUnit)
        return read_metadata(description, image.height, image.width, (across, down), unit).scale
    across, down = image.info.get("dpi", (0, 0))
    return density_mpp(float(across), float(down))


def find_orientation(image: Image.Image) -> int:
    """From the Exif block alone: `getexif` would decode a PNG to look behind its pixels. Pillow turns TIFFs itself."""
    if not (block := image.info.get("exif")):
        return 1
    exif = Image.Exif()
    try:
        exif.load(block)
        return int(exif.get(_Tag.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def array_header(array: Samples, max_pixels: int) -> Header:
    """Take `[H,W,C]` or `[C,H,W]`, alone or as a batch of one. No side is as short as C, so the two never clash."""
    samples = np.asarray(array[0] if array.ndim == 4 and len(array) == 1 else array)
    if samples.ndim == 2:
        raise errors.greyscale()
    if samples.ndim != 3:
        raise InputError(
            "bad_pixels",
            f"An array of shape {array.shape} is not one image of height, width and RGB. Pass several as a list.",
        )
    if samples.shape[0] < MIN_SIDE <= samples.shape[2]:
        samples = samples.transpose(1, 2, 0)
    height, width, channels = samples.shape
    check_size(height, width, max_pixels)
    errors.check_channels(channels)
    return Header(height, width, lambda: to_rgb(samples))
