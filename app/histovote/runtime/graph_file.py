"""Reading an ONNX graph and its weights into memory.

ONNX Runtime maps the weights of a graph that it opens by path, so a later write to the file would change its answers
or kill the process. Sessions are therefore made from bytes, and those are the bytes whose hashes were checked.
"""

import hashlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime

from histovote.errors import ModelError


def session_options() -> onnxruntime.SessionOptions:
    """What sessions share on any device: no thread pool of their own, and no log, since errors are raised too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def read_verified(folder: Path, name: str, hashes: Mapping[str, str] | None) -> bytes:
    """A file's bytes. Raises ModelError unless they have the SHA-256 that `hashes`, if given, holds for them."""
    return _read(folder / name, name, hashes)


def _read(path: Path, name: str, hashes: Mapping[str, str] | None) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError("missing_file", f"Can't read {path}: {error.strerror}.") from error
    if hashes is not None and hashlib.sha256(data).hexdigest() != hashes.get(name):
        raise changed_file(path)
    return data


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
    """Where files of weights lie, if not below the folder."""

    @classmethod
    def at(cls, path: Path) -> "GraphFile":
        return cls(path.parent, path.name)

    def content_key(self) -> tuple[str, ...] | None:
        """Equal for graphs whose bytes and weights are equal, wherever they lie. None for a draft."""
        if self.hashes is None:
            return None
        weights = self._weight_files(read_verified(self.folder, self.name, self.hashes))
        return tuple(self.hashes[name] for name in (self.name, *weights.values()))

    def session(self, options: onnxruntime.SessionOptions, providers: Sequence[Any]) -> onnxruntime.InferenceSession:
        graph = read_verified(self.folder, self.name, self.hashes)
        files = self._weight_files(graph)
        weights = [_read(self.elsewhere.get(name, self.folder / name), name, self.hashes) for name in files.values()]
        # Given any file, the runtime looks for none on the disk. The last entry sees to it that there is one.
        options.add_external_initializers_from_files_in_memory([*files, ""], [*weights, b""], [*map(len, weights), 0])
        return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)

    def _weight_files(self, graph: bytes) -> dict[str, str]:
        """The files that the graph mentions: their paths from its own folder, and from `folder`."""
        names = self.hashes or [path.relative_to(self.folder).as_posix() for path in self._draft_files()]
        start = posixpath.dirname(self.name)
        places = {posixpath.relpath(name, start or "."): name for name in sorted(names) if name != self.name}
        return {place: name for place, name in places.items() if place.encode() in graph}

    def _draft_files(self) -> list[Path]:
        return [path for path in (self.folder / self.name).parent.iterdir() if path.is_file()]
