"""The evaluation report: one HTML page with no script and nothing to fetch, the same as JSON and CSV, and a summary."""

import base64
import io
import os
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2

from histovote.colours import class_colours
from histovote.errors import InputError
from histovote.evaluation.comparison import CORRECTNESS_FILE, Correctness
from histovote.evaluation.metrics import BINS, RESAMPLES, Estimate
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions
from histovote.evaluation.report import charts
from histovote.evaluation.report.contents import History, Report, compute_report
from histovote.files import flush, replacing, writing
from histovote.imaging.decode import read_image
from histovote.imaging.preview import shrink
from histovote.model.card import Card
from histovote.spreadsheet import csv_text

_THUMBNAIL = 192
Lines = Iterator[Sequence[object]]
REPORT_FOLDER = "report"
"""Where a version keeps its report."""

SCORES_FILE = "scores.npz"
"""What `compare` reads of a slide model."""

PRIVATE_BYTES = 400_000
_CORRECTNESS_BYTES = 150_000
_PREDICTIONS_FILE = "predictions.csv"


def write_report(
    folder: Path | None,
    predictions: Predictions,
    *,
    title: str,
    history: History | None = None,
    notes: Sequence[str] = (),
    private: bool = True,
) -> dict[str, Any]:
    """Write report.html, report.json, the CSV files and what `compare` reads. Returns the figures for a card.

    A `private` report is fit for a registry: it holds no pixels, names no file or group, and leaves out detail to
    stay under `PRIVATE_BYTES`. Any other also has pictures of the worst mistakes, and every tile's prediction.
    Without a `folder`, nothing is written.
    """
    report = compute_report(predictions, title, history or {}, notes, private)
    if folder is None:
        return summarise(report)
    correctness = Correctness.of(predictions).to_bytes()
    for for_page, for_data in _shorter_forms(report):
        files = {
            "report.html": render_page(for_page).encode(errors="replace"),
            "report.json": for_data.model_dump_json().encode(),
            "metrics.csv": csv_text(metric_rows(for_data)).encode(errors="replace"),
            "confusion.csv": csv_text(confusion_rows(for_data)).encode(errors="replace"),
        }
        if not private or len(correctness) < _CORRECTNESS_BYTES:
            files[CORRECTNESS_FILE] = correctness
        if not private or sum(map(len, files.values())) < PRIVATE_BYTES:
            break

    write_files(folder, files, None if private else predictions.columns())
    return summarise(report)


def write_files(folder: Path, files: dict[str, bytes], predictions: Mapping[str, Iterable[object]] | None) -> None:
    """No file is replaced until all are on the disk, so a full disk leaves an earlier report whole."""
    if predictions:
        rows = chain([predictions], zip(*predictions.values(), strict=True))
        files = files | {_PREDICTIONS_FILE: csv_text(rows).encode(errors="replace")}
    with writing(folder), ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            draft = stack.enter_context(replacing(folder / name))
            draft.write_bytes(data)
            flush(draft)
        for stale in {CORRECTNESS_FILE, SCORES_FILE, _PREDICTIONS_FILE} - files.keys():
            (folder / stale).unlink(missing_ok=True)


def _shorter_forms(report: Report) -> Iterator[tuple[Report, Report]]:
    """What the page and the data files could hold. Every predictor always keeps its overall figures."""

    def detailed(*kept: str) -> Report:
        bare = {"detail": None}
        metrics = {name: m if name in kept else m.model_copy(update=bare) for name, m in report.metrics.items()}
        return report.model_copy(update={"metrics": metrics})

    yield report, report
    yield detailed(MODEL), report
    yield detailed(MODEL), detailed(MODEL)
    yield detailed(), detailed(MODEL)
    yield (least := detailed().model_copy(update={"history": {}})), least


def metric_rows(report: Report) -> Lines:
    """A figure that is of all classes has an empty `class`."""
    yield "predictor", "class", "metric", "value", "low", "high"
    for predictor, metrics in report.metrics.items():
        overall = {name: value for name, value in metrics if isinstance(value, Estimate)} | metrics.macro
        if predictor == MODEL:
            overall |= report.served.shares()
            overall |= {f"case_{name}": value for name, value in report.by_case or () if isinstance(value, Estimate)}
        for name, figures in [("", overall), *(metrics.detail.per_class.items() if metrics.detail else ())]:
            for metric, estimate in figures.items():
                yield predictor, name, metric, estimate.value, estimate.low, estimate.high


def confusion_rows(report: Report) -> Lines:
    """Cells without tiles are left out."""
    yield "predictor", "truth", "label", "tiles", "share_of_truth"
    for predictor, metrics in report.metrics.items():
        if detail := metrics.detail:
            rows = zip(report.classes, detail.confusion, detail.normalised_confusion, strict=True)
            for truth, counts, shares in rows:
                cells = zip(report.classes, counts, shares, strict=True)
                yield from ((predictor, truth, label, count, share) for label, count, share in cells if count)


