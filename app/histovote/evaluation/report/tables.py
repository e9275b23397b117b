"""The report's CSV files. Each is in long form, ready for a pivot table, pandas or R."""

from collections.abc import Iterable, Iterator, Sequence

from histovote.evaluation.intervals import Estimate
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.evaluation.report.contents import Report
from histovote.spreadsheet import csv_text

Lines = Iterator[Sequence[object]]


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    return csv_text(rows).encode(errors="replace")


def metric_rows(report: Report) -> Lines:
    """A figure that is of all classes has an empty `class`."""
    yield "predictor", "class", "metric", "value", "low", "high"
    served = report.served
    for predictor, metrics in report.metrics.items():
        overall = {name: value for name, value in metrics if isinstance(value, Estimate)} | metrics.macro
        if predictor == MODEL:
            overall |= {name: getattr(served, name) for name in ("strict_accuracy", "coverage", "confident_accuracy")}
            overall |= served.verdicts
            overall |= {f"case_{name}": value for name, value in report.by_case or () if isinstance(value, Estimate)}
        for name, figures in [("", overall), *(metrics.detail.per_class.items() if metrics.detail else ())]:
            for metric, estimate in figures.items():
                yield predictor, name, metric, estimate.value, estimate.low, estimate.high


def confusion_rows(report: Report) -> Lines:
    """Cells without tiles are left out."""
    yield "predictor", "truth", "label", "tiles", "share_of_truth"
    for predictor, metrics in report.metrics.items():
        if detail := metrics.detail:
            for truth, counts, shares in zip(
                report.classes, detail.confusion, detail.normalised_confusion, strict=True
            ):
                cells = zip(report.classes, counts, shares, strict=True)
                yield from ((predictor, truth, label, count, share) for label, count, share in cells if count)


def prediction_rows(predictions: Predictions) -> Lines:
    """`label` is the likeliest class, whatever the verdict. The last columns are each other predictor's."""
    classes = predictions.classes
    probabilities, labels = predictions.of(MODEL)
    others = [column for column, name in enumerate(predictions.predictors) if name != MODEL]
    yield (
        *("path", "group", "repeat", "fold", "seen", "truth", "label", "verdict", "plausible"),
        *(f"prob_{name}" for name in classes),
        *(predictions.predictors[column] for column in others),
    )
    for row, path in enumerate(predictions.paths):
        yield (
            path,
            predictions.groups[row] if predictions.groups else None,
            predictions.repeats[row] + 1,
            predictions.folds[row] + 1,
            int(predictions.seen[row]),
            classes[predictions.truth[row]],
            classes[labels[row]],
            str(predictions.verdicts[row]),
            "|".join(name for name, kept in zip(classes, predictions.plausible[row], strict=True) if kept),
            *probabilities[row],
            *(classes[label] for label in predictions.labels[row, others]),
        )
