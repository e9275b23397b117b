"""The report's CSV files. Each is in long form, ready for a pivot table, pandas or R."""

from collections.abc import Iterable, Iterator, Sequence

from histovote.evaluation.predictions import MODEL, Predictions
from histovote.evaluation.report.findings import Findings
from histovote.spreadsheet import csv_text

Rows = Iterator[Sequence[object]]


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    return csv_text(rows).encode(errors="replace")


def metric_rows(findings: Findings) -> Rows:
    """A figure that is of all classes has an empty `class`."""
    yield "predictor", "class", "metric", "value", "low", "high"
    served = findings.served
    for predictor, metrics in findings.metrics.items():
        overall = {name: value for name, value in metrics if name not in ("macro", "detail")} | metrics.macro
        if predictor == MODEL:
            overall |= {name: getattr(served, name) for name in ("strict_accuracy", "coverage", "confident_accuracy")}
            overall |= served.verdicts
        for name, figures in [("", overall), *(metrics.detail.per_class.items() if metrics.detail else ())]:
            for metric, estimate in figures.items():
                yield predictor, name, metric, estimate.value, estimate.low, estimate.high


def confusion_rows(findings: Findings) -> Rows:
    """Cells without tiles are left out."""
    yield "predictor", "truth", "label", "tiles", "share_of_truth"
    for predictor, metrics in findings.metrics.items():
        if detail := metrics.detail:
            for truth, counts, shares in zip(
                findings.classes, detail.confusion, detail.normalised_confusion, strict=True
            ):
                cells = zip(findings.classes, counts, shares, strict=True)
                yield from ((predictor, truth, label, count, share) for label, count, share in cells if count)


def prediction_rows(outcomes: Predictions) -> Rows:
    """`label` is the likeliest class, whatever the verdict. The last columns are each other predictor's."""
    classes = outcomes.classes
    probabilities, labels = outcomes.of(MODEL)
    others = [column for column, name in enumerate(outcomes.predictors) if name != MODEL]
    yield (
        *("path", "group", "repeat", "fold", "seen", "truth", "label", "verdict", "plausible"),
        *(f"prob_{name}" for name in classes),
        *(outcomes.predictors[column] for column in others),
    )
    for row, path in enumerate(outcomes.paths):
        yield (
            path,
            outcomes.groups[row] if outcomes.groups else None,
            outcomes.repeats[row] + 1,
            outcomes.folds[row] + 1,
            int(outcomes.seen[row]),
            classes[outcomes.truth[row]],
            classes[labels[row]],
            str(outcomes.verdicts[row]),
            "|".join(name for name, kept in zip(classes, outcomes.plausible[row], strict=True) if kept),
            *probabilities[row],
            *(classes[label] for label in outcomes.labels[row, others]),
        )
