"""A slide model's report: figures by patient, what to beware of, its files, and the comparison of two reports."""

import hashlib
import io
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy import stats

from histovote.arrays import Floats
from histovote.data.grouping import group_numbers
from histovote.errors import InputError, UsageError
from histovote.evaluation.comparison import holm
from histovote.evaluation.metrics import Bootstrap, Detail, Estimate, Numbers, auc_draws, compute_metrics, ratio
from histovote.evaluation.predictions import MODEL
from histovote.evaluation.report import SCORES_FILE, charts, render_template, write_files
from histovote.model.card import SlideCard
from histovote.model.slide_model import RISK_GROUPS, Answer, SlideModel
from histovote.recipes.workflow import Trained
from histovote.records import Record
from histovote.slide_models.cases import Case, Cases, outcome_of
from histovote.slide_models.members import Classes, Outcome, Survival
from histovote.slide_models.summary import answer_cells
from histovote.spreadsheet import csv_text

if TYPE_CHECKING:
    import pandas as pd

Scheme = Literal["sites held out", "patients held out", "test part", "these patients"]

_SITES_RESAMPLED = 10
_FEW = 20
_OFTEN_MISSED = 0.7
"""A class whose sensitivity is lower gets a warning."""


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


class SlideReport(Record):
    format: Literal[1] = 1
    kind: Literal["slide"] = "slide"
    title: str
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    target: str
    classes: list[str]
    tests: list[Test]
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


def _scores(tested: Sequence[Tested]) -> dict[str, Floats]:
    """`[N,K]` probabilities or risks, of the model and of each member."""
    scores = defaultdict(list)
    for _, answer, _ in tested:
        for name, vote in [(MODEL, answer), *((member.name, member) for member in answer.members)]:
            scores[name].append([*vote.probabilities.values()] or [vote.risk or 0])
    return {name: np.array(own) for name, own in scores.items()}


def _measure(scheme: Scheme, tested: Sequence[Tested], classes: Sequence[str]) -> Test:
    cases, answers, folds = zip(*tested, strict=True)
    outcome, scores = outcome_of(cases, classes), _scores(tested)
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


def _site_alone(cases: Sequence[Case], outcome: Outcome) -> Estimate | None:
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


def _caveats(tests: Sequence[Test], alone: Estimate | None, classes: Sequence[str]) -> Iterator[str]:
    figure, first = "AUC" if classes else "c-index", tests[0]
    if alone and (alone.low or alone.value or 0) > 0.55:
        yield (
            f"The site alone predicts the label, with {figure} {alone.value:.3f}. A model can then score well by "
            "telling sites apart, from their stains or scanners, and fail at a new one."
        )
    if len(tests) > 1 and (tests[1].main.value or 0) - (first.main.value or 0) > 0.03:
        yield (
            f"The {figure} falls from {tests[1].main.value:.3f} to {first.main.value or 0:.3f} when whole sites are "
            "held out. Expect the lower figure at another hospital."
        )
    if (first.main.low or first.main.value or 0) <= 0.5:
        yield f"With {first.scheme}, the {figure} has not been shown to be better than chance, which is 0.5."
    if missed := [
        f"{row[label]:,} of {sum(row):,} patients with {classes[label]} ({test.scheme})"
        for test in tests
        for label, row in enumerate(test.detail.confusion if test.detail else ())
        if row[label] < _OFTEN_MISSED * sum(row)
    ]:
        yield (
            f"The model often misses a class: it found only {', '.join(missed)}. The label is the likeliest class, so "
            "one that was rare in training needs strong evidence. To find more, at the cost of false alarms, use a "
            "lower cut on that class's probability."
        )
    if few := [f"{name} ({count})" for name, count in tests[-1].counts.items() if count < _FEW]:
        yield f"The figures rest on few patients with {', '.join(few)}."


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


