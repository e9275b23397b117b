"""The array types that cross module borders, and one way to sample them."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB: one image `[H,W,3]`, or tiles `[N,H,W,3]`."""

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


def evenly(count: int, most: int) -> Indices:
    """Up to `most` places, spread over `count`. Labelled tiles lie class by class, so each class has its share."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)
