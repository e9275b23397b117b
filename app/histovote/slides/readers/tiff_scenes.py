"""Which of a TIFF's images are scenes. A scene is one scanned area; the rest are labels, overviews and levels."""

import math
import re
from contextlib import closing

import numpy as np
import tifffile

from histovote.imaging import errors
from histovote.imaging.formats.tiff import DARK_FIELD
from histovote.slides.errors import unclear_layout
from histovote.slides.readers.level_check import detailed_windows, matching_ratio
from histovote.slides.readers.pyramid import Level
from histovote.slides.readers.tiff import Planes, TiffReader, is_streamable
from histovote.slides.readers.tiff_images import TiffImage, list_images

OVERVIEW_MPP = 0.8
"""An image this coarse (10x or less), in a file whose finest is 2.5 times as fine, was taken to find the tissue."""

_SAME_TEXTURE = 0.25
"""A stricter limit on the mismatch than a marked level needs, since two sections of one block have the same outline."""

_NOT_A_SCAN = re.compile(r"\b(label|macro|overview|thumbnail|preview|barcode)( image)?\W*\d*\W*$", re.IGNORECASE)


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
            raise unclear_layout(f"{held}, and not all are single 8-bit colour images")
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


def check_brightfield(level: Level) -> None:
    """Three separate channels may be fluorescence. Then nothing is bright, but for the black that fills gaps."""
    wide, tall = min(64, level.width), min(64, level.height)
    xs, ys = (np.linspace(0, room, 4).astype(int).tolist() for room in (level.width - wide, level.height - tall))
    brightness = [level.read((x, y, wide, tall)).max(2).mean() for x in xs for y in ys]
    if any(brightness) and np.median([each for each in brightness if each]) < DARK_FIELD:
        raise errors.multi_channel("3 separate channels on a dark field")
