"""Vahadane et al. (2016), "Structure-preserving color normalization and sparse stain separation".

Sparse non-negative factorisation of optical density. With two stains each half of it has a closed form, so no
dictionary-learning library is needed, and starting from Macenko's stains leaves nothing to chance.
"""

import numpy as np

from histovote.arrays import Floats
from histovote.imaging.stain import macenko

SPARSITY = 0.1
MAX_ROUNDS = 200
SETTLED = 1e-4


def find_stains(density: Floats) -> Floats:
    """`[2,3]`: the two non-negative stains that explain `density [3,n]` most sparsely, haematoxylin first."""
    stains = macenko.find_stains(density)
    for _ in range(MAX_ROUNDS):
        if stains[0] @ stains[1] > 0.9999:
            break
        amounts = unmix(density, stains, SPARSITY)
        explained, shared = amounts @ density.T, float(amounts[0] @ amounts[1])
        before = stains.copy()
        for this, other in ((0, 1), (1, 0)):
            direction = np.maximum(explained[this] - shared * stains[other], 0)
            if length := np.sqrt(direction @ direction):
                stains[this] = direction / length
        if np.abs(stains - before).max() < SETTLED:
            break
    return macenko.in_order(stains)


def unmix(density: Floats, stains: Floats, sparsity: float = 0.01) -> Floats:
    """`[2,n]`: each pixel's amount of each stain, as the exact solution of the non-negative lasso."""
    overlap = float(stains[0] @ stains[1])
    alone = stains @ density
    alone -= sparsity
    together = np.array([[1, -overlap], [-overlap, 1]], np.float32) / (1 - overlap**2) @ alone
    # Where one stain's joint amount is negative, the other's exceeds what it would be alone, and that is the answer.
    np.minimum(together, alone, out=together)
    return np.maximum(together, 0, out=together)
