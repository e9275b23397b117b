"""What the workspace records: slides, their results, labels, and rounds of training."""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from histovote.heads.adaptation.effect import Effect
from histovote.model.card import Card, SlideCard
from histovote.model.results import Identity
from histovote.names import FusionRule
from histovote.records import Record
from histovote.registry import Version
from histovote.safe_paths import file_name
from histovote.service.errors import Cause
from histovote.service.jobs.database import Row
from histovote.service.registry import ServedRegistry, identity_of
from histovote.service.service import Mpp
from histovote.slides.cohort.tables import Study
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import Scene
from histovote.slides.scan import scan_settings
from histovote.slides.stored_scan import answers_key
from histovote.slides.tissue import MIN_TISSUE

State = Literal["queued", "running", "done", "failed"]
PENDING = "state IN ('queued', 'running')"


class SlideOptions(Record):
    """Each is a query parameter, is kept with its slide, and is passed to `scan_settings`."""

    mpp: Mpp | None = None
    """The slide's micrometres per pixel, in place of what its file says."""
    tile_mpp: Mpp | None = None
    """The scale of the model's tiles, for a model that doesn't know its own."""
    fusion: FusionRule | None = None
    """How members are combined. By default, the model's own rule."""
    cascade: bool = False
    """Let the cheapest member answer alone when it is sure."""
    min_tissue: float | None = None
    """The share of a tile that tissue must fill."""

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value not in ("", [""])}


class Plan(Record):
    """What a result is computed with."""

    model: Identity
    base: Identity
    """The model that it was corrected from, or itself."""
    classes: list[str]
    tile_size: int
    options: dict[str, Any]
    """Those of `SlideOptions` that were given."""
    settings: ScanSettings
    kind: Literal["tiles", "slide"] = "tiles"
    """`slide` for a slide model, which has no answers for tiles."""

    @classmethod
    def of(cls, registry: ServedRegistry, version: Version, options: dict[str, Any]) -> Self:
        card, given = version.any_card(), SlideOptions(**options).model_dump(mode="json", exclude_defaults=True)
        if isinstance(card, SlideCard):
            from histovote.embedding.encoders import Encoders
            from histovote.slide_models.answers import refuse_tile_options

            refuse_tile_options(version, {name: given[name] for name in given.keys() - {"mpp", "min_tissue"}})
            encoders, model = Encoders.of(version.folder, card, "cpu"), identity_of(version)
            settings = encoders.settings(given.get("mpp"), given.get("min_tissue", MIN_TISSUE))
            fields = {"classes": card.classes, "tile_size": encoders.tile_size, "options": given, "settings": settings}
            return cls.model_validate(fields | {"model": model, "base": model, "kind": "slide"})
        return cls(
            model=identity_of(version),
            base=identity_of(registry.base_of(version)),
            classes=card.classes,
            tile_size=card.tile_size,
            options=given,
            settings=scan_settings(card, **given),
        )

    def is_like(self, base: Card) -> bool:
        """Whether it comes from this base model, or from another version of it that has the same tiles."""
        same_tiles = (self.tile_size, self.settings.tile_mpp) == (base.tile_size, base.mpp)
        return self.base.name == base.name and (self.base.version == base.version or same_tiles)

    @property
    def scan_file(self) -> str:
        """Plans that cut a slide into the same tiles share a stored scan."""
        tiling = self.tile_size, self.settings.tile_mpp, self.settings.mpp, self.settings.min_tissue
        return f"scan-{hashlib.sha256(repr(tiling).encode()).hexdigest()[:12]}.sqlite"

    @property
    def key(self) -> str:
        """Names its answers in the stored scan."""
        return answers_key(self.model, self.settings)


class Slide(Row):
    """One scene of one file. The ids of a file's scenes are `ID`, `ID-2`, `ID-3` and so on."""

    table, columns = "slides", ("shown",)
    name: str
    """The name of an upload, or a path below --slides."""
    uploaded: bool
    scene: int | None
    scenes: int
    created: datetime
    shown: str = ""
    """The result that the routes give, unless they are asked for another."""
    annotations: str | None = None
    """The SHA-256 of their file."""
    revision: int = 1
    """Grows whenever other answers are shown."""
    tiled_at: int = 1
    """The revision since which its tiles have had their numbers."""

    @property
    def file_id(self) -> str:
        return self.id.partition("-")[0]

    @property
    def stem(self) -> str:
        """What the names of its files start with."""
        return file_name(Scene(Path(self.name), self.scene).stem)


class Result(Row):
    """A slide's answers and files under one plan, and the job of computing them. Its id is its folder below `jobs`."""

    table, columns = "results", ("slide", "state", "lane", "round")
    slide: str
    plan: Plan
    state: State = "queued"
    error: Cause | None = None
    lane: Literal["scan", "redraw"] = "scan"
    """A redrawing should need no pixels, so it doesn't wait for scans."""
    has_features: bool = True
    """Whether it left features in the stored scan, from which a corrected model's answers follow."""
    round: str | None = None
    before: Plan | None = None
    """The round of training that asked for it, and what the slide showed then."""
    killed_at: tuple[int, ...] = ()
    """How many tiles were done each time that the service ended without warning, since it last made progress."""


class Label(Row):
    """The class that someone gave to a slide's tile, or to an image, whose id is the SHA-256 of its file."""

    table, columns = "labels", ("slide", "label")
    label: str
    slide: str | None = None
    """None for an image, as a tile becomes if it is kept when its slide is deleted."""
    tile: int = 0
    name: str = ""
    group: str | None = None
    """Nothing tells which slide an image is from, so it has none."""
    own_mpp: float | None = None
    mpp: float | None = None
    """The scale that a user gave in place of `own_mpp`."""


class Step(Record):
    step: str = "Waiting"
    fraction: float = 0
    """Of this step."""


class HeldBack(Record):
    """The labelled tiles of one class."""

    tiles: int
    before: int
    """How many the base model classifies correctly."""
    after: int
    """How many are classified correctly when they are held back from training."""


class Round(Row):
    table, columns = "rounds", ("state",)
    base: str
    """The version that is corrected. Every round starts from it, with all labels."""
    slide: str | None = None
    """A slide that is redrawn first, even if it has no labels, and that then shows the new version."""
    state: State = "queued"
    progress: Step = Step()
    error: Cause | None = None
    model: Identity | None = None
    """The new version, once it is published."""
    classes: list[str] = Field(default_factory=list)
    held_back: dict[str, HeldBack] = Field(default_factory=dict)
    effect: Effect | None = None
    """Each class's area before and after, how the model's exemplars fared, and warnings."""
    changed: dict[str, int] = Field(default_factory=dict)
    """For each slide that was redrawn, how many of its tiles have another class than it showed."""
    notes: list[str] = Field(default_factory=list)


class SavedStudy(Row):
    id: str = "study"
    study: Study = Study()


def scene_ids(file_id: str, count: int) -> list[str]:
    return [file_id, *(f"{file_id}-{number}" for number in range(2, count + 1))]
