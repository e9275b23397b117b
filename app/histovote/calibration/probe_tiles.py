"""The tiles that probes are fitted on: real ones, altered copies of them, and synthetic outliers.

They are mostly painted in a real tile's own colours, so that a probe must go by texture.
"""

import io
import math
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageStat

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.data.tile_store import AnyArray
from histovote.runtime.threads import parallel_map

SCALES = ((0.85, 1.2), (0.4, 0.6), (1.75, 2.4), (3.0, 4.5))
"""Ranges of mpp, as multiples of the model's. For a 20x model they are 20x, 40x, 10x and 5x."""

# What is made of each real tile: a rescaled copy, by its place in SCALES, or one of these.
_UNALTERED, _FADED, _OUTLIER, _RESTAINED = -1, -2, -3, -4
_ROUND = (_UNALTERED, _FADED, 0, 0, 1, 2, 3, _OUTLIER, _OUTLIER)
_MADE_OF_EACH = len(_ROUND) + 1
"""With the restained copy, which only novelty learns from."""

_MIN_ROUNDS = 60
_USES = 3
_MOSAIC_TILES = 5
_BATCH = 64


@dataclass(frozen=True, eq=False)
class ProbeTiles:
    """A plan with one row a tile. The pixels are made when they are read, and are the same for the same seed."""

    tiles: AnyArray
    sources: Indices
    """The place in `tiles` of the real tile that each is made from."""
    labels: Indices
    """The class of each source."""
    kinds: Indices
    seed: int

    @property
    def scales(self) -> Indices:
        """Each tile's place in `SCALES`."""
        return np.maximum(self.kinds, 0)

    @property
    def other_lab(self) -> Flags:
        """Which tiles are at the model's scale, as another lab might show them."""
        other_lab: Flags = self.kinds == 0
        return other_lab

    @property
    def shows_scale(self) -> Flags:
        """Which tiles are tissue that is stained well enough to learn the scale from."""
        return np.isin(self.kinds, (_FADED, _OUTLIER), invert=True)

    @cached_property
    def outliers(self) -> Indices:
        """0 for tissue, else one more than the outlier's place in `OUTLIERS`."""
        is_outlier = self.kinds == _OUTLIER
        return np.where(is_outlier, is_outlier.cumsum() % len(OUTLIERS) + 1, 0)

    def restained(self) -> "ProbeTiles":
        """A further copy of each round's real tile, in another lab's colours and otherwise unchanged."""
        sources, labels = self.sources[:: len(_ROUND)], self.labels[:: len(_ROUND)]
        return replace(self, sources=sources, labels=labels, kinds=np.full(len(sources), _RESTAINED))

    def batches(self) -> Iterator[Pixels]:
        rows = range(len(self.sources))
        return (np.stack(parallel_map(self._make, rows[start : start + _BATCH])) for start in rows[::_BATCH])

    def _make(self, row: int) -> Pixels:
        tile: Pixels = self.tiles[self.sources[row : row + 1]][0]
        kind, rng = int(self.kinds[row]), np.random.default_rng([self.seed, row])
        if kind == _UNALTERED:
            return tile
        if kind in (_FADED, _RESTAINED):
            return rescanned((faded if kind == _FADED else restained)(tile, rng), rng)
        if kind == _OUTLIER:
            return rescanned(OUTLIERS[int(self.outliers[row]) - 1](tile, rng), rng)
        others = self.tiles[rng.choice(self.sources[self.labels == self.labels[row]], _MOSAIC_TILES)]
        tile = rescaled(tile, others, rng.uniform(*SCALES[kind]), rng)
        return rescanned(restained(tile, rng) if rng.random() < 0.8 else tile, rng)


