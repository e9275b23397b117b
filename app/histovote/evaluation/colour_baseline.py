"""The colour-only baseline: logistic regression on each channel's statistics, which say nothing of shapes.

Staining and scanning differ from slide to slide, and that alone can tell classes apart. A model that does no better
may not be reading morphology.
"""

import warnings
from collections.abc import Iterable

import numpy as np
from PIL import Image

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.data.splits import fold_numbers

MOST_TILES = 5000
"""That the baseline learns from."""
DEVIATIONS = slice(3, 6)
"""Among the features."""
_FOLDS = 5
_SIDE = 32


def colour_features(images: Iterable[Pixels]) -> Floats:
    """`[N,15]`: the mean, the deviation and the 10th, 50th and 90th percentiles of red, green and blue.

    They are taken at one small size, since the spread of an image's own pixels grows with its resolution.
    """
    resized = (
        Image.fromarray(image).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=2) for image in images
    )
    small = np.stack([np.asarray(image) for image in resized])
    values = np.sort(np.moveaxis(small, 3, 1).reshape(len(small), 3, -1), kind="stable")
    percentiles = values[..., [values.shape[2] * tenth // 10 for tenth in (1, 5, 9)]].reshape(len(small), -1)
    return np.hstack([values.mean(axis=2), values.std(axis=2), percentiles], dtype=np.float32)


def trained_baseline(known: Floats, labels: Indices, features: Floats, classes: int) -> Floats:
    """Probabilities for `features`, learnt from the `known` features of the tiles that trained the model."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    chosen = evenly(len(labels), MOST_TILES)
    probabilities, present = np.zeros((len(features), classes), np.float32), np.unique(labels[chosen])
    if len(present) == 1:
        probabilities[:, present] = 1
        return probabilities
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(known[chosen].astype(np.float64), labels[chosen])
    probabilities[:, present] = model.predict_proba(features.astype(np.float64))
    return probabilities


def cross_validated_baseline(features: Floats, labels: Indices, group_of: Indices, classes: int) -> Floats | None:
    """Out-of-fold probabilities, keeping each group's tiles together. None if there is too little to learn from."""
    folds = fold_numbers(labels, group_of, _FOLDS, "colour")
    if not folds.any() or len(set(labels.tolist())) < 2:
        return None
    probabilities = np.empty((len(labels), classes), np.float32)
    for tested in (folds == fold for fold in range(folds.max() + 1)):
        probabilities[tested] = trained_baseline(features[~tested], labels[~tested], features[tested], classes)
    return probabilities
