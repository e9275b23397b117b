"""How much each head counts in the product. Which encoder suits a task can't be known beforehand."""

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Indices
from histovote.heads.folds import Folds
from histovote.model.fusion import floored_log

_SPREAD = 0.4
"""The prior standard deviation of a weight's logarithm, which keeps the weights near 1 on few tiles."""


def fit_weights(members: Floats, labels: Indices, folds: Folds) -> Floats:
    """`[K,M]` factors on the logits, with a mean of 1, from `[N,M,C]` out-of-fold probabilities.

    Each fold's come from the other folds, and the last from all.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    def fit(logs: Floats, truth: Indices) -> NDArray[np.float64]:
        def loss(exponents: NDArray[np.float64]) -> float:
            fused = log_softmax(np.exp(exponents) @ logs, axis=1)
            prior = np.square(exponents - exponents.mean()).sum() / (2 * _SPREAD**2)
            return float(prior - fused[np.arange(len(truth)), truth].sum())

        count = logs.shape[1]
        weights = np.exp(minimize(loss, np.full(count, -np.log(count)), bounds=[(-6, 1)] * count).x)
        return np.asarray(weights / weights.mean())

    logs, others = floored_log(members), (folds.of_tile != fold for fold in range(folds.count + 1))
    return np.array([fit(logs[rows], labels[rows]) for rows in others], np.float32)
