"""Reinhard, Ashikhmin, Gooch and Shirley (2001), "Color transfer between images".

It matches the mean and spread of each channel, in CIELAB as pathology toolkits do, rather than the paper's lab space.
"""

import numpy as np

from histovote.arrays import Floats, Pixels

MIN_STD = 0.25
"""A channel flatter than this, in CIELAB units, holds only noise, which normalising would magnify."""

_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_TO_XYZ = (_TO_XYZ / _TO_XYZ.sum(axis=1, keepdims=True)).astype(np.float32)
_TO_LAB = np.array([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]], np.float32)
_LAB_OFFSET = np.array([-16.0, 0, 0])
_FROM_LAB = np.linalg.inv(_TO_LAB)
_KNEE = 6 / 29
_SLOPE = 3 * _KNEE**2

_STEPS = 2**14 - 1
_levels = np.arange(256) / 255
_TO_LINEAR = np.where(_levels > 0.04045, ((_levels + 0.055) / 1.055) ** 2.4, _levels / 12.92).astype(np.float32)
_FROM_LINEAR: Pixels = np.rint(np.interp(np.arange(_STEPS + 1) / _STEPS, _TO_LINEAR, np.arange(256))).astype(np.uint8)
_XYZ_TO_STEPS = (np.linalg.inv(_TO_XYZ) * _STEPS).astype(np.float32)

_RUN = 2**15
"""Pixels summed at a time: few enough for float32."""
_ONES = np.ones(_RUN, np.float32)


def measure(pixels: Pixels) -> tuple[Floats, Floats] | None:
    """The mean and standard deviation of `pixels [...,3]` in CIELAB, or None if they are flat."""
    sums, squares = np.zeros((2, 3))
    count = pixels.size // 3
    for run in np.split(pixels.reshape(-1, 3), range(_RUN, count, _RUN)):
        lab = _TO_LAB @ _roots(run)
        sums += lab @ _ONES[: lab.shape[1]]
        squares += np.vecdot(lab, lab)
    mean = sums / count
    variance = squares / count - mean**2
    return None if variance.min() < MIN_STD**2 else (mean + _LAB_OFFSET, np.sqrt(variance))


def transfer(tile: Pixels, own_mean: Floats, mean: Floats, gain: Floats) -> Pixels:
    """The tile with `own_mean` moved to `mean`, and each CIELAB channel's spread round it multiplied by `gain`."""
    # CIELAB is affine in the cube roots, so the way there, the matching and the way back are one matrix.
    roots = (_FROM_LAB * gain @ _TO_LAB).astype(np.float32) @ _roots(tile.reshape(-1, 3))
    roots += (_FROM_LAB @ (mean - _LAB_OFFSET - gain * (own_mean - _LAB_OFFSET))).astype(np.float32)[:, None]
    xyz = roots * roots * roots
    dark = np.flatnonzero(roots < _KNEE)
    xyz.put(dark, (roots.take(dark) - 4 / 29) * _SLOPE)
    steps = np.matmul(_XYZ_TO_STEPS, xyz, out=roots)
    return np.stack([_FROM_LINEAR.take(row.astype(np.intp), mode="clip") for row in steps], 1).reshape(tile.shape)


def _roots(pixels: Pixels) -> Floats:
    """`[3,n]`: CIELAB's cube roots of X, Y and Z."""
    xyz = _TO_XYZ @ _TO_LINEAR.take(pixels.T, mode="wrap")
    roots: Floats = np.cbrt(xyz)
    dark = np.flatnonzero(xyz < _KNEE**3)
    roots.put(dark, xyz.take(dark) / _SLOPE + 4 / 29)
    return roots
