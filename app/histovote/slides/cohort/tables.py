"""A study's tables: the user's of slides and patients, and ours with a row for each slide, annotation and patient."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from unicodedata import normalize

from histovote.data.tables import PATIENT_HEADINGS, TableSource, is_missing, read_table, table_name
from histovote.errors import InputError, UsageError
from histovote.imaging.files import FEATURE_SUFFIXES, IMAGE_SUFFIXES
from histovote.records import Record
from histovote.slides.outputs.summary import Areas, Measures, Ratio, SlideFailure, Summary, parse_ratio, share
from histovote.slides.readers.find import SLIDE_SUFFIXES, stem
from histovote.slides.zones import MAX_UM, Zone, parse_zone
from histovote.spreadsheet import write_csv

if TYPE_CHECKING:
    import pandas as pd

_T = TypeVar("_T")

HEADINGS = {
    "slide": ("slide", "slide(id|name|file|filename|path)", "file(name|path)?", "path", "(image|wsi)(id|name|path)?"),
    "patient": PATIENT_HEADINGS,
}


def read_patients(source: TableSource) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Each slide's patient, and each patient's other cells by heading. Where their lines differ, all are given."""
    table = read_table(source, HEADINGS, list(HEADINGS))
    others = [(place, name) for place, name in enumerate(table.header) if name and place not in table.columns.values()]
    patients: dict[str, str] = {}
    spellings: dict[str, str] = {}
    values = defaultdict[str, dict[str, list[str]]](lambda: {name: [] for _, name in others})
    for (number, row), (_, cells) in zip(table.records(), table.lines, strict=True):
        slide, patient = row["slide"], normalize("NFKC", row["patient"])
        if missing := [column for column, cell in row.items() if is_missing(cell)]:
            raise table.error(number, f"the {missing[0]} is missing. Fill it in, or delete the line.")
        if (first := spellings.setdefault(patient.casefold(), patient)) != patient:
            raise table.error(number, f"{patient!r} and {first!r} differ only in case. Spell one patient one way.")
        if patients.setdefault(slide, patient) != patient:
            raise table.error(number, f"an earlier line gives {slide} to the patient {patients[slide]}.")
        for place, name in others:
            values[patient][name].append(cells[place])
    if not patients:
        raise InputError("bad_csv", f"{table.name} lists no slides.")
    return patients, {
        patient: {name: "; ".join(dict.fromkeys(filter(None, cells))) for name, cells in own.items()}
        for patient, own in values.items()
    }


@dataclass(frozen=True)
class Pairing(Generic[_T]):
    values: dict[str, _T]
    """What the table says of each file, by the file's name."""
    unmatched: list[str]
    """The entries that were given no file."""
    unlisted: list[str]
    """The names of the files that were given no entry."""
    problems: list[str]
    """A sentence for each entry that is ambiguous, and so is among the unmatched."""


def pair_slides(entries: Mapping[str, _T], paths: Mapping[str, str]) -> Pairing[_T]:
    """Pair a table's slides, each with its value, with files. `paths` gives each file, or scene of one, by its name.

    An entry is such a name, a file's name with or without its suffix, or a path. A feature file stands for its slide,
    and a slide for its feature file. Of files with one name, those whose folders best fit the entry's are meant.
    """
    by_name, by_stem = defaultdict(list), defaultdict(list)
    for name, path in paths.items():
        for key in {_parts(each)[0] for each in (name, path, Path(path).stem, stem(Path(path)))}:
            by_name[key].append(name)
        by_stem[_bare(path)].append(name)

    values: dict[str, _T] = {}
    unmatched, problems = [], []
    for entry, value in entries.items():
        key, *folders = _parts(entry)
        found = by_name.get(key) or [name for name in by_stem[_bare(key)] if _is_features(key, paths[name])]
        agreement = {name: _common(folders, _parts(paths[name])[1:]) for name in found}
        names = [name for name, count in agreement.items() if count == max(agreement.values())]
        if len(files := sorted({paths[name] for name in names})) > 1:
            problems.append(f"{entry} could be {' or '.join(files[:3])}. Give its folder and suffix too.")
        elif others := [values[name] for name in names if values.setdefault(name, value) != value]:
            problems.append(f"{files[0]} is given to both {others[0]} and {value}.")
        elif names:
            continue
        unmatched.append(entry)
    return Pairing(values, unmatched, [name for name in paths if name not in values], problems)


