"""The folds that weigh, calibrate and measure heads. Unlike those of `--folds`, they do with few tiles."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Indices
from histovote.calibration.fit import fit_calibration, tiles_needed
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.splits import fold_numbers
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.scoring import predictions_from_scores
from histovote.model.card import Card
from histovote.model.fusion import floored_log
from histovote.model.scores import Scores
from histovote.recipes.dataset import Dataset

_SPREAD = 0.4
"""The prior standard deviation of a member's weight's logarithm, which keeps the weights near 1 on few tiles."""


@dataclass(frozen=True, eq=False)
class Folds:
    of_tile: Indices
    """Each tile's fold."""
    count: int
    by_tile: Indices
    """The classes that lie in one group, and so had to be split by tile."""
    alike: Indices
    """For each tile, how many of its class come from its group or are copies of it, itself included."""

    def training_weights(self, labels: Indices) -> Floats:
        """`[N, count + 1]`: each tile's weight in each fold's fit, and in a last fit on all tiles.

        Tiles of one slide say much the same, so each counts by one over the square root of their number. A rare class
        is lifted by the square root of its rarity: half-way between accuracy and balanced accuracy.
        """
        used = self.of_tile[:, None] != np.arange(self.count + 1)
        weights = used / np.sqrt(self.alike[:, None])
        totals = np.stack([np.bincount(labels, column)[labels] for column in weights.T], axis=1)
        weights /= np.sqrt(np.maximum(totals, 1e-9))
        scaled: Floats = (weights * used.sum(0) / np.maximum(weights.sum(0), 1e-9)).astype(np.float32)
        return scaled


def row_batches(rows: Indices) -> list[Indices]:
    """Few enough rows at a time for their embeddings to be held in memory."""
    return np.split(rows, range(256, len(rows), 256))


def assign_folds(labels: Indices, copies: Indices, groups: Indices | None, most: int, seed: int) -> Folds:
    """Up to `most` folds. Copies stay together, and so do groups wherever that leaves their classes to train on."""
    copies = group_numbers(copies)
    group_of, by_tile = copies, np.arange(0)
    if groups is not None:
        group_of = merge_groups(copies, groups)
        by_tile = np.array([c for c in np.unique(labels) if len(np.unique(group_of[labels == c])) == 1], np.intp)
        own_group = groups.max() + 1 + np.arange(len(labels))
        group_of = merge_groups(copies, np.where(np.isin(labels, by_tile), own_group, groups))
    of_tile = fold_numbers(labels, group_of, most, f"{seed}:heads")
    cells = group_numbers(group_of * (labels.max() + 1) + labels)
    return Folds(of_tile, int(of_tile.max()) + 1, by_tile, np.bincount(cells)[cells])


def fit_weights(members: Floats, labels: Indices, folds: Folds) -> Floats:
    """`[K,M]` factors on the members' logits, with a mean of 1, from `[N,M,C]` out-of-fold probabilities.

    Which encoder suits a task can't be known beforehand. Each fold's come from the other folds, and the last from all.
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


def out_of_fold_predictions(
    card: Card, dataset: Dataset, rows: Indices, scores: Scores, folds: Folds, grouped: bool, calibrate: bool = True
) -> Predictions:
    """To `calibrate`, each fold takes the other folds, where those are enough for the card's coverage."""
    parts, labels = [], dataset.data.labels[rows]
    for fold in range(folds.count):
        tested, fold_card = folds.of_tile == fold, card
        if calibrate and card.trust and np.sum(~tested) >= tiles_needed(card.trust.coverage):
            trust = fit_calibration(scores[~tested], labels[~tested], card.fusion, card.trust.coverage)
            fold_card = card.model_copy(update={"trust": card.trust.model_copy(update={"rules": trust.rules})})
        parts.append(
            predictions_from_scores(
                fold_card,
                dataset.data,
                dataset.summary,
                scores[tested],
                test=rows[tested],
                train=rows[~tested],
                grouped=grouped and not len(folds.by_tile),
                fold=fold,
            )
        )
    return Predictions.pool(parts)


def fold_notes(folds: Folds, classes: list[str]) -> list[str]:
    notes = [
        f"The figures come from {folds.count} folds: each tile was classified without having been trained on. "
        "The model itself has learnt from all of them."
    ]
    if len(folds.by_tile):
        notes.append(
            f"All tiles of {', '.join(classes[label] for label in folds.by_tile)} come from one slide or patient each, "
            "so they were split by tile. Expect less on other slides."
        )
    return notes
