"""One row per tile, from class folders, from a table, or from class folders with a table inside."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from histovote.data.class_names import class_name, normalise_name
from histovote.data.not_tiles import check_no_masks, check_no_slides, slide_advice
from histovote.data.tables import WORKBOOK_SUFFIXES, TableSource, table_name, top_cells
from histovote.data.tile_table import PARTS, ImageFolder, ListedTile, Listing, Part, read_tile_table
from histovote.errors import InputError, UsageError
from histovote.imaging.files import FEATURE_SUFFIXES, IMAGE_SUFFIXES, SCANNER_SUFFIXES, find_files, is_junk

_SLIDE_COLUMN = re.compile(r"^(slide|wsi)", re.IGNORECASE | re.MULTILINE)


def list_tiles(source: TableSource, exclude: Sequence[str], columns: Mapping[str, str]) -> tuple[Path, Listing]:
    """The folder that paths start from, and the tiles of a folder or a table."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and not path.exists():
        raise InputError("not_found", f"There is no folder or table at {path}.")
    if path and path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES | {".zip"}:
        raise InputError("bad_csv", f"{path} is not a table. Give a folder of class folders, or a CSV of path,label.")
    folder = ImageFolder(path.parent if path and not path.is_dir() else path, exclude)
    root = folder.root
    try:
        rows, notes = _list_folder(folder, columns) if path == root else read_tile_table(source, folder, columns)
    except InputError as error:
        # Masks have their tiles' names, and their folders look like classes.
        if error.code in ("ambiguous_name", "bad_layout"):
            check_no_masks(root, folder.images)
        if error.code == "no_header" and path != root and _SLIDE_COLUMN.search("\n".join(top_cells(source))):
            raise InputError(error.code, f"{error.message} If it lists slides: {slide_advice()}") from error
        if error.code == "no_tiles" and path == root:
            check_no_slides(find_files(root, lambda file: file.suffix.lower() in SCANNER_SUFFIXES | FEATURE_SUFFIXES))
        raise
    if not rows:
        raise InputError("no_tiles", f"{table_name(source)} has tiles,", "exclude", "but {} leaves none of them.")
    check_no_slides([row.path for row in rows])
    check_no_masks(root, [row.path for row in rows])
    if exclude:
        notes.append(f"Images that are excluded: {len(folder.found) - len(folder.images):,}.")
    return root, (rows, notes)


def _list_folder(folder: ImageFolder, columns: Mapping[str, str]) -> Listing:
    """Its table is `labels.csv`, or else the one that labels most of its images."""
    if folder.found and not folder.images:
        return [], []
    files = [file for file in folder.root.iterdir() if file.suffix.lower() in {".csv", ".tsv", *WORKBOOK_SUFFIXES}]
    files = sorted(file for file in files if not (is_junk(file.name) or folder.excludes(file)))
    if named := [file for file in files if file.name.lower() == "labels.csv"]:
        return _with_table(folder, named[0], *read_tile_table(named[0], folder, columns))
    tables, failure = _read_tables(folder, files, columns)
    if len(tables) == 1:
        return _with_table(folder, *tables[0])
    if tables:
        several = " and ".join(file.name for file, _, _ in tables)
        failure = InputError("several_tables", f"{several} each list tiles. To use one, give it as DATA.")
    has_classes = len({folder.folders(image)[0] for image in folder.images if image.parent != folder.root}) > 1
    if failure and (columns or not has_classes or failure.code in ("ambiguous_column", "ambiguous_name")):
        raise failure
    if columns:
        raise UsageError("bad_column", f"No table in {folder.root} lists its tiles,", "columns", "and {} needs one.")
    rows, notes = _list_class_folders(folder.root, folder.images)
    if failure:
        notes.append("The folders give the classes, and no CSV is used. To use one, give it as DATA.")
    return rows, notes


def _read_tables(
    folder: ImageFolder, files: list[Path], columns: Mapping[str, str]
) -> tuple[list[tuple[Path, list[ListedTile], list[str]]], InputError | None]:
    """Those of the `files` that label most of the images. And why one that names some of them can't be used."""
    images, tables, failure = set(folder.images), [], None
    names = {normalise_name(name) for image in images for name in (image.name, image.stem)}
    for file in files:
        try:
            cells = {normalise_name(re.split(r"[/\\]", cell)[-1]) for cell in top_cells(file)}
            # What `predict` wrote has paths and labels too.
            if "verdict" in cells or cells.isdisjoint(names):
                continue
            rows, notes = read_tile_table(file, folder, columns)
            if 2 * sum(row.path in images for row in rows) <= len(images):
                raise InputError("no_tiles", f"{file} lists few of the images. Give it as DATA to use it.")
            tables.append((file, rows, notes))
        except InputError as error:
            failure = error
    return tables, failure


def _with_table(folder: ImageFolder, file: Path, listed: list[ListedTile], notes: list[str]) -> Listing:
    """If most of the table's tiles lie in a folder named for their class, it only adds groups, scales and parts."""
    by_path, counts = {row.path: row for row in listed}, Counter(row.path.name for row in listed)
    # People relabel a tile by moving it, so one that has gone from its place is known by its name.
    gone = {path.name: by_path[path] for path in by_path.keys() - folder.images if counts[path.name] == 1}
    known = {image: row for image in folder.images if (row := by_path.get(image) or gone.get(image.name))}
    agree = [class_name(row.label) in map(class_name, folder.folders(image)[:2]) for image, row in known.items()]
    if 2 * sum(agree) <= len(agree):
        if unlisted := len(folder.images - by_path.keys()):
            notes.append(f"Images that it does not list, and are left out: {unlisted:,}.")
        return listed, [f"{file.name} gives the tiles and their classes.", *notes]

    rows, said = _list_class_folders(folder.root, folder.images)
    joined, relabelled = [], 0
    for row in rows:
        line = known.get(row.path, row)
        if line.path == row.path and class_name(line.label) != class_name(row.label):
            raise InputError(
                "bad_csv",
                f"{file} calls {row.path} {line.label!r}, but its folder says {row.label!r}. Make them agree, or "
                "give the CSV itself as DATA to use its labels.",
            )
        relabelled += class_name(line.label) != class_name(row.label)
        joined.append(row._replace(group=line.group, mpp=line.mpp, part=row.part or line.part))
    fields = {"slides or patients": "group", "scales": "mpp", "split": "part"}
    if given := [word for word, field in fields.items() if any(getattr(row, field) for row in listed)]:
        said.append(f"The folders give the classes, and {file.name} gives the {' and the '.join(given)}.")
    if relabelled:
        said.append(f"Tiles that were moved to another class's folder, and take its class: {relabelled:,}.")
    return joined, said + notes


def _list_class_folders(root: Path, images: list[Path]) -> Listing:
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
        ListedTile(root.joinpath(*place), place[class_at], part=None if part_at is None else _part(place[part_at]))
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
