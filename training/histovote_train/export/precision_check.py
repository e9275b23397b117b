"""Measures how a network's labels change at a lower precision, for the gate."""

from collections.abc import Callable
from functools import cache

import numpy as np

from histovote.arrays import Floats, Indices, Pixels
from histovote.model.card import Gate
from histovote.training.precision_gate import compare_labels

ENOUGH_LABELS = 4000
"""Among a few hundred labels, 0.3 points is one near tie, and chance would decide. Among these it is twelve."""

Classifier = Callable[[Pixels], Floats]


def precision_check(exact: Classifier, tiles: Pixels, labels: Indices) -> Callable[[Classifier], Gate]:
    """A function that compares a classifier with `exact` on these held-out tiles.

    If any label differs, the tiles are also compared turned and mirrored, which keeps their class, and all count.
    """

    def classify(classifier: Classifier, view: int) -> Indices:
        turned = np.rot90(tiles, view, axes=(1, 2))
        probabilities = classifier(turned[:, ::-1] if view >= 4 else turned)
        return np.where(np.isfinite(probabilities).all(axis=1), probabilities.argmax(axis=1), -1)

    expect = cache(lambda view: classify(exact, view))

    def measure(cheap: Classifier) -> Gate:
        first = classify(cheap, 0)
        views = 1 if np.array_equal(first, expect(0)) else min(8, -(-ENOUGH_LABELS // len(tiles)))
        found = np.stack([first, *(classify(cheap, view) for view in range(1, views))])
        expected = np.stack([expect(view) for view in range(views)])
        return compare_labels(found, expected, labels)

    return measure
