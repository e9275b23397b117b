"""A slide model's figures by patient, each with its interval."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy import stats

from histovote.arrays import Floats
from histovote.data.grouping import group_numbers
from histovote.evaluation.metrics import Bootstrap, Detail, Estimate, Numbers, auc_draws, compute_metrics, ratio
from histovote.evaluation.predictions import MODEL
from histovote.model.slide_model import RISK_GROUPS, Answer
from histovote.records import Record
from histovote.slide_models.cases import Case, outcome_of
from histovote.slide_models.members import Classes, Outcome, Survival

Scheme = Literal["sites held out", "patients held out", "test part", "these patients"]

TITLES = {"auc": "AUC", "c_index": "C-index", "balanced_accuracy": "Balanced accuracy", "accuracy": "Accuracy"}
TITLES |= {"ece": "ECE", "brier": "Brier score"}

_SITES_RESAMPLED = 10


class Tested(NamedTuple):
    """The answer for a patient who did not train the model that gave it."""

    case: Case
    answer: Answer
    fold: int


Tests = Mapping[Scheme, Sequence[Tested]]
"""The one to quote comes first."""


class Curve(Record):
    """Kaplan-Meier's, for one risk group, at even steps of time for as long as anyone is followed."""

    patients: int
    events: int
    points: list[tuple[float, float, float, float, int]]
    """The time, the share with no event, its 95% interval, and how many are still at risk."""


class Test(Record):
    scheme: Scheme
    patients: int
    counts: dict[str, int]
    """The patients of each class, or those with an event."""
    resampled: Literal["patients", "sites"]
    figures: dict[str, dict[str, Estimate]]
    """By predictor. The first figure is the AUC or the c-index."""
    verdicts: dict[str, Estimate]
    detail: Detail | None = None
    curves: dict[str, Curve] = Field(default_factory=dict)
    log_rank_p: float | None = None
    """Of the high risk group against the low."""
    folds: list[float | None]
    """The first figure in each fold."""

    @property
    def longest(self) -> list[tuple[float, float, float, float, int]]:
        return max((curve.points for curve in self.curves.values()), key=len)

    @property
    def main(self) -> Estimate:
        return next(iter(self.figures[MODEL].values()))

    def for_card(self) -> dict[str, object]:
        figures = (item for key, estimate in self.figures[MODEL].items() for item in estimate.named(key).items())
        return {"split": self.scheme, "patients": self.patients, **dict(figures)}


def ranking(outcome: Outcome, scores: Floats, bootstrap: Bootstrap) -> Numbers:
    """The AUC, as the mean over classes, or Harrell's c-index: for the data, and then for each resample."""
    if isinstance(outcome, Classes):
        each = [auc_draws(scores[:, label], outcome.labels == label, bootstrap) for label in np.unique(outcome.labels)]
        return np.asarray(np.mean(each, axis=0))
    times, events, (won, pairs) = outcome.times, outcome.events, np.zeros((2, len(scores)))
    for case in np.flatnonzero(events):
        later = (times > times[case]) | ((times == times[case]) & ~events)
        wins = later * (1 + np.sign(scores[case, 0] - scores[:, 0])) / 2
        won, pairs = won + wins, pairs + later
        won[case], pairs[case] = won[case] + wins.sum(), pairs[case] + later.sum()
    # To first order, as for the AUC: a resample reweighs one side of each pair, so the change counts twice.
    draws = ratio(bootstrap.sums(won), bootstrap.sums(pairs))[:, 0]
    return np.asarray(np.clip(2 * draws - draws[0], 0, 1))


def scores_of(tested: Sequence[Tested]) -> dict[str, Floats]:
    """`[N,K]` probabilities or risks, of the model and of each member."""
    scores = defaultdict(list)
    for _, answer, _ in tested:
        for name, vote in [(MODEL, answer), *((member.name, member) for member in answer.members)]:
            scores[name].append([*vote.probabilities.values()] or [vote.risk or 0])
    return {name: np.array(own) for name, own in scores.items()}


