"""Where a slide's pixels come from: OpenSlide, a TIFF read piece by piece, or a plain image decoded whole."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import openslide
from PIL import Image

from histovote.arrays import Pixels
from histovote.imaging.picture import Picture

CACHE_BYTES = 128 * 2**20
"""Holds the file's own tiles from one row of ours to the next, so that each is decoded once."""

Box = tuple[int, int, int, int]
"""x, y, width and height."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Source(Protocol):
    levels: list[Level]
    bounds: Box
    """The scanned part of level 0."""

    def read(self, level: int, box: Box) -> Pixels:
        """A box that lies inside a level, in that level's pixels. Threads may share a source."""

    def close(self) -> None: ...


def open_with_openslide(path: Path) -> openslide.OpenSlide:
    """OpenSlide crashes on some damaged headers, which would end a cohort's run. So a child process tries first."""
    trial = "import os, sys, openslide_bin; openslide_bin.libopenslide1.openslide_open(os.fsencode(sys.argv[1]))"
    child = subprocess.run([sys.executable, "-P", "-c", trial, path], capture_output=True, check=False)
    if child.returncode not in (0, 1):
        raise openslide.OpenSlideError("opening it crashes OpenSlide")
    return openslide.OpenSlide(path)


class OpenSlideSource:
    def __init__(self, slide: openslide.OpenSlide) -> None:
        self._slide = slide
        slide.set_cache(openslide.OpenSlideCache(CACHE_BYTES))
        sizes = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        self.levels = [Level(width, height, downsample) for (width, height), downsample in sizes]
        self.bounds: Box = (0, 0, *slide.dimensions)
        properties = dict(slide.properties)
        # QuPath crops to the bounds only when it is given all four.
        names = [f"openslide.bounds-{name}" for name in ("x", "y", "width", "height")]
        if all(name in properties for name in names):
            x, y, width, height = (int(properties[name]) for name in names)
            self.bounds = (x, y, width, height)
        stated = [float(properties[name]) for name in ("openslide.mpp-x", "openslide.mpp-y") if name in properties]
        self.mpp = (stated[0], stated[-1]) if stated else None

    def read(self, level: int, box: Box) -> Pixels:
        # OpenSlide wants the corner in level 0, and blurs unless that falls on a whole pixel of the level.
        x, y, width, height = box
        downsample = self.levels[level].downsample
        return on_white(self._slide.read_region((round(x * downsample), round(y * downsample)), level, (width, height)))

    def close(self) -> None:
        self._slide.close()


class PictureSource:
    def __init__(self, picture: Picture) -> None:
        self._pixels = picture.pixels
        height, width = picture.pixels.shape[:2]
        self.levels = [Level(width, height, 1.0)]
        self.bounds: Box = (0, 0, width, height)

    def read(self, level: int, box: Box) -> Pixels:
        x, y, width, height = box
        return self._pixels[y : y + height, x : x + width]

    def close(self) -> None:
        del self._pixels


def on_white(image: Image.Image) -> Pixels:
    """The RGB pixels of an RGBA image. What a scanner left out is transparent, and stands for glass."""
    if image.getchannel("A").getextrema()[0] != 255:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)
