"""The classes that people give to a slide's tiles and to single images. Each change is on the disk when it returns."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from histovote.data.class_names import normalise_name
from histovote.errors import InputError, NotFoundError
from histovote.files import replacing
from histovote.records import Record
from histovote.service.jobs.slides.records import SlideJob
from histovote.service.jobs.slides.store import SlideJobs
from histovote.service.jobs.workspace import DamagedJobError
from histovote.slides.outputs.folder import read_record, write_record

MAX_NAME = 64

_SHA256 = re.compile(r"[0-9a-f]{64}")


class _TileLabels(Record):
    tiles: dict[int, str]


class ImageLabel(Record):
    label: str
    mpp: float | None


@dataclass(frozen=True)
class Labels:
    jobs: SlideJobs

    def of_slide(self, job: SlideJob) -> dict[int, str]:
        """By tile number. A damaged file raises, so that it is never saved over."""
        file = self.jobs.files(job).labels
        try:
            return _TileLabels.model_validate_json(file.read_bytes()).tiles
        except FileNotFoundError:
            return {}
        except ValueError:
            raise DamagedJobError(file, "Restore or remove that file, or delete the job.") from None

    def of_slides(self, *, skip_damaged: bool = False) -> list[tuple[SlideJob, dict[int, str]]]:
        """Those that have any."""
        found = []
        for job in self.jobs.all():
            with suppress(DamagedJobError) if skip_damaged else nullcontext():
                found.append((job, self.of_slide(job)))
        return [(job, labels) for job, labels in found if labels]

    def of_images(self) -> dict[str, ImageLabel]:
        """By the SHA-256 of the file that was sent."""
        files = sorted(file for file in self._folder.glob("*.json") if _SHA256.fullmatch(file.stem))
        return {file.stem: label for file in files if (label := read_record(file, ImageLabel))}

    def image_path(self, image: str) -> Path:
        return self._folder / f"{image}.png"

    def change_tiles(self, id: str, changes: Mapping[int, str | None]) -> dict[int, str | None]:
        """Make all of the changes or none. None removes a label. Returns the changes that would undo these."""
        with self.jobs.workspace.locked():
            job = self.jobs.get(id)
            count, file = job.layout.tiles if job.layout else 0, self.jobs.files(job).labels
            if unknown := [tile for tile in changes if not 0 <= tile < count]:
                raise InputError("unknown_tile", f"The slide has {count:,} tiles, and none numbered {unknown[0]}.")
            names = {text: class_for(text, job.plan.classes) for text in set(changes.values()) if text is not None}
            before = self.of_slide(job)
            after = {tile: name for tile, name in before.items() if tile not in changes}
            after |= {tile: names[text] for tile, text in changes.items() if text is not None}
            write_record(file, _TileLabels(tiles=after)) if after else file.unlink(missing_ok=True)
        self.jobs.workspace.notify()
        return {tile: before.get(tile) for tile in changes}

    def label_image(self, sent: bytes, png: bytes, label: ImageLabel) -> tuple[str, str | None]:
        """Keep an image's pixels, and nothing else of its file. Returns its hash and its earlier label."""
        image = hashlib.sha256(sent).hexdigest()
        path = self.image_path(image)
        with self.jobs.workspace.locked():
            if not (before := read_record(path.with_suffix(".json"), ImageLabel)):
                self.jobs.workspace.check_room(len(png))
                self._folder.mkdir(exist_ok=True)
                with replacing(path) as draft:
                    draft.write_bytes(png)
            write_record(path.with_suffix(".json"), label)
        self.jobs.workspace.notify()
        return image, before.label if before else None

    def remove_image(self, image: str) -> None:
        with self.jobs.workspace.locked():
            if not _SHA256.fullmatch(image) or not (path := self.image_path(image)).exists():
                raise NotFoundError("label_not_found", "No image with that hash has a label.")
            path.with_suffix(".json").unlink(missing_ok=True)
            path.unlink()

    @property
    def _folder(self) -> Path:
        return self.jobs.workspace.root / "labelled-images"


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
