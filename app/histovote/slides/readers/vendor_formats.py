"""Scanner vendors' own formats, read with OpenSlide."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from histovote.arrays import Pixels
from histovote.slides.readers.pyramid import CACHE_BYTES, Box, Level, Pyramid


def open_with_openslide(path: Path) -> openslide.OpenSlide:
    """OpenSlide crashes on some damaged headers, which would end a cohort's run. So a child process tries first."""
    trial = "import os, sys, openslide_bin; openslide_bin.libopenslide1.openslide_open(os.fsencode(sys.argv[1]))"
    child = subprocess.run([sys.executable, "-P", "-c", trial, path], capture_output=True, check=False)
    if child.returncode not in (0, 1):
        raise openslide.OpenSlideError("opening it crashes OpenSlide")
    return openslide.OpenSlide(path)


def openslide_pyramid(slide: openslide.OpenSlide) -> Pyramid:
    slide.set_cache(openslide.OpenSlideCache(CACHE_BYTES))
    properties = dict(slide.properties)
    stated = [float(properties[name]) for name in ("openslide.mpp-x", "openslide.mpp-y") if name in properties]
    bounds = None
    # QuPath crops to the bounds only when it is given all four.
    names = [f"openslide.bounds-{name}" for name in ("x", "y", "width", "height")]
    if all(name in properties for name in names):
        x, y, width, height = (int(properties[name]) for name in names)
        bounds = (x, y, width, height)
    levels = [_level(slide, number) for number in range(slide.level_count)]
    return Pyramid(levels, (stated[0], stated[-1]) if stated else None, bounds)


def _level(slide: openslide.OpenSlide, number: int) -> Level:
    downsample = slide.level_downsamples[number]

    def read(box: Box) -> Pixels:
        # OpenSlide wants the corner in level 0, and blurs unless that falls on a whole pixel of the level.
        image = slide.read_region((round(box[0] * downsample), round(box[1] * downsample)), number, box[2:])
        # What a scanner left out is transparent, and stands for glass.
        if image.getchannel("A").getextrema()[0] != 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)

    return Level(*slide.level_dimensions[number], downsample, read)
