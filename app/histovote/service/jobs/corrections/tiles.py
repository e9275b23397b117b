"""The pixels behind the labels, for training and for export."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.imaging.preview import png_bytes
from histovote.service.jobs.corrections.labels import Labels
from histovote.service.jobs.slides.records import SlideJob
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import with_contrast
from histovote.spreadsheet import csv_text


@dataclass(frozen=True)
class Example:
    """A labelled tile of a slide, or a labelled image."""

    label: str
    mpp: float | None
    job: SlideJob | None = None
    tile: int = 0
    image: str = ""

    @property
    def group(self) -> str:
        """Nothing tells which slide an image is from, so each is taken to have its own."""
        return f"slide-{self.job.file_id}" if self.job else f"image-{self.image[:16]}"

    @property
    def path(self) -> str:
        return f"tiles/{self.job.id}_{self.tile}.png" if self.job else f"tiles/{self.image[:16]}.png"


def list_examples(labels: Labels) -> list[Example]:
    """Slide by slide, and then the images."""
    return [
        *(
            Example(name, job.plan.settings.tile_mpp, job, tile)
            for job, names in labels.of_slides()
            for tile, name in sorted(names.items())
        ),
        *(Example(each.label, each.mpp, image=image) for image, each in labels.of_images().items()),
    ]


def read_tiles(
    labels: Labels, job: SlideJob, tiles: Sequence[int], tile_size: int, mpp: float | None
) -> Iterator[Pixels]:
    """Tiles with the same centres as these of the job. With no `mpp` they show the same tissue."""
    scene, settings, layout = labels.jobs.scene(job), job.plan.settings, job.layout
    assert layout
    mpp = mpp or settings.tile_mpp * job.plan.tile_size / tile_size
    corners = labels.jobs.files(job).corners.read_whole(layout.tiles)[list(tiles)]
    with open_slide(scene.path, settings.mpp, mpp, scene.number) as slide:
        field = np.array(slide.field(tile_size, mpp))
        moved = np.column_stack([corners["x"], corners["y"]]) + (layout.tile - field) // 2
        for x, y in moved.clip(0, np.maximum(slide.size - field, 0)).tolist():
            tile = slide.tiles([(x, y)], tile_size, mpp)
            yield with_contrast(tile, np.array(layout.glass_colour), layout.contrast_gain)[0]


def by_slide(examples: Sequence[Example]) -> Iterator[tuple[SlideJob | None, list[Example]]]:
    return ((job, list(own)) for job, own in groupby(examples, lambda example: example.job))


def export_csv(examples: Sequence[Example]) -> str:
    rows = ([each.path, each.label, each.group, each.mpp, each.job.stem if each.job else ""] for each in examples)
    return csv_text([["path", "label", "group", "mpp", "source"], *rows])


def export_zip(labels: Labels, examples: Sequence[Example]) -> Iterator[bytes]:
    """`labels.csv` and the tiles that it names, a piece at a time."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        archive.writestr("labels.csv", export_csv(examples))
        for job, own in by_slide(examples):
            if job:
                tiles = read_tiles(labels, job, [each.tile for each in own], job.plan.tile_size, own[0].mpp)
                files = (png_bytes(Image.fromarray(tile)) for tile in tiles)
            else:
                files = (labels.image_path(each.image).read_bytes() for each in own)
            for example, data in zip(own, files, strict=True):
                archive.writestr(example.path, data)
                yield pipe.take()
    yield pipe.take()


class _Pipe(io.RawIOBase):
    """Holds what was written until it is taken. It can't seek, so `zipfile` never goes back."""

    _held = b""

    def write(self, data: Any) -> int:
        self._held += data
        return len(data)

    def take(self) -> bytes:
        data, self._held = self._held, b""
        return data
