"""The classes that people give to tiles and images. Each label keeps its pixels, so it needs no other file."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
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
from histovote.service.jobs.records import Label, Slide
from histovote.service.jobs.slides import Slides
from histovote.slides.readers.open import open_slide
from histovote.slides.stored_scan import StoredScan
from histovote.slides.tiling import with_contrast

MAX_NAME = 64
_IMAGES = "images"
"""The one group of all images, in a table whose other tiles have groups."""
NO_PIXELS = "id NOT IN (SELECT id FROM pixels)"

_BATCH = 100


class Labels:
    def __init__(self, slides: Slides) -> None:
        self.slides, self.workspace, self.db = slides, slides.workspace, slides.db

    def of_slide(self, id: str) -> dict[int, str]:
        return {each.tile: each.label for each in self.db.select(Label, "slide = ?", id)}

    def image(self, id: str) -> Label:
        if (label := self.db.get(Label, id)) and not label.slide:
            return label
        raise NotFoundError("label_not_found", "No image with that hash has a label.")

    def png(self, label: Label) -> bytes | None:
        return next((png for (png,) in self.db.run("SELECT png FROM pixels WHERE id = ?", label.id)), None)

    def change_tiles(self, id: str, changes: Mapping[int, str | None], revision: int) -> dict[int, str | None]:
        """Make all of the changes or none. None removes a label. Returns the changes that would undo these."""
        with self.db.changing():
            slide, shown = self.slides.find(id)
            if shown.plan.kind == "slide":
                raise InputError("slide_model", "The slide shows a slide model's answer, whose tiles have no classes.")
            if revision < slide.tiled_at:
                message = "The slide has been cut into other tiles. Read its answers again, and send their `revision`."
                raise HttpError(409, "tiles_changed", message, "revision")
            layout, before = self.slides.progress(shown)[0], self.of_slide(id)
            count = layout.tiles if layout else 0
            if unknown := [tile for tile in changes if not 0 <= tile < count]:
                raise InputError("unknown_tile", f"The slide has {count:,} tiles, and none numbered {unknown[0]}.")
            names = {text: class_for(text, shown.plan.classes) for text in set(changes.values()) if text is not None}
            if names:
                self.slides.scene(slide, layout)
            if (new := len(changes.keys() - before.keys())) > _BATCH:
                self.workspace.check_room(new * shown.plan.tile_size**2 * 3)
            for tile, text in changes.items():
                label = tile_label(slide, tile, "" if text is None else names[text], shown.plan.settings.tile_mpp)
                self.db.delete(label) if text is None else self.db.save(label)
        self.keep_pixels(id)
        return {tile: before.get(tile) for tile in changes}

    def keep_pixels(self, id: str | None = None) -> None:
        """Copy the tiles of the labels that lack them, of one slide or all. A slide that can't be read is passed by."""
        lacking = self.db.run(f"SELECT DISTINCT slide FROM labels WHERE slide IS NOT NULL AND {NO_PIXELS}")
        for slide in (slide for (slide,) in lacking if id in (None, slide)):
            with suppress(HistovoteError):
                plan, labels = (
                    self.slides.find(slide)[1].plan,
                    self.db.select(Label, f"slide = ? AND {NO_PIXELS}", slide),
                )
                tiles = self.read_tiles(labels, plan.tile_size, plan.settings.tile_mpp)
                for start in range(0, len(labels), _BATCH):
                    batch = [(each, png_bytes(Image.fromarray(next(tiles)))) for each in labels[start : start + _BATCH]]
                    with self.db.changing():
                        for label, png in batch:
                            self.save_pixels(label, png)

    def save_pixels(self, label: Label, png: bytes) -> None:
        self.db.run("INSERT OR IGNORE INTO pixels SELECT id, ? FROM labels WHERE id = ?", png, label.id)

    def read_tiles(self, labels: Sequence[Label], tile_size: int, mpp: float) -> Iterator[Pixels]:
        """From the file of these labels' one slide: tiles with the same centres, at any size and scale."""
        record, shown = self.slides.find(labels[0].slide or "")
        with StoredScan(self.slides.scan_path(shown)) as stored:
            if not (layout := stored.layout):
                raise InputError("damaged_scan", "The slide's stored scan is missing. Scan it again.")
            boxes = stored.boxes[[each.tile for each in labels]]
        scene = self.slides.scene(record, layout)
        with open_slide(scene.path, shown.plan.settings.mpp, mpp, scene.number) as slide:
            field = np.array(slide.field(tile_size, mpp))
            corners = (boxes[:, :2] + (boxes[:, 2:] - field) // 2).clip(0, np.maximum(slide.size - field, 0))
            for corner in corners.tolist():
                tile = slide.tiles([corner], tile_size, mpp)
                yield with_contrast(tile, np.array(layout.glass_colour), layout.contrast_gain)[0]

    def label_image(self, sent: bytes, png: bytes, label: Label) -> tuple[str, str | None]:
        """Keep an image's pixels, and nothing else of its file. Returns its hash and its earlier label."""
        id = hashlib.sha256(sent).hexdigest()
        with self.db.changing():
            if not (before := self.db.get(Label, id)):
                self.workspace.check_room(len(png))
            self.save_pixels(self.db.save(label, id=id), png)
        return id, before.label if before else None

    def export_csv(self) -> str:
        labels = self.db.select(Label, f"NOT {NO_PIXELS}")
        images = _IMAGES if any(each.group for each in labels) else ""
        rows = [[_path(each), each.label, each.group or images, each.mpp or each.own_mpp, each.name] for each in labels]
        return labels_csv(["path", "label", "group", "mpp", "source"], rows)

    def export_zip(self, file: IO[bytes]) -> None:
        """`labels.csv` and the tiles that it names, as they all are at one moment."""
        with self.db.reading(), self.workspace.writing(), zipfile.ZipFile(file, "w") as archive:
            archive.writestr("labels.csv", self.export_csv())
            for label in self.db.select(Label):
                if png := self.png(label):
                    archive.writestr(_path(label), png)
            if lacking := self.db.select(Label, NO_PIXELS):
                archive.writestr("left-out.txt", "\n".join(left_out(lacking)))


def tile_label(slide: Slide, tile: int, name: str, mpp: float) -> Label:
    group = f"slide-{slide.file_id}"
    return Label(
        id=f"{slide.id}_{tile}", label=name, slide=slide.id, tile=tile, name=slide.stem, group=group, own_mpp=mpp
    )


def left_out(lacking: Sequence[Label]) -> list[str]:
    names = dict.fromkeys(each.name for each in lacking)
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
