"""Out-of-fold scores as a report's predictions."""

import numpy as np

from histovote.arrays import Indices
from histovote.calibration.conformal import tiles_needed
from histovote.calibration.fit import fit_calibration
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.scoring import predictions_from_scores
from histovote.heads.folds import Folds
from histovote.model.card import Card
from histovote.model.scores import Scores
from histovote.training.dataset import Dataset


def out_of_fold_predictions(
    card: Card, dataset: Dataset, rows: Indices, scores: Scores, folds: Folds, grouped: bool
) -> Predictions:
    """Each fold gets a calibration from the other folds, where those are enough for the card's coverage."""
    parts, labels = [], dataset.data.labels[rows]
    for fold in range(folds.count):
        tested, fold_card = folds.of_tile == fold, card
        if card.trust and np.sum(~tested) >= tiles_needed(card.trust.coverage):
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
        f"The figures and the calibration come from {folds.count} folds: each tile was classified without having been "
        "trained on. The model itself has learnt from all of them."
    ]
    if len(folds.by_tile):
        notes.append(
            f"All tiles of {', '.join(classes[label] for label in folds.by_tile)} come from one slide or patient each, "
            "so they were split by tile. Expect less on other slides."
        )
    return notes
