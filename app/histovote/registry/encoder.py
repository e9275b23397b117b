"""Encoders on the disk: the folder of one, with its record and its graphs, and the store that holds them."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, ValidationError, model_validator

from histovote.arrays import Floats
from histovote.errors import ModelError, NotFoundError, UsageError
from histovote.files import hash_file, move_durably
from histovote.model.card import Encoder, Name, Sha256, digest_of
from histovote.names import Precision
from histovote.records import Record
from histovote.registry import disk
from histovote.registry.disk import ENCODERS_IN_VERSION, plain_files, try_link
from histovote.registry.version import check_name, find_folder, is_name
from histovote.safe_paths import InnerPath

if TYPE_CHECKING:
    from histovote.runtime.graph_file import GraphFile

RECORD_FILE = "encoder.json"


class EncoderGraph(Record):
    """An encoder at one precision."""

    file: InnerPath
    cosine: float | None = None
    """The lowest cosine between its embeddings and float32's, if that was measured."""


class EncoderRecord(Record):
    """What `encoder.json` holds."""

    format: Literal[1] = 1
    name: Name
    description: str = ""
    source: str = ""
    """Where the weights came from."""
    licence: str | None = None
    input_size: int = Field(default=224, ge=8, le=4096)
    largest_input: PositiveInt = 256
    """For a bundled encoder, which takes any size: training reduces a larger tile to this."""
    embedding_size: PositiveInt
    graphs: dict[Precision, EncoderGraph]
    expected: list[float] = Field(default_factory=list)
    """Its embedding of the second self-test tile, if that was recorded."""
    files: dict[InnerPath, Sha256] = Field(default_factory=dict)
    """The SHA-256 of every file but this record, by the name that the graphs know it by."""
    borrowed: dict[InnerPath, InnerPath] = Field(default_factory=dict)
    """For a bundled encoder: those of `files` that lie in another folder, with their paths below `models/`."""

    @model_validator(mode="after")
    def _has_float32(self) -> Self:
        if "float32" not in self.graphs:
            raise ValueError("it has no float32 graph")
        return self


@dataclass(frozen=True)
class StoredEncoder:
    """An encoder in a registry."""

    folder: Path
    record: EncoderRecord
    digest: str
    """The SHA-256 of its record, which holds every other file's hash."""
    bundled: bool = False

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def paths(self) -> dict[str, Path]:
        """Where each of the record's `files` lies."""
        borrowed = self.record.borrowed if self.bundled else {}
        return {
            name: self.folder.parents[1] / borrowed[name] if name in borrowed else self.folder / name
            for name in self.record.files
        }

    def graph(self, precision: Precision) -> "GraphFile":
        from histovote.runtime.graph_file import GraphFile  # Listing needs no runtime.

        return GraphFile(self.folder, self.record.graphs[precision].file, self.record.files, self.paths)

    def for_card(self) -> Encoder:
        """How a member on this encoder describes it."""
        record = self.record
        return Encoder(name=record.name, digest=self.digest, input_size=record.input_size, licence=record.licence)

    def put_into(self, version_folder: Path) -> dict[Precision, str]:
        """Give a draft version this encoder's files, and return each precision's `Graph.encoder_file`.

        The files may be hard links, so they must not be written to.
        """
        inner = f"{ENCODERS_IN_VERSION}/{self.name}"
        for name, path in self.paths.items():
            target = version_folder / inner / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            # A link to a bundled file would let damage to a version reach the installed package.
            if self.bundled or not try_link(path, target):
                shutil.copyfile(path, target)
        return {precision: f"{inner}/{graph.file}" for precision, graph in self.record.graphs.items()}


def lowest_cosine(found: Floats, expected: Floats) -> float:
    """Between the rows of two sets of embeddings. It is 0 if one holds NaN."""
    with np.errstate(all="ignore"):
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.nan_to_num(cosines).min())


def read_encoder(folder: Path, *, bundled: bool = False) -> StoredEncoder:
    what = f"the {RECORD_FILE} of the encoder {folder.name}"
    with disk.reading(what):
        data = (folder / RECORD_FILE).read_bytes()
    try:
        record = EncoderRecord.model_validate_json(data)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = " ".join([*map(str, fault["loc"]), fault["msg"]])
        raise ModelError("bad_encoder", f"Can't read {what}: {cause}. It is damaged or too new.") from error
    if record.name != folder.name:
        raise ModelError("bad_encoder", f"The folder of the encoder {folder.name} holds the encoder {record.name}.")
    return StoredEncoder(folder, record, digest_of(data), bundled)


def write_encoder_record(folder: Path, record: EncoderRecord) -> EncoderRecord:
    """Give the record the hash of each file in `folder` and of each borrowed one, and write it there."""
    paths = {name: folder / name for name in plain_files(folder) if name != RECORD_FILE}
    paths |= {name: folder.parents[1] / path for name, path in record.borrowed.items()}
    if missing := [graph.file for graph in record.graphs.values() if graph.file not in paths]:
        raise ModelError("missing_file", f"The encoder's record names {missing[0]}, which is not in {folder}.")
    record = record.model_copy(update={"files": {name: hash_file(paths[name]) for name in sorted(paths)}})
    (folder / RECORD_FILE).write_bytes(record.model_dump_json(indent=1).encode() + b"\n")
    return record


FOLDER = "_encoders"
"""No model can have this name."""


class EncoderStore:
    """An encoder can be added and removed, but never changed."""

    def __init__(self, root: Path, bundled_root: Path) -> None:
        self._root = root
        self._own = root / FOLDER
        self._bundled = bundled_root / "encoders"

    def names(self) -> list[str]:
        return sorted({*_names(self._own), *_names(self._bundled)})

    def get(self, name: str) -> StoredEncoder:
        """The user's encoder of this name, else the bundled one."""
        if folder := find_folder(name, self._own, self._bundled, lambda folder: name in _names(folder.parent)):
            return read_encoder(folder, bundled=folder.parent == self._bundled)
        raise NotFoundError(
            "encoder_not_found",
            f"There is no encoder {name[:70]!r}. Encoders: {', '.join(self.names()) or 'none'}. "
            "To get another, use `histovote encoders add`.",
        )

    def check_addable(self, name: str) -> None:
        """Fail now, before a download, if `add` would refuse this name."""
        check_name(name, "an encoder")
        for other in self.names():
            if other.lower() == name.lower():  # macOS and Windows would put both in one folder.
                raise UsageError("encoder_exists", f"The encoder {other} exists already.", "name", "Use another {}.")

    def add(self, name: str, fill: Callable[[Path], EncoderRecord]) -> StoredEncoder:
        """Have `fill(folder)` write an encoder's graphs in a hidden folder, and rename it into place."""
        self.check_addable(name)
        with disk.staging(self._root, ".staging-encoder") as folder:
            self.check_addable(name)  # Another process may have added it while this one waited.
            folder.mkdir()
            write_encoder_record(folder, fill(folder).model_copy(update={"name": name}))
            self._own.mkdir(exist_ok=True)
            move_durably(folder, self._own / name)
        return self.get(name)

    def remove(self, name: str) -> None:
        """Delete an encoder. Versions that were trained on it hold their own links to its files."""
        if name not in _names(self._own):
            self.get(name)
            raise UsageError("bundled_name", f"{name} is a bundled encoder, which can't be removed.")
        with disk.staging(self._root) as trash:
            disk.discard(self._own / name, trash)


def _names(folder: Path) -> list[str]:
    return [name for name in disk.subfolders(folder) if is_name(name)]
