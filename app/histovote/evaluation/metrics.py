"""One predictor's figures, each with its 95% interval. Per-class figures set one class against the rest."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from histovote.arrays import Flags, Floats, Indices
from histovote.data.grouping import group_numbers
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.model.fusion import floored_log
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

    def named(self, name: str) -> dict[str, object]:
        """As a card keeps it."""
        return {name: self.value, f"{name}_interval": None if self.low is None else [self.low, self.high]}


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


RATES = ("sensitivity", "specificity", "ppv", "npv", "f1", "jaccard", "auc")
BINS = 15
_ROC_POINTS = 40


class Bin(Record):
    """The tiles whose likeliest class had about this probability."""

    confidence: float
    accuracy: float
    tiles: int


class Detail(Record):
    per_class: dict[str, dict[str, Estimate]]
    confusion: list[list[int]]
    """A row for each true class, a column for each predicted one."""
    normalised_confusion: list[list[float]]
    """Each row as shares of its class."""
    roc: dict[str, list[tuple[float, float]]]
    """Each class's (false positive rate, sensitivity), thinned for drawing. The AUC uses every point."""
    reliability: list[Bin]


class Metrics(Record):
    accuracy: Estimate
    balanced_accuracy: Estimate
    macro: dict[str, Estimate]
    """`RATES`, averaged over the classes that the data has. A class that was never predicted has a PPV of 0 here."""
    ece: Estimate
    """Expected calibration error of the likeliest class, in `BINS` bins of equal width."""
    brier: Estimate
    log_loss: Estimate
    weighted_kappa: Estimate | None = None
    """Cohen's, with quadratic weights, where the classes are grades."""
    detail: Detail | None


def compute_metrics(
    classes: Sequence[str],
    truth: Indices,
    probabilities: Floats,
    labels: Indices,
    bootstrap: Bootstrap,
    ranks: Indices | None = None,
) -> Metrics:
    """`ranks` gives each class's place, where the classes are grades."""
    size, ones, right = len(classes), np.ones(len(truth)), labels == truth
    actual = bootstrap.sums(ones, truth, size)
    fractions = _fractions(bootstrap.sums(right, truth, size), actual, bootstrap.sums(ones, labels, size))
    rates = {name: ratio(top, bottom) for name, (top, bottom) in fractions.items()}
    rates["auc"] = np.column_stack([auc_draws(probabilities[:, n], truth == n, bootstrap) for n in range(size)])
    trials = {name: bottom[0] for name, (_, bottom) in fractions.items()} | {"auc": np.zeros(size)}

    macro = {}
    for name, draws in rates.items():
        counted = (actual > 0) if name == "ppv" else (actual > 0) & ~np.isnan(draws)
        means = ratio(np.where(counted, np.nan_to_num(draws), 0).sum(axis=1), counted.sum(axis=1))
        macro[name] = bootstrap.estimate(means, trials[name][counted[0]].sum())

    def mean(values: Floats) -> Estimate:
        return bootstrap.estimate(bootstrap.sums(values)[:, 0] / actual.sum(axis=1))

    rows = np.arange(len(truth))
    ece, reliability = _calibration(probabilities[rows, labels], right, bootstrap)
    confusion = np.bincount(truth * size + labels, minlength=size * size).reshape(size, size)
    return Metrics(
        accuracy=bootstrap.share(right),
        balanced_accuracy=macro["sensitivity"],
        macro=macro,
        ece=ece,
        brier=mean(((probabilities - np.eye(size, dtype=np.float32)[truth]) ** 2).sum(axis=1)),
        log_loss=mean(-floored_log(probabilities[rows, truth])),
        weighted_kappa=None if ranks is None else weighted_kappa(ranks[truth], ranks[labels], bootstrap),
        detail=Detail(
            per_class={
                name: {rate: bootstrap.estimate(rates[rate][:, each], trials[rate][each]) for rate in RATES}
                for each, name in enumerate(classes)
            },
            confusion=confusion.tolist(),
            normalised_confusion=(confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)).round(4).tolist(),
            roc={
                name: _roc(probabilities[:, each], truth == each)
                for each, name in enumerate(classes)
                if 0 < actual[0, each] < len(truth)
            },
            reliability=reliability,
        ),
    )


