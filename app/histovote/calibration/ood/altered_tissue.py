"""Copies of real tiles as another lab, scanner or objective would show them."""

import io

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image, ImageFilter

from histovote.arrays import Pixels

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS, Image.Resampling.BOX)
# How many times a patch fits across a tile: as often as in copies at 1, 2 and 4 times the mpp.
_REPEATS = ((1, 1), (1.75, 2.4), (3, 4.5))


def rescaled(tile: Pixels, factor: float, rng: Generator) -> Pixels:
    """The tissue at `factor` times its mpp, in a tile of the same size.

    A wider field is filled with mirror images, and a narrower one is enlarged and so is soft. Neither may tell a
    probe the scale, so copies at every scale are mirrored, softened and sharpened at random.
    """
    side = len(tile)
    repeats = max(factor, rng.uniform(*_REPEATS[rng.integers(len(_REPEATS))]))
    patch = max(2, round(side / repeats))
    kept = min(side, max(2, round(patch * factor)))
    top, left = rng.integers(side - kept + 1, size=2)
    image = Image.fromarray(np.rot90(tile, int(rng.integers(4)))[top : top + kept, left : left + kept])
    if factor > 0.7 and rng.random() < 0.25:
        image = _resized(image, max(1, round(patch * rng.uniform(0.5, 0.8))), rng)
    image = _resized(image, patch, rng)
    if factor < 1.4 and rng.random() < 0.4:
        image = image.filter(ImageFilter.UnsharpMask(rng.uniform(0.7, 2), int(rng.integers(50, 200)), 0))
    above, before = rng.integers(side - patch + 1, size=2)
    return np.pad(image, ((above, side - patch - above), (before, side - patch - before), (0, 0)), "symmetric")


def restained(tile: Pixels, rng: Generator) -> Pixels:
    """The tissue in other shades of its dyes, from faded to strong, under another lamp."""
    mixing = (np.eye(3) + rng.normal(0, 0.05, (3, 3))) * rng.uniform([0.7, 0.9, 0.7], 1.1) * rng.uniform(0.25, 1.3)
    lamp = 256 * rng.uniform(0.9, 1.04) * rng.uniform(0.97, 1.03, 3)
    light = np.exp(np.log((tile + np.float32(1)) / 256) @ mixing.astype(np.float32))
    # Glare and overexposure wash out dark tissue most, which less dye does not.
    haze = rng.uniform(0, 0.7) if rng.random() < 0.25 and mixing.trace() > 2 else 0
    return to_pixels(lamp.astype(np.float32) * (haze + (1 - haze) * light))


def rescanned(tile: Pixels, rng: Generator) -> Pixels:
    """The tile with another scanner's softness, noise and JPEG compression."""
    if rng.random() < 0.4:
        tile = np.asarray(Image.fromarray(tile).filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1))))
    if rng.random() < 0.4:
        tile = to_pixels(tile + rng.uniform(0, 4) * rng.standard_normal((*tile.shape[:2], 1), np.float32))
    if rng.random() < 0.5:
        buffer = io.BytesIO()
        Image.fromarray(tile).save(buffer, "JPEG", quality=int(rng.integers(50, 95)))
        tile = np.asarray(Image.open(buffer))
    return tile


def to_pixels(levels: ArrayLike) -> Pixels:
    return np.clip(levels, 0, 255).astype(np.uint8)


def _resized(image: Image.Image, side: int, rng: Generator) -> Image.Image:
    # The box filter only shrinks well.
    return image.resize((side, side), _FILTERS[rng.integers(len(_FILTERS) - (side > image.width))])