def render_page(report: Report, pictures: bool = True) -> str:
    # Learning curves take a colour for each member.
    colours = max(len(report.classes), len(report.history))
    return render_template("report.html", colours, report=report, pictures=pictures)


def render_template(name: str, colours: int, **context: object) -> str:
    return _TEMPLATES.get_template(name).render(palette=class_colours(colours), **context)


def stored_page(folder: Path, card: Card) -> bytes:
    """The page of the report in `folder`, drawn anew from its figures with all that the card says.

    A report that was not made here is returned as it is. Raises OSError if there is none.
    """
    try:
        report = Report.model_validate_json((folder / "report.json").read_bytes())
        return render_page(report.with_card(card), pictures=False).encode(errors="replace")
    except (OSError, ValueError, LookupError, ArithmeticError, jinja2.TemplateError):
        return (folder / "report.html").read_bytes()


def _thumbnail(path: str) -> str | None:
    try:
        pixels = read_image(path).pixels
    except InputError:
        # The file has gone since it was scored, and its picture is not worth the whole report.
        return None
    buffer = io.BytesIO()
    shrink(pixels, _THUMBNAIL).save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"charts": charts, "resamples": RESAMPLES, "bins": BINS}
_TEMPLATES.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format, "thumbnail": _thumbnail}
_TEMPLATES.filters |= {"file_name": os.path.basename, "mean": statistics.fmean, "deviation": statistics.stdev}


def summarise(report: Report) -> dict[str, Any]:
    """The figures that a card keeps."""
    model, served, cases = report.metrics[MODEL], report.served, report.by_case
    accuracies = {name: metrics.accuracy.value for name, metrics in report.metrics.items()}

    def of_kind(prefix: str) -> dict[str, float | None]:
        return {name.removeprefix(prefix): value for name, value in accuracies.items() if name.startswith(prefix)}

    return {
        **report.model_dump(include={"tiles", "groups", "split", "fusion", "caveats"}),
        **model.accuracy.named("accuracy"),
        "balanced_accuracy": model.balanced_accuracy.value,
        "f1": model.macro["f1"].value,
        "auc": model.macro["auc"].value,
        "ece": model.ece.value,
        **(model.weighted_kappa or Estimate()).named("weighted_kappa"),
        "cases": cases and cases.cases,
        **(cases.accuracy if cases else Estimate()).named("case_accuracy"),
        **{name: share.value for name, share in served.shares().items()},
        "rules": of_kind("rule:"),
        "members": of_kind("member:"),
        "baselines": of_kind("baseline:"),
        "colour_baseline": accuracies.get(COLOUR),
        "runs": {run.name: run.accuracy for run in [*report.runs, *report.repeats]},
        "lacking": {run.name: run.lacks for run in [*report.runs, *report.repeats] if run.lacks},
    }


def figure_lines(figures: Mapping[str, Any]) -> list[str]:
    """What `write_report` returned, as lines of text."""

    def share(key: str) -> str:
        return "n/a" if figures[key] is None else f"{figures[key]:.1%}"

    def listed(key: str) -> str:
        return ", ".join(f"{name} {value:.1%}" for name, value in figures[key].items())

    def interval(key: str, form: str = ".1%") -> str:
        ends = figures.get(f"{key}_interval")
        return f" (95% interval {ends[0]:{form}} to {ends[1]:{form}})" if ends else ""

    groups, auc, kappa, cases = (figures.get(key) for key in ("groups", "auc", "weighted_kappa", "cases"))
    origin = f" of {groups:,} {'slides or patients' if groups > 1 else 'slide or patient'}" if groups else ""
    rows = {
        "Tested": f"{figures['tiles']:,} tiles" + origin,
        "Accuracy": f"{share('accuracy')} with the {figures['fusion']} rule" + interval("accuracy"),
        "By case": cases
        and f"{share('case_accuracy')} of {cases:,} case{'s' * (cases > 1)}{interval('case_accuracy')}",
        "Grades": kappa is not None and f"quadratic weighted kappa {kappa:.3f}{interval('weighted_kappa', '.3f')}",
        "As served": f"{share('strict_accuracy')}, with rejected ({share('rejected')}) and mixed ({share('mixed')}) "
        "tiles as wrong",
        "Over classes": f"balanced accuracy {share('balanced_accuracy')}, F1 {share('f1')}, "
        f"AUC {'n/a' if auc is None else format(auc, '.3f')}",
        "Confident": f"{share('confident')} of tiles, of which {share('confident_accuracy')} are right"
        if figures["confident"]
        else "no tile",
        "Calibration": f"expected calibration error {share('ece')}"
        + f"; the true class was plausible for {share('coverage')} of tiles" * (figures["coverage"] is not None),
        "Rules": listed("rules"),
        "Members": listed("members"),
        "Baselines": listed("baselines"),
        "Colour alone": share("colour_baseline"),
        "Runs": listed("runs"),
        "Lacking": "; ".join(f"{run} has no {', '.join(names)}" for run, names in figures["lacking"].items()),
    }
    return [f"{name:<14}{text}" for name, text in rows.items() if text] + [f"Warning: {c}" for c in figures["caveats"]]
