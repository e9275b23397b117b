"""Keeping a slide from reading outside a folder. Some formats name other files, which OpenSlide then opens."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import openslide

from histovote.errors import InputError
from histovote.slides.errors import corrupt, reading
from histovote.slides.identity import data_files

_INDEX_BYTES = 2**20
"""OpenSlide reads no longer index."""
_ESCAPES = {b"s": b" ", b"n": b"\n", b"t": b"\t", b"r": b"\r", b"\\": b"\\"}


def check_inside(path: Path, root: Path) -> None:
    """Raise InputError unless every file that opening this slide may read is in `root`, wherever links lead."""
    root = Path(os.path.realpath(root))
    with reading():
        for file in _files_read(path):
            if not Path(os.path.realpath(file)).is_relative_to(root):
                raise InputError(
                    "outside_folder", "The slide names, or lies beside a link to, a file outside its allowed folder."
                )
            # Reading a pipe or a device may never end.
            if os.path.exists(file) and not (file.is_file() or file.is_dir()):  # noqa: PTH110 - for overlong names
                raise InputError("unreadable", "The slide, or a file beside it, is not an ordinary file.")


def _files_read(path: Path) -> Iterator[Path]:
    """Each is given before it is read here. Our own TIFF reader opens no other file, whatever its OME-XML names."""
    yield path
    yield from data_files(path)
    if path.suffix.lower() == ".mrxs":
        yield (index := path.with_suffix("") / "Slidedat.ini")
        if index.is_file():
            yield from _named_in(index)
    match openslide.OpenSlide.detect_format(path):
        case "hamamatsu" if not _is_tiff(path):
            yield from _named_in(path)
        case "dicom":
            yield from path.parent.iterdir()
        case "trestle":
            yield path.with_suffix(".Full")


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _named_in(index: Path) -> Iterator[Path]:
    """Every value of a GLib key file, as a path beside it. OpenSlide joins an absolute one on too."""
    if index.stat().st_size > _INDEX_BYTES:
        raise corrupt("its index is too long")
    for line in index.read_bytes().split(b"\n"):
        if value := line.removesuffix(b"\r").partition(b"\0")[0].partition(b"=")[2].lstrip():
            name = re.sub(rb"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), value)
            yield Path(f"{index.parent}{os.sep}{os.fsdecode(name)}")
