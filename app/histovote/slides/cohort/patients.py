"""Reading a table of slides and patients, and matching its entries to the slides that were scanned."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from histovote.data.csv_reader import GROUP_HEADINGS, MISSING, read_table
from histovote.errors import InputError
from histovote.slides.readers.find import stem

_HEADINGS = {
    "slide": ("slide", "slide(id|name|file|filename|path)", "file(name|path)?", "path", "(image|wsi)(id|name|path)?"),
    # In this table a "group" is more likely an arm of the study.
    "patient": tuple(heading for heading in GROUP_HEADINGS if not heading.startswith("group")),
}


def read_patients(file: Path) -> dict[str, str]:
    table = read_table(file, _HEADINGS, list(_HEADINGS))
    patients: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for number, row in table.records():
        slide, patient = row["slide"], normalize("NFKC", row["patient"])
        for column, value in row.items():
            if not value or value.upper() in MISSING:
                raise table.error(number, f"the {column} is missing. Fill it in, or delete the line.")
        if (first := spellings.setdefault(patient.casefold(), patient)) != patient:
            raise table.error(number, f"{patient!r} and {first!r} differ only in case. Spell one patient one way.")
        if patients.setdefault(slide, patient) != patient:
            raise table.error(number, f"an earlier line gives {slide} to the patient {patients[slide]}.")
    if not patients:
        raise InputError("bad_csv", f"{file} lists no slides.")
    return patients


def match_slides(entries: Collection[str], paths: Mapping[str, str]) -> dict[str, list[str]]:
    """The results that each entry of a patient table means. `paths` gives each result's slide, by its name.

    An entry is a result's name, a file's name with or without its suffix, or a path. Among slides of one name, those
    whose folders agree best with the entry's are meant.
    """
    by_key = defaultdict(list)
    for name, path in paths.items():
        for key in {_parts(each)[0] for each in (name, path, Path(path).stem, stem(Path(path)))}:
            by_key[key].append(name)

    def match(entry: str) -> list[str]:
        key, *folders = _parts(entry)
        agreement = {name: _common(folders, _parts(paths[name])[1:]) for name in by_key.get(key, ())}
        return [name for name, count in agreement.items() if count == max(agreement.values())]

    return {entry: match(entry) for entry in entries}


def assign_patients(patients: Mapping[str, str], paths: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Each result's patient, by its name, and a sentence for each entry that is ambiguous and so is not used."""
    assigned: dict[str, str] = {}
    problems = []
    for entry, names in match_slides(patients, paths).items():
        if len(files := sorted({paths[name] for name in names})) > 1:
            problems.append(f"{entry} could be {' or '.join(files[:3])}. Give its folder and suffix too.")
        elif any(assigned.setdefault(name, patients[entry]) != patients[entry] for name in names):
            problems.append(f"{files[0]} is given to both {assigned.get(names[0])} and {patients[entry]}.")
    return assigned, problems


def _parts(path: str) -> list[str]:
    """The file's name, and then its folders from the inside out."""
    return list(reversed(PurePosixPath(normalize("NFKC", path).casefold().replace("\\", "/")).parts)) or [""]


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = list(zip(one, other, strict=False))
    return next((count for count, (first, second) in enumerate(pairs) if first != second), len(pairs))
