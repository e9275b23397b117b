"""95% intervals from a bootstrap that resamples whole units: groups, or else tiles with their copies."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from histovote.arrays import Indices
from histovote.records import Record

Numbers = NDArray[np.float64]

RESAMPLES = 1000
_MOST_BLOCKS = 500
_UPPER = 0.975


class Estimate(Record):
    """A figure and its interval. Either is null where the data can't give it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Bootstrap:
    """Every figure here is made from sums over tiles, so one product of matrices gives all resamples of it."""

    def __init__(self, units: Indices, tests_per_tile: float = 1.0) -> None:
        random = np.random.default_rng(0)
        self.units = int(units.max()) + 1
        self._tests_per_tile = tests_per_tile
        self._blocks = min(self.units, _MOST_BLOCKS)
        # Random blocks of independent units are independent too, and keep the cost flat for large sets.
        self._block_of = random.permutation(self.units)[units] % self._blocks
        draws = random.multinomial(self._blocks, np.full(self._blocks, 1 / self._blocks), RESAMPLES)
        self._weights = np.vstack([np.ones(self._blocks), draws])
        # Plain percentiles are too narrow for few units: reach as far out as Student's t would (Hesterberg, 2015).
        freedom = max(1, self._blocks - 1)
        self._tail = float(stats.norm.sf(math.sqrt(self._blocks / freedom) * stats.t.ppf(_UPPER, freedom)))

    def sums(self, values: NDArray[np.generic], bins: Indices | None = None, size: int = 1) -> Numbers:
        """`[1 + RESAMPLES, size]`: the sum of `values` in each bin, for the data as it is and then each resample."""
        cells = self._block_of * size + (0 if bins is None else bins)
        by_block = np.bincount(cells, values.astype(np.float64), self._blocks * size).reshape(self._blocks, size)
        return np.asarray(self._weights @ by_block)

    def estimate(self, draws: Numbers, trials: float | None = None, least: float = 0) -> Estimate:
        """From a figure's value and resamples. A share of `trials` tiles is never given less than Wilson's interval.

        Without that floor, a class with no mistake would seem to be known exactly.
        """
        value, rest = float(draws[0]), draws[1:][~np.isnan(draws[1:])]
        if math.isnan(value):
            return Estimate()
        if self.units < 2 or not len(rest):
            return Estimate(value=round(value, 6))
        ends = [value, *np.quantile(rest, [self._tail, 1 - self._tail])]
        if trials:
            tiles = max(1, round(trials / self._tests_per_tile))
            ends += _wilson(round(value * tiles), tiles)
        if max(ends) - min(ends) < 1e-9:
            return Estimate(value=round(value, 6))
        return Estimate(value=round(value, 6), low=round(max(least, min(ends)), 4), high=round(max(ends), 4))

    def share(self, hits: NDArray[np.bool_], among: NDArray[np.bool_] | None = None) -> Estimate:
        """The share of tiles, of all or of some, that are hits."""
        among = np.ones(len(hits), np.bool_) if among is None else among
        return self.estimate(ratio(self.sums(hits & among), self.sums(among))[:, 0], int(among.sum()))


def ratio(top: Numbers, bottom: Numbers) -> Numbers:
    """NaN where there is nothing to divide by."""
    return np.asarray(np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0))


@lru_cache(maxsize=4096)
def _wilson(hits: int, trials: int) -> tuple[float, float]:
    low, high = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    return low, high
