"""The records in an output folder: a scan's settings, and its summary or why it failed."""

from histovote.model.results import Identity
from histovote.names import Device, FusionRule
from histovote.records import Record
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.areas import Areas


class ScanSettings(Record):
    """All that decides a slide's result, apart from the slide and the model."""

    mpp: float | None
    tile_mpp: float
    fusion: FusionRule
    cascade: bool
    min_tissue: float
    region_sha256: str | None = None


class Geometry(Record):
    size: tuple[int, int]
    origin: tuple[int, int]
    """The CSV's coordinates less this are the GeoJSON's."""
    mpp: tuple[float, float]
    tile: tuple[int, int]
    """A tile's width and height in level 0."""
    downsample: float
    """That of the pyramid level that tiles were read from."""
    mismatched_levels: int = 0
    """How many of the file's levels were not used, since they show something that level 0 doesn't."""


class Summary(Areas):
    """`NAME.summary.json`. It is written last, so the files that it lists are whole."""

    annotations: dict[str, Areas] = {}  # noqa: RUF012 - pydantic copies a default
    """The same areas for each named annotation of the region."""
    contrast_gain: float = 1
    """Over 1 where the slide was faded, and its contrast was restored."""
    wrong_scale: bool = False
    """Whether most tiles look more or less magnified than the model's, which suggests a wrong mpp."""
    slide: SlideFile
    model: Identity
    settings: ScanSettings
    device: Device
    geometry: Geometry
    files: dict[str, str]
    """Each file's SHA-256."""


class SlideFailure(Record):
    """`NAME.error.json`. It is there for as long as the last try at the slide is one that failed."""

    slide: SlideFile
    code: str
    message: str
