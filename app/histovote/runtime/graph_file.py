"""Reading an ONNX graph and its weights into memory.

ONNX Runtime maps the weights of a graph that it opens by path, so a later write to the file would change its answers
or kill the process. Sessions are therefore made from bytes, and those are the bytes whose hashes were checked.
"""

import hashlib
import json
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime

from histovote.errors import ModelError
from histovote.safe_paths import check_inside

BORROWED_FILE = "borrowed.json"


def session_options() -> onnxruntime.SessionOptions:
    """What sessions share on any device: no thread pool of their own, and no log, since errors are raised too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def borrowed_files(folder: Path) -> dict[str, Path]:
    """The files of a bundled version that lie in another version of its model, so that the wheel holds them once."""
    try:
        places = json.loads((folder / BORROWED_FILE).read_bytes())
        return {check_inside(name): folder.parent / check_inside(place) for name, place in places.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ModelError("corrupt_file", f"Can't read {folder / BORROWED_FILE}: {error}.") from error


def locate(folder: Path, name: str) -> Path:
    """Where one of a version's files lies."""
    return folder / name if (folder / name).exists() else borrowed_files(folder).get(name, folder / name)


def changed_file(path: Path) -> ModelError:
    return ModelError("corrupt_file", f"{path} does not match its hash in the card: it is corrupt or changed.")


@dataclass(frozen=True, eq=False)
class GraphFile:
    """An ONNX file below a folder."""

    folder: Path
    name: str
    hashes: Mapping[str, str] | None = None
    """The SHA-256 of each file below the folder. None for a draft, whose files are not checked."""
    elsewhere: Mapping[str, Path] = field(default_factory=dict)
    """Where an encoder's files lie, if not below the folder."""

    @classmethod
    def at(cls, path: Path) -> "GraphFile":
        return cls(path.parent, path.name)

    def content_key(self) -> tuple[str, ...] | None:
        """Equal for graphs whose bytes and weights are equal, wherever they lie. None for a draft."""
        if self.hashes is None:
            return None
        return tuple(self.hashes[name] for name in (self.name, *self._weight_files(self._read(self.name)).values()))

    def size(self) -> int:
        """In bytes, with its weights."""
        names = self._weight_files(graph := self._read(self.name)).values()
        return len(graph) + sum(self._path(name).stat().st_size for name in names if self._path(name).exists())

    def session(self, options: onnxruntime.SessionOptions, providers: Sequence[Any]) -> onnxruntime.InferenceSession:
        graph = self._read(self.name)
        files = {place: self._read(name) for place, name in self._weight_files(graph).items()}
        if give_files := getattr(options, "add_external_initializers_from_files_in_memory", None):
            # Given any file, the runtime looks for none on the disk. The last entry sees to it that there is one.
            give_files([*files, ""], [*files.values(), b""], [*map(len, files.values()), 0])
            return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
        # ONNX Runtime 1.23, the last for Intel Macs, reads weights only from files. It gets private copies.
        with tempfile.TemporaryDirectory(prefix="histovote-", ignore_cleanup_errors=True) as private:
            for place, data in {(name := posixpath.basename(self.name)): graph, **files}.items():
                Path(private, place).parent.mkdir(parents=True, exist_ok=True)
                Path(private, place).write_bytes(data)
            return onnxruntime.InferenceSession(Path(private, name), options, providers, enable_fallback=False)

    def _path(self, name: str) -> Path:
        return self.elsewhere.get(name) or locate(self.folder, name)

    def _read(self, name: str) -> bytes:
        try:
            data = (path := self._path(name)).read_bytes()
        except OSError as error:
            raise ModelError("missing_file", f"Can't read {error.filename}: {error.strerror}.") from error
        if self.hashes is not None and hashlib.sha256(data).hexdigest() != self.hashes.get(name):
            raise changed_file(path)
        return data

    def _weight_files(self, graph: bytes) -> dict[str, str]:
        """The files below the graph's folder that it mentions: their paths from there, and from `folder`."""
        start = self.name.removesuffix(posixpath.basename(self.name))
        names = self.hashes or [
            *(start + path.name for path in (self.folder / start).iterdir() if path.is_file()),
            *borrowed_files(self.folder),
        ]
        places = {name[len(start) :]: name for name in sorted(names) if name.startswith(start) and name != self.name}
        return {place: name for place, name in places.items() if place.encode() in graph}
