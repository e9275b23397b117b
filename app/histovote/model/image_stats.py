"""A few numbers that describe a tile without the members: whether it is blank, its stain and its focus.

They come from a sparse grid of lines, so they cost microseconds. Cards hold limits on them, so their definitions
are part of card format 1.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.runtime.tables import join

LINES = 10
"""How many rows are read, and as many columns."""

MARK = 0.08
"""The optical density by which a mark differs from the tile's median: about 20 grey levels on glass."""

BLANK_MARKS = 0.03
"""A tile with fewer marks than this share is flat. Dust on glass stays below it."""

BLANK_INK = 0.005
"""The share of a blank tile that may be black or dark grey. A line of print is over it, and dust on glass under."""

# As many tiles as keep their working arrays in a core's cache.
_CHUNK = 32
# From the densities of red, green and blue to: their mean, green's excess over the others, and blue's over red.
_AXES = np.array([[1 / 3, 1 / 3, 1 / 3], [-0.5, 1, -0.5], [-1, 0, 1]], np.float32)
# Glass is taken to be as dense as a tile's lightest pixel, within these bounds.
_GLASS_DENSITY = 0.2, 0.45
# Red cells and nuclei are H&E's warmest and coolest colours. Beyond them lie pure reds and blues.
_WARMEST, _COOLEST = 0.85, -0.7
# Mixtures of DAB and haematoxylin (Ruifrok and Johnston, 2001) lie on a line: green = 0.28 - 0.21 warmth. Eosin is far
# above it. A tile is taken for DAB at the line's warm end, up to this height.
_DAB_WARMTH, _DAB_LINE = 0.2, (0.32, -0.21)
# The yellowest that glass is taken to be, under a microscope's lamp.
_LAMP_WARMTH = 0.2
# The darkest pixel of a faded tile, at about 90 grey levels.
_FADED_DENSITY = 1.0
# The curvature that rounding leaves in a picture with no detail at all.
_ROUNDING = 0.5


@dataclass(frozen=True, eq=False)
class ImageStats:
    """One value a tile."""

    marks: Floats
    """The share of pixels that stand out."""
    blank: Flags
    """Flat, light, faintly tinted at most, and with no print: glass."""
    colour: Floats
    """The mean difference between a pixel's channels, in grey levels."""
    stain: Floats
    """How much more green than red and blue the marks absorb. About 0.5 for H&E, and 0 for most other things."""
    brown: Floats
    """The share of pixels that are brown, as immunohistochemistry's DAB is."""
    detail: Floats
    """Curvature over a short distance, as a share of that over a longer one. Blur takes it towards 0."""
    grain: Floats
    """Change across 1 pixel as a share of that across 4. It is 1 for white noise."""
    faded: Flags
    """Pink or purple on average, with no dark pixel."""
    dab: Flags
    """Its contrast has the hue of DAB, which may be too red to count as `brown`, with no sign of eosin."""


def image_stats(tiles: Pixels, blank_only: bool = False) -> ImageStats:
    """With `blank_only`, which takes a third of the time, the numbers after `colour` are NaN and the flags False."""
    if len(tiles) <= _CHUNK:
        return _chunk_stats(tiles, blank_only)
    return join([_chunk_stats(tiles[start : start + _CHUNK], blank_only) for start in range(0, len(tiles), _CHUNK)])


