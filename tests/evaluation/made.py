"""Labelled data and predictions made from numbers alone."""

from pathlib import Path

import numpy as np

from histovote.data.labelled import LabelledTiles
from histovote.evaluation.predictions import Predictions
from histovote.model.fusion import softmax


def make_labelled(labels, groups=None, parts=None):
    return LabelledTiles(
        paths=tuple(Path(f"tile{number}.png") for number in range(len(labels))),
        labels=np.array(labels, np.intp),
        classes=tuple(f"c{label}" for label in range(max(labels) + 1)),
        groups=None if groups is None else tuple(map(str, groups)),
        parts=None if parts is None else tuple(parts),
    )


def make_predictions(tiles=200, classes=3, members=2, groups=None, skill=2.5, seed=0, **fields):
    """The same `tiles` and `classes` give the same tiles and truth; `seed` gives other answers."""
    truth = np.arange(tiles) % classes
    predictors = ("model", "rule:product", *(f"member:m{number}" for number in range(members)), "colour")
    logits = np.random.default_rng(seed).normal(size=(tiles, len(predictors), classes))
    logits[np.arange(tiles), :-1, truth] += skill
    logits[:, 1] = logits[:, 0]
    probabilities = softmax(2 * logits.astype(np.float32))
    plausible = probabilities[:, 0] > 0.1 / classes
    ids = np.random.default_rng(99).integers(2**63, size=tiles).astype(np.uint64)
    zeros = np.zeros(tiles, np.intp)
    made = {
        "classes": tuple(f"class{label}" for label in range(classes)),
        "predictors": predictors,
        "fusion": "product",
        "truth": truth,
        "probabilities": probabilities,
        "labels": probabilities.argmax(axis=2),
        "verdicts": np.where(plausible.sum(axis=1) == 1, "confident", "uncertain"),
        "plausible": plausible,
        "ids": ids,
        "copies": ids,
        "seen": zeros.astype(bool),
        "folds": zeros,
        "repeats": zeros,
        "trained": zeros,
        "paths": tuple(f"SMITH-{number}.png" for number in range(tiles)),
        "groups": tuple(f"JONES-{number * groups // tiles}" for number in range(tiles)) if groups else None,
    }
    return Predictions(**made | fields)
