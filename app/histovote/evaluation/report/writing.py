"""Writes a report's files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from histovote.evaluation.correctness import ANSWERS_FILE, Answers
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.evaluation.report.findings import Findings, History, gather_findings
from histovote.evaluation.report.page import render_page
from histovote.evaluation.report.summary import summarise
from histovote.evaluation.report.tables import confusion_rows, csv_bytes, metric_rows, prediction_rows
from histovote.files import writing
from histovote.spreadsheet import write_csv

REPORT_FOLDER = "report"
"""Where a version keeps its report."""

PRIVATE_BYTES = 400_000
_ANSWERS_BYTES = 150_000


def write_report(
    folder: Path,
    outcomes: Predictions,
    *,
    title: str,
    history: History | None = None,
    notes: Sequence[str] = (),
    private: bool = True,
) -> dict[str, Any]:
    """Write report.html, report.json, the CSV files and what `compare` reads. Returns the figures for a card.

    A `private` report is fit for a registry: it holds no pixels, names no file or group, and leaves out detail to
    stay under `PRIVATE_BYTES`. Any other also has pictures of the worst mistakes, and every tile's prediction.
    """
    findings = gather_findings(outcomes, title, history or {}, notes, private)
    answers = Answers.of(outcomes).to_bytes()
    for for_page, for_data in _ever_shorter(findings):
        files = {
            "report.html": render_page(for_page).encode(errors="replace"),
            "report.json": for_data.model_dump_json().encode(),
            "metrics.csv": csv_bytes(metric_rows(for_data)),
            "confusion.csv": csv_bytes(confusion_rows(for_data)),
        }
        if not private or len(answers) < _ANSWERS_BYTES:
            files[ANSWERS_FILE] = answers
        if not private or sum(map(len, files.values())) < PRIVATE_BYTES:
            break

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (ANSWERS_FILE, "predictions.csv"):
            (folder / stale).unlink(missing_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        if not private:
            with (folder / "predictions.csv").open("w", encoding="utf-8", errors="replace", newline="") as file:
                write_csv(file, prediction_rows(outcomes))
    return summarise(findings)


def _ever_shorter(findings: Findings) -> Iterator[tuple[Findings, Findings]]:
    """What the page and the data files could hold. Every predictor always keeps its overall figures."""

    def detailed(*kept: str) -> Findings:
        bare = {"detail": None}
        metrics = {name: m if name in kept else m.model_copy(update=bare) for name, m in findings.metrics.items()}
        return findings.model_copy(update={"metrics": metrics})

    yield findings, findings
    yield detailed(MODEL), findings
    yield detailed(MODEL), detailed(MODEL)
    yield detailed(), detailed(MODEL)
    yield (least := detailed().model_copy(update={"history": {}})), least
