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
    found: list[Path] = []
    above = {folder: {folder.resolve()}}
    for root, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        chain = above.pop(here := Path(root))
        real = {name: (here / name).resolve() for name in folders if not is_junk(name)}
        folders[:] = [name for name, path in real.items() if path not in chain]
        above |= {here / name: chain | {real[name]} for name in folders}
        found += filter(wanted, (here / name for name in files if not is_junk(name)))
    return sorted(found)


def _refuse(error: OSError) -> None:
    raise InputError("unreadable", f"The folder {error.filename} can't be read: {error.strerror}.") from error
