"""Stain normalisation: fitting a target to tiles, and bringing each tile to it by its own pixels alone."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from histovote.arrays import Floats, Pixels, evenly
from histovote.errors import InputError
from histovote.imaging.stain import density, reinhard
from histovote.imaging.stain.density import mix, percentile, stained_sample, to_density
from histovote.records import Record

MIN_ANGLE = np.radians(2)
"""Stains closer than this can't be unmixed."""

MAX_GAIN = 2.0
"""For new targets."""

MIN_STRENGTH = 0.05
FIT_TILES = 256
SAMPLE = 4096
"""The stained pixels from which a tile's stains are found."""

SMALL_SAMPLE = 512
"""Enough to tell whether there are two."""

GLASS = 220
"""A pixel whose three channels are all this bright is glass."""

_SEPARATORS = {
    "macenko": (density.macenko_stains, density.least_squares),
    "vahadane": (density.vahadane_stains, density.lasso),
}


StainMethod = Literal["reinhard", "macenko", "vahadane"]

_Stain = tuple[float, float, float]


class StainTarget(Record):
    """A method and the numbers fitted for it. It goes in the card."""

    method: StainMethod
    mean: tuple[float, float, float] | None = None
    """Reinhard: the mean of L*, a* and b*."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Reinhard: their standard deviations."""
    stains: tuple[_Stain, _Stain] | None = None
    """Macenko and Vahadane: the RGB optical density of haematoxylin, then of eosin, as unit vectors."""
    strengths: tuple[PositiveFloat, PositiveFloat] | None = None
    """Macenko and Vahadane: the 99th percentile of each stain's concentration."""
    max_gain: float | None = Field(None, ge=1)
    """The most that contrast or stain is multiplied or divided by. With it, glass is left as it is. None is the
    method as its paper gives it, which darkens fat and glass."""

    @model_validator(mode="after")
    def _has_its_numbers(self) -> Self:
        needed = ("mean", "std") if self.method == "reinhard" else ("stains", "strengths")
        if any(getattr(self, name) is None for name in needed):
            raise ValueError(f"a {self.method} target needs {' and '.join(needed)}")
        return self


def fit_target(method: StainMethod, tiles: Pixels, max_gain: float | None = MAX_GAIN) -> StainTarget:
    """The median colours of `tiles [N,H,W,3]`, or of an even sample of them. One tile makes a reference image."""
    chosen = evenly(len(tiles), FIT_TILES)
    measured = [found for tile in tiles[chosen] if (found := _measure(method, tile, max_gain))]
    if not measured:
        raise InputError("no_stain", f"No tile shows enough stained tissue to fit {method} stain normalisation to.")
    first, second = (np.median(np.array(values, float), axis=0) for values in zip(*measured, strict=True))
    if method == "reinhard":
        return StainTarget(method=method, mean=first.round(6).tolist(), std=second.round(6).tolist(), max_gain=max_gain)
    stains = first / np.linalg.norm(first, axis=1, keepdims=True)
    return StainTarget(
        method=method, stains=stains.round(6).tolist(), strengths=second.round(6).tolist(), max_gain=max_gain
    )


def normalise(tiles: Pixels, target: StainTarget | None) -> Pixels:
    """`tiles [N,H,W,3]` in the target's colours, if there is one. Blank, tiny and one-stain tiles don't change."""
    if target is None:
        return tiles
    normalised = np.empty(tiles.shape, np.uint8)
    for tile, out in zip(tiles, normalised, strict=True):
        matched = _match(tile, target)
        out[:] = _limit_change(tile, matched, target.max_gain) if target.max_gain and matched is not tile else matched
    return normalised


def _match(tile: Pixels, target: StainTarget) -> Pixels:
    least, most = (1 / target.max_gain, target.max_gain) if target.max_gain else (0, np.inf)
    if target.method == "reinhard":
        if (measured := _measure(target.method, tile, target.max_gain)) is None:
            return tile
        mean, std = measured
        return reinhard.transfer(tile, mean, np.array(target.mean), (np.array(target.std) / std).clip(least, most))
    if (separated := _separate(target.method, tile)) is None:
        return tile
    _, strengths, amounts = separated
    stains = np.array(target.stains) * (np.array(target.strengths) / strengths).clip(least, most)[:, None]
    return mix(stains.astype(np.float32), amounts).reshape(tile.shape)


def _measure(method: StainMethod, tile: Pixels, max_gain: float | None) -> tuple[Floats, Floats] | None:
    if method != "reinhard":
        separated = _separate(method, tile)
        return separated and separated[:2]
    if stained_sample(tile, SMALL_SAMPLE) is None:
        return None
    return reinhard.measure(_tissue_pixels(tile) if max_gain else tile)


def _separate(method: StainMethod, tile: Pixels) -> tuple[Floats, Floats, Floats] | None:
    """A tile's two stains, their strengths and each pixel's amounts, or None if it doesn't show two stains."""
    find_stains, unmix = _SEPARATORS[method]
    if (sample := stained_sample(tile, SAMPLE)) is None:
        return None
    stains = find_stains(sample)
    if stains[0] @ stains[1] > np.cos(MIN_ANGLE):
        return None
    amounts = unmix(to_density(tile), stains)
    strengths = percentile(amounts, 99)
    return None if strengths.min() < MIN_STRENGTH else (stains, strengths, amounts)


def _tissue_pixels(tile: Pixels) -> Pixels:
    """`[n,3]`: the pixels that are not glass."""
    return tile.reshape(-1, 3).compress(_darkest_channel(tile).ravel() < GLASS, axis=0)


def _limit_change(tile: Pixels, normalised: Pixels, max_gain: float) -> Pixels:
    """Move each pixel towards its normalised colour, but by no more than would make it `max_gain` times as dark.

    Darkness is counted from `GLASS`, so glass doesn't move at all, and there is no edge where it ends.
    """
    change = np.subtract(normalised, tile, dtype=np.float32)
    allowed = np.maximum(GLASS - _darkest_channel(tile).astype(np.float32), 0) * (max_gain - 1)
    size = np.abs(change)
    largest = np.maximum(np.maximum(size[..., 0], size[..., 1]), np.maximum(size[..., 2], 1))
    change *= np.minimum(allowed / largest, 1)[..., None]
    limited: Pixels = (change + tile + 0.5).astype(np.uint8)
    return limited


def _darkest_channel(tile: Pixels) -> Pixels:
    darkest: Pixels = np.minimum(np.minimum(tile[..., 0], tile[..., 1]), tile[..., 2])
    return darkest
