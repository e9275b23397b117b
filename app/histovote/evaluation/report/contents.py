"""A report's contents, as one record: `report.json` holds it, and the page and the tables show it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from numbers import Real
from typing import Literal

import numpy as np
from pydantic import Field

from histovote.arrays import Flags
from histovote.data.grouping import group_numbers
from histovote.evaluation.metrics import Bootstrap, CaseMetrics, Estimate, Metrics, case_metrics, compute_metrics
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions
from histovote.model.card import Card
from histovote.names import VERDICTS
from histovote.records import Record

History = Mapping[str, Sequence[Mapping[str, float]]]

_WORST = 24
_MOST_GROUPS = 40


class ServedMetrics(Record):
    """What a user of the service would have got."""

    strict_accuracy: Estimate
    """With rejected and mixed tiles counted as wrong."""
    coverage: Estimate
    """The share of tiles whose plausible classes hold the true one."""
    confident_accuracy: Estimate
    verdicts: dict[str, Estimate]
    plausible_classes: float | None
    """Their mean number."""


class Subset(Record):
    """The model's accuracy on one run, one group or the tiles that it never saw."""

    name: str
    tiles: int
    accuracy: float
    lacks: list[str]
    """The data's classes that it has no tile of."""


class Mistake(Record):
    row: int
    truth: str
    label: str
    probability: float
    verdict: str
    path: str | None


class Report(Record):
    format: Literal[1] = 1
    title: str
    created: datetime
    classes: list[str]
    fusion: str
    tiles: int
    """Each counted once, however often it was tested."""
    tests: int
    groups: int | None
    units: int
    """How many independent things the intervals resample."""
    class_tiles: dict[str, int]
    class_groups: dict[str, int] | None
    split: Literal["by group", "per tile", "unknown"]
    """How the tested tiles were kept from the training ones."""
    colour_fit: Literal["training", "cross-validated"]
    caveats: list[str]
    notes: list[str]
    served: ServedMetrics
    metrics: dict[str, Metrics]
    """By predictor: `model`, `rule:NAME`, `member:NAME`, `baseline:NAME` and `colour`."""
    unseen: Subset | None
    """Only where the model had seen some of the tiles."""
    runs: list[Subset]
    repeats: list[Subset]
    worst_groups: list[Subset]
    mistakes: list[Mistake]
    """The wrong answers that the model was surest of."""
    history: dict[str, list[dict[str, float]]]
    by_case: CaseMetrics | None = None
    grades: list[str] = Field(default_factory=list)
    """The classes from the lowest grade to the highest, where they have an order."""
    organ: str | None = None
    class_descriptions: dict[str, str] = Field(default_factory=dict)
    card_caveats: list[str] = Field(default_factory=list)
    """The model's own warnings, where they are not this report's too."""

    def with_card(self, card: Card | None) -> "Report":
        """With what the model's card says of it."""
        if card is None:
            return self
        others = [each for each in card.warnings if each not in self.caveats]
        return self.model_copy(
            update={"organ": card.organ, "class_descriptions": card.class_descriptions, "card_caveats": others}
        )


def compute_report(
    predictions: Predictions, title: str, history: History, notes: Sequence[str], private: bool
) -> Report:
    """If `private`, no tile or group is named."""
    firsts = np.unique(group_numbers(predictions.paths), return_index=True)[1]
    bootstrap = Bootstrap(predictions.units(), len(predictions) / len(firsts))
    classes, truth, ranks = predictions.classes, predictions.truth, predictions.ranks()
    metrics = {
        name: compute_metrics(classes, truth, *predictions.of(name), bootstrap, ranks)
        for name in predictions.predictors
    }
    groups = np.array(predictions.groups or ())
    class_groups = {name: len(set(groups[truth == n])) for n, name in enumerate(classes)} if len(groups) else None
    counts = np.bincount(predictions.truth[firsts], minlength=len(predictions.classes))
    partly_seen = predictions.seen.any() and not predictions.seen.all()
    unseen = _subset(predictions, "unseen", ~predictions.seen) if partly_seen else None
    was_split, served = predictions.trained.any(), _served(predictions, bootstrap)
    return Report(
        title=title,
        created=datetime.now(UTC).replace(microsecond=0),
        classes=list(predictions.classes),
        fusion=predictions.fusion,
        tiles=len(firsts),
        tests=len(predictions),
        groups=len(set(predictions.groups)) if predictions.groups else None,
        units=bootstrap.units,
        class_tiles=dict(zip(predictions.classes, counts.tolist(), strict=True)),
        class_groups=class_groups,
        split="by group" if predictions.grouped else "per tile" if was_split else "unknown",
        colour_fit="training" if was_split else "cross-validated",
        caveats=list_caveats(predictions, metrics, served.coverage, bootstrap.units, class_groups),
        notes=list(dict.fromkeys(notes)),
        served=served,
        metrics=metrics,
        unseen=unseen,
        runs=_runs(predictions),
        repeats=_repeats(predictions),
        worst_groups=_worst_groups(predictions, private),
        mistakes=_mistakes(predictions, private),
        history={name: [_finite(epoch) for epoch in epochs] for name, epochs in history.items() if epochs},
        by_case=case_metrics(predictions),
        grades=list(predictions.grades),
    ).with_card(predictions.card)


