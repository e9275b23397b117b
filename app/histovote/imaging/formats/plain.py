"""PNG, JPEG, WebP, BMP and JPEG 2000.

Pillow reads the headers. imagecodecs decodes most pixels: it writes straight into an array and releases the GIL.
"""

import io
import math
import os
import struct
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ImageFile, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats import pillow
from histovote.imaging.picture import Header, check_bytes, check_size
from histovote.imaging.samples import Samples, to_rgb

MAX_SCANS = 100
"""Of a progressive JPEG. Encoders write about ten, and each costs a pass over the whole image."""

MAX_TILES = 8192

# Image.open would try other formats too, and would warn or raise about size before the size can be reported.
PARSERS: dict[str, type[ImageFile.ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "JPEG 2000": Jpeg2KImagePlugin.Jpeg2KImageFile,
}
# Not png_decode: each damaged file drops a reference to None there, until Python 3.11 aborts.
_CODECS = {"PNG": "spng_decode", "JPEG": "jpeg8_decode", "WebP": "webp_decode", "JPEG 2000": "jpeg2k_decode"}
_END_OF_IMAGE = b"\xff\xd9"


def read_header(file: BinaryIO, kind: str, size: int, max_pixels: int) -> Header:
    """Read the header of a file of `size` bytes, in one of the `PARSERS` formats."""
    if kind == "WebP":
        check_size(*_webp_size(file), max_pixels)
    if kind == "JPEG 2000":
        _check_codestream(file, max_pixels)
    check_bytes(size, max_pixels)
    image = PARSERS[kind](file)
    pixels_at = file.tell()
    check_size(image.height, image.width, max_pixels)
    pillow.check_colour(image)
    if (frames := getattr(image, "n_frames", 1)) > 1:
        raise InputError("animated", f"The image is an animation of {frames} frames. Export one frame.")

    def load() -> Pixels:
        file.seek(0)
        data = file.read()
        if kind == "JPEG":
            _check_scans(data, pixels_at)
        if kind == "BMP" or image.mode == "CMYK" or "transparency" in image.info:
            return pillow.to_pixels(image)
        if kind == "PNG" and image.tile[0].args == "RGB;16B":
            return to_rgb(_read_deep_png(data), profile=image.info.get("icc_profile"))
        return to_rgb(getattr(imagecodecs, _CODECS[kind])(data), profile=image.info.get("icc_profile"))

    return Header(image.height, image.width, load, pillow.find_mpp(image), pillow.find_orientation(image))


def ends_early(file: BinaryIO, kind: str, size: int) -> bool:
    """Whether a file that failed to decode lacks the ending that its format or its own header calls for."""
    if kind in ("WebP", "BMP"):
        file.seek(4 if kind == "WebP" else 2)
        return size < int.from_bytes(file.read(4), "little") + (8 if kind == "WebP" else 0)
    file.seek(-min(size, 16), os.SEEK_END)
    return (b"IEND" if kind == "PNG" else _END_OF_IMAGE) not in file.read()


def _read_deep_png(data: bytes) -> Samples:
    """spng_decode lacks 16-bit RGB, and Pillow keeps one byte of two. The low one counts at 14 bits or fewer."""
    high = np.asarray(PARSERS["PNG"](io.BytesIO(data)))
    if high.max() >= 2**6:
        return high
    swapped = PARSERS["PNG"](io.BytesIO(data))
    swapped.tile = [swapped.tile[0]._replace(args="RGB;16L")]
    samples: Samples = high.astype(np.uint16) << 8 | np.asarray(swapped)
    return samples


def _check_scans(data: bytes, start: int) -> None:
    # libjpeg paints whatever is missing grey and reports success.
    end = data.find(_END_OF_IMAGE, start)
    if end < 0:
        raise errors.truncated("JPEG")
    if data.count(b"\xff\xda", start, end) > MAX_SCANS:
        raise InputError("too_large", f"The JPEG file has over {MAX_SCANS} progressive scans. Export it again.")


def _check_codestream(file: BinaryIO, max_pixels: int) -> None:
    """Pillow can't open a file of many channels to count them, and OpenJPEG spends kilobytes on every tile."""
    start = file.read(2**20)
    file.seek(0)
    if (place := start.find(b"\xff\x4f\xff\x51")) >= 0:
        right, bottom, left, top, tile_width, tile_height, channels = struct.unpack_from(">6I8xH", start, place + 8)
        check_size(bottom - top, right - left, max_pixels)
        errors.check_channels(channels if channels > 1 or b"pclr" not in start[:place] else 3)
        if math.ceil((right - left) / tile_width) * math.ceil((bottom - top) / tile_height) > MAX_TILES:
            raise InputError("too_large", f"The JPEG 2000 file has over {MAX_TILES:,} tiles. Export it again.")


def _webp_size(file: BinaryIO) -> tuple[int, int]:
    """Height and width from the first chunk, since Pillow allocates two canvases just to open a WebP."""
    start = file.read(30)
    file.seek(0)
    if len(start) < 30:
        raise errors.truncated("WebP")
    if start[12:16] == b"VP8X":
        return int.from_bytes(start[27:30], "little") + 1, int.from_bytes(start[24:27], "little") + 1
    if start[12:16] == b"VP8L":
        bits = int.from_bytes(start[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    return int.from_bytes(start[28:30], "little") & 0x3FFF, int.from_bytes(start[26:28], "little") & 0x3FFF
