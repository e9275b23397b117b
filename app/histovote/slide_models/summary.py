"""What is kept of a slide model's answer for a slide. The service imports it at its start, so it stays light."""

from typing import Literal

from histovote.model.results import Identity
from histovote.model.slide_model import Answer
from histovote.records import Record
from histovote.slides.cohort.tables import Row
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.summary import ScanSettings


class TopTile(Record):
    tile: int
    """Its row in the table of tiles, from 0."""
    box: list[int] | None
    """Its x, y, width and height, as QuPath counts them."""
    share: float


class SlideSummary(Answer):
    """`NAME.summary.json`, from a slide model. It is written last, so the files that it lists are whole."""

    kind: Literal["slide"] = "slide"
    target: str | tuple[str, str]
    tiles: int
    towards: str
    """What a tile with a positive share speaks for."""
    top_tiles: list[TopTile]
    origin: tuple[int, int]
    """The CSV's coordinates less this are QuPath's."""
    slide: SlideFile
    model: Identity
    settings: ScanSettings
    files: dict[str, str] = {}  # noqa: RUF012 - pydantic copies a default

    @property
    def warnings(self) -> list[str]:
        return [self.reason] if self.reason else []

    def __str__(self) -> str:
        text = f"{self.label} {self.probabilities[self.label]:.1%}" if self.label else f"risk {self.risk:+.2f}"
        return ", ".join(filter(None, [text, self.risk_group, self.verdict, f"from {self.tiles:,} tiles"]))


def answer_cells(answer: Answer) -> Row:
    """For a table of slides or of patients."""
    if answer.label:
        row: Row = {"label": answer.label, "verdict": answer.verdict}
        row |= {f"prob_{name}": share for name, share in answer.probabilities.items()}
        row["plausible"] = "|".join(answer.plausible or ())
    else:
        row = {"risk": answer.risk, "risk_group": answer.risk_group, "verdict": answer.verdict}
    return row | {f"vote_{each.name}": each.label or each.risk for each in answer.members} | {"warning": answer.reason}
