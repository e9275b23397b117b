"""Copies of real tiles as another lab, scanner or objective would show them."""

import io
import math

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image, ImageFilter, ImageStat

from histovote.arrays import Pixels

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS, Image.Resampling.BOX)
_MOST_REPEATS = 4.5


def rescaled(tile: Pixels, others: Pixels, factor: float, rng: Generator) -> Pixels:
    """The tissue at `factor` times its mpp, in a tile of the same size.

    A wider field is filled with mirror images of the tile, or with `others` of its class. A narrower one is
    enlarged, and so is soft. Neither may tell a probe the scale, so copies at every scale are pieced together,
    softened and sharpened at random.
    """
    side = len(tile)
    repeats = max(factor, 1 if rng.random() < 0.4 else _MOST_REPEATS ** rng.random())
    patch_side = max(2, round(side / repeats))
    kept = min(side, max(2, round(patch_side * factor)))

    def patch(source: Pixels) -> Pixels:
        top, left = rng.integers(side - kept + 1, size=2)
        return _resized(source[top : top + kept, left : left + kept], patch_side, rng)

    field, across = patch(np.rot90(tile, int(rng.integers(4)))), math.ceil(side / patch_side) + 1
    if patch_side < side and rng.random() < 0.5:
        field = _mosaic([field, *map(patch, others)], across, rng)
    elif patch_side < side:
        field = np.pad(field, ((0, side), (0, side), (0, 0)), "symmetric")
    top, left = rng.integers(len(field) - side + 1, size=2)
    field = field[top : top + side, left : left + side]
    if factor > 0.7 and rng.random() < 0.25:
        field = _resized(_resized(field, round(side * rng.uniform(0.5, 0.8)), rng), side, rng)
    if factor < 1.4 and rng.random() < 0.4:
        sharpening = ImageFilter.UnsharpMask(rng.uniform(0.7, 2), int(rng.integers(50, 200)), 0)
        field = np.asarray(Image.fromarray(field).filter(sharpening))
    return field


def restained(tile: Pixels, rng: Generator) -> Pixels:
    """The tissue in other shades and strengths of its dyes, under another lamp."""
    mixing = (np.eye(3) + rng.normal(0, 0.05, (3, 3))) * rng.uniform([0.7, 0.9, 0.7], 1.1) * rng.uniform(0.35, 1.3)
    lamp = 256 * rng.uniform(0.9, 1.04) * rng.uniform(0.97, 1.03, 3)
    return clip_to_uint8(
        lamp.astype(np.float32) * np.exp(np.log((tile + np.float32(1)) / 256) @ mixing.astype(np.float32))
    )


def faded(tile: Pixels, rng: Generator) -> Pixels:
    """The tissue with most of its dye gone, or washed out by glare."""
    light, kept = tile / np.float32(255), rng.uniform(0.2, 0.6)
    return clip_to_uint8(rng.uniform(235, 255) * (light**kept if rng.random() < 0.5 else 1 - kept * (1 - light)))


def rescanned(tile: Pixels, rng: Generator) -> Pixels:
    """The tile with another scanner's softness, noise and JPEG compression."""
    if rng.random() < 0.4:
        tile = np.asarray(Image.fromarray(tile).filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1))))
    if rng.random() < 0.4:
        tile = clip_to_uint8(tile + rng.uniform(0, 4) * rng.standard_normal((*tile.shape[:2], 1), np.float32))
    if rng.random() < 0.5:
        buffer = io.BytesIO()
        Image.fromarray(tile).save(buffer, "JPEG", quality=int(rng.integers(50, 95)))
        tile = np.asarray(Image.open(buffer))
    return tile


def clip_to_uint8(levels: ArrayLike) -> Pixels:
    return np.clip(levels, 0, 255).astype(np.uint8)


def _mosaic(patches: list[Pixels], across: int, rng: Generator) -> Pixels:
    """A square of the patches, turned at random and all given the first one's mean colour."""
    means = np.array([ImageStat.Stat(Image.fromarray(patch)).mean for patch in patches], np.float32) + 1
    matched = clip_to_uint8(np.stack(patches) * (means[0] / means)[:, None, None])
    cells = [
        [np.rot90(matched[n], int(rng.integers(4))) for n in row]
        for row in rng.integers(len(patches), size=(across, across))
    ]
    return np.vstack([np.hstack(row) for row in cells])


def _resized(pixels: Pixels, side: int, rng: Generator) -> Pixels:
    # The last filter only shrinks well.
    method = _FILTERS[rng.integers(len(_FILTERS) - (side > len(pixels)))]
    return np.asarray(Image.fromarray(pixels).resize((side, side), method))
