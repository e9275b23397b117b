"""Finding, adding and removing encoders, in the user's registry and the bundled one."""

from collections.abc import Callable
from pathlib import Path

from histovote.errors import ModelError, NotFoundError, UsageError
from histovote.files import move_durably
from histovote.registry import disk
from histovote.registry.encoder import EncoderRecord, StoredEncoder, read_encoder, write_encoder_record
from histovote.registry.refs import check_name, is_name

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
        try:
            own = _names(self._own)
        except ModelError:  # A service's user may have no way into its default registry, and need none.
            if name not in _names(self._bundled):
                raise
            own = []
        if name in own:
            return read_encoder(self._own / name)
        if name in _names(self._bundled):
            return read_encoder(self._bundled / name, bundled=True)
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
                raise UsageError(
                    "encoder_exists", f"There is already an encoder {other}, and it can't change. Use another --name."
                )

    def add(self, name: str, fill: Callable[[Path], EncoderRecord]) -> StoredEncoder:
        """Have `fill(folder)` write an encoder's graphs in a hidden folder, and rename it into place."""
        self.check_addable(name)
        with disk.staging(self._root, ".staging-encoder") as draft:
            self.check_addable(name)  # Another process may have added it while this one waited.
            draft.mkdir()
            write_encoder_record(draft, fill(draft).model_copy(update={"name": name}))
            self._own.mkdir(exist_ok=True)
            move_durably(draft, self._own / name)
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
