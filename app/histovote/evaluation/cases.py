"""Accuracy by case, where a case is the tiles of one slide or patient that share a label."""

import numpy as np

from histovote.data.grouping import group_numbers
from histovote.evaluation.intervals import Bootstrap, Estimate
from histovote.evaluation.metrics import weighted_kappa
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.records import Record


class CaseMetrics(Record):
    """A case's class is the one with the highest mean probability over its tiles."""

    cases: int
    """More than the slides or patients, where some have tiles of several classes."""
    accuracy: Estimate
    weighted_kappa: Estimate | None


def case_metrics(predictions: Predictions) -> CaseMetrics | None:
    """None where the tiles' slides or patients are not known."""
    if not predictions.groups:
        return None
    cases = group_numbers(group_numbers(predictions.groups) * len(predictions.classes) + predictions.truth)
    count = int(cases.max()) + 1
    _, firsts, tests = np.unique(predictions.repeats * count + cases, return_index=True, return_inverse=True)
    sums = np.zeros((len(firsts), len(predictions.classes)))
    np.add.at(sums, tests, predictions.of(MODEL)[0])
    truth, labels, ranks = predictions.truth[firsts], sums.argmax(axis=1), predictions.ranks()
    bootstrap = Bootstrap(predictions.units()[firsts], len(firsts) / count)
    return CaseMetrics(
        cases=count,
        accuracy=bootstrap.share(labels == truth),
        weighted_kappa=None if ranks is None else weighted_kappa(ranks[truth], ranks[labels], bootstrap),
    )