def weighted_kappa(truth: Indices, given: Indices, bootstrap: Bootstrap) -> Estimate:
    """One less the mean squared gap between true and given grades, over what that gap would be by chance."""
    count = bootstrap.sums(np.ones(len(truth)))[:, 0]

    def mean(values: Indices) -> Numbers:
        return np.asarray(bootstrap.sums(values)[:, 0] / count)

    by_chance = mean(truth**2) + mean(given**2) - 2 * mean(truth) * mean(given)
    return bootstrap.estimate(1 - ratio(mean((truth - given) ** 2), by_chance), least=-1)


def _fractions(hits: Numbers, actual: Numbers, predicted: Numbers) -> dict[str, tuple[Numbers, Numbers]]:
    total = actual.sum(axis=1, keepdims=True)
    either = actual + predicted - hits
    return {
        "sensitivity": (hits, actual),
        "specificity": (total - either, total - actual),
        "ppv": (hits, predicted),
        "npv": (total - either, total - predicted),
        "f1": (2 * hits, actual + predicted),
        "jaccard": (hits, either),
    }


def auc_draws(scores: Floats, positive: Flags, bootstrap: Bootstrap) -> Numbers:
    """Exact for the data. Resamples reweigh each tile's share of won pairs (DeLong's placements), to first order."""
    wins = stats.rankdata(scores).astype(np.float64)
    for side in (positive, ~positive):
        wins[side] = (wins[side] - stats.rankdata(scores[side])) / max(1, (~side).sum())
    sides, wins = positive.astype(np.intp), np.where(positive, wins, 1 - wins)
    means = ratio(bootstrap.sums(wins, sides, 2), bootstrap.sums(np.ones(len(scores)), sides, 2))
    return np.asarray(np.clip(means.sum(axis=1) - means[0, 0], 0, 1))


def _roc(scores: Floats, positive: Flags) -> list[tuple[float, float]]:
    cuts = np.append(np.inf, np.unique(scores)[::-1])
    false, true = (1 - np.sort(scores[side]).searchsorted(cuts) / side.sum() for side in (~positive, positive))
    # The roots put most of the points near the corner, where a good curve bends.
    along = np.sqrt(false) - np.sqrt(1 - true)
    kept = np.unique(along.searchsorted(np.linspace(-1, 1, _ROC_POINTS)))
    return list(zip(false[kept].round(4).tolist(), true[kept].round(4).tolist(), strict=True))


def _calibration(confidence: Floats, right: Flags, bootstrap: Bootstrap) -> tuple[Estimate, list[Bin]]:
    bins = np.clip(np.ceil(confidence * BINS).astype(np.intp) - 1, 0, BINS - 1)
    tiles, claimed, hits = (bootstrap.sums(values, bins, BINS) for values in (np.ones(len(bins)), confidence, right))
    errors = np.abs(claimed - hits).sum(axis=1) / tiles.sum(axis=1)
    # Resampling noise can only add to a sum of absolute gaps, so the resamples are moved back on to the figure.
    errors[1:] -= errors[1:].mean() - errors[0]
    return bootstrap.estimate(errors), [
        Bin(confidence=round(claim / count, 4), accuracy=round(hit / count, 4), tiles=round(count))
        for count, claim, hit in zip(tiles[0], claimed[0], hits[0], strict=True)
        if count
    ]


class CaseMetrics(Record):
    """A case's class is the one with the highest mean probability over its tiles."""

    cases: int
    """More than the slides or patients, where some have tiles of several classes."""
    accuracy: Estimate
    weighted_kappa: Estimate | None


def case_metrics(predictions: Predictions) -> CaseMetrics | None:
    """None where the tiles' slides or patients are not known."""
    if not predictions.groups:
        return None
    cases = group_numbers(group_numbers(predictions.groups) * len(predictions.classes) + predictions.truth)
    count = int(cases.max()) + 1
    _, firsts, tests = np.unique(predictions.repeats * count + cases, return_index=True, return_inverse=True)
    sums = np.zeros((len(firsts), len(predictions.classes)))
    np.add.at(sums, tests, predictions.of(MODEL)[0])
    truth, labels, ranks = predictions.truth[firsts], sums.argmax(axis=1), predictions.ranks()
    bootstrap = Bootstrap(predictions.units()[firsts], len(firsts) / count)
    return CaseMetrics(
        cases=count,
        accuracy=bootstrap.share(labels == truth),
        weighted_kappa=None if ranks is None else weighted_kappa(ranks[truth], ranks[labels], bootstrap),
    )
