"""One version's place on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from histovote.errors import ModelError
from histovote.model.card import Card, read_card
from histovote.names import DeviceChoice

if TYPE_CHECKING:
    from histovote.model.model import Model


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    def card(self) -> Card:
        """Read the card, and refuse one that was copied from another version: its answers would name that one."""
        card = read_card(self.folder)
        if (card.name, card.version) != (self.name, self.number):
            raise ModelError(
                "misplaced_version",
                f"The folder of {self} holds the card of {card.name}@{card.version}. "
                "To copy or rename a version, use `histovote models pack` and `histovote models import`.",
            )
        return card

    def open(self, device: DeviceChoice = "auto") -> "Model":
        """Check the version and load it."""
        from histovote.model.model import Model  # Listing and aliases need no runtime.

        self.card()
        return Model.open(self.folder, device)