def _is_features(*paths: str) -> bool:
    return any(Path(path).suffix.lower() in FEATURE_SUFFIXES for path in paths)


def _bare(path: str) -> str:
    """A name without the suffixes of images and feature files. Other dots are part of it."""
    name = Path(_parts(path)[0])
    while name.suffix in FEATURE_SUFFIXES | SLIDE_SUFFIXES | IMAGE_SUFFIXES | {".ome"}:
        name = Path(name.stem)
    return name.name


def _parts(path: str) -> list[str]:
    """The file's name, and then its folders from the inside out."""
    return list(reversed(PurePosixPath(normalize("NFKC", path).casefold().replace("\\", "/")).parts)) or [""]


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (first, second) in enumerate(pairs) if first != second), len(pairs))


SLIDES, ANNOTATIONS, PATIENTS = "cohort.csv", "cohort.annotations.csv", "cohort.patients.csv"

MIN_FIELD_UM = 50
_FOCI = ("foci", "largest_focus_mm2", "largest_focus_diameter_mm")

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
    zones: list[Zone] = []  # noqa: RUF012
    hotspot: float | None = None
    """The diameter in µm of the field that is moved about to find where each ratio is highest."""

    @property
    def headings(self) -> list[str]:
        """Of the other columns."""
        return [*dict.fromkeys(name for own in self.columns.values() for name in own)]

    def measures(self) -> Measures:
        zones: dict[str, Zone] = {}
        for zone in filter(None, [*self.zones, *(ratio.zone for ratio in self.ratios)]):
            if zones.setdefault(zone.name, zone) != zone:
                raise UsageError("bad_zone", f"Two different zones, or a zone and a ratio's, are named {zone.name}.")
        return Measures(zones=list(zones.values()), hotspot=self.hotspot, ratios=self.ratios if self.hotspot else [])

    @classmethod
    def of(
        cls,
        patients: "TableSource | None" = None,
        ratios: Sequence[str] = (),
        classes: Sequence[str] = (),
        min_ratio_area: float | None = None,
        paths: Mapping[str, str] | None = None,
        zones: Sequence[str] = (),
        hotspot: float | None = None,
        earlier: "Study | None" = None,
    ) -> Self:
        """Check a user's options. Only those given are set. The patients must fit `paths`, each slide's by its name.

        A ratio may name a zone of the `earlier` study, if no zones are given.
        """
        given: dict[str, object] = {}
        known = [parse_zone(text, classes) for text in zones] or (earlier.zones if earlier else [])
        if zones:
            given["zones"] = known
        if hotspot is not None:
            if not MIN_FIELD_UM <= hotspot <= MAX_UM:
                advice = f"Give {{}} in micrometres, from {MIN_FIELD_UM} to {MAX_UM:,}."
                raise UsageError("bad_hotspot", f"{hotspot:g} um is no field's diameter.", "hotspot", advice)
            given["hotspot"] = hotspot
        if ratios:
            given["ratios"] = parsed = [parse_ratio(text, classes, known) for text in ratios]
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

    def with_users_columns(self, study: Study) -> "Table":
        """For a table of patients. They come last, and one with the name of one of ours gives way."""
        names = {name: f"table_{name}" if name in self.columns else name for name in study.headings}
        cells = (study.columns.get(str(row["patient"]), {}) for row in self.rows)
        rows = [row | {names[name]: own[name] for name in own} for row, own in zip(self.rows, cells, strict=True)]
        return Table([*self.columns, *names.values()], rows)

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


MakeTables = Callable[[Mapping[str, Any], Mapping[str, SlideFailure], Study], Tables]


