"""What a slide model's report holds: figures by patient with their intervals, and what to beware of."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np
from pydantic import Field
from scipy import stats

from histovote.arrays import Floats, Indices
from histovote.data.grouping import group_numbers
from histovote.evaluation.metrics import Bootstrap, Detail, Estimate, Numbers, auc_draws, compute_metrics, ratio
from histovote.evaluation.predictions import MODEL
from histovote.model.slide_model import RISK_GROUPS, Answer, Vote
from histovote.records import Record
from histovote.slide_models.cases import Case
from histovote.slide_models.outcomes import Classes, Outcome, Survival

Scheme = Literal["sites held out", "patients held out", "test part", "these patients"]

_SITES_RESAMPLED = 10
_FEW = 20


@dataclass(frozen=True, eq=False)
class Tested:
    """Answers for patients who did not train the model that gave them."""

    scheme: Scheme
    cases: Sequence[Case]
    outcome: Outcome
    answers: Sequence[Answer]
    folds: Indices

    def scores(self) -> dict[str, Floats]:
        """`[N,K]` probabilities or risks, of the model and of each member."""
        votes: dict[str, Sequence[Vote]] = {MODEL: self.answers}
        votes |= {own[0].name: own for own in zip(*(answer.members for answer in self.answers), strict=True)}
        return {
            name: np.array([[*v.probabilities.values()] or [v.risk or 0] for v in own]) for name, own in votes.items()
        }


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


class SlideReport(Record):
    format: Literal[1] = 1
    kind: Literal["slide"] = "slide"
    title: str
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    target: str
    classes: list[str]
    tests: list[Test]
    """The one to quote comes first."""
    site_alone: Estimate | None
    caveats: list[str]
    notes: list[str]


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


def measure(tested: Tested) -> Test:
    outcome, scores, count = tested.outcome, tested.scores(), len(tested.cases)
    sites = group_numbers([case.row.site for case in tested.cases])
    by_site = tested.scheme == "sites held out" and sites.max() >= _SITES_RESAMPLED - 1
    bootstrap, verdicts = (
        Bootstrap(sites if by_site else np.arange(count)),
        np.array([each.verdict for each in tested.answers]),
    )
    shares = {"rejected as unfamiliar": bootstrap.share(verdicts == "rejected")}
    more: dict[str, object] = {}
    if isinstance(outcome, Survival):
        figures = {
            name: {"c_index": bootstrap.estimate(ranking(outcome, own, bootstrap))} for name, own in scores.items()
        }
        more = _risk_groups(outcome, [each.risk_group for each in tested.answers])
        counts = {"events": int(outcome.events.sum())}
    else:
        names, labels = outcome.names, outcome.labels
        metrics = {name: compute_metrics(names, labels, own, own.argmax(1), bootstrap) for name, own in scores.items()}
        keys = "balanced_accuracy", "accuracy", "ece", "brier"
        figures = {
            name: {"auc": m.macro["auc"]} | {key: getattr(m, key) for key in keys} for name, m in metrics.items()
        }
        confident, sets = verdicts == "confident", [each.plausible or [] for each in tested.answers]
        covered = np.array([names[label] in own for label, own in zip(labels, sets, strict=True)])
        shares["confident"] = bootstrap.share(confident)
        shares["right when confident"] = bootstrap.share(scores[MODEL].argmax(1) == labels, confident)
        shares["true class plausible"] = bootstrap.share(covered, np.array([*map(bool, sets)]))
        more, counts = {"detail": metrics[MODEL].detail}, {n: int(np.sum(labels == k)) for k, n in enumerate(names)}
    folds = [tested.folds == fold for fold in np.unique(tested.folds)] if tested.folds.any() else []
    more["folds"] = [_ranked(outcome[rows], scores[MODEL][rows]).value for rows in folds]
    more |= {"scheme": tested.scheme, "patients": count, "counts": counts, "figures": figures, "verdicts": shares}
    return Test.model_validate(more | {"resampled": "sites" if by_site else "patients"})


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


def list_caveats(tests: Sequence[Test], alone: Estimate | None, outcome: Outcome) -> list[str]:
    figure, first, caveats = "AUC" if outcome.names else "c-index", tests[0], []
    if alone and (alone.low or alone.value or 0) > 0.55:
        caveats.append(
            f"The site alone predicts the label, with {figure} {alone.value:.3f}. A model can then score well by "
            "telling sites apart, from their stains or scanners, and fail at a new one."
        )
    if len(tests) > 1 and (tests[1].main.value or 0) - (first.main.value or 0) > 0.03:
        caveats.append(
            f"The {figure} falls from {tests[1].main.value:.3f} to {first.main.value or 0:.3f} when whole sites are "
            "held out. Expect the lower figure at another hospital."
        )
    if (first.main.low or first.main.value or 0) <= 0.5:
        caveats.append(f"With {first.scheme}, the {figure} has not been shown to be better than chance, which is 0.5.")
    if few := [f"{name} ({count})" for name, count in tests[-1].counts.items() if count < _FEW]:
        caveats.append(f"The figures rest on few patients with {', '.join(few)}.")
    return caveats


def _ranked(outcome: Outcome, scores: Floats) -> Estimate:
    bootstrap = Bootstrap(np.arange(len(scores)))
    return bootstrap.estimate(ranking(outcome, scores, bootstrap))


def _risk_groups(outcome: Survival, groups: Sequence[str | None]) -> dict[str, object]:
    grid, curves, samples = np.linspace(0, outcome.times.max(), 121), {}, {}
    for name in filter(Counter(groups).get, RISK_GROUPS):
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
