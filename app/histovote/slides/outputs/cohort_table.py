"""`cohort.csv`: a row for each slide in the output folder, and for each that this run could not scan."""

import csv
from collections.abc import Mapping
from pathlib import Path

from histovote.files import move_durably
from histovote.slides.outputs.folder import drafting
from histovote.slides.outputs.summary import Summary, printable
from histovote.spreadsheet import cell

TABLE = "cohort.csv"

_FIRST = ["slide", "status", "mpp", "tiles", "area_mm2", "uncertain_share", "rejected_share"]
_LAST = ["model", "digest", "fusion", "region", "path", "error"]


def write_table(out: Path, summaries: Mapping[str, Summary], failures: Mapping[str, tuple[Path, str]]) -> None:
    """`failures` gives the path and the message of each failed slide, by name."""
    rows = {name: _row(summary) for name, summary in summaries.items()}
    for name, (path, message) in failures.items():
        rows[name] = {"status": "error", "path": cell(printable(path)), "error": cell(printable(message))}
    classes = dict.fromkeys(name for slide in sorted(summaries) for name in summaries[slide].classes)
    columns = [*_FIRST, *(f"{kind}_{name}" for kind in ("area_mm2", "share") for name in classes), *_LAST]
    # No slide's name has a leading dot, so no slide's draft is this one.
    with drafting(out, f".{TABLE}") as draft:
        with (draft / TABLE).open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, columns, lineterminator="\n")
            table.writeheader()
            table.writerows({"slide": name, **rows[name]} for name in sorted(rows))
        move_durably(draft / TABLE, out / TABLE)


def _row(summary: Summary) -> dict[str, object]:
    return {
        "status": "ok",
        "mpp": f"{sum(summary.geometry.mpp) / 2:.6g}",
        **summary.model_dump(include=set(_FIRST) - {"slide"}),
        **{f"area_mm2_{name}": found.area_mm2 for name, found in summary.classes.items()},
        **{f"share_{name}": found.share for name, found in summary.classes.items()},
        "model": f"{summary.model.name}@{summary.model.version}",
        "digest": summary.model.digest,
        "fusion": summary.settings.fusion,
        "region": "yes" if summary.settings.region_sha256 else "no",
        "path": cell(summary.slide.path),
    }
