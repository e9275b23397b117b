"""Everything that a report says, as one record: `report.json` holds it, and the page and the tables show it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from numbers import Real
from typing import Literal

import numpy as np

from histovote.arrays import Flags
from histovote.data.groups import numbered
from histovote.evaluation.intervals import Bootstrap, Estimate
from histovote.evaluation.metrics import Metrics, compute_metrics
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.evaluation.report.caveats import list_caveats
from histovote.names import VERDICTS
from histovote.records import Record

History = Mapping[str, Sequence[Mapping[str, float]]]

_WORST = 24
_MOST_GROUPS = 40


class Served(Record):
    """What a user of the service would have got."""

    strict_accuracy: Estimate
    """With rejected and mixed tiles counted as wrong."""
    coverage: Estimate
    """The share of tiles whose plausible classes hold the true one."""
    confident_accuracy: Estimate
    verdicts: dict[str, Estimate]
    plausible_classes: float | None
    """Their mean number."""


class Slice(Record):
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


class Findings(Record):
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
    served: Served
    metrics: dict[str, Metrics]
    """By predictor: `model`, `rule:NAME`, `member:NAME`, `baseline:NAME` and `colour`."""
    unseen: Slice | None
    """Only where the model had seen some of the tiles."""
    runs: list[Slice]
    repeats: list[Slice]
    worst_groups: list[Slice]
    mistakes: list[Mistake]
    """The wrong answers that the model was surest of."""
    history: dict[str, list[dict[str, float]]]


def gather_findings(
    outcomes: Predictions, title: str, history: History, notes: Sequence[str], private: bool
) -> Findings:
    """If `private`, no tile or group is named."""
    firsts = np.unique(numbered(outcomes.paths), return_index=True)[1]
    bootstrap = Bootstrap(outcomes.units(), len(outcomes) / len(firsts))
    metrics = {
        name: compute_metrics(outcomes.classes, outcomes.truth, *outcomes.of(name), bootstrap)
        for name in outcomes.predictors
    }
    class_groups = None
    if outcomes.groups:
        groups = numbered(outcomes.groups)
        class_groups = {name: len(set(groups[outcomes.truth == n].tolist())) for n, name in enumerate(outcomes.classes)}
    counts = np.bincount(outcomes.truth[firsts], minlength=len(outcomes.classes))
    partly_seen = outcomes.seen.any() and not outcomes.seen.all()
    unseen = _slice(outcomes, "unseen", ~outcomes.seen) if partly_seen else None
    per_tile = not outcomes.groups or outcomes.trained.any()
    served = _served(outcomes, bootstrap)
    return Findings(
        title=title,
        created=datetime.now(UTC).replace(microsecond=0),
        classes=list(outcomes.classes),
        fusion=outcomes.fusion,
        tiles=len(firsts),
        tests=len(outcomes),
        groups=len(set(outcomes.groups)) if outcomes.groups else None,
        units=bootstrap.units,
        class_tiles=dict(zip(outcomes.classes, counts.tolist(), strict=True)),
        class_groups=class_groups,
        split="by group" if outcomes.grouped else "per tile" if per_tile else "unknown",
        colour_fit="training" if outcomes.trained.any() else "cross-validated",
        caveats=list_caveats(outcomes, metrics, served.coverage, bootstrap.units, class_groups),
        notes=list(dict.fromkeys(notes)),
        served=served,
        metrics=metrics,
        unseen=unseen,
        runs=_runs(outcomes),
        repeats=_repeats(outcomes),
        worst_groups=_worst_groups(outcomes, private),
        mistakes=_mistakes(outcomes, private),
        history={name: [_finite(epoch) for epoch in epochs] for name, epochs in history.items() if epochs},
    )


def _served(outcomes: Predictions, bootstrap: Bootstrap) -> Served:
    right = outcomes.of(MODEL)[1] == outcomes.truth
    sizes = outcomes.plausible.sum(axis=1)
    return Served(
        strict_accuracy=bootstrap.share(right & np.isin(outcomes.verdicts, ["confident", "uncertain"])),
        coverage=bootstrap.share(outcomes.plausible[np.arange(len(outcomes)), outcomes.truth], sizes > 0),
        confident_accuracy=bootstrap.share(right, outcomes.verdicts == "confident"),
        verdicts={verdict: bootstrap.share(outcomes.verdicts == verdict) for verdict in VERDICTS},
        plausible_classes=round(sizes[sizes > 0].mean(), 3) if sizes.any() else None,
    )


def _slice(outcomes: Predictions, name: str, rows: Flags) -> Slice:
    truth = outcomes.truth[rows]
    lacks = [outcomes.classes[label] for label in np.setdiff1d(outcomes.truth, truth)]
    return Slice(
        name=name, tiles=len(truth), accuracy=round((outcomes.of(MODEL)[1][rows] == truth).mean(), 6), lacks=lacks
    )


def _runs(outcomes: Predictions) -> list[Slice]:
    if not np.ptp(outcomes.folds):
        return []
    pattern = "repeat {0}, fold {1}" if np.ptp(outcomes.repeats) else "fold {1}"
    return [
        _slice(outcomes, pattern.format(repeat + 1, fold + 1), (outcomes.repeats == repeat) & (outcomes.folds == fold))
        for repeat, fold in np.unique(np.column_stack([outcomes.repeats, outcomes.folds]), axis=0)
    ]


def _repeats(outcomes: Predictions) -> list[Slice]:
    repeats = np.unique(outcomes.repeats).tolist() if np.ptp(outcomes.repeats) else []
    return [_slice(outcomes, f"repeat {repeat + 1}", outcomes.repeats == repeat) for repeat in repeats]


def _worst_groups(outcomes: Predictions, private: bool) -> list[Slice]:
    if not outcomes.groups:
        return []
    names, groups = np.unique(outcomes.groups, return_inverse=True)
    sizes = np.bincount(groups)
    accuracies = np.bincount(groups, outcomes.of(MODEL)[1] == outcomes.truth) / sizes
    return [
        _slice(outcomes, f"group {rank}" if private else str(names[group]), groups == group)
        for rank, group in enumerate(np.lexsort((-sizes, accuracies))[:_MOST_GROUPS], 1)
    ]


def _mistakes(outcomes: Predictions, private: bool) -> list[Mistake]:
    probabilities, labels = outcomes.of(MODEL)
    sureness = probabilities[np.arange(len(labels)), labels]
    wrong = np.flatnonzero(labels != outcomes.truth)
    # A wrong answer that was served is worse than one that was withheld.
    wrong = wrong[np.lexsort((-sureness[wrong], np.isin(outcomes.verdicts[wrong], ["rejected", "mixed"])))]
    once = np.sort(np.unique(outcomes.ids[wrong], return_index=True)[1])
    return [
        Mistake(
            row=row,
            truth=outcomes.classes[outcomes.truth[row]],
            label=outcomes.classes[labels[row]],
            probability=round(float(sureness[row]), 4),
            verdict=str(outcomes.verdicts[row]),
            path=None if private else outcomes.paths[row],
        )
        for row in wrong[once][:_WORST].tolist()
    ]


def _finite(epoch: Mapping[str, float]) -> dict[str, float]:
    numbers = {key: float(value) for key, value in epoch.items() if isinstance(value, Real)}
    return {key: round(value, 4) for key, value in numbers.items() if np.isfinite(value)}
