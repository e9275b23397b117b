"""The reasons to doubt a report's figures, in plain words. They stand above the figures, wherever those are shown."""

import numpy as np

from histovote.evaluation.intervals import Estimate
from histovote.evaluation.metrics import Metrics
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions

_FEW_UNITS = 10
_FEW_CLASS_GROUPS = 3
_FEW_TILES = 100
_COLOUR_MARGIN = 0.03


def list_caveats(
    outcomes: Predictions,
    metrics: dict[str, Metrics],
    coverage: Estimate,
    units: int,
    class_groups: dict[str, int] | None,
) -> list[str]:
    caveats = [_seen(outcomes), _independence(outcomes), _size(outcomes, units)]
    caveats += [_colour(outcomes, metrics[MODEL], metrics.get(COLOUR)), _coverage(outcomes.coverage, coverage)]
    narrow = [name for name, count in (class_groups or {}).items() if 0 < count < _FEW_CLASS_GROUPS]
    if narrow and units >= _FEW_CLASS_GROUPS:
        caveats.append(
            f"The tiles of {', '.join(narrow)} are from only one or two groups each, so their figures may not carry "
            "over to others, whatever the intervals say."
        )
    if absent := [name for label, name in enumerate(outcomes.classes) if label not in outcomes.truth]:
        caveats.append(
            f"No tile of {', '.join(absent)} was tested. Means over classes leave them out, which flatters "
            "specificity, PPV and F1."
        )
    if outcomes.unreadable:
        caveats.append(f"Tiles that could not be used, and are in no figure: {len(outcomes.unreadable):,}.")
    return [caveat for caveat in caveats if caveat]


def _seen(outcomes: Predictions) -> str | None:
    unseen = ~outcomes.seen
    if unseen.all():
        return None
    if not unseen.any():
        return "The model was trained or tuned on all of these tiles. The figures say nothing about new data."
    accuracy = (outcomes.of(MODEL)[1] == outcomes.truth)[unseen].mean()
    return (
        f"The model was trained or tuned on {outcomes.seen.sum():,} of these {len(outcomes):,} tiles, so the figures "
        f"are too high. On the other {unseen.sum():,}, its accuracy is {accuracy:.1%}."
    )


def _independence(outcomes: Predictions) -> str | None:
    if outcomes.grouped:
        return None
    if not outcomes.groups:
        return (
            "No groups were given, so these figures are per tile and likely high: tiles of one slide or patient may "
            "be in both training and test. The intervals are likely too narrow as well. Give groups with --group-by, "
            "or in a CSV."
        )
    if outcomes.trained.any():
        return "The split ignored the groups, so these figures are per tile and likely high."
    return "These figures hold for new slides or patients only if none of these groups gave the model training tiles."


def _size(outcomes: Predictions, units: int) -> str | None:
    if units == 1:
        return "All the tiles are from one group or one image, so there are no intervals."
    if outcomes.groups and units < _FEW_UNITS:
        return f"Only {units} independent groups were tested, so even the intervals are rough."
    tiles = len(np.unique(outcomes.ids))
    return (
        f"Only {tiles} different tiles were tested: read the intervals, not the figures."
        if tiles < _FEW_TILES
        else None
    )


def _colour(outcomes: Predictions, model: Metrics, colour: Metrics | None) -> str | None:
    ours, theirs = model.accuracy.value or 0, (colour.accuracy.value or 0) if colour else 0
    if not colour or theirs < ours - _COLOUR_MARGIN:
        return None
    fit = "" if outcomes.trained.any() else " when cross-validated on these tiles"
    return (
        f"Colour alone scores {theirs:.1%}{fit}, against the model's {ours:.1%}. So this test can't show that the "
        "model reads morphology."
    )


def _coverage(promised: float | None, found: Estimate) -> str | None:
    """Half of all fair samples fall a little short, so only a shortfall that the interval bears out is named."""
    if promised is None or found.high is None or found.high >= promised:
        return None
    return (
        f"The plausible classes hold the true one for {found.value:.1%} of these tiles, not the {promised * 100:g}% "
        "that the model was calibrated for. On such tiles `confident` is less sure than it seems: run "
        "`histovote calibrate` on a sample of them."
    )
