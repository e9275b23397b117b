"""TIFF in any layout: finding the one image among a file's pages, and decoding it."""

import io
import itertools
from typing import BinaryIO

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.formats import in_memory
from histovote.imaging.formats.common import parse
from histovote.imaging.formats.tiff_metadata import Channel, Metadata, read_metadata, rgb_order
from histovote.imaging.picture import MAX_PIXELS, Header, check_bytes, check_size, is_transposed, upright
from histovote.imaging.to_rgb import Alpha, Samples, from_ycbcr, is_ycbcr, to_rgb

MAX_PAGES = 64
"""More than any pyramid has, with its thumbnail, label and masks."""

_DESCRIPTION = 270

DARK_FIELD = 32
"""Separate channels whose brightest averages less than this, of 255, show fluorescence rather than brightfield."""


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


def read_header(file: BinaryIO, size: int, max_pixels: int) -> Header:
    """Read pages, never `series`: that would open any other file that the OME-XML names."""
    tiff = tifffile.TiffFile(file, name="image.tif", is_lsm=False, is_ndpi=False, is_scanimage=False)
    if not tiff.pages or _is_cut_off(tiff):
        raise errors.truncated("TIFF")
    pages = _full_size_pages(tiff)
    page = pages[0]
    height, width = page.imagelength, page.imagewidth
    check_size(height, width, max_pixels)
    metadata = _metadata(tiff, page)
    separate = _has_separate_channels(pages, metadata)
    order = rgb_order(_channels(tiff, metadata)) if separate else None
    check_bytes(sum(part.nbytes for part in pages), max_pixels)
    for part in pages:
        check_page(part, size)

    def load() -> Pixels:
        return _join_channels(pages, order) if order else read_colour(page, file)

    return Header(height, width, load, metadata.scale, orientation(page), "TIFF")


def _full_size_pages(tiff: tifffile.TiffFile) -> list[TiffPage]:
    """The largest page, then any that are no mere thumbnail, pyramid level, label or mask."""
    pages = [page.aspage() for page in itertools.islice(tiff.pages, MAX_PAGES + 1)]
    if pages[0].is_svs:
        return pages[:1]
    if pages[0].is_reduced and pages[0].subifds:
        pages += [page.aspage() for page in itertools.islice(pages[0].pages or (), MAX_PAGES)]
    images = [page for page in pages if not (page.is_reduced or page.is_mask)] or [max(pages, key=_area)]
    largest = max(map(_area, images))
    return sorted((page for page in images if 2 * _area(page) > largest), key=_area, reverse=True)


def _is_cut_off(tiff: tifffile.TiffFile) -> bool:
    """Whether tifffile has silently dropped what lies beyond the file's end.

    OME-XML is written last, and the scale would go with it. Without its later pages, one channel would pass for grey.
    """
    page, layout = tiff.pages.first, tiff.tiff
    start = page.offset + layout.tagnosize
    end = start + _number(tiff, page.offset, layout.tagnosize) * layout.tagsize
    tags = (_number(tiff, place, 2) for place in range(start, end, layout.tagsize))
    lost_description = _DESCRIPTION not in page.tags and _DESCRIPTION in tags
    return lost_description or (is_grey(page) and _number(tiff, end, layout.offsetsize) >= tiff.filehandle.size)


def _number(tiff: tifffile.TiffFile, place: int, length: int) -> int:
    tiff.filehandle.seek(place)
    return int.from_bytes(tiff.filehandle.read(length), "little" if tiff.byteorder == "<" else "big")


def _area(page: TiffPage) -> int:
    return page.imagelength * page.imagewidth


def _metadata(tiff: tifffile.TiffFile, page: TiffPage) -> Metadata:
    across, down = (_ratio(page.tags.valueof(name, 0)) for name in ("XResolution", "YResolution"))
    unit = page.tags.valueof("ResolutionUnit")
    return read_metadata(tiff.pages.first.description, page.imagelength, page.imagewidth, (across, down), unit)


def _ratio(value: tuple[int, int] | float) -> float:
    if isinstance(value, tuple):
        return value[0] / value[1] if value[1] else 0.0
    return float(value)


def _has_separate_channels(pages: list[TiffPage], metadata: Metadata) -> bool:
    """Whether the colours are three grey channels. Refuses whatever is neither that nor one colour page."""
    page, channels = pages[0], len(metadata.channels)
    grey = is_grey(page)
    if grey and page.samplesperpixel == 1 and channels not in (0, 1, 3):
        raise errors.multi_channel(f"{channels} channels")
    if (planes := max(metadata.planes, page.imagedepth)) > 1:
        raise errors.z_stack(f"{planes} planes")
    if grey and page.samplesperpixel == 1 and channels == len(pages) == 3:
        return True
    if len(pages) > 1:
        raise errors.z_stack(f"{len(pages)} pages" if len(pages) <= MAX_PAGES else f"over {MAX_PAGES} pages")
    if grey and page.samplesperpixel - (alpha(page) != "none") == 1:
        raise errors.greyscale()
    most = 5 if page.photometric == PHOTOMETRIC.SEPARATED else 4
    if page.samplesperpixel > (3 if grey else most) or page.samplesperpixel == 2:
        raise errors.multi_channel(f"{page.samplesperpixel} channels")
    return grey


def _channels(tiff: tifffile.TiffFile, metadata: Metadata) -> tuple[Channel, ...]:
    """ImageJ keeps its channels' labels and colour tables in a tag of its own."""
    extra = tiff.pages.first.tags.valueof("IJMetadata") or {}
    labels, tables = extra.get("Labels", ()), extra.get("LUTs", ())
    if 3 not in (len(labels), len(tables)):
        return metadata.channels
    names = labels if isinstance(labels, list) and len(labels) == 3 else [""] * 3
    colours = [int.from_bytes(bytes(table[:, -1])) for table in tables] if isinstance(tables, list) else []
    return tuple(Channel(name, colour) for name, colour in itertools.zip_longest(names, colours[:3]))


def _join_channels(pages: list[TiffPage], order: list[int]) -> Pixels:
    planes = [plane for page in pages for plane in np.moveaxis(read_samples(page), 2, 0)]
    samples = np.stack([planes[channel] for channel in order], axis=2)
    del planes
    pixels = to_rgb(samples, bits=packed_bits(pages[0]))
    if pixels[::4, ::4].max(axis=2).mean() < DARK_FIELD:
        raise errors.multi_channel("3 separate channels on a dark field")
    return pixels


def is_grey(page: TiffPage) -> bool:
    return page.photometric in _GREY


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
        return in_memory.to_pixels(Image.frombytes("LAB", samples.shape[1::-1], high_bytes.tobytes()))
    cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    pixels = to_rgb(samples, cmyk=cmyk, alpha=alpha(page), bits=packed_bits(page), profile=page.iccprofile)
    return from_ycbcr(pixels) if page.compression in _IMAGE_CODECS and is_ycbcr(pixels) else pixels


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
            _, height, width = parse(io.BytesIO(data), kind)
            if height * width > _most_pixels(page):
                raise ValueError("a strip or tile is far larger than the image")
