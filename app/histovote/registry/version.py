"""One version: the `name@...` references that name it, and reading, loading and verifying its folder."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from histovote.errors import HistovoteError, ModelError, NotFoundError, UsageError
from histovote.model.card import AnyCard, Card, SlideCard, digest_of, read_card, stored_card
from histovote.names import DeviceChoice
from histovote.registry.disk import check_path, reading, version_files
from histovote.safe_paths import is_windows_device

if TYPE_CHECKING:
    from histovote.model.model import Model
    from histovote.model.slide_model import SlideModel

DEFAULT_ALIAS = "default"

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,63}")
_NUMBER = re.compile(r"[1-9][0-9]{0,8}")


def is_name(text: str) -> bool:
    """Whether `text` can name a model: one folder, on every platform, and one segment of a URL."""
    return bool(_NAME.fullmatch(text)) and not is_windows_device(text)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def check_name(name: str, kind: str = "a model") -> None:
    if is_windows_device(name):
        raise UsageError("bad_name", f"{name!r} can't name {kind}, because Windows reserves it.")
    if not is_name(name):
        raise UsageError(
            "bad_name",
            f"{name!r} can't name {kind}. Use up to 64 letters, digits, '.', '_' and '-', "
            "with a letter or a digit at each end.",
        )


def check_alias(alias: str) -> None:
    if not _ALIAS.fullmatch(alias):
        raise UsageError(
            "bad_alias", f"{alias!r} can't be an alias. Use a letter, then up to 63 letters, digits, '.', '_' and '-'."
        )


def parse_ref(ref: str) -> tuple[str, int | str]:
    """Split a reference into the model's name and a version number or an alias."""
    name, at, selector = ref.partition("@")
    if is_name(name):
        if not at:
            return name, DEFAULT_ALIAS
        if is_number(selector):
            return name, int(selector)
        if _ALIAS.fullmatch(selector):
            return name, selector
    raise NotFoundError("model_not_found", f"{ref[:140]!r} names no model. Write name, name@3 or name@alias.")


def find_folder(name: str, own: Path, bundled: Path, is_there: Callable[[Path], object]) -> Path | None:
    """The user's model or encoder wins, so it stays within reach if a later release bundles one of the same name."""
    if not is_name(name):
        return None
    try:
        return next((root / name for root in (own, bundled) if is_there(root / name)), None)
    except ModelError:  # A service's user may have no way into its default registry, and need none.
        if not is_there(bundled / name):
            raise
        return bundled / name


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    def card(self) -> Card:
        """The card of a model for tiles. So all that takes only such models refuses a slide model here."""
        if isinstance(card := self.any_card(), SlideCard):
            raise UsageError(
                "slide_model",
                f"{self} is a slide model: it answers for a whole slide or patient, and not for tiles. Give it to "
                "`histovote slide`, or to POST /api/v1/slides in a service with a workspace.",
            )
        return card

    @property
    def is_slide_model(self) -> bool:
        return isinstance(self.any_card(), SlideCard)

    def any_card(self) -> AnyCard:
        """Read the card, and refuse one that was copied from another version: its answers would name that one."""
        card = read_card(self.folder)
        if (card.name, card.version) != (self.name, self.number):
            raise ModelError(
                "misplaced_version",
                f"The folder of {self} holds the card of {card.name}@{card.version}. "
                "To copy or rename a version, use `histovote models pack` and `histovote models import`.",
            )
        return card

    def digest(self) -> str:
        return digest_of(stored_card(self.folder))

    def open(self, device: DeviceChoice = "auto", *, lazy: bool = False) -> "Model":
        """Load the version, if it holds no link, its files match their hashes and it passes the self-test."""
        from histovote.model.model import Model  # Listing and aliases need no runtime.

        self.files()
        self.card()
        with runtime_errors(str(self)):
            return Model.open(self.folder, device, lazy=lazy)

    def open_slide_model(self) -> "SlideModel":
        from histovote.model.slide_model import SlideModel

        self.files()
        if not isinstance(card := self.any_card(), SlideCard):
            raise UsageError("tile_model", f"{self} classifies tiles. It is not a slide model.")
        with runtime_errors(str(self)):
            return SlideModel(self.folder, card, self.digest())

    def verify(self, device: DeviceChoice = "cpu") -> None:
        """All that `open` checks, after a slower look at which files the graphs would read."""
        from histovote.model.integrity import check_files
        from histovote.registry.graphs import check_graphs  # onnx is slow to import, and serving does without it.

        files, card = self.files(), self.any_card()
        for name in card.files:
            check_path(name)
        with reading(str(self)):
            check_graphs(card, {name: path for name, path in files.items() if name in card.files})
        if isinstance(card, SlideCard):
            check_files(self.folder, card)
            self.open_slide_model()
        else:
            self.open(device).close()

    def files(self) -> dict[str, Path]:
        with reading(str(self)):
            return version_files(self.folder)


@contextmanager
def runtime_errors(what: str) -> Iterator[None]:
    """Report the runtime's refusal of a graph, such as one from a newer release, as a `ModelError`."""
    try:
        yield
    except (HistovoteError, OSError):
        raise
    except Exception as error:  # The runtime's errors share no narrower base.
        raise ModelError("bad_graph", f"Can't run {what}: {error}") from error
