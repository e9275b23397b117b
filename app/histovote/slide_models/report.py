"""A slide model's report: its tests, what to beware of, and its files."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from histovote.errors import UsageError
from histovote.evaluation.metrics import Estimate
from histovote.evaluation.predictions import MODEL
from histovote.evaluation.report import SCORES_FILE, charts, render_template, write_files
from histovote.model.card import SlideCard
from histovote.model.slide_model import SlideModel
from histovote.recipes.workflow import Trained
from histovote.records import Record
from histovote.slide_models.cases import Case, Cases
from histovote.slide_models.comparison import stored_scores
from histovote.slide_models.members import Outcome
from histovote.slide_models.metrics import TITLES, Test, Tests, measure_test, site_alone
from histovote.slide_models.summary import answer_cells
from histovote.spreadsheet import csv_text

if TYPE_CHECKING:
    import pandas as pd

_FEW = 20
_OFTEN_MISSED = 0.7
"""A class whose sensitivity is lower gets a warning."""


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
    tests, alone = [measure_test(*each, outcome.names) for each in tested.items()], site_alone(cases, outcome)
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
