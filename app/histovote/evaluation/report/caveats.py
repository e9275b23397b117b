"""The reasons to doubt a report's figures, in plain words. They stand above the figures, wherever those are shown."""

import numpy as np

from histovote.evaluation.intervals import Estimate
from histovote.evaluation.metrics import Metrics
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions

_FEW_UNITS = 10
_FEW_CLASS_GROUPS = 3
_FEW_TILES = 100
_NEARLY_AS_ACCURATE = 0.9


def list_caveats(
    predictions: Predictions,
    metrics: dict[str, Metrics],
    coverage: Estimate,
    units: int,
    class_groups: dict[str, int] | None,
) -> list[str]:
    caveats = [_seen(predictions), _independence(predictions), _size(predictions, units)]
    caveats += [_colour(predictions, metrics[MODEL], metrics.get(COLOUR)), _coverage(predictions.coverage, coverage)]
    narrow = [name for name, count in (class_groups or {}).items() if 0 < count < _FEW_CLASS_GROUPS]
    if narrow and units >= _FEW_CLASS_GROUPS:
        caveats.append(
            f"The tiles of {', '.join(narrow)} are from only one or two slides or patients each, so their figures "
            "may not hold for others, whatever the intervals say."
        )
    if absent := [name for label, name in enumerate(predictions.classes) if label not in predictions.truth]:
        caveats.append(
            f"No tile of {', '.join(absent)} was tested. Means over classes leave them out, which raises "
            "specificity, PPV and F1."
        )
    if predictions.unreadable:
        caveats.append(f"Tiles that could not be used, and are in no figure: {len(predictions.unreadable):,}.")
    return [caveat for caveat in caveats if caveat]


def _seen(predictions: Predictions) -> str | None:
    unseen = ~predictions.seen
    if unseen.all():
        return None
    if not unseen.any():
        return "The model was trained or tuned on all of these tiles. The figures say nothing about new data."
    accuracy = (predictions.of(MODEL)[1] == predictions.truth)[unseen].mean()
    return (
        f"The model was trained or tuned on {predictions.seen.sum():,} of these {len(predictions):,} tiles, so the "
        f"figures are too high. On the other {unseen.sum():,}, its accuracy is {accuracy:.1%}."
    )


def _independence(predictions: Predictions) -> str | None:
    """Only a split that was made for this report can be known to leak. Other tiles may be from anywhere."""
    was_split = predictions.trained.any()
    if predictions.groups:
        return (
            "Training and test tiles came from the same slides or patients, so expect less on new ones."
            if was_split and not predictions.grouped
            else None
        )
    effect = (
        "Tiles of one slide may be in both training and test, so expect less on new slides."
        if was_split
        else "If several tiles are from one slide, the intervals are too narrow."
    )
    return f"The tiles' slides or patients were not given. {effect} Give them with --group-by, or in a CSV."


def _size(predictions: Predictions, units: int) -> str | None:
    if units == 1:
        return "All the tiles are from one slide, patient or image, so there are no intervals."
    if predictions.groups and units < _FEW_UNITS:
        return f"Only {units} slides or patients were tested, so even the intervals are rough."
    if (tiles := len(np.unique(predictions.ids))) < _FEW_TILES:
        return f"Only {tiles} different tiles were tested, so the figures are rough. Go by their intervals."
    return None


def _colour(predictions: Predictions, model: Metrics, colour: Metrics | None) -> str | None:
    ours, theirs = model.accuracy.value or 0, (colour.accuracy.value or 0) if colour else 0
    if not colour or theirs < _NEARLY_AS_ACCURATE * ours:
        return None
    fit = "" if predictions.trained.any() else " when cross-validated on these tiles"
    return (
        f"Colour alone scores {theirs:.1%}{fit}, against the model's {ours:.1%}. So this test can't show that the "
        "model reads morphology."
    )


def _coverage(promised: float | None, found: Estimate) -> str | None:
    """Half of all fair samples fall a little short, so only a shortfall that the interval bears out is named."""
    if promised is None or found.high is None or found.high >= promised:
        return None
    return (
        f"The true class was among the plausible ones for {found.value:.1%} of these tiles, not the "
        f"{promised * 100:g}% that the model was calibrated for. On such tiles `confident` is less sure than it seems: "
        "run `histovote calibrate` on a sample of them."
    )