TITLES = {"auc": "AUC", "c_index": "C-index", "balanced_accuracy": "Balanced accuracy", "accuracy": "Accuracy"}
TITLES |= {"ece": "ECE", "brier": "Brier score"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SlideEvaluation(Trained):
    """What `train`, `evaluate` and `calibrate` return for a slide model."""

    contents: SlideReport
    tested: Tests

    @cached_property
    def model(self) -> SlideModel:  # type: ignore[override]
        return self._made().open_slide_model()

    def lines(self) -> list[str]:
        lines = [*self.notes]
        for test in self.contents.tests:
            figures = [f"{TITLES[key]} {_text(each)}" for key, each in list(test.figures[MODEL].items())[:2]]
            lines.append(f"{test.scheme.capitalize():<19}{test.patients:,} patients: {', '.join(figures)}")
        members = (f"{name} {_text(next(iter(own.values())), False)}" for name, own in [*test.figures.items()][1:])
        verdicts = (f"{name} {share.value:.1%}" for name, share in test.verdicts.items() if share.value is not None)
        lines += [f"{'Members':<19}{', '.join(members)}", f"{'Verdicts':<19}{', '.join(verdicts)}"]
        lines += [f"Warning: {caveat}" for caveat in self.contents.caveats]
        return lines + ([f"Report: {self.report / 'report.html'}"] if self.report else [])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each patient in each test, with the columns of the report's `predictions.csv`."""
        import pandas as pd

        return pd.DataFrame(_predictions(self.tested))

    def confusion(self) -> "pd.DataFrame":
        """Counts of patients in the first test, by true and predicted class."""
        if not self.contents.classes:
            raise UsageError("no_classes", "A model of survival has no classes to confuse.")
        rows = self.to_frame().head(self.contents.tests[0].patients)
        counts = rows.groupby(["truth", "label"]).size().unstack(fill_value=0)
        return counts.reindex(index=self.contents.classes, columns=self.contents.classes, fill_value=0)


def measure_tests(
    title: str,
    source: Cases,
    cases: Sequence[Case],
    outcome: Outcome,
    tested: Tests,
    out: Path | None,
    private: bool = False,
    card: SlideCard | None = None,
) -> SlideEvaluation:
    """Writes the report to `out`. `card` is that of a model which was trained before."""
    tested = {scheme: sorted(own, key=lambda each: each.case.row.patient) for scheme, own in tested.items() if own}
    tests, alone = [_measure(*each, outcome.names) for each in tested.items()], _site_alone(cases, outcome)
    caveats, known = [*_caveats(tests, alone, outcome.names)], set(card.data.get("slides", ()) if card else ())
    if seen := sum(not known.isdisjoint(case.marks) for case in cases):
        caveats.insert(0, f"{seen:,} of these {len(cases):,} patients trained the model, so the figures are too high.")
    report = SlideReport(
        title=title,
        target=source.target if isinstance(source.target, str) else f"survival ({', '.join(source.target)})",
        classes=list(outcome.names),
        tests=tests,
        site_alone=alone,
        caveats=caveats,
        notes=source.notes,
    )
    if out:
        named = report.model_copy(update={"notes": [*dict.fromkeys(source.notes + source.details)]})
        write_report(out, report if private else named, tested, private)
    figures = [test.for_card() for test in tests]
    metrics = figures[0] | {"tests": figures, "caveats": caveats}
    return SlideEvaluation(title, metrics, source.details, out, None, version=None, contents=report, tested=tested)


def write_report(folder: Path, report: SlideReport, tested: Tests, private: bool) -> None:
    """A `private` report names no patient or slide, and is fit for a registry."""
    rows: list[Sequence[object]] = [("test", "predictor", "metric", "value", "low", "high")]
    for test in report.tests:
        for name, figures in test.figures.items():
            rows += [(test.scheme, name, key, each.value, each.low, each.high) for key, each in figures.items()]
    np.savez_compressed(scores := io.BytesIO(), **stored_scores(tested))
    page = render_template("patients.html", max(3, len(report.classes)), report=report, titles=TITLES, curves=_curves)
    files = {"report.html": page.encode(errors="replace"), "report.json": report.model_dump_json().encode()}
    files |= {"metrics.csv": csv_text(rows).encode(), SCORES_FILE: scores.getvalue()}
    write_files(folder, files, None if private else _predictions(tested))


def _text(estimate: Estimate, interval: bool = True) -> str:
    ends = f" ({estimate.low:.3f} to {estimate.high:.3f})" if interval and estimate.low is not None else ""
    return "n/a" if estimate.value is None else f"{estimate.value:.3f}{ends}"


def _predictions(tests: Tests) -> dict[str, list[object]]:
    columns = defaultdict[str, list[object]](list)
    for scheme, tested in tests.items():
        for case, answer, fold in tested:
            label = case.row.label
            truth = {"truth": label} if isinstance(label, str) else {"time": label[0], "event": int(label[1])}
            known = {"test": scheme, "fold": fold + 1, "patient": case.row.patient, "site": case.row.site}
            for name, cell in (known | truth | answer_cells(answer)).items():
                columns[name].append(cell)
    return columns


def _curves(test: Test) -> charts.Chart:
    lines = []
    for colour, (name, curve) in enumerate(test.curves.items()):
        for column in (1, 2, 3):
            steps = zip(curve.points, [*curve.points[1:], curve.points[-1]], strict=True)
            points = [(each[0], step[0][column]) for step in steps for each in step]
            lines.append(charts.Line(f"{name} risk", colour, points, dashed=column > 1))
    x = charts.Axis("Time", charts.ticks_between(0, test.longest[-1][0], 1e-3, "{:g}"))
    return charts.Chart("Kaplan-Meier curves, with 95% intervals", x, charts.Axis("No event", charts.SHARES), lines)


class SlideComparison(Record):
    """`second` against `first`, on the same patients. A positive difference favours `second`."""

    first: str
    second: str
    figure: str
    first_value: float
    second_value: float
    patients: int
    difference: float
    interval: tuple[float, float] | None
    p: float
    """From the spread of the difference over resamples of patients. With several comparisons, adjusted by Holm."""

    def __str__(self) -> str:
        ends = " (95% interval {:+.3f} to {:+.3f})".format(*self.interval) if self.interval else ""
        return (
            f"{self.second} against {self.first}, on {self.patients:,} patients\n"
            f"  {TITLES[self.figure]:<12}{self.second_value:.3f} against {self.first_value:.3f}\n"
            f"  Difference  {self.difference:+.3f}{ends}, p = {self.p:.3g}"
        )


def stored_scores(tests: Tests) -> dict[str, Any]:
    """What a comparison needs of the last test. Patients are only in one hash, and times only as their order."""
    *_, tested = tests.values()
    cases, classes = [each.case for each in tested], list(tested[0].answer.probabilities)
    outcome, rows = outcome_of(cases, classes), repr([(case.row.patient, case.row.label) for case in cases])
    truth = [outcome.labels] if isinstance(outcome, Classes) else [stats.rankdata(outcome.times), outcome.events]
    scores = {f"scores:{name}": own for name, own in _scores(tested).items()}
    return {"tested": hashlib.sha256(rows.encode()).hexdigest(), "truth": np.array(truth)} | scores


def read_scores(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as file:
            return dict(file)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError("bad_report", f"Can't read {path}: {error}. Evaluate again.") from error


def compare_scores(candidates: Sequence[tuple[str, dict[str, Any], str]]) -> list[SlideComparison]:
    """Each is a name, its `stored_scores`, and `model` or a member. The later ones are set against the first."""
    first, truth, draws = candidates[0][0], candidates[0][1]["truth"], []
    outcome: Outcome = Classes((), truth[0]) if len(truth) == 1 else Survival(truth[0], truth[1] > 0)
    bootstrap, found = Bootstrap(np.arange(truth.shape[1])), []
    for name, stored, predictor in candidates:
        if stored["tested"] != candidates[0][1]["tested"]:
            cause = f"{first} and {name} were not tested on the same patients with the same labels."
            raise InputError("not_paired", cause, "data", "Test both on one table, with {}.")
        if (key := f"scores:{predictor}") not in stored:
            names = ", ".join(each.removeprefix("scores:") for each in stored if ":" in each)
            raise UsageError("unknown_member", f"{name}: there is no {predictor!r}. Choose from {names}.")
        draws.append(ranking(outcome, stored[key], bootstrap))
    if np.isnan(draws[0][0]):
        raise InputError("too_few", "A comparison needs patients of two classes, or with an event.")
    gains = [each - draws[0] for each in draws[1:]]
    chances = holm([2 * stats.norm.sf(abs(gain[0]) / (np.nanstd(gain[1:]) + 1e-12)) for gain in gains])
    for (name, _, _), own, gain, p in zip(candidates[1:], draws[1:], gains, chances, strict=True):
        ends = bootstrap.estimate(gain, least=-1)
        fields = {"first": first, "second": name, "first_value": draws[0][0], "second_value": own[0], "p": p}
        fields |= {"figure": "auc" if len(truth) == 1 else "c_index", "patients": truth.shape[1], "difference": gain[0]}
        interval = None if ends.low is None else (ends.low, ends.high)
        found.append(SlideComparison.model_validate(fields | {"interval": interval}))
    return found
