"""The common formats other than TIFF: PNG, JPEG, WebP, BMP and JPEG 2000.

Pillow reads the headers. imagecodecs decodes most pixels: it writes straight into an array and releases the GIL.
"""

import io
import math
import re
import struct
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ImageFile, Jpeg2KImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats import in_memory
from histovote.imaging.picture import MAX_PIXELS, Header, check_bytes, check_size
from histovote.imaging.to_rgb import Samples, to_rgb

MAX_SCANS = 100
"""Of a progressive JPEG. Encoders write about ten, and each costs a pass over the whole image."""

MAX_TILES = 8192

SMALL_PIXELS = 2**19
"""Up to this size, the copies that `_uncompressed` makes of a PNG take little memory."""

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
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def parse(file: BinaryIO, kind: str) -> tuple[ImageFile.ImageFile, int, int]:
    """The file's header, height and width. The caller must check that size before any pixel is decoded."""
    place, height, width = _jpeg_size(file) if kind == "JPEG" else (0, 0, 0)
    if height * width > MAX_PIXELS:
        # Pillow refuses a JPEG of a slide's size. So it is shown the header alone, with a size of one pixel.
        start = file.read(place + 2**20)
        return _PARSERS[kind](io.BytesIO(start[:place] + b"\0\1\0\1" + start[place + 4 :])), height, width
    image = _PARSERS[kind](file)
    return image, image.height, image.width


def _jpeg_size(file: BinaryIO) -> tuple[int, int, int]:
    """Where a JPEG states its size, and its height and width. Zeros leave a damaged header to Pillow."""
    place = file.seek(2)
    while len(segment := file.read(9)) == 9 and segment[0] == 0xFF and segment[1] not in _JPEG_FRAMES:
        place = file.seek(place + (1 if segment[1] == 0xFF else 2 + int.from_bytes(segment[2:4])))
    file.seek(0)
    height, width = struct.unpack(">5xHH", segment) if len(segment) == 9 and segment[0] == 0xFF else (0, 0)
    return place + 5, height, width


def read_header(file: BinaryIO, kind: str, size: int, max_pixels: int) -> Header:
    """Read the header of a file of `size` bytes, in one of these formats."""
    if kind == "WebP":
        check_size(*_webp_size(file), max_pixels)
    if kind == "JPEG 2000":
        _check_codestream(file, max_pixels)
    check_bytes(size, max_pixels)
    image, height, width = parse(file, kind)
    pixels_at = image.fp.tell() if image.fp else 0
    # Only Pillow decodes CMYK.
    check_size(height, width, min(max_pixels, MAX_PIXELS) if image.mode == "CMYK" else max_pixels)
    in_memory.check_colour(image)
    if (frames := getattr(image, "n_frames", 1)) > 1:
        raise InputError("animated", f"The image is an animation of {frames} frames. Export one frame.")

    def load() -> Pixels:
        file.seek(0)
        data = file.read()
        if kind == "JPEG":
            _check_scans(data, pixels_at)
        if kind == "BMP" or image.mode == "CMYK" or "transparency" in image.info:
            return in_memory.to_pixels(image)
        samples = _decode_png(data, image) if kind == "PNG" else getattr(imagecodecs, _CODECS[kind])(data)
        return to_rgb(samples, profile=image.info.get("icc_profile"))

    return Header(height, width, load, in_memory.find_scale(image), in_memory.find_orientation(image), kind, file)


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


def _decode_png(data: bytes, image: ImageFile.ImageFile) -> Samples:
    """With libspng. `imagecodecs.png_decode` drops a reference to None for each damaged file, until Python aborts."""
    _, _, offset, mode = image.tile[0]
    if mode == "RGB;16B":
        return _decode_16_bit(data)
    if image.height * image.width <= SMALL_PIXELS:
        data = _uncompressed(data, offset - 8, image.height * (4 * image.width + 2)) or data
    samples: Samples = imagecodecs.spng_decode(data)
    return samples


def _uncompressed(data: bytes, start: int, most_bytes: int) -> bytes | None:
    """The same PNG with its pixel chunks, which begin at `start`, inflated. None leaves any fault to libspng.

    Written by hand because libdeflate inflates twice as fast as libspng does: see `benchmarks.decoders`.
    """
    chunks, place = [], start
    while data[place + 4 : place + 8] == b"IDAT":
        end = place + 8 + int.from_bytes(data[place : place + 4])
        chunks.append(data[place + 8 : end])
        place = end + 4
    try:
        rows = imagecodecs.deflate_decode(b"".join(chunks), out=most_bytes)
    except imagecodecs.DeflateError:
        return None
    chunk = b"IDAT" + imagecodecs.deflate_encode(rows, level=0)
    length, checksum = struct.pack(">I", len(chunk) - 4), struct.pack(">I", imagecodecs.deflate_crc32(chunk))
    return b"".join((data[:start], length, chunk, checksum, _PNG_END))


def _decode_16_bit(data: bytes) -> Samples:
    """`spng_decode` lacks 16-bit RGB, and Pillow keeps one byte of two. The low one counts at 14 bits or fewer."""
    high = np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(data)))
    if high.max() >= 2**6:
        return high
    swapped = PngImagePlugin.PngImageFile(io.BytesIO(data))
    swapped.tile = [swapped.tile[0]._replace(args="RGB;16L")]
    samples: Samples = high.astype(np.uint16) << 8 | np.asarray(swapped)
    return samples
