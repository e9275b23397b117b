"""One row per tile, from class folders, from a CSV, or from class folders with a CSV inside."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from histovote.data.class_names import class_name
from histovote.data.tables import PARTS, Part, Row, read_csv
from histovote.errors import InputError
from histovote.imaging.files import IMAGE_SUFFIXES, find_images

LABELS_FILE = "labels.csv"


def list_tiles(path: Path) -> tuple[list[Row], list[str]]:
    """The tiles of a folder or a CSV, and notes for the user on how they were read."""
    if not path.is_dir():
        if path.suffix.lower() in IMAGE_SUFFIXES | {".xlsx", ".xls", ".ods", ".zip"}:
            raise InputError("bad_csv", f"{path} is not a CSV. Give a folder of class folders, or a CSV of path,label.")
        return read_csv(path)
    images = find_images(path)
    file = next((child for child in sorted(path.iterdir()) if child.name.lower() == LABELS_FILE), None)
    if file is None:
        return _list_folders(path, images)

    listed, notes = read_csv(file)
    if not _describes_folders(listed, images, path):
        return listed, [f"{file.name} gives the tiles and their classes.", *notes]
    rows, folder_notes = _list_folders(path, images)
    rows, join_notes = _join(rows, listed, file)
    return rows, [*folder_notes, *join_notes, *notes]


def _describes_folders(listed: list[Row], images: list[Path], root: Path) -> bool:
    """Whether most of the CSV's tiles that are there lie in a folder named for their class."""
    present, by_name = set(images), {image.name: image for image in images}
    places = [(row.label, row.path if row.path in present else by_name.get(row.path.name)) for row in listed]
    agree = [
        class_name(label) in map(class_name, place.parts[len(root.parts) : -1][:2]) for label, place in places if place
    ]
    return 2 * sum(agree) > len(agree)


def _join(rows: list[Row], listed: list[Row], file: Path) -> tuple[list[Row], list[str]]:
    """Add the CSV's groups, scales and parts. People relabel a tile by moving it, so a moved one is known by name."""
    by_path = {row.path: row for row in listed}
    counts = Counter(row.path.name for row in listed)
    by_name = {row.path.name: row for row in listed if counts[row.path.name] == 1}
    joined, relabelled = [], 0
    for row in rows:
        known = by_path.get(row.path) or by_name.get(row.path.name) or row
        if known.path == row.path and class_name(known.label) != class_name(row.label):
            raise InputError(
                "bad_csv",
                f"{file} calls {row.path} {known.label!r}, but its folder says {row.label!r}. Make them agree, or "
                "give the CSV itself as DATA to use its labels.",
            )
        relabelled += class_name(known.label) != class_name(row.label)
        joined.append(replace(row, group=known.group, mpp=known.mpp, part=row.part or known.part))
    fields = {"groups": "group", "scales": "mpp", "split": "part"}
    given = [word for word, field in fields.items() if any(getattr(row, field) for row in listed)]
    notes = [f"The folders give the classes, and {file.name} gives the {' and the '.join(given)}."] if given else []
    if relabelled:
        notes.append(f"Tiles that were moved to another class's folder, and take its class: {relabelled:,}.")
    return joined, notes


def _list_folders(root: Path, images: list[Path]) -> tuple[list[Row], list[str]]:
    """The tiles under `CLASS/`, `PART/CLASS/` or `CLASS/PART/`, at any depth, and notes for the user."""
    places = sorted(path.parts[len(root.parts) :] for path in images)
    tops = {place[0] for place in places if len(place) > 1}
    seconds = {place[1] if len(place) > 2 else "" for place in places if len(place) > 1}
    parts = {top for top in tops if _part(top)}
    if parts != tops and any(place[0] in parts for place in places if len(place) > 2):
        raise InputError(
            "bad_layout",
            f"{root} holds {', '.join(sorted(parts))} beside other folders ({', '.join(sorted(tops - parts))}), which "
            "could be classes or parts of a split. Move them out, or name one folder.",
        )
    class_at, part_at = (1, 0) if parts == tops else (0, 1) if all(map(_part, seconds)) else (0, None)
    rows = [
        Row(root.joinpath(*place), place[class_at], part=None if part_at is None else _part(place[part_at]))
        for place in places
        if len(place) > class_at + 1
    ]
    if not rows:
        found = f"its {len(places):,} images are in no class folder" if places else "it holds no images"
        raise InputError(
            "no_tiles", f"No labelled tiles in {root}: {found}. Give one subfolder per class, or a CSV of path,label."
        )
    notes = []
    if loose := len(places) - len(rows):
        notes.append(f"Images that are in no class folder, and are left out: {loose:,}.")
    if len(tops) == 1 and not parts and "" not in seconds:
        notes.append("There is only one class folder. If the classes are the folders inside it, name that folder.")
    return rows, notes


def _part(folder: str) -> Part | None:
    return PARTS.get(class_name(folder))
