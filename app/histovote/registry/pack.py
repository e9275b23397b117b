"""Packs: one version as one zip file, to carry to another registry."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histovote.errors import ModelError, UsageError
from histovote.files import replacing, writing
from histovote.model.card import CARD_FILE, AnyCard, card_bytes, parse_card, write_card
from histovote.registry import Registry, disk
from histovote.registry.disk import check_path, is_weights_file
from histovote.registry.version import Version

MAX_BYTES = 16 << 30
MAX_FILES = 1000
MAX_CARD_BYTES = 16 << 20
MAX_EXPANSION = 20
"""Packs are written uncompressed. One that was zipped again may unpack to this many times its size..."""
SMALL_BYTES = 64 << 20
"""...or to this size, if that is more."""

_ZIP_SIGNATURE = b"PK\x03\x04"


def is_pack(path: Path) -> bool:
    with disk.reading(str(path)), path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE


def write_pack(version: Version, path: Path, *, overwrite: bool = False) -> None:
    """Check a version and write it to `path`, whole or not at all. The same version always gives the same bytes."""
    if path.exists() and not overwrite:
        raise UsageError("file_exists", f"{path} exists already. Choose another --out, or add --force.")
    version.verify()
    files = version.files()
    entries = [_entry(name, files[name]) for name in [CARD_FILE, *version.any_card().files]]
    _check_sizes(entries, str(version))
    with writing(path), replacing(path) as part, zipfile.ZipFile(part, "w") as archive:
        for entry in entries:
            with files[entry.filename].open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


def _entry(name: str, path: Path) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.file_size = path.stat().st_size
    entry.create_system = 3  # Unix, wherever it is written, so that the mode below means the same.
    entry.external_attr = (stat.S_IFREG | 0o644) << 16
    return entry


def import_pack(registry: Registry, path: Path, name: str | None = None) -> Version:
    """Add a pack's version to the registry, unless it is there already.

    Under its own name it keeps its number, and so its digest, if that number was never used here. Otherwise it gets
    the next. Either way it must pass the hashes and the self-test that it was published with.
    """
    with _pack_errors(path):
        archive = zipfile.ZipFile(path)
    with archive:
        entries = _entries(archive, path)
        packed = b"".join(_read(archive, entries[CARD_FILE], path))
        card = parse_card(packed, f"The card in {path.name}")
        if missing := set(card.files) - set(entries):
            raise ModelError("bad_pack", f"{path} lacks {min(missing)!r}, which its card lists.")
        if extra := set(entries) - {CARD_FILE, *card.files}:
            raise ModelError("bad_pack", f"{path} holds {min(extra)!r}, which its card does not list.")
        renamed = card if name is None else card.model_copy(update={"name": name})

        def fill(draft: Path, number: int) -> None:
            for relative, entry in entries.items():
                (draft / relative).parent.mkdir(parents=True, exist_ok=True)
                if is_weights_file(relative) and registry.link_shared(card.files[relative], draft / relative):
                    continue
                with (draft / relative).open("xb") as file:
                    file.writelines(_read(archive, entry, path))
            if (renamed.name, number) != (card.name, card.version):
                write_card(draft, renamed.model_copy(update={"version": number}))

        wanted = card.version if renamed.name == card.name else None
        return _find(registry, renamed) or registry.add(renamed.name, fill, wanted=wanted)


def _find(registry: Registry, card: AnyCard) -> Version | None:
    """A valid version of the user's that has this card, but for its number."""
    if card.name not in registry.names() or registry.is_bundled(card.name):
        return None
    for version in registry.versions(card.name):
        with suppress(ModelError):  # Importing a pack again is how a damaged copy gets replaced.
            # As bytes, since a copy under another name or number was written in the latest format.
            if card_bytes(version.any_card()) == card_bytes(card.model_copy(update={"version": version.number})):
                version.verify()
                return version
    return None


@contextmanager
def _pack_errors(path: Path) -> Iterator[None]:
    with disk.reading(str(path)):
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
            raise ModelError("bad_pack", f"{path} is damaged or cut short ({error}). Copy it again.") from error


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> Iterator[bytes]:
    """An entry's bytes, in pieces. zipfile stops at the size that the entry declares, which has been checked."""
    with _pack_errors(path), archive.open(entry) as file:
        while piece := file.read(1 << 20):
            yield piece


def _entries(archive: zipfile.ZipFile, path: Path) -> dict[str, zipfile.ZipInfo]:
    """The pack's files by name, checked from its table of contents alone."""
    _check_sizes(archive.infolist(), str(path))
    if CARD_FILE not in archive.namelist():
        raise ModelError(
            "bad_pack",
            f"{path} has no {CARD_FILE} at its top, so it is not from `histovote models pack`. "
            "If it is a PyTorch or Keras checkpoint, export it to ONNX and import that.",
        )
    entries = {}
    for entry in archive.infolist():
        check_path(entry.filename.removesuffix("/"))
        if entry.is_dir():
            continue
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
            raise ModelError("bad_path", f"{entry.filename!r} in {path} is a link or a special file.")
        # zipfile bounds the memory of these two methods only.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise ModelError("bad_pack", f"{entry.filename!r} in {path} is encrypted, or compressed but not deflated.")
        if entry.filename in entries:
            raise ModelError("bad_pack", f"{path} holds {entry.filename!r} twice.")
        entries[entry.filename] = entry
    unpacked = sum(entry.file_size for entry in entries.values())
    if unpacked > max(SMALL_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise ModelError(
            "pack_too_large", f"{path} unpacks to {unpacked:,} bytes. The limit is {MAX_EXPANSION} times its own size."
        )
    return entries


def _check_sizes(entries: list[zipfile.ZipInfo], what: str) -> None:
    of_card = sum(entry.file_size for entry in entries if entry.filename == CARD_FILE)
    for found, limit, unit in (
        (len(entries), MAX_FILES, "files"),
        (sum(entry.file_size for entry in entries), MAX_BYTES, "bytes"),
        (of_card, MAX_CARD_BYTES, f"bytes of {CARD_FILE}"),
    ):
        if found > limit:
            raise ModelError("pack_too_large", f"{what} holds {found:,} {unit}. A pack's limit is {limit:,}.")