@lru_cache(maxsize=16)
def _grid(side: int) -> tuple[Indices, Indices]:
    """Places in a flattened tile: green along every line, `[side * lines]`, and `[3,P]` samples of all channels."""
    step = max(1, side // LINES)
    picked, along = np.arange(step // 2, side, step)[:, None], np.arange(side)
    lines = 3 * np.concatenate([picked * side + along, along * side + picked])
    return lines.T.ravel() + 1, lines[:, 1 :: max(1, side // 48)].ravel() + np.arange(3)[:, None]


def _chunk_stats(tiles: Pixels, blank_only: bool) -> ImageStats:
    side = tiles.shape[1]
    flat = tiles.reshape(len(tiles), side * side * 3)
    line_places, sample_places = _grid(side)
    levels = flat.take(sample_places, axis=1).astype(np.float32)
    samples = levels.shape[2]
    # The offset keeps the darkest pixels, which are mostly noise, from outweighing the rest.
    densities = _AXES @ np.log(263 / (levels + 8))
    marks = _marks(densities[:, 0])
    colour = np.abs(levels[:, 1:] - levels[:, :2]).sum((1, 2)) / (2 * samples)
    tint = levels.sum(2) / samples
    if (blank := marks < BLANK_MARKS).any():
        # A dark and exact grey is likelier a greyscale picture than a dim scan.
        blank &= (tint.mean(1) >= np.where(colour < 0.5, 180, 140)) & (np.ptp(tint, axis=1) <= 45)
        blank[blank] = _ink(tiles[blank, ::2, ::2]) <= BLANK_INK
    if blank_only:
        unknown, none = np.full_like(marks, np.nan), np.zeros_like(blank)
        return ImageStats(marks, blank, colour, unknown, unknown, unknown, unknown, none, none)
    detail, grain = _focus(flat.take(line_places, axis=1).astype(np.float32), side)
    faded, (stain, dab) = _faded(tint, densities[:, 0]), _stain(densities)
    return ImageStats(marks, blank, colour, stain, _brown(densities), detail, grain, faded, dab & ~blank)


def _share(flags: Flags) -> Floats:
    """Of each row."""
    share: Floats = np.bitwise_count(np.packbits(flags, axis=1)).sum(1, dtype=np.float32) / flags.shape[1]
    return share


def _marks(density: Floats) -> Floats:
    half = density.shape[1] // 2
    return _share(np.abs(density - np.partition(density, half)[:, half, None]) > MARK)


def _faded(tint: Floats, density: Floats) -> Flags:
    faded: Flags = density.max(1) < _FADED_DENSITY
    if faded.any():
        red, green, blue = tint.T
        pink = (red + blue) / 2 - green
        faded &= (pink > 4) & (np.abs(red - blue) < 2.5 * pink)
    return faded


def _ink(tiles: Pixels) -> Floats:
    """Read from the whole tile, since lines of print can fall between the grid's. Both dyes leave red above green."""
    red, green = tiles[..., 0], tiles[..., 1]
    ink: Floats = ((green < 128) & (red < green + 10)).mean((1, 2), dtype=np.float32)
    return ink


def _stain(densities: Floats) -> tuple[Floats, Flags]:
    """Both dyes absorb green most, and the colour of a tile's contrast shows that under any white balance."""
    means = densities.sum(2) / densities.shape[2]
    centred = densities - means[..., None]
    moments = (centred @ centred[:, 0, :, None])[..., 0] / densities.shape[2]
    green, warmth = (moments[:, 1:] / (moments[:, :1] + 1e-6)).T
    dab = (warmth > _DAB_WARMTH) & (green < _DAB_LINE[0] + _DAB_LINE[1] * warmth)
    # A tile that is full of one dye has little contrast, and there the mean colour speaks.
    glass = densities[:, :1].min(2).clip(*_GLASS_DENSITY)
    moments += 0.1 * np.maximum(means[:, :1] - glass, 0) * means
    green, warmth = (moments[:, 1:] / (moments[:, :1] + 1e-6)).T
    stain: Floats = green - np.maximum(warmth - _WARMEST, 0) - 0.6 * np.maximum(_COOLEST - warmth, 0)
    return stain, dab


def _brown(densities: Floats) -> Floats:
    density, green, warmth = densities[:, 0], densities[:, 1], densities[:, 2]
    lamp = warmth[np.arange(len(density)), density.argmin(1), None].clip(0, _LAMP_WARMTH)
    return _share((green < 0.12 * density) & (warmth - lamp > 0.12 + 0.2 * density))


def _focus(lines: Floats, side: int) -> tuple[Floats, Floats]:
    """The lines are interleaved, so that a difference along all of them is one subtraction."""
    stride = lines.shape[1] // side

    def energy(values: Floats) -> Floats:
        total: Floats = np.vecdot(values, values) / values.shape[1] + 1e-3
        return total

    def change(values: Floats, lag: int) -> Floats:
        return values[:, lag * stride :] - values[:, : -lag * stride]

    lags = (min(lag, side // 3) for lag in (2, 8, 24))
    fine, middle, coarse = (energy(change(change(lines, lag), lag)) for lag in lags)
    # JPEG's blocks put fine detail back into a very blurred picture, so a coarser scale is asked too.
    detail = np.minimum((fine - _ROUNDING) / middle, 0.2 * middle / coarse)
    return detail, energy(change(lines, 1)) / energy(change(lines, 4))
