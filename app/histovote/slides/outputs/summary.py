"""What a scan was asked to do, and what it found."""

from pathlib import Path

from histovote.arrays import Flags, Indices
from histovote.model.results import Identity
from histovote.names import Device, FusionRule
from histovote.records import Record


class Origin(Record):
    """A slide's file. If its size or time changes, earlier results no longer count."""

    path: str
    bytes: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "Origin":
        status = path.stat()
        return cls(path=printable(path), bytes=status.st_size, modified_ns=status.st_mtime_ns)


def printable(path: Path | str) -> str:
    """A file's name need not be UTF-8, and what is written about it must be."""
    return str(path).encode(errors="backslashreplace").decode()


class Settings(Record):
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


class ClassArea(Record):
    tiles: int
    area_mm2: float
    """Of the tiles with this label, confident or uncertain."""
    confident_mm2: float
    share: float
    """Of the scanned area, rejected tiles included."""


class Findings(Record):
    tiles: int
    area_mm2: float
    uncertain_share: float
    rejected_share: float
    classes: dict[str, ClassArea]


class Summary(Findings):
    """`NAME.summary.json`. It is written last, so the files that it lists are whole."""

    slide: Origin
    model: Identity
    settings: Settings
    device: Device
    geometry: Geometry
    files: dict[str, str]
    """Each file's SHA-256."""


def measure(
    classes: list[str], labels: Indices, uncertain: Flags, boxes: Indices, mpp: tuple[float, float]
) -> Findings:
    """Add up areas. A rejected tile has the label -1."""
    areas = boxes[:, 2] * boxes[:, 3] * (mpp[0] * mpp[1] / 1e6)
    total = float(areas.sum())

    def area(chosen: Flags) -> float:
        return round(float(areas[chosen].sum()), 6)

    def share(chosen: Flags) -> float:
        return round(float(areas[chosen].sum()) / total, 6) if total else 0.0

    def of_class(chosen: Flags) -> ClassArea:
        confident = area(chosen & ~uncertain)
        return ClassArea(tiles=int(chosen.sum()), area_mm2=area(chosen), confident_mm2=confident, share=share(chosen))

    return Findings(
        tiles=len(labels),
        area_mm2=round(total, 6),
        uncertain_share=share(uncertain),
        rejected_share=share(labels < 0),
        classes={name: of_class(labels == number) for number, name in enumerate(classes)},
    )
