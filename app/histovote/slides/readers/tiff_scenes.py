"""Listing a TIFF's images, and telling its scenes, the scanned areas, from labels, overviews and levels."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from xml.etree import ElementTree

import tifffile
from tifffile import TiffPage

from histovote.errors import InputError
from histovote.imaging.formats.tiff_metadata import read_metadata, rgb_order
from histovote.imaging.picture import Scale
from histovote.slides.errors import unclear_layout
from histovote.slides.readers.level_check import detailed_windows, matching_ratio
from histovote.slides.readers.tiff import Planes, TiffReader, is_streamable

MAX_PAGES = 4096
"""More than a tissue microarray has, with a pyramid for each core."""

OVERVIEW_MPP = 0.8
"""An image this coarse (10x or less), in a file whose finest is 2.5 times as fine, was taken to find the tissue."""

_SAME_TEXTURE = 0.25
"""A stricter limit on the mismatch than a marked level needs, since two sections of one block have the same outline."""

_NOT_A_SCAN = re.compile(r"\b(label|macro|overview|thumbnail|preview|barcode)( image)?\W*\d*\W*$", re.IGNORECASE)


@dataclass(eq=False)
class TiffImage:
    planes: Planes
    name: str
    mpp: Scale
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
        damaged = InputError("no_mpp", f"The slide's scale can't be read, as its OME-XML is damaged ({error}).", "mpp")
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


def _stated_mpp(description: str, page: TiffPage) -> Scale:
    try:
        return read_metadata(description, page.imagelength, page.imagewidth, page.resolution, page.resolutionunit).scale
    except (ValueError, TypeError, ArithmeticError) as error:
        return InputError("no_mpp", f"The slide's scale can't be read ({error}).", "mpp")


def list_scenes(tiff: tifffile.TiffFile) -> list[TiffImage]:
    """The scenes, in the file's order, or none for a stack of channels or focal planes with no OME-XML.

    Raises InputError where they can't be told from the other images.
    """
    images = list_images(tiff)
    pyramids: list[TiffImage] = []
    for image in sorted(images, key=lambda image: -image.area):
        if parent := next((each for each in pyramids if _is_level(tiff, each, image)), None):
            parent.reduced.append(image.planes)
        else:
            pyramids.append(image)
    largest = pyramids[0]
    candidates = [image for image in pyramids if image is largest or not _is_label(tiff, image, largest)]
    scales = {image: max(image.mpp) for image in candidates if isinstance(image.mpp, tuple)}
    finest = min(scales.values(), default=math.inf)

    def is_overview(image: TiffImage) -> bool:
        if _NOT_A_SCAN.search(image.name):
            return scales.get(image, math.inf) > finest
        return scales.get(image, 0) >= max(OVERVIEW_MPP, 2.5 * finest)

    scenes = [image for image in images if image in candidates and not is_overview(image)]
    if len(scenes) > 1:
        sizes = ", ".join(f"{image.page.imagewidth:,} x {image.page.imagelength:,}" for image in scenes[:4])
        held = f"The file holds {len(scenes)} images ({sizes}{', ...' * (len(scenes) > 4)})"
        if not tiff.is_ome and len({image.page.shape for image in scenes}) == 1:
            return []
        if not all(image in scales for image in scenes):
            raise unclear_layout(f"{held}, and without a scale for each, a scan can't be told from an overview")
        if not all(is_streamable(image.planes) for image in scenes):
            raise unclear_layout(f"{held}, and not all are single colour images")
    return scenes


def _is_label(tiff: tifffile.TiffFile, image: TiffImage, largest: TiffImage) -> bool:
    """Whether an image is a label or a photograph of the glass, by its name or by how it is stored."""
    untiled = largest.page.is_tiled and not image.page.is_tiled
    small = max(image.page.imagewidth, image.page.imagelength) <= 2048 and 4 * image.area <= largest.area
    small = small and isinstance(largest.mpp, tuple)
    # OME-TIFF writers store a small scene untiled too, but with its scale.
    unscaled = not isinstance(image.mpp, tuple)
    return bool(_NOT_A_SCAN.search(image.name)) or (untiled and not tiff.is_ome) or (unscaled and (untiled or small))


def _is_level(tiff: tifffile.TiffFile, parent: TiffImage, image: TiffImage) -> bool:
    """Some writers don't mark a pyramid's levels, and give them the scale of level 0. This compares pixels."""
    finer = min([parent.planes, *parent.reduced], key=lambda planes: planes[0].imagewidth)
    if image.reduced or image.page.imagewidth > finer[0].imagewidth or not _may_be_level(parent, image.planes):
        return False
    if not (is_streamable(finer) and is_streamable(image.planes)):
        return _has_shape_of(parent, image.planes) and not (tiff.is_ome and image.mpp == parent.mpp)
    with closing(TiffReader(tiff, [finer, image.planes])) as reader:
        fine, coarse = (reader.level(planes, finer[0].imagewidth) for planes in (finer, image.planes))
        corners = detailed_windows(coarse)
        if not len(corners):
            return _has_shape_of(parent, image.planes)
        return matching_ratio(fine, coarse, corners, _SAME_TEXTURE) is not None


def _has_shape_of(parent: TiffImage, planes: Planes) -> bool:
    full, page = parent.page, planes[0]
    height = full.imagelength * page.imagewidth / full.imagewidth
    return abs(page.imagelength - height) <= 1 + full.imagelength / full.imagewidth


def _may_be_level(parent: TiffImage, planes: Planes) -> bool:
    """Whether an image is smaller than `parent`, and of its shape or possibly filled out to whole tiles."""
    page = planes[0]
    smaller = 1.5 * page.imagewidth * page.imagelength < parent.area
    return smaller and (page.is_tiled or _has_shape_of(parent, planes))


def scene_levels(scene: TiffImage) -> list[Planes]:
    """A scene and its reduced copies, finest first."""
    usable = [
        planes
        for planes in scene.reduced
        if _may_be_level(scene, planes) and is_streamable(planes) and (planes[0].is_tiled or not scene.page.is_tiled)
    ]
    return [scene.planes, *sorted(usable, key=lambda planes: -planes[0].imagewidth)]
