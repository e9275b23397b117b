"""A cohort's tables: a row for each slide, for each named annotation and for each patient."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from histovote.data.tables import TableSource, table_name
from histovote.errors import InputError, UsageError
from histovote.records import Record
from histovote.slides.cohort.patients import Pairing, pair_slides, read_patients
from histovote.slides.cohort.ratios import Ratio, parse_ratio
from histovote.slides.outputs.areas import Areas, share
from histovote.slides.outputs.summary import SlideFailure, Summary
from histovote.spreadsheet import write_csv

if TYPE_CHECKING:
    import pandas as pd

SLIDES, ANNOTATIONS, PATIENTS = "cohort.csv", "cohort.annotations.csv", "cohort.patients.csv"

Row = dict[str, object]


class Study(Record):
    """What the tables hold besides areas. An output folder keeps it for later runs, as `cohort.study.json`."""

    patients: dict[str, str] = {}  # noqa: RUF012 - pydantic copies a default
    """By each slide's name or path, as the user's table gives it."""
    columns: dict[str, dict[str, str]] = {}  # noqa: RUF012
    """Each patient's cells in the table's other columns, by heading."""
    ratios: list[Ratio] = []  # noqa: RUF012
    min_ratio_area: float | None = None
    """In mm². A ratio with a smaller denominator is left empty."""

    @classmethod
    def of(
        cls,
        patients: "TableSource | None" = None,
        ratios: Sequence[str] = (),
        classes: Sequence[str] = (),
        min_ratio_area: float | None = None,
        paths: Mapping[str, str] | None = None,
    ) -> Self:
        """Check a user's options. Only those given are set. The patients must fit `paths`, each slide's by its name."""
        given: dict[str, object] = {}
        if ratios:
            given["ratios"] = parsed = [parse_ratio(text, classes) for text in ratios]
            if len({ratio.name for ratio in parsed}) < len(parsed):
                raise UsageError("bad_ratio", "Two ratios have the same name.")
        if min_ratio_area is not None:
            if not 0 <= min_ratio_area < float("inf"):
                raise UsageError("bad_ratio", f"{min_ratio_area} is no area.", "min_ratio_area", "Give {} in mm2.")
            given["min_ratio_area"] = min_ratio_area
        if patients is not None:
            entries, columns = read_patients(patients)
            given |= {"patients": entries, "columns": columns}
            if paths and ((paired := pair_slides(entries, paths)).problems or not paired.values):
                causes = [*paired.problems, f"none of its slides, such as {next(iter(entries))}, is in this run."]
                raise InputError("bad_csv", f"In {table_name(patients)}, {causes[0]}")
        return cls.model_validate(given)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Row]

    def csv(self) -> str:
        write_csv(text := io.StringIO(), [self.columns, *(map(row.get, self.columns) for row in self.rows)], "\n")
        return text.getvalue()

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            [{key: cell for key, cell in row.items() if cell is not None} for row in self.rows], columns=self.columns
        )


@dataclass(frozen=True)
class Tables:
    slides: Table
    annotations: Table
    patients: Table
    warnings: list[str]


def make_tables(summaries: Mapping[str, Summary], failures: Mapping[str, SlideFailure], study: Study) -> Tables:
    """Both are by each slide's name. One that failed has no figures, even if an earlier run left it a summary."""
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
            slides.append(known | _area_cells([summary], study))
            for label, areas in summary.annotations.items():
                annotations.append(known | {"annotation": label} | _area_cells([areas], study))
        else:
            slides.append(known | {"status": "error", "error": failures[name].message})

    classes = dict.fromkeys(name for summary in done.values() for name in summary.classes)
    figures = ["tiles", "area_mm2", "uncertain_share", "rejected_share"]
    figures += [f"{kind}_{name}" for kind in ("area_mm2", "share") for name in classes]
    more = ["classified_mm2", "rejected_mm2", "ink_mm2"]
    more += [f"ratio_{ratio.name}{end}" for ratio in study.ratios for end in ("", "_low", "_high", "_note")]
    patient, model = ["patient"] if study.patients else [], ["model", "digest", "fusion"]
    of_slides = ["slide", "status", "mpp", *figures, *model, "region", "path", "error", "warning", *more, *patient]
    of_annotations = ["slide", "annotation", *patient, *figures, *more, *model, "warning"]
    columns = ["patient", "status", "slides", "slides_missing", *figures, *more, *model, "warning"]
    # The user's columns come last. One with the name of one of ours gives way.
    theirs = {name: f"table_{name}" if name in columns else name for own in study.columns.values() for name in own}
    patients = [
        row | {theirs[name]: cell for name, cell in study.columns.get(str(row["patient"]), {}).items()}
        for row in _patient_rows(study, paths, paired, done)
    ]
    if study.patients and (unlisted := paired.unlisted):
        examples = ", ".join(unlisted[:5]) + ", ..." * (len(unlisted) > 5)
        warnings.append(f"The table of patients lacks {len(unlisted):,} of the slides: {examples}")
    by_patient = Table([*columns, *theirs.values()], patients)
    return Tables(Table(of_slides, slides), Table(of_annotations, annotations), by_patient, warnings)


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
            row |= _scan_cells(summaries[0]) | _area_cells(summaries, study)
            warnings = [f"{name}: {text}" for name in sorted(own) if name in done for text in done[name].warnings]
            yield row | {"status": "incomplete" if absent else "ok", "warning": " ".join(warnings) or None}
        else:
            yield row | {"status": "no_slides"}


def _scan_cells(summary: Summary) -> Row:
    return {
        "status": "ok",
        "mpp": float(f"{sum(summary.geometry.mpp) / 2:.6g}"),
        "warning": " ".join(summary.warnings) or None,
        "model": f"{summary.model.name}@{summary.model.version}",
        "digest": summary.model.digest,
        "fusion": summary.settings.fusion,
        "region": "yes" if summary.settings.region_sha256 else "no",
    }


def _area_cells(parts: Sequence[Areas], study: Study) -> Row:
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
    for ratio in study.ratios:
        row |= {f"ratio_{ratio.name}{end}": cell for end, cell in ratio.cells(parts, study.min_ratio_area).items()}
    return row
