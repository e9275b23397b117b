"""Reinhard, Ashikhmin, Gooch and Shirley (2001), "Color transfer between images".

It matches the mean and spread of each channel, in CIELAB as pathology toolkits do, rather than the paper's lab space.
"""

import numpy as np

from histovote.arrays import Floats, Pixels

MIN_STD = 0.5
"""A channel flatter than this, in CIELAB units, holds only noise, which normalising would magnify."""

_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_TO_XYZ /= _TO_XYZ.sum(axis=1, keepdims=True)
_TO_LAB = np.array([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])
_LAB_OFFSET = np.array([-16.0, 0, 0])
_FROM_LAB = np.linalg.inv(_TO_LAB)
_KNEE = 6 / 29
_SLOPE = 3 * _KNEE**2

_STEPS = 2**14 - 1
_levels = np.arange(256) / 255
_TO_LINEAR = np.where(_levels > 0.04045, ((_levels + 0.055) / 1.055) ** 2.4, _levels / 12.92).astype(np.float32)
_FROM_LINEAR = np.rint(np.interp(np.arange(_STEPS + 1) / _STEPS, _TO_LINEAR, np.arange(256))).astype(np.uint8)
_XYZ_TO_STEPS = (np.linalg.inv(_TO_XYZ) * _STEPS).T.astype(np.float32)


def measure(tile: Pixels) -> tuple[Floats, Floats] | None:
    """A tile's mean and standard deviation in CIELAB, or None if it is flat."""
    return _moments(_roots(tile))


def transfer(tile: Pixels, mean: Floats, std: Floats) -> Pixels:
    """The tile with this mean and standard deviation. A flat tile is returned as it is."""
    roots = _roots(tile)
    own = _moments(roots)
    if own is None:
        return tile
    gain = std / own[1]
    # CIELAB is affine in the cube roots, so the way there, the matching and the way back are one matrix.
    roots = (_FROM_LAB * gain @ _TO_LAB).astype(np.float32) @ roots
    roots += (_FROM_LAB @ (mean - _LAB_OFFSET - gain * (own[0] - _LAB_OFFSET))).astype(np.float32)[:, None]
    xyz = roots * roots
    xyz *= roots
    if roots.min() < _KNEE:
        dark = roots < _KNEE
        xyz[dark] = (roots[dark] - 4 / 29) * _SLOPE
    steps = (xyz.T @ _XYZ_TO_STEPS).astype(np.intp)
    return _FROM_LINEAR.take(steps, mode="clip").reshape(tile.shape)


def _roots(tile: Pixels) -> Floats:
    """`[3,n]`: CIELAB's cube roots of X, Y and Z."""
    xyz = _TO_XYZ.astype(np.float32) @ _TO_LINEAR.take(tile.reshape(-1, 3)).T
    roots: Floats = np.cbrt(xyz)
    if xyz.min() < _KNEE**3:
        dark = xyz < _KNEE**3
        roots[dark] = xyz[dark] / _SLOPE + 4 / 29
    return roots


def _moments(roots: Floats) -> tuple[Floats, Floats] | None:
    lab = _TO_LAB.astype(np.float32) @ roots
    mean = lab.mean(axis=1)
    lab -= mean[:, None]
    std = np.sqrt(np.vecdot(lab, lab) / lab.shape[1])
    return None if std.min() < MIN_STD else (mean + _LAB_OFFSET.astype(np.float32), std)
