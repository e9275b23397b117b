"""Recognising a slide from one run to the next, and naming its results so that no other slide takes the name."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from histovote.errors import InputError
from histovote.records import Record
from histovote.safe_paths import file_name, valid_utf8
from histovote.slides.readers.find import Scene

_SAMPLE_BLOCKS = 128
_BLOCK_BYTES = 2**15


class SlideFile(Record):
    """Which file a result came from. If its size, time or sampled content changes, the result no longer counts."""

    path: str
    scene: int | None = None
    bytes: int = 0
    modified_ns: int = 0
    sample_sha256: str = ""
    """The hash of 4 MB, taken evenly from the whole file."""

    @classmethod
    def named(cls, scene: Scene) -> Self:
        """Of a file that is not read."""
        return cls(path=valid_utf8(scene.path), scene=scene.number)

    @classmethod
    def of(cls, scene: Scene) -> Self:
        status = scene.path.stat()
        return cls(
            path=valid_utf8(scene.path),
            scene=scene.number,
            bytes=status.st_size,
            modified_ns=status.st_mtime_ns,
            sample_sha256=_hash_sample(scene.path),
        )

    @property
    def is_gone(self) -> bool:
        return not os.path.exists(self.path)  # noqa: PTH110 - Path.exists raises in a closed folder

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """What stays the same when the file is moved."""
        return Path(self.path).name, self.scene, self.bytes, self.modified_ns, self.sample_sha256

    def check_holds(self, name: str, holder: "SlideFile | None") -> None:
        """Raise InputError if the results of this name are another slide's."""
        if holder and holder.path != self.path and holder.fingerprint != self.fingerprint:
            raise InputError("name_taken", f"Another run has just given the name {name} to {holder.path}.")


def _hash_sample(path: Path) -> str:
    digest, files = hashlib.sha256(), [path, *data_files(path)]
    blocks = max(4, _SAMPLE_BLOCKS // len(files))
    for each in filter(Path.is_file, files):
        size = each.stat().st_size
        with each.open("rb") as file:
            for block in range(blocks):
                file.seek(max(size - _BLOCK_BYTES, 0) * block // (blocks - 1))
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def data_files(path: Path) -> list[Path]:
    """Some formats keep the pixels beside the file that is named."""
    if path.suffix.lower() == ".mrxs":
        return sorted(each for each in path.with_suffix("").glob("*") if each.suffix.lower() in (".dat", ".ini"))
    if path.suffix.lower() in (".vms", ".vmu"):
        beside = (each for each in path.parent.iterdir() if each.name.startswith(path.stem))
        return sorted(each for each in beside if each.suffix.lower() in (".jpg", ".ngr"))
    return []


def name_slides(scenes: Sequence[Scene], earlier: Mapping[str, SlideFile]) -> list[str]:
    """A slide keeps its earlier name, even if it has moved. A new one gets its stem, with a tag if that is taken."""
    by_path = {(file.path, file.scene): name for name, file in earlier.items()}
    moved = {file.fingerprint: name for name, file in earlier.items() if file.is_gone}
    kept = {
        scene: by_path.get((valid_utf8(scene.path), scene.number)) or _name_before(scene, moved) for scene in scenes
    }
    wanted = {scene: file_name(scene.stem) for scene in scenes if not kept[scene]}
    claims = Counter(name.casefold() for name in [*earlier, *wanted.values()])
    new = {scene: name if claims[name.casefold()] == 1 else tagged_name(scene) for scene, name in wanted.items()}
    return [kept[scene] or new[scene] for scene in scenes]


def tagged_name(scene: Scene) -> str:
    tag = hashlib.sha256(f"{valid_utf8(scene.path)}{scene.number or ''}".encode()).hexdigest()[:8]
    return f"{file_name(scene.stem)}-{tag}"


def _name_before(scene: Scene, moved: dict[tuple[object, ...], str]) -> str | None:
    with suppress(OSError):
        if any(fingerprint[0] == valid_utf8(scene.path.name) for fingerprint in moved):
            return moved.pop(SlideFile.of(scene).fingerprint, None)
    return None
