"""The colour-only baseline: logistic regression on each channel's statistics, blind to where any pixel lies.

What it scores needs no morphology: staining and scanning differ from slide to slide, and that alone can tell classes
apart.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.data.groups import gather
from histovote.data.splits.stratify import Unit, stratify
from histovote.data.tile_store import Rows
from histovote.model.fusion import floored_log, softmax

_MOST_TILES = 5000
_FOLDS = 5


def colour_features(tiles: Pixels) -> Floats:
    """`[N,15]`: the mean, the deviation and the 10th, 50th and 90th percentiles of red, green and blue."""
    step = max(1, tiles.shape[1] // 48)
    values = np.sort(np.moveaxis(tiles[:, ::step, ::step], 3, 1).reshape(len(tiles), 3, -1), kind="stable")
    percentiles = values[..., [values.shape[2] * tenth // 10 for tenth in (1, 5, 9)]].reshape(len(tiles), -1)
    return np.hstack([values.mean(axis=2), values.std(axis=2), percentiles], dtype=np.float32)


def trained_baseline(tiles: Rows, labels: Indices, features: Floats, classes: int) -> Floats:
    """Probabilities for `features`, learnt from the tiles that trained the model."""
    chosen = evenly(len(labels), _MOST_TILES)
    known = [colour_features(tiles[chosen[start : start + 64]]) for start in range(0, len(chosen), 64)]
    return _fit(np.concatenate(known), labels[chosen], classes)(features)


def crossed_baseline(features: Floats, labels: Indices, owners: Indices, classes: int) -> Floats | None:
    """Out-of-fold probabilities, keeping each owner's tiles together. None if there is too little to learn from."""
    units = [Unit(str(tiles[0]), tiles, Counter(labels[tiles].tolist())) for tiles in gather(owners)]
    if len(units) < 2 or len(set(labels.tolist())) < 2:
        return None
    probabilities = np.empty((len(labels), classes), np.float32)
    for fold in filter(None, stratify(units, [1.0] * _FOLDS, "colour", first_has_all=False)):
        tested = [tile for unit in fold for tile in unit.tiles]
        rest = np.setdiff1d(np.arange(len(labels)), tested)
        rest = rest[evenly(len(rest), _MOST_TILES)]
        probabilities[tested] = _fit(features[rest], labels[rest], classes)(features[tested])
    return probabilities


def _fit(features: Floats, labels: Indices, classes: int) -> Callable[[Floats], Floats]:
    centre, scale = features.mean(axis=0), features.std(axis=0) + 1e-3

    def inputs(rows: Floats) -> Floats:
        return np.column_stack([(rows - centre) / scale, np.ones(len(rows), np.float32)])

    known, wanted = inputs(features), np.eye(classes)[labels]

    def loss(flat: Floats) -> tuple[float, NDArray[np.float64]]:
        weights = flat.reshape(-1, classes)
        probabilities = softmax(known @ weights)
        slope = known.T @ (probabilities - wanted) + weights
        return float(flat @ flat / 2 - (wanted * floored_log(probabilities)).sum()), slope.ravel()

    start = np.zeros(known.shape[1] * classes)
    weights = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 150}).x.reshape(-1, classes)
    return lambda rows: softmax(inputs(rows) @ weights).astype(np.float32)
