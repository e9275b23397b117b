"""Dilation and erosion by a square. On a slide's overview, these are over ten times as fast as SciPy's."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Sample = TypeVar("Sample", np.uint8, np.bool_)


def dilate(image: NDArray[Sample], side: int) -> NDArray[Sample]:
    """The highest value in the square round each pixel. `side` is odd."""
    return _extreme(np.maximum, image, side)


def erode(image: NDArray[Sample], side: int) -> NDArray[Sample]:
    return _extreme(np.minimum, image, side)


def _extreme(choose: np.ufunc, image: NDArray[Sample], side: int) -> NDArray[Sample]:
    image, covered = np.pad(image, side // 2, "edge"), 1
    while covered < side:
        step = min(covered, side - covered)
        image = choose(image[step:], image[:-step])
        image = choose(image[:, step:], image[:, :-step])
        covered += step
    return image
