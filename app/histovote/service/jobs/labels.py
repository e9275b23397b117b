"""The classes that people give to tiles and images. Each label keeps its pixels, so it needs no other file."""

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.data.class_names import normalise_name
from histovote.data.tile_table import labels_csv
from histovote.errors import HistovoteError, InputError, NotFoundError
from histovote.imaging.preview import png_bytes
from histovote.service.errors import HttpError
from histovote.service.jobs.database import Database
from histovote.service.jobs.records import Label, Slide
from histovote.service.jobs.workspace import Workspace
from histovote.slides.readers.open import open_slide
from histovote.slides.stored_scan import StoredScan
from histovote.slides.tiling import with_contrast

MAX_NAME = 64
_IMAGES = "images"
"""The one group of all images, in a table whose other tiles have groups."""
NO_PIXELS = "id NOT IN (SELECT id FROM pixels)"
_BATCH = 100

Changes = dict[int, str | None]
"""A class for each tile number. None removes a label."""


def image_label(db: Database, id: str) -> Label:
    if (label := db.get(Label, id)) and not label.slide:
        return label
    raise NotFoundError("label_not_found", "No image with that hash has a label.")


def png_of(db: Database, label: Label) -> bytes | None:
    return next((png for (png,) in db.run("SELECT png FROM pixels WHERE id = ?", label.id)), None)


def save_pixels(db: Database, label: Label, png: bytes) -> None:
    db.run("INSERT OR IGNORE INTO pixels SELECT id, ? FROM labels WHERE id = ?", png, label.id)


def add_image(workspace: Workspace, sent: bytes, png: bytes, label: Label) -> tuple[str, str | None]:
    """Keep an image's pixels, and nothing else of its file. Returns its hash and its earlier label."""
    db, id = workspace.db, hashlib.sha256(sent).hexdigest()
    with db.changing():
        if not (before := db.get(Label, id)):
            workspace.check_room(len(png))
        save_pixels(db, db.save(label, id=id), png)
    return id, before.label if before else None


def change_tiles(workspace: Workspace, id: str, changes: Changes, revision: int) -> Changes:
    """Make all of the changes or none. Returns the changes that would undo these."""
    with (db := workspace.db).changing():
        slide, shown = workspace.find(id)
        if shown.plan.kind == "slide":
            raise InputError("slide_model", "The slide shows a slide model's answer, whose tiles have no classes.")
        if revision < slide.tiled_at:
            message = "The slide has been cut into other tiles. Read its answers again, and send their `revision`."
            raise HttpError(409, "tiles_changed", message, "revision")
        layout = workspace.progress(shown)[0]
        count = layout.tiles if layout else 0
        if unknown := [tile for tile in changes if not 0 <= tile < count]:
            raise InputError("unknown_tile", f"The slide has {count:,} tiles, and none numbered {unknown[0]}.")
        names = {text: class_for(text, shown.plan.classes) for text in set(changes.values()) if text is not None}
        if names:
            workspace.scene(slide, layout)
        before = {each.tile: each.label for each in db.select(Label, "slide = ?", id)}
        if (new := len(changes.keys() - before.keys())) > _BATCH:
            workspace.check_room(new * shown.plan.tile_size**2 * 3)
        for tile, text in changes.items():
            label = tile_label(slide, tile, "" if text is None else names[text], shown.plan.settings.tile_mpp)
            db.delete(label) if text is None else db.save(label)
    keep_pixels(workspace, id)
    return {tile: before.get(tile) for tile in changes}


def keep_pixels(workspace: Workspace, id: str | None = None) -> None:
    """Copy the tiles of the labels that lack them, of one slide or all. A slide that can't be read is passed by."""
    db = workspace.db
    for shown in workspace.shown(f"id = coalesce(?, id) AND id IN (SELECT slide FROM labels WHERE {NO_PIXELS})", id):
        labels = db.select(Label, f"slide = ? AND {NO_PIXELS}", shown.slide)
        tiles = read_tiles(workspace, labels, shown.plan.tile_size, shown.plan.settings.tile_mpp)
        with suppress(HistovoteError):
            for start in range(0, len(labels), _BATCH):
                batch = [(each, png_bytes(Image.fromarray(next(tiles)))) for each in labels[start : start + _BATCH]]
                with db.changing():
                    for label, png in batch:
                        save_pixels(db, label, png)


def read_tiles(workspace: Workspace, labels: Sequence[Label], tile_size: int, mpp: float) -> Iterator[Pixels]:
    """From the file of these labels' one slide: tiles with the same centres, at any size and scale."""
    record, shown = workspace.find(labels[0].slide or "")
    with StoredScan(workspace.scan_path(shown)) as stored:
        boxes, layout = stored.boxes[[each.tile for each in labels]], stored.layout
    assert layout
    scene = workspace.scene(record, layout)
    with open_slide(scene.path, shown.plan.settings.mpp, mpp, scene.number) as slide:
        field = np.array(slide.field(tile_size, mpp))
        corners = (boxes[:, :2] + (boxes[:, 2:] - field) // 2).clip(0, np.maximum(slide.size - field, 0))
        for corner in corners.tolist():
            tile = slide.tiles([corner], tile_size, mpp)
            yield with_contrast(tile, np.array(layout.glass_colour), layout.contrast_gain)[0]


def export_csv(db: Database) -> str:
    labels = db.select(Label, f"NOT {NO_PIXELS}")
    images = _IMAGES if any(each.group for each in labels) else ""
    rows = [[_path(each), each.label, each.group or images, each.mpp or each.own_mpp, each.name] for each in labels]
    return labels_csv(["path", "label", "group", "mpp", "source"], rows)


def export_zip(db: Database, file: IO[bytes]) -> None:
    """`labels.csv` and the tiles that it names, as they all are at one moment."""
    with db.reading(), zipfile.ZipFile(file, "w") as archive:
        archive.writestr("labels.csv", export_csv(db))
        for label in db.select(Label):
            if png := png_of(db, label):
                archive.writestr(_path(label), png)
        if notes := left_out(db):
            archive.writestr("left-out.txt", "\n".join(notes))


def tile_label(slide: Slide, tile: int, name: str, mpp: float) -> Label:
    group = f"slide-{slide.file_id}"
    return Label(
        id=f"{slide.id}_{tile}", label=name, slide=slide.id, tile=tile, name=slide.stem, group=group, own_mpp=mpp
    )


def left_out(db: Database) -> list[str]:
    names = dict.fromkeys(each.name for each in db.select(Label, NO_PIXELS))
    return [
        f"The labels of {name} were left out: its file must be put back once, to copy their tiles." for name in names
    ]


def _path(label: Label) -> str:
    return f"tiles/{label.id if label.group else label.id[:16]}.png"


def class_for(text: str, classes: Sequence[str]) -> str:
    """The model's class of this name, whatever its capitals, or else a new class as training will spell it."""
    name = normalise_name(text)
    if known := next((each for each in classes if normalise_name(each) == name), None):
        return known
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise InputError("bad_label", f"A class needs a name of 1 to {MAX_NAME} printable characters.")
    if name == "rejected":
        raise InputError("bad_label", "A class can't be called 'rejected', which marks the tiles that have no class.")
    return name
