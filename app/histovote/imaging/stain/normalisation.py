"""Fitting a target to tiles, and bringing tiles to it. Each tile is judged on its own pixels alone."""

import numpy as np

from histovote.arrays import Floats, Pixels, evenly
from histovote.errors import InputError
from histovote.imaging.stain import macenko, reinhard, vahadane
from histovote.imaging.stain.density import mix, percentile, stained_sample, to_density
from histovote.imaging.stain.glass import limit_change, tissue_pixels
from histovote.imaging.stain.target import StainMethod, StainTarget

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

_SEPARATORS = {"macenko": (macenko.find_stains, macenko.unmix), "vahadane": (vahadane.find_stains, vahadane.unmix)}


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
        out[:] = limit_change(tile, matched, target.max_gain) if target.max_gain and matched is not tile else matched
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
    return reinhard.measure(tissue_pixels(tile) if max_gain else tile)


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