def _served(predictions: Predictions, bootstrap: Bootstrap) -> ServedMetrics:
    right = predictions.of(MODEL)[1] == predictions.truth
    sizes = predictions.plausible.sum(axis=1)
    return ServedMetrics(
        strict_accuracy=bootstrap.share(right & np.isin(predictions.verdicts, ["confident", "uncertain"])),
        coverage=bootstrap.share(predictions.plausible[np.arange(len(predictions)), predictions.truth], sizes > 0),
        confident_accuracy=bootstrap.share(right, predictions.verdicts == "confident"),
        verdicts={verdict: bootstrap.share(predictions.verdicts == verdict) for verdict in VERDICTS},
        plausible_classes=round(sizes[sizes > 0].mean(), 3) if sizes.any() else None,
    )


def _subset(predictions: Predictions, name: str, rows: Flags) -> Subset:
    truth = predictions.truth[rows]
    lacks = [predictions.classes[label] for label in np.setdiff1d(predictions.truth, truth)]
    accuracy = (predictions.of(MODEL)[1][rows] == truth).mean()
    return Subset(name=name, tiles=len(truth), accuracy=round(accuracy, 6), lacks=lacks)


def _runs(predictions: Predictions) -> list[Subset]:
    repeats, folds = predictions.repeats + 1, predictions.folds + 1
    pattern = "repeat {0}, fold {1}" if np.ptp(repeats) else "fold {1}"
    runs = np.unique(np.column_stack([repeats, folds]), axis=0).tolist() if np.ptp(folds) else []
    return [_subset(predictions, pattern.format(*run), (repeats == run[0]) & (folds == run[1])) for run in runs]


def _repeats(predictions: Predictions) -> list[Subset]:
    repeats = np.unique(predictions.repeats).tolist() if np.ptp(predictions.repeats) else []
    return [_subset(predictions, f"repeat {repeat + 1}", predictions.repeats == repeat) for repeat in repeats]


def _worst_groups(predictions: Predictions, private: bool) -> list[Subset]:
    if not predictions.groups:
        return []
    names, groups = np.unique(predictions.groups, return_inverse=True)
    sizes = np.bincount(groups)
    accuracies = np.bincount(groups, predictions.of(MODEL)[1] == predictions.truth) / sizes
    return [
        _subset(predictions, f"number {rank}" if private else str(names[group]), groups == group)
        for rank, group in enumerate(np.lexsort((-sizes, accuracies))[:_MOST_GROUPS], 1)
    ]


def _mistakes(predictions: Predictions, private: bool) -> list[Mistake]:
    probabilities, labels = predictions.of(MODEL)
    confidence = probabilities[np.arange(len(labels)), labels]
    wrong = np.flatnonzero(labels != predictions.truth)
    # A wrong answer that was served is worse than one that was withheld.
    wrong = wrong[np.lexsort((-confidence[wrong], np.isin(predictions.verdicts[wrong], ["rejected", "mixed"])))]
    once = np.sort(np.unique(predictions.ids[wrong], return_index=True)[1])
    return [
        Mistake(
            row=row,
            truth=predictions.classes[predictions.truth[row]],
            label=predictions.classes[labels[row]],
            probability=round(float(confidence[row]), 4),
            verdict=str(predictions.verdicts[row]),
            path=None if private else predictions.paths[row],
        )
        for row in wrong[once][:_WORST].tolist()
    ]


def _finite(epoch: Mapping[str, float]) -> dict[str, float]:
    numbers = {key: float(value) for key, value in epoch.items() if isinstance(value, Real)}
    return {key: round(value, 4) for key, value in numbers.items() if np.isfinite(value)}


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
        leak = "Training and test tiles came from the same slides or patients, so expect less on new ones."
        return leak if was_split and not predictions.grouped else None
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
    if not colour or theirs < _NEARLY_AS_ACCURATE * ours or not np.ptp(predictions.truth):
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
