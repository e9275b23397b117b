"""Decoding one page of a TIFF."""

import io
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats import pillow
from histovote.imaging.formats.common import parse
from histovote.imaging.orientation import is_transposed, upright
from histovote.imaging.picture import MAX_PIXELS, check_bytes
from histovote.imaging.to_rgb import Alpha, Samples, to_rgb

_BYTE_CODECS = {
    *(COMPRESSION.NONE, COMPRESSION.PACKBITS, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE),
    *(COMPRESSION.ZSTD, COMPRESSION.ZSTD_DEPRECATED, COMPRESSION.LZMA, COMPRESSION.OJPEG),
}
_IMAGE_CODECS = {
    **dict.fromkeys((COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY), "JPEG"),
    **dict.fromkeys((COMPRESSION.JPEG2000, COMPRESSION.JPEG_2000_LOSSY), "JPEG 2000"),
    **dict.fromkeys((COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC), "JPEG 2000"),
    **dict.fromkeys((COMPRESSION.WEBP, COMPRESSION.WEBP_DEPRECATED), "WebP"),
}
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_LARGEST_TILE = 2048**2
"""Writers pad a small image to their usual tile, up to this. A tile far larger than its image only costs memory."""


def is_grey(page: TiffPage) -> bool:
    return page.photometric in _GREY


def is_cmyk(page: TiffPage) -> bool:
    return page.photometric == PHOTOMETRIC.SEPARATED


def alpha(page: TiffPage) -> Alpha:
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        return "premultiplied"
    return "straight" if EXTRASAMPLE.UNASSALPHA in page.extrasamples else "none"


def packed_bits(page: TiffPage) -> int | None:
    """A depth such as 12, which can be believed. 16 often holds fewer."""
    return page.bitspersample if isinstance(page.bitspersample, int) and page.bitspersample % 8 else None


def orientation(page: TiffPage) -> int:
    return int(page.tags.valueof("Orientation", 1))


def check_page(page: TiffPage, size: int) -> None:
    """Refuse what can't be decoded, and what tifffile would fill in with black."""
    for tag, value, known in (
        ("colour model", page.photometric, _GREY + _COLOUR),
        ("compression", page.compression, (*_BYTE_CODECS, *_IMAGE_CODECS)),
    ):
        if value not in known:
            raise InputError(
                "unsupported_format",
                f"The TIFF file's {tag} is {getattr(value, 'name', value)}. Export it as RGB, with LZW or Deflate.",
            )
    if page.tilelength * page.tilewidth * page.tiledepth > _most_pixels(page):
        raise ValueError("its tiles are far larger than the image")
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    if not page.is_contiguous and len(segments) < np.prod(page.chunked):
        raise errors.truncated("TIFF")
    if any(offset + count > size or not (count or page.is_tiled) for offset, count in segments):
        raise errors.truncated("TIFF")


def read_samples(page: TiffPage) -> Samples:
    """`[H,W,C]`, as stored."""
    if page.compression in _IMAGE_CODECS:
        _check_embedded_sizes(page)
    if page.dtype == np.uint8 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        page.nodata = 255  # Scanners leave out the tiles that hold only glass.
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=2**22)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)


def read_colour(page: TiffPage, file: BinaryIO) -> Pixels:
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = to_rgb(page.colormap.T[None], profile=page.iccprofile)[0]
        pixels: Pixels = palette[read_samples(page)[..., 0].astype(np.uint16, copy=False)]
        return pixels
    raw_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _BYTE_CODECS
    if raw_ycbcr or page.compression == COMPRESSION.OJPEG:
        return _read_with_libtiff(page, file)
    samples = read_samples(page)
    if page.photometric == PHOTOMETRIC.CIELAB:
        high_bytes = (samples[..., :3] >> page.bitspersample - 8).astype(np.uint8)
        return pillow.to_pixels(Image.frombytes("LAB", samples.shape[1::-1], high_bytes.tobytes()))
    return to_rgb(samples, cmyk=is_cmyk(page), alpha=alpha(page), bits=packed_bits(page), profile=page.iccprofile)


def _read_with_libtiff(page: TiffPage, file: BinaryIO) -> Pixels:
    """tifffile converts no colours and undoes no subsampling, outside JPEG."""
    check_bytes(page.parent.filehandle.size, MAX_PIXELS)
    file.seek(0)
    pixels = to_rgb(imagecodecs.tiff_decode(file.read(), index=page.index, asrgb=True), alpha="none")
    # libtiff makes an orientation's flips but never its turn. Making them again restores the stored order.
    flips = orientation(page)
    return upright(pixels, flips - 4 if is_transposed(flips) else flips)


def _most_pixels(page: TiffPage) -> int:
    return max(_LARGEST_TILE, (page.imagelength + 16) * (page.imagewidth + 16))


def _check_embedded_sizes(page: TiffPage) -> None:
    """These codecs allocate what each strip's own header says, whatever the page's size."""
    kind = _IMAGE_CODECS[COMPRESSION(page.compression)]
    for data, _ in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts, buffersize=2**22):
        if isinstance(data, bytes):
            width, height = parse(io.BytesIO(data), kind).size
            if height * width > _most_pixels(page):
                raise ValueError("a strip or tile is far larger than the image")
