"""Split conformal prediction on the true class's probability (Sadinle, Lei and Wasserman, JASA 2019)."""

import math

import numpy as np

from histovote.arrays import Floats, Indices
from histovote.errors import UsageError

COVERAGES = (0.99, 0.98, 0.95, 0.9)


def tiles_needed(coverage: float) -> int:
    """The fewest calibration tiles that can guarantee this coverage."""
    if not 0 < coverage < 1:
        raise UsageError("bad_coverage", f"Coverage is a share between 0 and 1, such as 0.99, not {coverage}.")
    return max(1, math.ceil(coverage / (1 - coverage) - 1e-9))


def supported_coverage(tiles: int) -> float:
    """The highest of `COVERAGES` that this many calibration tiles can guarantee, or else the lowest."""
    return next((coverage for coverage in COVERAGES if tiles_needed(coverage) <= tiles), COVERAGES[-1])


def fit_threshold(probabilities: Floats, labels: Indices, coverage: float) -> float | None:
    """The probability from which a class must be plausible, for a new tile's set to hold its true class this often."""
    if len(labels) < tiles_needed(coverage):
        return None
    rows, likeliest = np.arange(len(labels)), probabilities.argmax(1)
    # The likeliest class is in every set, whatever its probability.
    truth = np.where(likeliest == labels, 1, probabilities[rows, labels])
    conformal = np.sort(truth)[max(1, math.floor((len(labels) + 1) * (1 - coverage) + 1e-9)) - 1]
    return float(f"{min(conformal * (1 - 1e-4), max_threshold(coverage)):.6g}")


def max_threshold(coverage: float) -> float:
    """A class this likely is always plausible: 3% at 99% coverage.

    The conformal threshold rests on a handful of mistakes, and may be too high by chance. For a model that is right
    more often than the coverage asks, it would even call a tie `confident`. A lower one keeps the coverage.
    """
    return min(0.5, 3 * (1 - coverage))
