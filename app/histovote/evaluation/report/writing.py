"""Writes a report's files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from histovote.evaluation.correctness import CORRECTNESS_FILE, Correctness
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.evaluation.report.contents import History, Report, compute_report
from histovote.evaluation.report.main_figures import summarise
from histovote.evaluation.report.page import render_page
from histovote.evaluation.report.tables import confusion_rows, csv_bytes, metric_rows, prediction_rows
from histovote.files import flush, replacing, writing
from histovote.spreadsheet import write_csv

REPORT_FOLDER = "report"
"""Where a version keeps its report."""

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
            "metrics.csv": csv_bytes(metric_rows(for_data)),
            "confusion.csv": csv_bytes(confusion_rows(for_data)),
        }
        if not private or len(correctness) < _CORRECTNESS_BYTES:
            files[CORRECTNESS_FILE] = correctness
        if not private or sum(map(len, files.values())) < PRIVATE_BYTES:
            break

    # No file is replaced until all are on the disk, so a full disk leaves an earlier report whole.
    with writing(folder), ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        names = [*files, *([] if private else [_PREDICTIONS_FILE])]
        drafts = {name: stack.enter_context(replacing(folder / name)) for name in names}
        for name, data in files.items():
            drafts[name].write_bytes(data)
        if not private:
            with drafts[_PREDICTIONS_FILE].open("w", encoding="utf-8", errors="replace", newline="") as file:
                write_csv(file, prediction_rows(predictions))
        for draft in drafts.values():
            flush(draft)
        for stale in {CORRECTNESS_FILE, _PREDICTIONS_FILE} - drafts.keys():
            (folder / stale).unlink(missing_ok=True)
    return summarise(report)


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
