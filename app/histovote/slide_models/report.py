"""A slide model's report as files and lines of text, and the paired comparison of two reports."""

import hashlib
import html
import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from histovote.errors import InputError, UsageError
from histovote.evaluation.comparison import holm
from histovote.evaluation.metrics import Bootstrap, Estimate
from histovote.evaluation.predictions import MODEL
from histovote.evaluation.report import SCORES_FILE, charts, render_template, write_files
from histovote.model.slide_model import SlideModel
from histovote.records import Record
from histovote.slide_models.figures import SlideReport, Test, Tested, ranking
from histovote.slide_models.outcomes import Classes, Outcome, Survival
from histovote.slide_models.summary import answer_cells
from histovote.slides.cohort.tables import Table
from histovote.spreadsheet import csv_text
from histovote.training.workflow import Trained

if TYPE_CHECKING:
    import pandas as pd

TITLES = {"auc": "AUC", "c_index": "C-index", "balanced_accuracy": "Balanced accuracy", "accuracy": "Accuracy"}
TITLES |= {"ece": "ECE", "brier": "Brier score"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SlideEvaluation(Trained):
    """What `train`, `evaluate` and `calibrate` return for a slide model."""

    contents: SlideReport
    tested: Sequence[Tested]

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
        return _predictions(self.tested).to_frame()

    def confusion(self) -> "pd.DataFrame":
        """Counts of patients in the first test, by true and predicted class."""
        if not self.contents.classes:
            raise UsageError("no_classes", "A model of survival has no classes to confuse.")
        rows = _predictions(self.tested[:1]).to_frame()
        return rows.groupby(["truth", "label"]).size().unstack(fill_value=0)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def main_figures(report: SlideReport) -> dict[str, Any]:
    """For a card. Those at the top are of the first test."""

    def figures(test: Test) -> dict[str, Any]:
        own = test.figures[MODEL].items()
        intervals = {f"{key}_interval": None if each.low is None else [each.low, each.high] for key, each in own}
        return {"split": test.scheme, "patients": test.patients} | {key: each.value for key, each in own} | intervals

    return figures(report.tests[0]) | {"tests": [*map(figures, report.tests)], "caveats": report.caveats}


def write_report(folder: Path, report: SlideReport, tested: Sequence[Tested], private: bool) -> None:
    """A `private` report names no patient or slide, and is fit for a registry."""
    rows: list[Sequence[object]] = [("test", "predictor", "metric", "value", "low", "high")]
    for test in report.tests:
        for name, figures in test.figures.items():
            rows += [(test.scheme, name, key, each.value, each.low, each.high) for key, each in figures.items()]
    np.savez_compressed(scores := io.BytesIO(), **stored_scores(tested[-1]))
    page = render_template("patients.html", max(3, len(report.classes)), report=report, titles=TITLES, curves=_curves)
    files = {"report.html": page.encode(errors="replace"), "report.json": report.model_dump_json().encode()}
    files |= {"metrics.csv": csv_text(rows).encode(), SCORES_FILE: scores.getvalue()}
    table = _predictions(tested)
    write_files(folder, files, None if private else [table.columns, *(row.values() for row in table.rows)])


def _text(estimate: Estimate, interval: bool = True) -> str:
    ends = f" ({estimate.low:.3f} to {estimate.high:.3f})" if interval and estimate.low is not None else ""
    return "n/a" if estimate.value is None else f"{estimate.value:.3f}{ends}"


def _predictions(tests: Sequence[Tested]) -> Table:
    def rows(tested: Tested) -> Iterator[dict[str, object]]:
        for case, answer, fold in zip(tested.cases, tested.answers, tested.folds.tolist(), strict=True):
            label = case.row.label
            truth = {"truth": label} if isinstance(label, str) else {"time": label[0], "event": int(label[1])}
            known = {"test": tested.scheme, "fold": fold + 1, "patient": case.row.patient, "site": case.row.site}
            yield known | truth | answer_cells(answer)

    every = [row for tested in tests for row in rows(tested)]
    return Table(list(every[0]), every)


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


def stored_scores(tested: Tested) -> dict[str, Any]:
    """What a comparison needs. Patients are only in one hash, and times only as their order."""
    outcome, rows = tested.outcome, repr([(case.row.patient, case.row.label) for case in tested.cases])
    truth = [outcome.labels] if isinstance(outcome, Classes) else [stats.rankdata(outcome.times), outcome.events]
    scores = {f"scores:{name}": own for name, own in tested.scores().items()}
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
