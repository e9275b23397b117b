"""One version's folder: reading its card, loading it and verifying it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from histovote.errors import HistovoteError, ModelError, UsageError
from histovote.model.card import CARD_FILE, Card, digest_of, stored_card
from histovote.model.slide_card import AnyCard, SlideCard, parse_any_card
from histovote.names import DeviceChoice
from histovote.registry.contents import check_path, version_files
from histovote.registry.disk import reading

if TYPE_CHECKING:
    from histovote.model.model import Model
    from histovote.model.slide_model import SlideModel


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
        card = parse_any_card(stored_card(self.folder), str(self.folder / CARD_FILE))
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
