"""Folders of immutable versions and movable aliases: the user's registry, and the bundled one."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
from pydantic import BaseModel, PositiveInt, ValidationError

from histovote.errors import HistovoteError, ModelError, NotFoundError, UsageError
from histovote.files import flush, hash_file, move_durably, replacing
from histovote.model.card import CARD_FILE, AnyCard, SlideCard, read_card, write_card
from histovote.names import DeviceChoice
from histovote.registry import disk
from histovote.registry.disk import copy_files, try_link, version_files
from histovote.registry.encoder import RECORD_FILE, EncoderStore, read_encoder
from histovote.registry.version import (
    DEFAULT_ALIAS,
    Version,
    check_alias,
    check_name,
    find_folder,
    is_name,
    is_number,
    parse_ref,
    runtime_errors,
)

if TYPE_CHECKING:
    from histovote.model.model import Model

__all__ = ["Registry", "Version"]

INDEX_FILE = "index.json"


class Index(BaseModel, extra="allow"):
    """A model's aliases and numbers. Unknown keys are kept, so that releases of different ages can share it."""

    aliases: dict[str, PositiveInt] = {}
    issued: list[PositiveInt] = []
    """Every number that was ever given out, so that a removed version's is not given again."""


def read_index(model_folder: Path) -> Index:
    what = f"the {INDEX_FILE} of {model_folder.name}"
    with disk.reading(what):
        try:
            return Index.model_validate_json((model_folder / INDEX_FILE).read_text("utf-8-sig", "replace"))
        except FileNotFoundError:
            return Index()
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ModelError("corrupt_index", f"Can't read {what}, which holds its aliases: {problem}.") from error


def write_index(model_folder: Path, index: Index) -> None:
    """Replace the index in one step, if it has changed. The caller holds the index lock."""
    if index == read_index(model_folder):  # Removing a version must work on a full disk.
        return
    with replacing(model_folder / INDEX_FILE) as part:
        part.write_bytes(index.model_dump_json(indent=2).encode() + b"\n")


_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the repository's models/ folder inside the package. A checkout has it at its top.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1] / "models"


