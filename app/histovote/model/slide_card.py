"""A slide model's card. The rules of `card.py` for formats and fields hold for it too."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import AwareDatetime, Field, PositiveFloat, PositiveInt, ValidationError

from histovote.errors import InputError
from histovote.model.card import Card, Encoder, Name, Sha256, parse_card
from histovote.records import Record
from histovote.safe_paths import InnerPath


class FeatureKind(Record):
    """What is known of where some features came from. Other tools' files may state only their width."""

    width: PositiveInt
    encoder: str | None = None
    digest: str | None = None
    tile_um: PositiveFloat | None = None
    """A tile's side in micrometres."""

    def __str__(self) -> str:
        encoder = f" from {self.encoder}" if self.encoder else ""
        return f"{self.width:,} numbers a tile{encoder}" + (f", of {self.tile_um:g} um tiles" if self.tile_um else "")

    def joined(self, other: "FeatureKind", name: str) -> "FeatureKind":
        """All that both state. Raises InputError if they disagree. `name` is that of the `other` features."""
        names = [re.sub(r"[\W_]", "", (each.encoder or "").casefold()) for each in (self, other)]
        ours, theirs = (self.digest, other.digest) if self.digest and other.digest else names
        if self.width != other.width or (ours and theirs and ours != theirs):
            code, what = "other_encoder", "another encoder"
        elif self.tile_um and other.tile_um and not math.isclose(self.tile_um, other.tile_um, rel_tol=0.1):
            code, what = "other_scale", "another scale"
        else:
            return other.model_copy(update=self.model_dump(exclude_none=True))
        raise InputError(code, f"{name} has features of {what}: it has {other}, and the model takes {self}.")


class Voter(Record):
    """A member of a slide model."""

    name: Name
    description: str
    weight: float
    """Its part in the ensemble's answers. The members' add up to 1."""


class SlideTrust(Record):
    """Fitted on answers for patients whom the members had not learnt from."""

    patients: int
    coverage: float
    temperature: PositiveFloat = 1
    threshold: float | None = None
    """A class is plausible from this probability up. None for survival, or where the patients were too few."""
    risk_cuts: tuple[float, float] = (0, 0)
    """Between the low, middle and high risk groups."""
    novelty_limit: float


class SlideCard(Record):
    format: Literal[3] = 3
    kind: Literal["slide"] = "slide"
    name: Name
    version: int = Field(default=0, ge=0)
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    target: str | tuple[str, str]
    """The heading of the table's classes, or those of its times and events."""
    classes: list[Name]
    """Empty for survival."""
    features: FeatureKind
    encoders: list[Encoder]
    """The version's folder holds them. Without any, it answers only for feature files."""
    members: list[Voter]
    trust: SlideTrust
    expected: list[float]
    """Its logits for the self-test's bag."""
    files: dict[InnerPath, Sha256] = Field(default_factory=dict)
    metrics: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)

    graph_files: ClassVar = ["tiles.onnx", "slide.onnx"]
    novelty_file: ClassVar = "novelty.npz"
    run_files: ClassVar = [*graph_files, novelty_file]

    @property
    def warnings(self) -> list[str]:
        return list(map(str, self.metrics.get("caveats") or ()))


AnyCard: TypeAlias = Card | SlideCard


def parse_any_card(data: bytes, where: str) -> AnyCard:
    with suppress(ValidationError):
        return SlideCard.model_validate_json(data)
    return parse_card(data, where)
