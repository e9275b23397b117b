"""A report's contents, as one record: `report.json` holds it, and the page and the tables show it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from numbers import Real
from typing import Literal

import numpy as np
from pydantic import Field

from histovote.data.grouping import group_members, group_numbers
from histovote.errors import spelled
from histovote.evaluation.metrics import Bootstrap, CaseMetrics, Estimate, Metrics, case_metrics, compute_metrics
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions
from histovote.model.card import Card
from histovote.names import VERDICTS
from histovote.records import Record

History = Mapping[str, Sequence[Mapping[str, float]]]

_WORST = 24
_MOST_GROUPS = 40
_FEW_UNITS = 10
_FEW_CLASS_GROUPS = 3
_FEW_TILES = 100
_NEARLY_AS_ACCURATE = 0.9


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

    def shares(self) -> dict[str, Estimate]:
        return {name: value for name, value in self if isinstance(value, Estimate)} | self.verdicts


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
    caveats: list[str] = Field(default_factory=list)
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
    groups = np.array(predictions.groups or ())
    repeats = [f"repeat {repeat + 1}" for repeat in predictions.repeats]
    runs = [f"fold {fold + 1}" for fold in predictions.folds]
    if np.ptp(predictions.repeats):
        runs = [f"{repeat}, {fold}" for repeat, fold in zip(repeats, runs, strict=True)]
    by_seen = _subsets(predictions, ["seen" if seen else "unseen" for seen in predictions.seen])
    worst = sorted(_subsets(predictions, groups.tolist()), key=lambda each: (each.accuracy, -each.tiles, each.name))
    if private:
        worst = [each.model_copy(update={"name": f"number {rank}"}) for rank, each in enumerate(worst, 1)]
    was_split = predictions.trained.any()
    report = Report(
        title=title,
        created=datetime.now(UTC).replace(microsecond=0),
        classes=list(classes),
        fusion=predictions.fusion,
        tiles=len(firsts),
        tests=len(predictions),
        groups=len(worst) or None,
        units=bootstrap.units,
        class_tiles={name: int(np.sum(truth[firsts] == n)) for n, name in enumerate(classes)},
        class_groups={name: len(set(groups[truth == n])) for n, name in enumerate(classes)} if worst else None,
        split="by group" if predictions.grouped else "per tile" if was_split else "unknown",
        colour_fit="training" if was_split else "cross-validated",
        notes=list(dict.fromkeys(notes)),
        served=_served(predictions, bootstrap),
        metrics={
            name: compute_metrics(classes, truth, *predictions.of(name), bootstrap, ranks)
            for name in predictions.predictors
        },
        unseen=next((each for each in by_seen if each.name == "unseen" and predictions.seen.any()), None),
        runs=_subsets(predictions, runs) if np.ptp(predictions.folds) else [],
        repeats=_subsets(predictions, repeats) if np.ptp(predictions.repeats) else [],
        worst_groups=worst[:_MOST_GROUPS],
        mistakes=_mistakes(predictions, private),
        history={name: [_finite(epoch) for epoch in epochs] for name, epochs in history.items() if epochs},
        by_case=case_metrics(predictions),
        grades=list(predictions.grades),
    )
    return report.model_copy(update={"caveats": list(_caveats(report, predictions))}).with_card(predictions.card)


def _served(predictions: Predictions, bootstrap: Bootstrap) -> ServedMetrics:
    right, sizes = predictions.right(), predictions.plausible.sum(axis=1)
    return ServedMetrics(
        strict_accuracy=bootstrap.share(right & np.isin(predictions.verdicts, ["confident", "uncertain"])),
        coverage=bootstrap.share(predictions.plausible[np.arange(len(predictions)), predictions.truth], sizes > 0),
        confident_accuracy=bootstrap.share(right, predictions.verdicts == "confident"),
        verdicts={verdict: bootstrap.share(predictions.verdicts == verdict) for verdict in VERDICTS},
        plausible_classes=round(sizes[sizes > 0].mean(), 3) if sizes.any() else None,
    )


def _subsets(predictions: Predictions, names: Sequence[str]) -> list[Subset]:
    """`names` gives each row's subset."""
    right, tested, subsets = predictions.right(), set(predictions.truth.tolist()), []
    for rows in group_members(group_numbers(names)):
        lacks = [predictions.classes[label] for label in sorted(tested.difference(predictions.truth[rows].tolist()))]
        subsets.append(Subset(name=names[rows[0]], tiles=len(rows), accuracy=round(right[rows].mean(), 6), lacks=lacks))
    return subsets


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


def _caveats(report: Report, predictions: Predictions) -> Iterator[str]:
    if report.unseen:
        yield (
            f"The model was trained or tuned on {predictions.seen.sum():,} of these {report.tests:,} tiles, so the "
            f"figures are too high. On the other {report.unseen.tiles:,}, its accuracy is {report.unseen.accuracy:.1%}."
        )
    elif predictions.seen.any():
        yield "The model was trained or tuned on all of these tiles. The figures say nothing about new data."

    # Only a split that was made for this report can be known to leak. Other tiles may be from anywhere.
    if not report.groups:
        effect = "If several tiles are from one slide, the intervals are too narrow."
        if report.split == "per tile":
            effect = "Tiles of one slide may be in both training and test, so expect less on new slides."
        advice = f"Give them with {spelled('group_by')}, or in a CSV."
        yield f"The tiles' slides or patients were not given. {effect} {advice}"
    elif report.split == "per tile":
        yield "Training and test tiles came from the same slides or patients, so expect less on new ones."

    if report.units == 1:
        yield "All the tiles are from one slide, patient or image, so there are no intervals."
    elif report.groups and report.units < _FEW_UNITS:
        yield f"Only {report.units} slides or patients were tested, so even the intervals are rough."
    elif (tiles := len(np.unique(predictions.ids))) < _FEW_TILES:
        yield f"Only {tiles} different tiles were tested, so the figures are rough. Go by their intervals."

    accuracy = {name: metrics.accuracy.value or 0 for name, metrics in report.metrics.items()}
    if COLOUR in accuracy and accuracy[COLOUR] >= _NEARLY_AS_ACCURATE * accuracy[MODEL] and np.ptp(predictions.truth):
        fit = "" if report.colour_fit == "training" else " when cross-validated on these tiles"
        yield (
            f"Colour alone scores {accuracy[COLOUR]:.1%}{fit}, against the model's {accuracy[MODEL]:.1%}. So this test "
            "can't show that the model reads morphology."
        )

    # Half of all fair samples fall a little short, so only a shortfall that the interval bears out is named.
    promised, found = predictions.coverage, report.served.coverage
    if promised and found.high is not None and found.high < promised:
        yield (
            f"The true class was among the plausible ones for {found.value:.1%} of these tiles, not the "
            f"{promised * 100:g}% that the model was calibrated for. On such tiles `confident` is less sure than it "
            "seems: run `histovote calibrate` on a sample of them."
        )

    narrow = [name for name, count in (report.class_groups or {}).items() if 0 < count < _FEW_CLASS_GROUPS]
    if narrow and report.units >= _FEW_CLASS_GROUPS:
        yield (
            f"The tiles of {', '.join(narrow)} are from only one or two slides or patients each, so their figures "
            "may not hold for others, whatever the intervals say."
        )
    if absent := [name for name, count in report.class_tiles.items() if not count]:
        yield (
            f"No tile of {', '.join(absent)} was tested. Means over classes leave them out, which raises "
            "specificity, PPV and F1."
        )
    if predictions.unreadable:
        yield f"Tiles that could not be used, and are in no figure: {len(predictions.unreadable):,}."
