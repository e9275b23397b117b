"""The tables of an output folder: a row for each slide, for each named annotation and for each patient."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from histovote.files import replacing
from histovote.records import Record
from histovote.slides.cohort.patients import Pairing, pair_slides
from histovote.slides.cohort.ratios import Ratio
from histovote.slides.outputs.areas import Areas, share
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.spreadsheet import write_csv

SLIDES, ANNOTATIONS, PATIENTS = "cohort.csv", "cohort.annotations.csv", "cohort.patients.csv"

WRONG_MPP = "most tiles look more or less magnified than the model's: check the mpp"

Row = dict[str, object]

_ENDS = ("", "_low", "_high")


class Study(Record):
    """`cohort.study.json`, which keeps these for later runs into the same folder."""

    patients: dict[str, str] = {}  # noqa: RUF012 - pydantic copies a default
    """By each slide's name or path, as the user's table gives it."""
    columns: dict[str, dict[str, str]] = {}  # noqa: RUF012
    """Each patient's cells in the table's other columns, by heading."""
    ratios: list[Ratio] = []  # noqa: RUF012


def write_tables(
    out: Path, summaries: Mapping[str, Summary], failures: Mapping[str, SlideFailure], study: Study
) -> list[str]:
    """Write the tables, and return warnings for the user. The caller holds the folder's lock.

    A slide that failed has no figures, even if an earlier run left it a summary.
    """
    paths = {name: (failures.get(name) or summaries[name]).slide.path for name in sorted({*summaries, *failures})}
    done = {name: summaries[name] for name in paths if name not in failures}
    paired = pair_slides(study.patients, paths)
    patient_of, warnings = paired.values, paired.problems
    slides: list[Row] = []
    annotations: list[Row] = []
    for name, path in paths.items():
        known: Row = {"slide": name, "patient": patient_of.get(name), "path": path}
        if summary := done.get(name):
            known |= _scan_cells(summary)
            slides.append(known | _area_cells([summary], study.ratios))
            for label, areas in summary.annotations.items():
                annotations.append(known | {"annotation": label} | _area_cells([areas], study.ratios))
        else:
            slides.append(known | {"status": "error", "error": failures[name].message})

    classes = dict.fromkeys(name for summary in done.values() for name in summary.classes)
    figures = ["tiles", "area_mm2", "uncertain_share", "rejected_share"]
    figures += [f"{kind}_{name}" for kind in ("area_mm2", "share") for name in classes]
    more = ["classified_mm2", "rejected_mm2", "ink_mm2"]
    more += [f"ratio_{ratio.name}{end}" for ratio in study.ratios for end in _ENDS]
    patient, model = ["patient"] if study.patients else [], ["model", "digest", "fusion"]
    _write(
        out / SLIDES,
        ["slide", "status", "mpp", *figures, *model, "region", "path", "error", "warning", *more, *patient],
        slides,
    )
    _write(out / ANNOTATIONS, ["slide", "annotation", *patient, *figures, *more, *model], annotations or None)
    columns = ["patient", "status", "slides", "slides_missing", *figures, *more, *model]
    # The user's columns come last. One with the name of one of ours gives way.
    theirs = {name: f"table_{name}" if name in columns else name for own in study.columns.values() for name in own}
    patients = [
        row | {theirs[name]: cell for name, cell in study.columns.get(str(row["patient"]), {}).items()}
        for row in _patient_rows(study, paths, paired, done)
    ]
    _write(out / PATIENTS, [*columns, *theirs.values()], patients or None)
    if study.patients and (unlisted := paired.unlisted):
        examples = ", ".join(unlisted[:5]) + ", ..." * (len(unlisted) > 5)
        warnings.append(f"The table of patients lacks {len(unlisted):,} of the slides: {examples}")
    return warnings


def _patient_rows(
    study: Study, paths: Mapping[str, str], paired: Pairing[str], done: Mapping[str, Summary]
) -> Iterator[Row]:
    """A patient's areas are summed over their slides, so a larger section counts for more."""
    names_of: dict[str, set[str]] = {patient: set() for patient in study.patients.values()}
    for name, patient in paired.values.items():
        names_of[patient].add(name)
    missing = Counter(study.patients[entry] for entry in paired.unmatched)
    for patient, own in sorted(names_of.items()):
        summaries = [done[name] for name in sorted(own) if name in done]
        absent = missing[patient] + len({paths[name] for name in own if name not in done})
        row: Row = {
            "patient": patient,
            "slides": len({each.slide.path for each in summaries}),
            "slides_missing": absent,
        }
        if len({(each.model.digest, each.settings.fusion) for each in summaries}) > 1:
            yield row | {"status": "different_models"}
        elif summaries:
            row |= _scan_cells(summaries[0]) | _area_cells(summaries, study.ratios)
            yield row | {"status": "incomplete" if absent else "ok"}
        else:
            yield row | {"status": "no_slides"}


def _scan_cells(summary: Summary) -> Row:
    return {
        "status": "ok",
        "mpp": f"{sum(summary.geometry.mpp) / 2:.6g}",
        "warning": WRONG_MPP if summary.wrong_scale else None,
        "model": f"{summary.model.name}@{summary.model.version}",
        "digest": summary.model.digest,
        "fusion": summary.settings.fusion,
        "region": "yes" if summary.settings.region_sha256 else "no",
    }


def _area_cells(parts: Sequence[Areas], ratios: Sequence[Ratio]) -> Row:
    """Where nothing was classified, shares are empty, so that no mean takes them for zeros."""
    areas = {name: sum(part.classes[name].area_mm2 for part in parts) for name in parts[0].classes}
    classified = sum(areas.values())
    rejected = sum(part.area_mm2 * part.rejected_share for part in parts)
    uncertain = sum(found.area_mm2 - found.confident_mm2 for part in parts for found in part.classes.values())
    scanned = sum(part.area_mm2 for part in parts)
    row: Row = {
        "tiles": sum(part.tiles for part in parts),
        "area_mm2": round(scanned, 6),
        "classified_mm2": round(classified, 6),
        "rejected_mm2": round(rejected, 6),
        "ink_mm2": round(sum(part.ink_mm2 for part in parts), 6),
        "rejected_share": share(rejected, scanned),
        **{f"area_mm2_{name}": round(area, 6) for name, area in areas.items()},
    }
    if classified:
        row["uncertain_share"] = share(uncertain, classified)
        row |= {f"share_{name}": share(area, classified) for name, area in areas.items()}
    for ratio in ratios:
        if {*ratio.numerator, *ratio.denominator} <= areas.keys():
            row |= {f"ratio_{ratio.name}{end}": value for end, value in zip(_ENDS, ratio.of(parts), strict=True)}
    return row


def _write(path: Path, columns: Sequence[str], rows: Sequence[Row] | None) -> None:
    """None removes a table that an earlier run wrote, and that would now be out of date."""
    if rows is None:
        path.unlink(missing_ok=True)
        return
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, [columns, *(map(row.get, columns) for row in rows)], "\n")