def make_tables(summaries: Mapping[str, Summary], failures: Mapping[str, SlideFailure], study: Study) -> Tables:
    """Both are by each slide's name. One that failed has no figures, even if an earlier run left it a summary."""
    paths = {name: (failures.get(name) or summaries[name]).slide.path for name in sorted({*summaries, *failures})}
    done = {name: _current(summaries[name], study) for name in paths if name not in failures}
    paired = pair_slides(study.patients, paths)
    patient_of, warnings = paired.values, paired.problems
    slides: list[Row] = []
    annotations: list[Row] = []
    for name, path in paths.items():
        known: Row = {"slide": name, "patient": patient_of.get(name), "path": path}
        if summary := done.get(name):
            known |= _scan_cells(summary)
            slides.append(known | _area_cells({name: summary}, study))
            for kind, named in (("annotation", summary.annotations), ("zone", summary.zones)):
                for label, areas in named.items():
                    annotations.append(known | {"annotation": label, "kind": kind} | _area_cells({name: areas}, study))
        else:
            slides.append(known | {"status": "error", "error": failures[name].message})

    classes = dict.fromkeys(name for summary in done.values() for name in summary.classes)
    figures = ["tiles", "area_mm2", "uncertain_share", "rejected_share"]
    figures += [f"{kind}_{name}" for kind in ("area_mm2", "share") for name in classes]
    more = ["classified_mm2", "rejected_mm2", "ink_mm2"]
    more += [f"ratio_{ratio.name}{end}" for ratio in study.ratios for end in ("", "_low", "_high", "_note")]
    more += [f"{kind}_{name}" for kind in _FOCI for name in classes]
    more += [f"area_mm2_{name}_in_{zone.name}" for zone in study.measures().zones for name in classes]
    spots = [f"ratio_{ratio.name}_hotspot" for ratio in study.measures().ratios]
    more += [spot + end for spot in spots for end in ("", "_x", "_y")]
    patient, model = ["patient"] if study.patients else [], ["model", "digest", "fusion"]
    of_slides = ["slide", "status", "mpp", *figures, *model, "region", "path", "error", "warning", *more, *patient]
    of_slides.append("map")
    of_annotations = ["slide", "annotation", *patient, *figures, *more, *model, "warning", "kind"]
    columns = ["patient", "status", "slides", "slides_missing", *figures, *more, *model, "warning"]
    columns += [f"{spot}_slide" for spot in spots]
    if study.hotspot and not spots:
        warnings.append("A hotspot is where a ratio is highest, and no ratio is given.")
    if study.patients and (unlisted := paired.unlisted):
        examples = ", ".join(unlisted[:5]) + ", ..." * (len(unlisted) > 5)
        warnings.append(f"The table of patients lacks {len(unlisted):,} of the slides: {examples}")
    by_patient = Table(columns, [*_patient_rows(study, paths, paired, done)]).with_users_columns(study)
    return Tables(Table(of_slides, slides), Table(of_annotations, annotations), by_patient, warnings)


def _current(summary: Summary, study: Study) -> Summary:
    """A slide that was not in the latest run may have other zones and hotspots under the study's names."""
    if summary.settings.measures == study.measures():
        return summary
    none: dict[str, object] = {"zones": {}, "hotspots": {}}
    annotations = {name: areas.model_copy(update=none) for name, areas in summary.annotations.items()}
    return summary.model_copy(update=none | {"annotations": annotations})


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
            row |= _scan_cells(summaries[0]) | _area_cells({n: done[n] for n in sorted(own) if n in done}, study)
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
        "map": summary.map,
    }


def _area_cells(by_slide: Mapping[str, Areas], study: Study) -> Row:
    """Where nothing was classified, shares are empty, so that no mean takes them for zeros."""
    parts = list(by_slide.values())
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
    # Where there is no bed, a zone's areas are empty too.
    zones = set.intersection(*(set(part.zones) for part in parts))
    zones = {zone for zone in zones if any(part.zones[zone].area_mm2 for part in parts)}
    for name in areas:
        found = [part.classes[name] for part in parts]
        if all(each.foci is not None for each in found):
            largest = max(found, key=lambda each: each.largest_focus_mm2 or 0)
            row |= {f"{kind}_{name}": getattr(largest, kind) for kind in _FOCI}
            row[f"foci_{name}"] = sum(each.foci or 0 for each in found)
        for zone in zones:
            row[f"area_mm2_{name}_in_{zone}"] = round(sum(part.zones[zone].classes[name].area_mm2 for part in parts), 6)
    for ratio in study.ratios:
        cells = ratio.cells(parts, study.min_ratio_area)
        spots = {slide: part.hotspots[ratio.name] for slide, part in by_slide.items() if ratio.name in part.hotspots}
        if spots and "_note" not in cells:
            spot = spots[slide := max(spots, key=lambda each: spots[each].value)]
            cells |= {"_hotspot": spot.value, "_hotspot_x": spot.x, "_hotspot_y": spot.y, "_hotspot_slide": slide}
        row |= {f"ratio_{ratio.name}{end}": cell for end, cell in cells.items()}
    return row