def count_probe_tiles(usable: int, passes: int) -> int:
    """How many tiles are made from this many real ones. Each is used several times, where `passes` allows."""
    return _MADE_OF_EACH * min(passes // _MADE_OF_EACH, max(_USES * usable, _MIN_ROUNDS))


def plan_probe_tiles(tiles: AnyArray, labels: Indices, usable: Indices, passes: int, seed: int) -> ProbeTiles:
    """At most `passes` tiles, `restained` ones included, made from those that are `usable`. Classes count alike."""
    rounds = count_probe_tiles(len(usable), passes) // _MADE_OF_EACH
    weights = 1 / np.bincount(labels[usable])[labels[usable]]
    rng = np.random.default_rng(seed)
    chosen = rng.choice(usable, min(len(usable), rounds), replace=False, p=weights / weights.sum())
    sources = np.resize(chosen, rounds).repeat(len(_ROUND))
    return ProbeTiles(tiles, sources, labels[sources], np.tile(_ROUND, rounds), seed)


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


def _shapes(tile: Pixels, rng: Generator) -> Pixels:
    """Overlapping things with clean edges, as in photographs and diagrams."""
    side, colour = len(tile), _palette(tile, rng)
    image = Image.new("RGB", (side, side), colour())
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(3, 40)):
        centre, reach = rng.uniform(0, side, 2), side * rng.uniform(0.08, 0.5, 2)
        box = [*(centre - reach), *(centre + reach)]
        match rng.integers(4):
            case 0:
                draw.rectangle(box, colour())
            case 1:
                draw.ellipse(box, colour())
            case 2:
                draw.polygon(rng.uniform(-side / 2, side * 1.5, 6).tolist(), colour())
            case _:
                draw.line(rng.uniform(-side / 2, side * 1.5, 4).tolist(), colour(), int(rng.integers(1, 8)))
    shading = 1 + rng.uniform(0, 0.2) * _smooth_noise(side, rng.uniform(1.2, 2.2), rng)
    return clip_to_uint8(np.asarray(image) * shading[..., None])


def _text(tile: Pixels, rng: Generator) -> Pixels:
    side, colour = len(tile), _palette(tile, rng)
    paper, ink = sorted([colour() for _ in range(8)], key=sum)[::-7]
    paper = paper if rng.random() < 0.5 else (250, 250, 250)
    image = Image.new("RGB", (2 * side, 2 * side), paper)
    size = max(6, round(side * rng.uniform(0.06, 0.25)))
    letters = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 24)
    lines = ["".join(rng.choice(letters, 4 * side // size)) for _ in range(2 * side // size)]
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).multiline_text((0, 0), "\n".join(lines), ink, font, spacing=size * rng.uniform(0.1, 0.8))
    image = image.rotate(rng.choice([0, 0, 90, rng.uniform(-20, 20)]), Image.Resampling.BILINEAR)
    return np.asarray(image.crop((side // 2, side // 2, side // 2 + side, side // 2 + side)))


def _smooth(tile: Pixels, rng: Generator) -> Pixels:
    """Tissue far out of focus, or soft shading with a few strands, as in skin, sky and the fundus."""
    side = len(tile)
    image = Image.fromarray(tile).filter(ImageFilter.GaussianBlur(side * rng.uniform(0.03, 0.12)))
    if rng.random() < 0.5:
        draw = ImageDraw.Draw(image)
        shade = tuple((tile.mean((0, 1)) * rng.uniform(0.6, 0.9)).astype(int).tolist())
        for _ in range(rng.integers(1, 5)):
            heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.2, 24).cumsum()
            path = rng.uniform(0, side, 2) + side / 16 * np.stack([np.cos(heading), np.sin(heading)], 1).cumsum(0)
            draw.line(path.ravel().tolist(), shade, int(rng.integers(2, 9)), "curve")
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3)))
    return np.asarray(image)


def _pattern(tile: Pixels, rng: Generator) -> Pixels:
    """Noise, stripes and weaves."""
    side = len(tile)
    if rng.random() < 0.5:
        field = _smooth_noise(side, rng.uniform(0, 0.8), rng)
    else:
        places = np.mgrid[:side, :side].T
        waves = [np.sin(places @ rng.normal(0, 0.3, 2) + rng.uniform(0, 7)) for _ in range(rng.integers(1, 3))]
        field = np.tanh(rng.uniform(1, 5) * np.prod(waves, axis=0))
    colour = _palette(tile, rng)
    dark, light = np.array(sorted([colour() for _ in range(6)], key=sum)[::5])
    return clip_to_uint8((dark + light) / 2 + field[..., None] * (light - dark) / 2)


OUTLIERS: tuple[Callable[[Pixels, Generator], Pixels], ...] = (_shapes, _text, _smooth, _pattern)
"""Each kind gets a probe of its own."""


def _palette(tile: Pixels, rng: Generator) -> Callable[[], tuple[int, ...]]:
    colours = tile.reshape(-1, 3) if rng.random() < 0.7 else rng.integers(0, 256, (32, 3))
    return lambda: tuple(rng.choice(colours).tolist())


def _smooth_noise(side: int, slope: float, rng: Generator) -> Floats:
    """Noise of unit spread, whose amplitude falls as this power of the frequency."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    frequency[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((side, side))) * frequency**-slope, (side, side))
    noise: Floats = (field / field.std()).astype(np.float32)
    return noise
