"""What is recorded of a slide job."""

from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from histovote.errors import UsageError
from histovote.model.results import Identity
from histovote.names import Device, FusionRule
from histovote.records import Record
from histovote.registry import Version
from histovote.safe_paths import file_name
from histovote.service.errors import Cause
from histovote.service.jobs.workspace import query_names
from histovote.service.models.registry import ServedRegistry, identity_of
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.summary import ScanSettings
from histovote.slides.readers.find import Scene
from histovote.slides.scan import scan_settings

State = Literal["queued", "running", "done", "failed"]


class Plan(Record):
    """What a slide is to be scanned with."""

    model: Identity
    base: Identity
    """The model whose embeddings are stored. It gives the answers of every version that is corrected from it."""
    classes: list[str]
    tile_size: int
    settings: ScanSettings

    @classmethod
    def of(
        cls,
        registry: ServedRegistry,
        version: Version,
        mpp: float | None,
        tile_mpp: float | None,
        fusion: FusionRule | None,
        cascade: bool,
    ) -> Self:
        card = version.card()
        try:
            settings = scan_settings(card, mpp, tile_mpp, fusion, cascade)
        except UsageError as error:
            raise UsageError(error.code, query_names(error.message)) from None
        return cls(
            model=identity_of(version),
            base=identity_of(registry.base_of(version)),
            classes=card.classes,
            tile_size=card.tile_size,
            settings=settings,
        )

    def has_tiles_of(self, other: Self) -> bool:
        ours, theirs = ((plan.tile_size, plan.settings.tile_mpp, plan.settings.mpp) for plan in (self, other))
        return ours == theirs


class Layout(Record):
    """What was found when the slide was opened."""

    file: SlideFile
    size: tuple[int, int]
    mpp: tuple[float, float]
    tile: tuple[int, int]
    tiles: int
    overview_height: int
    contrast_gain: float
    glass_colour: tuple[float, float, float]
    device: Device


class SlideJob(Record):
    """One scene of one file. The ids of a file's scenes are `ID`, `ID-2`, `ID-3` and so on."""

    id: str
    name: str
    """The name of an upload, or a path below --slides."""
    uploaded: bool
    scene: int | None
    scenes: int
    created: datetime
    plan: Plan
    state: State = "queued"
    error: Cause | None = None
    revision: int = 1
    """Grows whenever the answers start over."""
    layout: Layout | None = None
    run: str | None = None
    """Names the run that may write to the job, so that an earlier one, which may be on another machine, stops."""
    killed_at: tuple[int, ...] = ()
    """How many tiles were done each time that the service ended without warning, since it last made progress."""

    @property
    def file_id(self) -> str:
        return self.id.partition("-")[0]

    @property
    def stem(self) -> str:
        """What the names of its files start with."""
        return file_name(Scene(Path(self.name), self.scene).stem)


def scene_ids(file_id: str, count: int) -> list[str]:
    return [file_id, *(f"{file_id}-{number}" for number in range(2, count + 1))]
