"""The card, `card.json`: all that is needed to run and judge a version, of a model for tiles or for slides.

Every release opens all earlier formats. So a field may be added only with a new format number, its default or
`legacy.py` must give an older card's behaviour, and no field may change its meaning. `metrics`, `recipe` and `data`
are free-form.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import (
    AwareDatetime,
    Field,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from histovote.errors import InputError, ModelError
from histovote.imaging.stain import StainTarget
from histovote.model.legacy import upgrade
from histovote.model.trust import Trust
from histovote.names import FusionRule, Precision
from histovote.records import Record
from histovote.safe_paths import InnerPath

CARD_FILE = "card.json"
FORMAT = 3

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, StringConstraints(min_length=1)]


def named_as_glass(classes: Iterable[str]) -> list[str]:
    return [name for name in classes if name.lower() in ("empty", "background", "back", "glass", "blank")]


class Gate(Record):
    """How a graph of lower precision compared with float32 on held-out tiles."""

    agreement: float
    """The share of labels that stayed the same."""
    accuracy_change: float
    tiles: int


class Graph(Record):
    """One member at one precision."""

    file: InnerPath
    encoder_file: InnerPath | None = None
    """The encoder's graph, for a member that has one. `file` is then the head, which takes the encoder's outputs."""
    expected: list[list[float]] = Field(default_factory=list)
    """Its probabilities on the self-test tiles. Sealing fills them in."""
    gate: Gate | None = None


class Encoder(Record):
    """The frozen network under a head. The version's folder holds its graphs too."""

    name: Name
    digest: str
    input_size: int = Field(ge=8, le=4096)
    """Tiles of another size are resized to this."""
    licence: str | None = None


class Member(Record):
    """One trained classifier."""

    name: Name
    graphs: dict[Precision, Graph]
    """Always float32; a lower precision only where it passed the gate."""
    description: str = ""
    encoder: Encoder | None = None
    abstains: bool = False
    """Whether it was trained to give every class the same probability on colours that it does not know."""

    @model_validator(mode="after")
    def _has_its_graphs(self) -> Self:
        if "float32" not in self.graphs:
            raise ValueError(f"member {self.name!r} has no float32 graph")
        if any((graph.encoder_file is None) != (self.encoder is None) for graph in self.graphs.values()):
            raise ValueError(f"member {self.name!r} must have an encoder and its files, or neither")
        return self


class Correction(Record):
    """A head that overrules the members on tiles like those that a user labelled. See `members.py`."""

    file: InnerPath
    labels: list[Name] = Field(min_length=1)
    """The classes that it can give, in the order of its outputs. Its last output is for none of them."""
    added: int = Field(ge=0)
    """How many classes it added to the end of the model's."""


class Card(Record):
    """One version of a model."""

    format: Literal[1, 2, 3] = 3
    """The format that the card was read in. It is always written in the latest."""
    name: Name
    version: int = Field(default=0, ge=0)
    """0 until it is published."""
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    classes: list[Name] = Field(min_length=2)
    """In the order of every graph's probabilities."""
    glass_classes: list[Name] = Field(default_factory=lambda card: named_as_glass(card.get("classes", ())))
    """Those that are not tissue. Training finds them from their tiles; without tiles, they are told by name."""
    ordinal: bool = False
    """Whether the classes are grades, listed from the lowest to the highest."""
    organ: str | None = None
    """The organ or tissue that the model is for."""
    class_descriptions: dict[Name, str] = Field(default_factory=dict)
    """What each class means, for those that say."""
    tile_size: int = Field(ge=8, le=4096)
    mpp: float | None = Field(default=None, gt=0)
    """A tile's micrometres per pixel. Without one, whole images are resized to a tile."""
    image_mpp: float | None = Field(default=None, gt=0)
    """The training images' scale, where they were resized to make tiles. It is assumed of images that state none."""
    stain: StainTarget | None = None
    """What tiles are normalised to before the members see them."""
    members: list[Member] = Field(min_length=1)
    """The cheapest first: the cascade starts with it."""
    corrections: list[Correction] = Field(default_factory=list)
    """In the order in which they apply."""
    fusion: FusionRule = "product"
    """The rule that is used unless a request names another."""
    trust: Trust | None = None
    files: dict[InnerPath, Sha256] = Field(default_factory=dict)
    """The SHA-256 of every file but the card. Sealing fills them in."""
    metrics: dict[str, Any] = Field(default_factory=dict)
    recipe: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    """The training data's fingerprint, counts and credit."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for kind, names in (("class", self.classes), ("member", [member.name for member in self.members])):
            if len(set(names)) < len(names):
                raise ValueError(f"each {kind} needs a name of its own, but they are {names}")
        if unknown := [name for name in self.class_descriptions if name not in self.classes]:
            raise ValueError(f"{unknown[0]!r} has a description, but the classes are {self.classes}")
        known = self.member_classes
        for correction in self.corrections:
            if not set(correction.labels) <= set(self.classes[: (known := known + correction.added)]):
                raise ValueError(f"{correction.file} gives {correction.labels}, but the classes are {self.classes}")
        return self

    @property
    def member_classes(self) -> int:
        """How many of the classes the members' own graphs give."""
        return len(self.classes) - sum(correction.added for correction in self.corrections)

    @property
    def warnings(self) -> list[str]:
        """What a user should know before trusting the version or its figures."""
        caveats = self.metrics.get("caveats")
        return [str(each) for each in caveats] if isinstance(caveats, list) else []

    @property
    def graph_files(self) -> list[str]:
        """Every ONNX file, once."""
        graphs = [graph for member in self.members for graph in member.graphs.values()]
        files = [file for graph in graphs for file in (graph.encoder_file, graph.file) if file]
        return list(dict.fromkeys([*files, *(correction.file for correction in self.corrections)]))

    @property
    def run_files(self) -> list[str]:
        """The files that the card names in order to run."""
        return self.graph_files + (self.trust.files if self.trust else [])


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
    """One version of a slide model."""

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


def card_bytes(card: AnyCard) -> bytes:
    """What `card.json` holds for this card."""
    return (card.model_copy(update={"format": FORMAT}).model_dump_json(indent=1) + "\n").encode()


def write_card(folder: Path, card: AnyCard) -> None:
    (folder / CARD_FILE).write_bytes(card_bytes(card))


def read_card(folder: Path) -> AnyCard:
    return parse_card(stored_card(folder), str(folder / CARD_FILE))


def stored_card(folder: Path) -> bytes:
    try:
        return (folder / CARD_FILE).read_bytes()
    except OSError as error:
        raise ModelError("bad_card", f"Can't read {folder / CARD_FILE}: {error.strerror}.") from error


def digest_of(data: bytes) -> str:
    """A version's identity, from its card's bytes. The card holds every other file's hash."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def parse_card(data: bytes, where: str = CARD_FILE) -> AnyCard:
    """A card from its bytes. `where` names them in messages."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError("bad_card", f"{where} is not valid JSON: {error}.") from error
    found = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(found, int):
        raise ModelError("bad_card", f"{where} is not a histovote card: it has no format number.")
    if found > FORMAT:
        raise ModelError(
            "card_too_new",
            f"{where} has card format {found}, and this histovote reads up to format {FORMAT}. Upgrade histovote.",
        )
    try:
        card = (SlideCard if fields.get("kind") == "slide" else Card).model_validate(fields)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'card'}: {fault['msg']}" for fault in error.errors()[:3]]
        raise ModelError("bad_card", f"{where} is not a valid card: {'; '.join(faults)}.") from error
    return card if card.format == FORMAT else Card.model_validate(upgrade(card.model_dump(), digest_of(data)))
