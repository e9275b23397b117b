"""Decoding a PNG's samples, once Pillow has read its header."""

import io
import struct

import imagecodecs
import numpy as np
from PIL import ImageFile, PngImagePlugin

from histovote.imaging.to_rgb import Samples

SMALL_PIXELS = 2**19
"""Up to this size, the copies that `_uncompressed` makes take little memory."""

_END = b"\0\0\0\0IEND\xaeB`\x82"


def decode(data: bytes, image: ImageFile.ImageFile) -> Samples:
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
    return b"".join((data[:start], length, chunk, checksum, _END))


def _decode_16_bit(data: bytes) -> Samples:
    """`spng_decode` lacks 16-bit RGB, and Pillow keeps one byte of two. The low one counts at 14 bits or fewer."""
    high = np.asarray(PngImagePlugin.PngImageFile(io.BytesIO(data)))
    if high.max() >= 2**6:
        return high
    swapped = PngImagePlugin.PngImageFile(io.BytesIO(data))
    swapped.tile = [swapped.tile[0]._replace(args="RGB;16L")]
    samples: Samples = high.astype(np.uint16) << 8 | np.asarray(swapped)
    return samples
