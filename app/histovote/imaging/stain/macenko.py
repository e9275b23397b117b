"""Macenko et al. (2009), "A method for normalizing histology slides for quantitative analysis"."""

import numpy as np

from histovote.arrays import Floats
from histovote.imaging.stain.density import moments, percentile

EXTREME = 1.0
"""The percentile of angles that counts as a pure stain."""


def find_stains(density: Floats) -> Floats:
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
    return in_order(np.stack([np.cos(ends), np.sin(ends)], axis=1) @ plane)


def unmix(density: Floats, stains: Floats) -> Floats:
    """`[2,n]`: each pixel's amount of each stain, by least squares."""
    return np.linalg.solve(stains @ stains.T, stains).astype(np.float32) @ density


def in_order(stains: Floats) -> Floats:
    """Haematoxylin first: it absorbs more red than eosin does."""
    return stains if stains[0, 0] >= stains[1, 0] else stains[::-1].copy()