class Registry:
    """Reading takes no lock, writes nothing and caches nothing, so it always sees the folder as it is now."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        chosen = root or os.environ.get("HISTOVOTE_REGISTRY") or _default_root()
        self.root = Path(chosen).expanduser().absolute()

    @property
    def encoders(self) -> EncoderStore:
        return EncoderStore(self.root, BUNDLED)

    def names(self) -> list[str]:
        """Every model that has a version, the bundled ones included."""
        return sorted({*_names(self.root), *_names(BUNDLED)})

    def versions(self, name: str) -> list[Version]:
        """The versions of a model, oldest first."""
        folder = self._model_folder(name)
        return [Version(name, number, folder / str(number)) for number in _numbers(folder)]

    def aliases(self, name: str) -> dict[str, int]:
        return read_index(self._model_folder(name)).aliases

    def is_bundled(self, name: str) -> bool:
        return self._model_folder(name).parent == BUNDLED

    def resolve(self, ref: str) -> Version:
        """Find `name`, `name@3` or `name@alias`."""
        name, selector = parse_ref(ref)
        folder = self._model_folder(name)
        # Aliases first: one that moves to a version published this instant must not seem to point nowhere.
        aliases = {} if isinstance(selector, int) else read_index(folder).aliases
        number = selector if isinstance(selector, int) else aliases.get(selector)
        numbers = _numbers(folder)
        if number is None:
            raise NotFoundError(
                "model_not_found",
                f"{name} has no alias {selector!r}. Aliases: {_listed(aliases)}. Versions: {_listed(numbers)}.",
            )
        if number not in numbers:
            raise NotFoundError("model_not_found", f"{name} has no version {number}. Versions: {_listed(numbers)}.")
        return Version(name, number, folder / str(number))

    def load(self, ref: str, device: DeviceChoice = "auto") -> "Model":
        return self.resolve(ref).open(device)

    def check_publishable(self, name: str) -> None:
        """Fail now, before hours of training, if `publish` would refuse this name or this folder."""
        check_name(name)
        own = _names(self.root)
        if name not in own:
            if name.lower() in map(str.lower, _names(BUNDLED)):
                raise UsageError("bundled_name", f"{name} is a read-only bundled model.", "name", "Use another {}.")
            # macOS and Windows would put both in one folder.
            for other in own:
                if other.lower() == name.lower():
                    raise UsageError("bad_name", f"{name} differs only in case from the model {other}.")
        with disk.staging(self.root) as trial:
            trial.mkdir()
            read_index(self.root / name)

    def publish(self, folder: Path, card: AnyCard) -> Version:
        """Add the files of `folder` as the next version of `card.name`."""
        from histovote.model.integrity import seal
        from histovote.registry.graphs import check_graphs

        def fill(draft: Path, number: int) -> None:
            copy_files(folder, draft, lambda source, target: self.link_shared(hash_file(source), target))
            check_graphs(card, files := version_files(draft))  # Sealing runs the graphs.
            if isinstance(numbered := card.model_copy(update={"version": number}), SlideCard):
                hashes = {name: hash_file(path) for name, path in files.items() if name != CARD_FILE}
                write_card(draft, numbered.model_copy(update={"files": hashes}))
                return
            with runtime_errors(card.name):
                seal(draft, numbered)

        return self.add(card.name, fill)

    def add(self, name: str, fill: Callable[[Path, int], None], *, wanted: int | None = None) -> Version:
        """Have `fill(folder, number)` write a version in a hidden folder, check it, and rename it into place.

        It gets the number `wanted` if that was never used here, and otherwise the next.
        """
        self.check_publishable(name)
        model_folder = self.root / name
        with disk.staging(self.root) as draft:
            used = {*read_index(model_folder).issued, *_numbers(model_folder)}
            number = wanted if wanted and wanted not in used else max(used, default=0) + 1
            if not is_number(str(number)):
                raise ModelError("bad_version", f"{name} can't have a version numbered {number}: nine digits at most.")
            draft.mkdir()
            fill(draft, number)
            Version(name, number, draft).verify()
            with disk.index_lock(self.root):
                # The index goes first: a kill can then cost a number, but never leave a first version unaliased.
                index = read_index(model_folder)
                index.issued = sorted({*used, number})
                if not _numbers(model_folder):
                    index.aliases = {DEFAULT_ALIAS: number}
                model_folder.mkdir(exist_ok=True)
                flush(self.root)
                write_index(model_folder, index)
                move_durably(draft, model_folder / str(number))
        return Version(name, number, model_folder / str(number))

    def set_alias(self, name: str, alias: str, number: int, *, check: bool = True) -> None:
        """Point an alias at a version that passes its checks, since a service could not restart on any other."""
        check_alias(alias)
        model_folder = self._own_folder(name)
        if check:
            self.resolve(f"{name}@{number}").verify()
        with disk.index_lock(self.root):
            self.resolve(f"{name}@{number}")  # It may have been removed meanwhile.
            index = read_index(model_folder)
            index.aliases[alias] = number
            write_index(model_folder, index)

    def remove_alias(self, name: str, alias: str) -> None:
        model_folder = self._own_folder(name)
        if alias == DEFAULT_ALIAS:
            raise UsageError("alias_required", f"Every model keeps the alias {DEFAULT_ALIAS!r}. Move it instead.")
        with disk.index_lock(self.root):
            index = read_index(model_folder)
            if index.aliases.pop(alias, None) is None:
                raise NotFoundError("model_not_found", f"{name} has no alias {alias!r}.")
            write_index(model_folder, index)

    def remove(self, ref: str) -> Version:
        """Delete a version that no alias points to. Its number stays taken."""
        model_folder = self._own_folder(parse_ref(ref)[0])
        with disk.staging(self.root) as trash, disk.index_lock(self.root):
            version = self.resolve(ref)
            index = read_index(model_folder)
            if held := [alias for alias, number in index.aliases.items() if number == version.number]:
                raise UsageError("version_in_use", f"{version} has the alias {_listed(held)}. Move that first.")
            index.issued = sorted({*index.issued, version.number})
            write_index(model_folder, index)
            disk.discard(version.folder, trash)
        return version

    def remove_model(self, name: str) -> None:
        """Delete every version and alias of a model. Its numbers stay taken."""
        model_folder = self._own_folder(name)
        with disk.staging(self.root) as trash, disk.index_lock(self.root):
            index = read_index(model_folder)
            numbers, default = _numbers(model_folder), index.aliases.get(DEFAULT_ALIAS)
            index.issued = sorted({*index.issued, *numbers})
            index.aliases = {DEFAULT_ALIAS: default} if default else {}
            write_index(model_folder, index)
            # The default goes last, so that a kill on the way leaves a model that still has one.
            for number in sorted(numbers, key=lambda number: number == default):
                disk.discard(model_folder / str(number), trash)

    def link_shared(self, sha256: str, target: Path) -> bool:
        """Make `target` a hard link to a file of weights with this hash, if the user has one. So one copy is kept."""
        for folder in self.root.glob("[!.]*/*/"):
            # What is damaged, or was removed meanwhile, must not stop another version from being published.
            with suppress(HistovoteError, OSError):
                record = read_encoder(folder).record if (folder / RECORD_FILE).exists() else read_card(folder)
                for name, recorded in record.files.items():
                    if recorded == sha256 and try_link(folder / name, target):
                        if hash_file(target) == sha256:
                            return True
                        target.unlink()
        return False

    def _model_folder(self, name: str) -> Path:
        if folder := find_folder(name, self.root, BUNDLED, _numbers):
            return folder
        message = f"There is no model {name[:70]!r}. Models: {_listed(self.names())}."
        option = None if os.path.isdir(self.root) else "registry"  # noqa: PTH112
        raise NotFoundError("model_not_found", message, option, "The registry's folder does not exist: check {}.")

    def _own_folder(self, name: str) -> Path:
        if self.is_bundled(name):
            raise UsageError(
                "bundled_name",
                f"{name} is a bundled model, which is read-only. For a copy of your own, use "
                f"`histovote models pack {name}`, then `histovote models import` with --name.",
            )
        return self.root / name


def _default_root() -> Path:
    return platformdirs.user_data_path("histovote", appauthor=False) / "registry"


def _names(root: Path) -> list[str]:
    return [name for name in disk.subfolders(root) if is_name(name) and _may_hold_versions(root / name)]


def _may_hold_versions(model_folder: Path) -> bool:
    try:
        return bool(_numbers(model_folder))
    except ModelError:  # One unreadable model must not hide the rest. Asking for its versions gives the cause.
        return True


def _numbers(model_folder: Path) -> list[int]:
    return sorted(int(name) for name in disk.subfolders(model_folder) if is_number(name))


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"
