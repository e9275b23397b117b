"""Finding the images in a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from histovote.errors import InputError

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".btf", ".tf8", ".bmp", ".webp"}
    | {".jp2", ".j2k", ".j2c", ".jpx", ".jpf"}
)
"""What a folder search picks up. A file's format is told by its content, never by its suffix."""
SCANNER_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".dcm", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi"})
FEATURE_SUFFIXES = frozenset({".h5", ".hdf5", ".pt"})
"""Files of a slide's features, as we and other tools name them."""

SYSTEM_FOLDERS = frozenset({"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information"})


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that an operating system or a file server leaves behind."""
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_FOLDERS


def find_images(folder: Path) -> list[Path]:
    """Every file with an image's suffix under a folder, sorted."""
    return find_files(folder, lambda path: path.suffix.lower() in IMAGE_SUFFIXES)


def find_files(folder: Path, wanted: Callable[[Path], bool]) -> list[Path]:
    """Every wanted file under a folder, sorted. Links are followed, except those that lead back up the tree."""
    return sorted(_search(folder, wanted, frozenset()))


def _search(folder: Path, wanted: Callable[[Path], bool], above: frozenset[Path]) -> list[Path]:
    real = folder.resolve()
    if real in above:
        return []
    try:
        with os.scandir(folder) as listing:
            entries = [(folder / entry.name, _is_folder(entry)) for entry in listing if not is_junk(entry.name)]
    except OSError as error:
        raise InputError("unreadable", f"The folder {folder} can't be read: {error.strerror}.") from error
    found = []
    for path, is_folder in entries:
        if is_folder:
            found += _search(path, wanted, above | {real})
        elif wanted(path):
            found.append(path)
    return found


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that can't be followed counts as a file, so that it fails alone."""
    try:
        return entry.is_dir()
    except OSError:
        return False
