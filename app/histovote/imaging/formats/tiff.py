"""TIFF in any layout: finding the one image among a file's pages."""

import itertools
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import TiffPage

from histovote.arrays import Pixels
from histovote.imaging import errors
from histovote.imaging.formats import tiff_pages
from histovote.imaging.formats.tiff_metadata import Channel, Metadata, read_metadata, rgb_order
from histovote.imaging.picture import Header, check_bytes, check_size
from histovote.imaging.to_rgb import to_rgb

MAX_PAGES = 64
"""More than any pyramid has, with its thumbnail, label and masks."""

_DESCRIPTION = 270

DARK_FIELD = 32
"""Separate channels whose brightest averages less than this, of 255, show fluorescence rather than brightfield."""


def read_header(file: BinaryIO, size: int, max_pixels: int) -> Header:
    """Read pages, never `series`: that would open any other file that the OME-XML names."""
    tiff = tifffile.TiffFile(file, name="image.tif", is_lsm=False, is_ndpi=False, is_scanimage=False)
    if not tiff.pages or _lost_description(tiff):
        raise errors.truncated("TIFF")
    pages = _full_size_pages(tiff)
    page = pages[0]
    height, width = page.imagelength, page.imagewidth
    check_size(height, width, max_pixels)
    if tiff_pages.is_grey(page) and _lost_pages(tiff):
        raise errors.truncated("TIFF")
    metadata = _metadata(tiff, page)
    separate = _has_separate_channels(pages, metadata)
    order = rgb_order(_channels(tiff, metadata)) if separate else None
    check_bytes(sum(part.nbytes for part in pages), max_pixels)
    for part in pages:
        tiff_pages.check_page(part, size)

    def load() -> Pixels:
        return _join_channels(pages, order) if order else tiff_pages.read_colour(page, file)

    return Header(height, width, load, metadata.scale, tiff_pages.orientation(page), "TIFF")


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


def _lost_description(tiff: tifffile.TiffFile) -> bool:
    """OME-XML is written last. When it is cut off tifffile drops the tag, and the scale would go unnoticed with it."""
    page, layout = tiff.pages.first, tiff.tiff
    if _DESCRIPTION in page.tags:
        return False
    start = page.offset + layout.tagnosize
    places = range(start, start + _number(tiff, page.offset, layout.tagnosize) * layout.tagsize, layout.tagsize)
    return any(_number(tiff, place, 2) == _DESCRIPTION for place in places)


def _lost_pages(tiff: tifffile.TiffFile) -> bool:
    """Whether the first page points on to one beyond the file's end, so that one channel would pass for grey."""
    page, layout = tiff.pages.first, tiff.tiff
    end = page.offset + layout.tagnosize + _number(tiff, page.offset, layout.tagnosize) * layout.tagsize
    return _number(tiff, end, layout.offsetsize) >= tiff.filehandle.size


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
    grey = tiff_pages.is_grey(page)
    if grey and page.samplesperpixel == 1 and channels not in (0, 1, 3):
        raise errors.multi_channel(f"{channels} channels")
    if (planes := max(metadata.planes, page.imagedepth)) > 1:
        raise errors.z_stack(f"{planes} planes")
    if grey and page.samplesperpixel == 1 and channels == len(pages) == 3:
        return True
    if len(pages) > 1:
        raise errors.z_stack(f"{len(pages)} pages" if len(pages) <= MAX_PAGES else f"over {MAX_PAGES} pages")
    if grey and page.samplesperpixel - (tiff_pages.alpha(page) != "none") == 1:
        raise errors.greyscale()
    if page.samplesperpixel > (3 if grey else 5 if tiff_pages.is_cmyk(page) else 4) or page.samplesperpixel == 2:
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
    planes = [plane for page in pages for plane in np.moveaxis(tiff_pages.read_samples(page), 2, 0)]
    samples = np.stack([planes[channel] for channel in order], axis=2)
    del planes
    pixels = to_rgb(samples, bits=tiff_pages.packed_bits(pages[0]))
    if pixels[::4, ::4].max(axis=2).mean() < DARK_FIELD:
        raise errors.multi_channel("3 separate channels on a dark field")
    return pixels