def measure_test(scheme: Scheme, tested: Sequence[Tested], classes: Sequence[str]) -> Test:
    cases, answers, folds = zip(*tested, strict=True)
    outcome, scores = outcome_of(cases, classes), scores_of(tested)
    sites = group_numbers([case.row.site for case in cases])
    by_site = scheme == "sites held out" and sites.max() >= _SITES_RESAMPLED - 1
    bootstrap = Bootstrap(sites if by_site else np.arange(len(cases)))
    verdicts = np.array([each.verdict for each in answers])
    shares = {"rejected as unfamiliar": bootstrap.share(verdicts == "rejected")}
    if isinstance(outcome, Survival):
        figures = {name: {"c_index": _ranked(outcome, own, bootstrap)} for name, own in scores.items()}
        counts, charted = {"events": int(outcome.events.sum())}, _risk_groups(outcome, answers)
    else:
        labels, keys = outcome.labels, ("balanced_accuracy", "accuracy", "ece", "brier")
        found = {name: compute_metrics(classes, labels, own, own.argmax(1), bootstrap) for name, own in scores.items()}
        figures = {name: {"auc": m.macro["auc"]} | {key: getattr(m, key) for key in keys} for name, m in found.items()}
        confident, sets = verdicts == "confident", [each.plausible or [] for each in answers]
        covered = np.array([classes[label] in own for label, own in zip(labels, sets, strict=True)])
        shares["confident"] = bootstrap.share(confident)
        shares["right when confident"] = bootstrap.share(scores[MODEL].argmax(1) == labels, confident)
        shares["true class plausible"] = bootstrap.share(covered, np.array([*map(bool, sets)]))
        counts = {name: int(np.sum(labels == label)) for label, name in enumerate(classes)}
        charted = {"detail": found[MODEL].detail}
    in_folds = [np.equal(folds, fold) for fold in np.unique(folds)] if any(folds) else []
    return Test(
        scheme=scheme,
        patients=len(cases),
        counts=counts,
        resampled="sites" if by_site else "patients",
        figures=figures,
        verdicts=shares,
        folds=[_ranked(outcome[rows], scores[MODEL][rows]).value for rows in in_folds],
        **charted,
    )


def site_alone(cases: Sequence[Case], outcome: Outcome) -> Estimate | None:
    """How well the other patients of a patient's site predict their outcome, in ten folds."""
    if not (sites := group_numbers([case.row.site for case in cases])).any():
        return None
    shape, scores = (outcome.outputs, 1, len(cases)), np.zeros((len(cases), outcome.outputs), np.float32)
    folds = np.argsort(np.lexsort((np.random.default_rng(0).random(len(cases)), outcome.strata))) % 10
    for fold in range(10):
        known = folds != fold
        for output, excess in enumerate(-outcome.gradient(np.zeros(shape, np.float32), known[None])[:, 0]):
            by_site = np.bincount(sites, (excess - excess[known].mean()) * known) / (np.bincount(sites, known) + 1)
            scores[~known, output] = by_site[sites[~known]]
    return _ranked(outcome, scores)


def _ranked(outcome: Outcome, scores: Floats, bootstrap: Bootstrap | None = None) -> Estimate:
    bootstrap = bootstrap or Bootstrap(np.arange(len(scores)))
    return bootstrap.estimate(ranking(outcome, scores, bootstrap))


def _risk_groups(outcome: Survival, answers: Sequence[Answer]) -> dict[str, Any]:
    groups = [each.risk_group for each in answers]
    grid, curves, samples = np.linspace(0, outcome.times.max(), 121), {}, {}
    for name in filter(groups.count, RISK_GROUPS):
        own = outcome[np.array(groups) == name]
        samples[name] = stats.CensoredData.right_censored(own.times, ~own.events)
        survival, times = stats.ecdf(samples[name]).sf, grid[grid <= own.times.max()]
        with warnings.catch_warnings(action="ignore"):  # The interval is undefined where the curve is at 0 or 1.
            bounds = survival.confidence_interval(method="log-log")
        share, low, high = (each.evaluate(times) for each in (survival, bounds.low, bounds.high))
        columns = times, share, np.fmin(low, share), np.fmax(high, share), (own.times >= times[:, None]).sum(1)
        points = np.column_stack(columns).round(4).tolist()
        curves[name] = Curve(patients=len(own.times), events=int(own.events.sum()), points=points)
    with np.errstate(all="ignore"):
        p = stats.logrank(samples["high"], samples["low"]).pvalue if samples.keys() >= {"low", "high"} else np.nan
    return {"curves": curves, "log_rank_p": None if np.isnan(p) else p}
