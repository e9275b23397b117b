"""Separating two stains by optical density, in which they add up (the Beer-Lambert law).

Macenko et al. (2009), "A method for normalizing histology slides for quantitative analysis".
Vahadane et al. (2016), "Structure-preserving color normalization and sparse stain separation", is sparse non-negative
factorisation. With two stains each half of it has a closed form, and starting from Macenko's leaves nothing to chance.
"""

import numpy as np

from histovote.arrays import Floats, Pixels

LIGHTEST = 198
"""Brighter pixels are glass. This grey is a lightness of 80%."""

MIN_STAINED_PIXELS = 64
MIN_STAINED_SHARE = 0.02
MIN_BREADTH = 0.025
MIN_CENTRED_BREADTH = 0.05
"""How far colours stray from one line, against how far they run along it. The line passes through white, or, for one
stain on tinted glass, through the mean colour."""

EXTREME = 1.0
"""Macenko: the percentile of angles that counts as a pure stain."""
SPARSITY, MAX_ROUNDS, SETTLED = 0.1, 200, 1e-4
"""Vahadane."""

_DENSITY = -np.log(np.maximum(np.arange(256), 1) / 255).astype(np.float32)
_LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32)


def to_density(pixels: Pixels) -> Floats:
    """`[3,n]`: the optical density of each pixel."""
    return _DENSITY.take(pixels.reshape(-1, 3).T, mode="wrap")


def mix(stains: Floats, amounts: Floats) -> Pixels:
    """`[n,3]`: the pixels that show `amounts [2,n]` of `stains [2,3]`."""
    light = -stains.T @ amounts
    np.clip(light, -20, 0, out=light)
    np.exp(light, out=light)
    light *= 255
    light += 0.5
    return np.stack(tuple(light.astype(np.uint8)), axis=1)


def stained_sample(tile: Pixels, size: int) -> Floats | None:
    """`[3,n]`: the density of up to `size` stained pixels, evenly chosen. None for a blank, tiny or one-stain tile."""
    pixels = tile.reshape(-1, 3)
    stained = np.flatnonzero(pixels.astype(np.float32) @ _LUMA < LIGHTEST)
    if len(stained) < max(MIN_STAINED_PIXELS, MIN_STAINED_SHARE * len(pixels)):
        return None
    if len(stained) > size:
        stained = stained[np.arange(size) * len(stained) // size]
    density = to_density(pixels.take(stained, axis=0))
    mean, spread = moments(density)
    _, across, along = np.linalg.eigvalsh(np.array([spread + mean * mean[:, None], spread])).T
    return density if (across > along * [MIN_BREADTH**2, MIN_CENTRED_BREADTH**2]).all() else None


def moments(density: Floats) -> tuple[Floats, Floats]:
    """The mean `[3]` and covariance `[3,3]` of `density [3,n]`."""
    mean = density.sum(axis=1) / density.shape[1]
    centred = density - mean[:, None]
    return mean, np.vecdot(centred[:, None], centred) / density.shape[1]


def percentile(values: Floats, percent: float) -> Floats:
    """The nearest-rank percentile along the last axis, at a fraction of `np.percentile`'s cost."""
    rank = round(percent / 100 * (values.shape[-1] - 1))
    return np.partition(values, rank)[..., rank]


def macenko_stains(density: Floats) -> Floats:
    """`[2,3]`: the extreme directions of `density [3,n]` within its main plane, haematoxylin first."""
    mean, spread = moments(density)
    plane = np.linalg.eigh(spread)[1][:, 1:].T
    # Angles are measured from the mean colour, so that they never wrap round.
    x, y = plane @ mean
    middle = np.arctan2(y, x)
    plane = np.array([[np.cos(middle), np.sin(middle)], [-np.sin(middle), np.cos(middle)]]) @ plane
    along, across = plane @ density
    angles = np.arctan2(across, along)
    ends = np.array([percentile(angles, EXTREME), percentile(angles, 100 - EXTREME)])
    return _in_order(np.stack([np.cos(ends), np.sin(ends)], axis=1) @ plane)


def least_squares(density: Floats, stains: Floats) -> Floats:
    """`[2,n]`: each pixel's amount of each stain, by least squares."""
    return np.linalg.solve(stains @ stains.T, stains).astype(np.float32) @ density


def _in_order(stains: Floats) -> Floats:
    """Haematoxylin first: it absorbs more red than eosin does."""
    return stains if stains[0, 0] >= stains[1, 0] else stains[::-1].copy()


def vahadane_stains(density: Floats) -> Floats:
    """`[2,3]`: the two non-negative stains that explain `density [3,n]` most sparsely, haematoxylin first."""
    stains = macenko_stains(density)
    for _ in range(MAX_ROUNDS):
        if stains[0] @ stains[1] > 0.9999:
            break
        amounts = lasso(density, stains, SPARSITY)
        explained, shared = amounts @ density.T, float(amounts[0] @ amounts[1])
        before = stains.copy()
        for this, other in ((0, 1), (1, 0)):
            direction = np.maximum(explained[this] - shared * stains[other], 0)
            if length := np.sqrt(direction @ direction):
                stains[this] = direction / length
        if np.abs(stains - before).max() < SETTLED:
            break
    return _in_order(stains)


def lasso(density: Floats, stains: Floats, sparsity: float = 0.01) -> Floats:
    """`[2,n]`: each pixel's amount of each stain, as the exact solution of the non-negative lasso."""
    overlap = float(stains[0] @ stains[1])
    alone = stains @ density
    alone -= sparsity
    together = np.array([[1, -overlap], [-overlap, 1]], np.float32) / (1 - overlap**2) @ alone
    # Where one stain's joint amount is negative, the other's exceeds what it would be alone, and that is the answer.
    np.minimum(together, alone, out=together)
    return np.maximum(together, 0, out=together)
