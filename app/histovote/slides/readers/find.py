"""Finding slides in folders, and scenes in slides."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import openslide

from histovote.errors import InputError
from histovote.imaging.files import FEATURE_SUFFIXES, SCANNER_SUFFIXES, find_files
from histovote.slides.errors import reading
from histovote.slides.readers.open import count_scenes, open_with_openslide

SLIDE_SUFFIXES = SCANNER_SUFFIXES | {".tif", ".tiff", ".btf", ".tf8", ".tf2", ".avs", ".qptiff", ".dicom"}

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Scene:
    """One scanned area. Most slides have just one, which has no number."""

    path: Path
    number: int | None = None
    """Counted from 1."""

    @property
    def stem(self) -> str:
        return stem(self.path) + (f"-scene{self.number}" if self.number else "")


def stem(path: Path) -> str:
    """A file's name less its suffix. A DICOM file may be named with dotted numbers, which are no suffix."""
    return path.name if path.suffix[1:].isdecimal() else re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def find_slides(places: StrPath | Iterable[StrPath]) -> list[Path]:
    """The slides that were named or lie in the named folders, each once, by absolute path."""
    found: dict[object, Path] = {}
    for place in [places] if isinstance(places, str | os.PathLike) else places:
        # Not resolved: a link's name is often the only readable one that a slide has.
        place = Path(os.path.abspath(place))  # noqa: PTH100
        paths = find_files(place, is_slide) if os.path.isdir(place) else [place]  # noqa: PTH112 - never raises
        if not paths:
            raise InputError(
                "no_slides",
                f"{place} holds no slides ({', '.join(sorted(SLIDE_SUFFIXES))}). Name any other image by itself.",
            )
        for path in paths:
            found.setdefault(_dicom_series(path) or os.path.realpath(path), path)
    return list(found.values())


def find_scenes(path: Path) -> list[Scene]:
    """Raises InputError. A file of features has one."""
    if path.suffix.lower() in FEATURE_SUFFIXES:
        return [Scene(path)]
    with reading():
        count = count_scenes(path)
    return [Scene(path, number) for number in range(1, count + 1)] if count > 1 else [Scene(path)]


def is_slide(path: Path) -> bool:
    """The masks that a scan wrote are not."""
    return (path.suffix.lower() in SLIDE_SUFFIXES and not path.name.endswith(".mask.tif")) or _is_dicom_slide(path)


def _is_dicom_slide(path: Path) -> bool:
    """Archives name DICOM files in many ways, so their content decides."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(132)[128:] == b"DICM" and openslide.OpenSlide.detect_format(path) == "dicom"
    return False


def _dicom_series(path: Path) -> str | None:
    """A DICOM slide is several files, and each of them opens all of it."""
    if _is_dicom_slide(path):
        with suppress(InputError), reading(), open_with_openslide(path) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID")
    return None
