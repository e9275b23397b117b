"""The common formats other than TIFF: PNG, JPEG, WebP, BMP and JPEG 2000.

Pillow reads the headers. imagecodecs decodes most pixels: it writes straight into an array and releases the GIL.
"""

import math
import re
import struct
import threading
from typing import BinaryIO

import imagecodecs
from PIL import BmpImagePlugin, Image, ImageFile, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats import pillow, png
from histovote.imaging.picture import Header, check_bytes, check_size
from histovote.imaging.to_rgb import to_rgb

MAX_SCANS = 100
"""Of a progressive JPEG. Encoders write about ten, and each costs a pass over the whole image."""

MAX_TILES = 8192

# Image.open would try other formats too, and would warn or raise about size before the size can be reported.
_PARSERS: dict[str, type[ImageFile.ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "JPEG 2000": Jpeg2KImagePlugin.Jpeg2KImageFile,
}
_CODECS = {"JPEG": "jpeg8_decode", "WebP": "webp_decode", "JPEG 2000": "jpeg2k_decode"}
_SCAN_OR_END = re.compile(rb"\xff[\xda\xd9]")
_limit_lock = threading.Lock()


def parse(file: BinaryIO, kind: str) -> ImageFile.ImageFile:
    """The file's header, whatever size it states. The caller must check that size before any pixel is decoded."""
    try:
        return _PARSERS[kind](file)
    except Image.DecompressionBombError:
        # From 13.1, Pillow's JPEG parser has a limit, which is below that of slides. Its only setting is global.
        with _limit_lock:
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                file.seek(0)
                return _PARSERS[kind](file)
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def read_header(file: BinaryIO, kind: str, size: int, max_pixels: int) -> Header:
    """Read the header of a file of `size` bytes, in one of these formats."""
    if kind == "WebP":
        check_size(*_webp_size(file), max_pixels)
    if kind == "JPEG 2000":
        _check_codestream(file, max_pixels)
    check_bytes(size, max_pixels)
    image = parse(file, kind)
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
        samples = png.decode(data, image) if kind == "PNG" else getattr(imagecodecs, _CODECS[kind])(data)
        return to_rgb(samples, profile=image.info.get("icc_profile"))

    return Header(image.height, image.width, load, pillow.find_scale(image), pillow.find_orientation(image), kind, file)


def _check_scans(data: bytes, start: int) -> None:
    """Find a JPEG's end marker, since libjpeg paints whatever is missing grey and reports success."""
    for scans, marker in enumerate(_SCAN_OR_END.finditer(data, start)):
        if scans > MAX_SCANS:
            raise InputError("too_large", f"The JPEG file has over {MAX_SCANS} progressive scans. Export it again.")
        if marker[0] == b"\xff\xd9":
            return
    raise errors.truncated("JPEG")


def _check_codestream(file: BinaryIO, max_pixels: int) -> None:
    """Holds the memory limit: OpenJPEG allocates kilobytes for every tile, and Pillow doesn't report their number."""
    start = file.read(2**20)
    file.seek(0)
    if (place := start.find(b"\xff\x4f\xff\x51")) >= 0:
        right, bottom, left, top, tile_width, tile_height, channels = struct.unpack_from(">6I8xH", start, place + 8)
        check_size(bottom - top, right - left, max_pixels)
        errors.check_channels(channels if channels > 1 or b"pclr" not in start[:place] else 3)
        if math.ceil((right - left) / tile_width) * math.ceil((bottom - top) / tile_height) > MAX_TILES:
            raise InputError("too_large", f"The JPEG 2000 file has over {MAX_TILES:,} tiles. Export it again.")


def _webp_size(file: BinaryIO) -> tuple[int, int]:
    """Height and width. Holds the memory limit: Pillow allocates two whole images just to open a WebP."""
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
