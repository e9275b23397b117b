"""Listing the images in a TIFF, with the name, scale and reduced copies that the file gives each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from xml.etree import ElementTree

import tifffile
from tifffile import TiffPage

from histovote.errors import InputError
from histovote.imaging.formats.tiff_metadata import read_metadata, rgb_order
from histovote.slides.errors import unclear_layout
from histovote.slides.readers.pyramid import StatedMpp
from histovote.slides.readers.tiff import Planes

MAX_PAGES = 4096
"""More than a tissue microarray has, with a pyramid for each core."""


@dataclass(eq=False)
class TiffImage:
    planes: Planes
    name: str
    mpp: StatedMpp
    reduced: list[Planes] = field(default_factory=list)

    @property
    def page(self) -> TiffPage:
        return self.planes[0]

    @property
    def area(self) -> int:
        return _area(self.page)


def list_images(tiff: tifffile.TiffFile) -> list[TiffImage]:
    """The full-size images, in the file's order. tifffile's `series` is not used: it opens other files."""
    pages = [page for page in _pages(tiff.pages) if not page.is_mask]
    description, largest = pages[0].description, max(pages, key=_area)
    if tiff.is_svs:
        # Its thumbnail, label and photograph are untiled.
        levels: list[Planes] = [[page] for page in pages[1:] if page.is_tiled]
        return [TiffImage(pages[:1], "", _stated_mpp(description, pages[0]), levels)]
    full = [page for page in pages if not page.is_reduced or page is largest]
    try:
        images = list(_ome_images(description, full)) if description.rstrip().endswith("OME>") else []
    except (ElementTree.ParseError, ValueError) as error:
        damaged = InputError("no_mpp", f"The slide's scale can't be read, as its OME-XML is damaged ({error}).")
        images = [TiffImage([page], "", damaged) for page in full]
    images = images or [
        TiffImage([page], page.description, _stated_mpp(description if page is largest else "", page)) for page in full
    ]
    for image in images:
        image.reduced += zip(*(_pages(page.pages or ()) for page in image.planes), strict=False)
    for page in pages:
        if page.is_reduced and page is not largest:
            earlier = [image for image in images if image.page.index < page.index and image.area > _area(page)]
            (earlier[-1] if earlier else max(images, key=lambda image: image.area)).reduced.append([page])
    return images


def _pages(pages: tifffile.TiffPages | tuple[()]) -> list[TiffPage]:
    found = [page.aspage() for page in itertools.islice(pages, MAX_PAGES + 1)]
    if len(found) > MAX_PAGES:
        raise unclear_layout(f"The file has over {MAX_PAGES:,} pages")
    return found


def _area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _ome_images(description: str, pages: Sequence[TiffPage]) -> Iterator[TiffImage]:
    """Each image of the XML takes the next pages of its size. An image with none is in another file."""
    root, free = ElementTree.fromstring(description), list(pages)
    for image in root.iterfind("{*}Image"):
        if (pixels := image.find("{*}Pixels")) is None:
            continue
        width, height, depth, times = (int(pixels.get(f"Size{axis}", 1)) for axis in "XYZT")
        own = [page for page in free if (page.imagewidth, page.imagelength) == (width, height)]
        if not own:
            continue
        count = depth * times * max(1, int(pixels.get("SizeC", 1)) // own[0].samplesperpixel)
        planes, free = own[:count], [page for page in free if page not in own[:count]]
        mpp = _stated_mpp(_alone(image), planes[0])
        if len(planes) == 3 and depth == times == 1:
            channels = read_metadata(_alone(image), height, width, (0, 0), None).channels
            planes = [planes[channel] for channel in rgb_order(channels)]
        elif len(planes) == 3:
            raise unclear_layout("The file holds three focal planes or time points")
        yield TiffImage(planes, image.get("Name", ""), mpp)


def _alone(image: ElementTree.Element) -> str:
    return f"<OME>{ElementTree.tostring(image, 'unicode')}</OME>"


def _stated_mpp(description: str, page: TiffPage) -> StatedMpp:
    try:
        mpp = read_metadata(description, page.imagelength, page.imagewidth, page.resolution, page.resolutionunit).mpp
    except InputError as error:
        return error
    except (ValueError, TypeError, ArithmeticError) as error:
        return InputError("no_mpp", f"The slide's scale can't be read ({error}).")
    return (mpp, mpp) if mpp else None
