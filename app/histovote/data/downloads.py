"""Public sets of labelled tiles: download one, check it and unpack it."""

import http.client
import shutil
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

from histovote.errors import InputError, UsageError
from histovote.files import hash_file, scratch_folder
from histovote.imaging.files import IMAGE_SUFFIXES, is_junk
from histovote.progress import Advance, Progress

_TIMEOUT_S = 60
_CHUNK = 1 << 16


@dataclass(frozen=True)
class PublicSet:
    description: str
    credit: str
    url: str
    size: int
    sha256: str
    group_by: str


PUBLIC_SETS = {
    "kather2016": PublicSet(
        description="5,000 colorectal tiles of 10 slides: 8 classes, 150 px, 0.495 mpp",
        credit="Kather et al., Sci Rep 6:27988 (2016); doi 10.5281/zenodo.53169; CC BY 4.0",
        url="https://zenodo.org/record/53169/files/Kather_texture_2016_image_tiles_5000.zip",
        size=258_098_431,
        sha256="936d0b95ae0f04f1f7b18a2b7e8c55776c3e887d102f645bcee752d1a6626a32",
        group_by=r"CRC-Prim-HE-(\d\d)",
    ),
}


def get_set(public: PublicSet, folder: Path, source: str | None, progress: Progress) -> int:
    """Put the set's class folders in `folder`, whole or not at all, and count its tiles.

    `source` is the set's zip file, or a mirror's URL for it. A broken download is kept beside `folder`, and resumed.
    """
    folder, source = folder.resolve(), source or public.url
    remote = source.lower().startswith(("http://", "https://"))
    archive = folder.with_name(f".{folder.name}.{public.sha256[:8]}.part") if remote else Path(source).expanduser()
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UsageError("not_empty", f"{folder} is not empty.", "out", "Choose another with {}.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        if remote:
            _download(source, archive, public.size, progress.step("Downloading", public.size, "bytes"))
        try:
            progress.step("Unpacking")
            if problem := _fault(archive, public):
                raise InputError("bad_archive", f"{source} is not the published zip file: {problem}.")
            return _unpack(archive, folder, public.credit)
        finally:
            if remote:
                archive.unlink()
    except OSError as error:
        raise InputError("unreadable", f"Can't use {error.filename or folder}: {error.strerror}.") from error


def _download(url: str, path: Path, size: int, progress: Advance) -> None:
    have = path.stat().st_size if path.exists() else 0
    if have >= size:
        return
    headers = {"User-Agent": "histovote"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_S) as response:
            have = have if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
            progress(have)
            with path.open("ab" if have else "wb") as file:
                while have <= size and (chunk := response.read1(_CHUNK)):
                    have += file.write(chunk)
                    progress(len(chunk))
            if have < size and response.length:
                raise ConnectionError(f"the connection closed after {have:,} of {size:,} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            "download_failed",
            f"Can't download {url}: {getattr(error, 'reason', error)}. Run this again to resume, or fetch the file on "
            "another machine and give it with --from FILE.",
        ) from error


def _fault(archive: Path, public: PublicSet) -> str | None:
    if (size := archive.stat().st_size) != public.size:
        return f"it has {size:,} bytes, not {public.size:,}"
    found = hash_file(archive)
    return None if found == public.sha256 else f"its SHA-256 is {found}, not {public.sha256}"


def _unpack(archive: Path, folder: Path, credit: str) -> int:
    """Writes images only, and drops the one top folder that a published zip has."""
    with zipfile.ZipFile(archive) as zipped, scratch_folder(folder) as scratch:
        images = [name for name in zipped.namelist() if Path(name).suffix.lower() in IMAGE_SUFFIXES]
        tiles = [name for name in images if not any(map(is_junk, name.split("/")))]
        zipped.extractall(scratch, tiles)
        (draft,) = filter(Path.is_dir, scratch.iterdir())
        (draft / "CREDIT.txt").write_text(credit + "\n", encoding="utf-8")
        if folder.exists():
            # It may be a mount point or the working directory, which can't be replaced.
            for child in list(draft.iterdir()):
                shutil.move(child, folder)
        else:
            draft.rename(folder)
    return len(tiles)
